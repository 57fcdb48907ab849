"""Inputs for the attention tests. Tests outside the sweeps keep to one dtype and head size, and so to few kernels."""

import torch

from dqgemm.attention import QuantizedKV

F16, BF16, F32 = torch.float16, torch.bfloat16, torch.float32
HEADS, KV_HEADS, FEATURES = 4, 2, 64


def randn(*shape, device, dtype=BF16):
    return torch.randn(shape, device=device).to(dtype)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def offsets(lengths, device):
    return int32([0, *lengths], device).cumsum(0, dtype=torch.int32)


def random_qkv(device, batch=2, queries=70, keys=150):
    q = randn(batch, queries, HEADS, FEATURES, device=device)
    return q, *(randn(batch, keys, KV_HEADS, FEATURES, device=device) for _ in "kv")


def rotary_tables(positions, rotary_dim, device, dtype=BF16):
    angles = torch.rand(positions, rotary_dim // 2, device=device) * 2 * torch.pi
    return angles.cos().to(dtype), angles.sin().to(dtype)


def poisoned(shape, device, dtype=BF16, bits=16, layout="padded", rotated=False):
    """Full of NaN, and a view into more of it: before and after it, and unless "contiguous" in every dimension."""
    if bits == 16:
        return _inside(shape, torch.nan, device, dtype, layout)
    like = QuantizedKV.empty(shape, bits, "meta")
    codes = _inside(like.codes.shape, 255, device, torch.uint8, layout)
    return QuantizedKV(codes, _inside(like.scales.shape, torch.nan, device, F32, layout), bits, rotated=rotated)


def _inside(shape, fill, device, dtype, layout):
    if layout == "heads first":
        return _inside((*shape[:-3], shape[-2], shape[-3], shape[-1]), fill, device, dtype, "padded").transpose(-2, -3)
    margins = [1] * (len(shape) - 1) + [16] if layout == "padded" else [1] + [0] * (len(shape) - 1)
    whole = torch.full([n + 2 * m for n, m in zip(shape, margins, strict=True)], fill, dtype=dtype, device=device)
    return whole[tuple(slice(m, m + n) for n, m in zip(shape, margins, strict=True))]


def memory(*caches):
    """A copy of every byte that the caches are views of."""
    parts = [t for c in caches for t in ((c.codes, c.scales) if isinstance(c, QuantizedKV) else (c,))]
    return torch.cat([t.new_empty(0, dtype=torch.uint8).set_(t.untyped_storage()) for t in parts])


def twin(cache):
    """A copy of the cache with the same surroundings."""
    if isinstance(cache, QuantizedKV):
        return QuantizedKV(twin(cache.codes), twin(cache.scales), cache.bits, rotated=cache.rotated)
    return memory(cache).view(cache.dtype).as_strided(cache.shape, cache.stride(), cache.storage_offset())


def assert_same_memory(name, cache, expected):
    if isinstance(cache, QuantizedKV):
        assert_same_memory(f"{name}.scales", cache.scales, expected.scales)
        assert_same_memory(f"{name}.codes", cache.codes, expected.codes)
        return
    inside = (cache != expected) & ~(cache.isnan() & expected.isnan())
    if len(wrong := inside.nonzero()):
        first = tuple(wrong[0].tolist())
        raise AssertionError(
            f"{name}: {len(wrong)} wrong, within {wrong.amin(0).tolist()}..{wrong.amax(0).tolist()}; "
            f"{[*first]} is {cache[first].item()}, not {expected[first].item()}"
        )
    got, wanted = (memory(t).view(cache.dtype) for t in (cache, expected))
    assert ((got == wanted) | (got.isnan() & wanted.isnan())).all(), f"memory outside {name} changed"
