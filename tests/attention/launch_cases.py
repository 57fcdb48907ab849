"""What attention's public functions hand to the driver. tests/runtime/mock_gpu.py says how these cases are run.

Every field of every launch is compared, and sizes and strides all differ, so that no two can be swapped unnoticed.
"""

import pytest
import torch
from torch.nn.functional import pad

from dqgemm import attention
from dqgemm.attention import QuantizedKV
from dqgemm.attention.cuda import backend
from dqgemm.attention.cuda.arguments import ATTENTION_POINTERS, divisor
from dqgemm.attention.cuda.plan import OPEN, plan
from dqgemm.attention.cuda.variants import model_kernels
from dqgemm.integrations.transformers.attention import attention as transformers_attention
from dqgemm.integrations.transformers.attention_segments import segment
from tests.attention.tensors import BF16, F32
from tests.runtime.mock_gpu import AMPERE, HOPPER, Map

BATCH, HEADS, KV_HEADS, GROUP = 5, 12, 2, 6
SCALE, SOFTCAP, DROPOUT = 0.125, 30.0, 0.25
NO_STRIDES = {"outer": 0, "inner": 0, "head": 0}
STRIDED = ("q", "k", "v", "k_scale", "v_scale", "new_k", "new_v")
UNUSED = {
    **dict.fromkeys(ATTENTION_POINTERS),
    **{f"{name}_strides": NO_STRIDES for name in STRIDED},
    **dict.fromkeys(("table_stride", "slope_stride", "appended", "packed_keys", "softcap", "dropout"), 0),
    **dict.fromkeys(("rotary_positions", "rotary_pairs", "interleaved", "queries_advance"), 0),
    **dict.fromkeys(("keep_parts", "packed_tiles", "rotated"), 0),
    **dict.fromkeys(("left", "right"), OPEN),
}


@pytest.fixture
def plans(monkeypatch):
    """The plans that calls were given. test_plan.py and tests/host check that they are good ones."""
    plans = []
    monkeypatch.setattr(backend, "plan", lambda *arguments: plans.append(plan(*arguments)) or plans[-1])
    return plans


def spaced(*shape, gap, dtype=BF16):
    """A tensor with `gap` vectors of 16 bytes after each row."""
    return torch.empty(*shape[:-1], shape[-1] + gap * 16 // dtype.itemsize, dtype=dtype)[..., : shape[-1]]


def index(*shape):
    return torch.empty(shape, dtype=torch.int32)


def pointers(**tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


def strides_of(tensor):
    sizes = zip(NO_STRIDES, tensor.shape, tensor.stride(), strict=False)
    return {name: stride * tensor.itemsize if size > 1 else 0 for name, size, stride in sizes}


def strided(**tensors):
    strides = {f"{name.removesuffix('s')}_strides": strides_of(tensor) for name, tensor in tensors.items()}
    return pointers(**tensors) | strides


def divisor_of(value):
    """The fields, once they prove to divide where that is hardest: around the last multiple below 2 ** 31."""
    found, last = divisor(value), (2**31 - 1) // value * value
    assert all(n * found.multiplier >> found.shift == n // value for n in (last - 1, last, 2**31 - 1))
    return {"multiplier": found.multiplier, "shift": found.shift}


def common(gpu, chosen, q, k, v, max_queries, max_keys):
    """The fields that follow from the plan, and from q, k and v as [outer, inner, heads, features]."""
    prefetch_blocks, prefetch_keys = chosen.tile.prefetch(chosen.variant, chosen.tiles, gpu.device)
    return UNUSED | strided(q=q, k=k, v=v) | {
        "batch": BATCH, "heads": HEADS, "group": GROUP, "k_features": q.shape[3], "v_features": v.shape[3],
        "q_inner": q.shape[1], "outer": k.shape[0], "inner": k.shape[1], "capacity": k.shape[1], "scale": SCALE,
        "max_queries": max_queries, "probability_rows": max_queries + -max_queries % 128,
        "max_keys": max_keys, "probability_columns": max_keys + -max_keys % 128,
        "pack": chosen.pack, "tile_tokens": chosen.tile.rows // chosen.pack, "token_tiles": chosen.token_tiles,
        "mixed": chosen.mixed, "tiles": chosen.tiles, "most_splits": chosen.most_splits,
        "split_target": chosen.split_target, "clustered": chosen.cluster > 1,
        "by_inner": divisor_of(k.shape[1]), "by_pack": divisor_of(chosen.pack),
        "prefetch_blocks": prefetch_blocks, "prefetch_keys": prefetch_keys,
    }  # fmt: skip


def made(gpu, launched, **kinds):
    """The addresses of buffers that the backend made, once they prove to have these shapes and dtypes."""
    tensors = {name: gpu.made[launched.arguments[name]] for name in kinds}
    assert {name: (*tensor.shape, tensor.dtype) for name, tensor in tensors.items()} == kinds
    return pointers(**tensors)


def partials(gpu, launched, slots, queries, features):
    shapes = {"partial_out": (slots, queries, HEADS, features, F32), "partial_lse": (slots, HEADS, queries, F32)}
    return made(gpu, launched, **shapes)


def assert_runs_plan(launched, chosen, blocks=None):
    tile, variant = chosen.tile, chosen.variant
    assert launched.kernel.entry == tile.entry(variant)
    assert (launched.grid, launched.cluster) == ((blocks or chosen.tiles, 1), chosen.cluster)
    assert (launched.threads, launched.shared_bytes) == (tile.threads, tile.shared_bytes(variant))


def tensor_map(tensor, heads, rows):
    strides = [stride or 16 for stride in reversed(strides_of(tensor).values())]
    return Map(tensor.data_ptr(), [*reversed(tensor.shape)], strides, [64, heads, rows, 1])


@pytest.mark.parametrize("card", [HOPPER, AMPERE])
def test_prefill(gpu, plans, card):
    gpu.index = card
    q, k = spaced(BATCH, 700, HEADS, 192, gap=1), spaced(BATCH, 900, KV_HEADS, 192, gap=2)
    v = spaced(BATCH, 900, KV_HEADS, 128, gap=3)
    slopes, sinks, lengths, left_pad = torch.empty(BATCH, HEADS), torch.empty(HEADS), index(BATCH), index(BATCH)
    options = {"sinks": sinks, "seqused_k": lengths, "leftpad_k": left_pad, "return_lse": True}
    out, lse = attention.flash_attn_func(q, k, v, 0.0, SCALE, False, (300, 7), SOFTCAP, slopes, **options)

    (launched,), (chosen,) = gpu.launches(), plans
    expected = common(gpu, chosen, q, k, v, 700, 900) | {"left": 300, "right": 7, "softcap": SOFTCAP}
    expected |= pointers(out=out, lse=lse, slopes=slopes, sinks=sinks, lengths=lengths, left_pad=left_pad)
    expected |= {"slope_stride": HEADS}
    if card == HOPPER:
        expected |= made(gpu, launched, counter=(1, torch.int32))
        assert not gpu.made[expected["counter"]].any()
        boxes = (q, chosen.pack, chosen.tile.rows // chosen.pack), (k, 1, chosen.tile.keys), (v, 1, chosen.tile.keys)
        assert launched.maps == [tensor_map(*box) for box in boxes]
    assert launched.arguments == expected
    assert_runs_plan(launched, chosen, blocks=gpu.device.sm_count if card == HOPPER else None)
    assert (out.shape, lse.shape) == ((BATCH, 700, HEADS, 128), (BATCH, HEADS, 700))


def test_packed_prefill_with_dropout_and_its_probabilities(gpu, plans):
    q, k, v = spaced(400, HEADS, 64, gap=1), spaced(600, KV_HEADS, 64, gap=2), spaced(600, KV_HEADS, 64, gap=3)
    q_offsets, k_offsets = index(BATCH + 1), index(BATCH + 1)
    out, lse, shown = attention.flash_attn_varlen_func(
        q, k, v, q_offsets, k_offsets, 130, 290, DROPOUT, SCALE, causal=True, return_attn_probs=True
    )

    launches = gpu.launches()
    own = pointers(out=out, lse=lse, probabilities=shown, q_offsets=q_offsets, k_offsets=k_offsets)
    own |= made(gpu, launches[0], seed=(1, torch.int64))
    own |= {"right": 0, "dropout": DROPOUT, "packed_keys": 1, "packed_tiles": 1}
    for launched, chosen, mode in zip(launches, plans, ["kDropout", "kProbabilities"], strict=True):
        assert launched.arguments == common(gpu, chosen, q[None], k[None], v[None], 130, 290) | own
        assert mode in launched.kernel.entry
        assert_runs_plan(launched, chosen)
    assert shown.shape == (BATCH, HEADS, 256, 384) and not shown.any()


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_prompt_is_appended_and_rotated_before_attention(gpu, plans, interleaved):
    q, lengths, table = spaced(BATCH, 200, HEADS, 64, gap=1), index(BATCH), index(BATCH, 13)[:, :9]
    k, v = (spaced(50, 48, KV_HEADS, 64, gap=gap) for gap in (2, 3))
    new_k, new_v = (spaced(BATCH, 170, KV_HEADS, 64, gap=gap) for gap in (4, 5))
    cos, sin = torch.empty(2, 500, 24, dtype=BF16)
    options = {"block_table": table, "softmax_scale": SCALE, "causal": True, "rotary_interleaved": interleaved}
    out, lse = attention.flash_attn_with_kvcache(
        q, k, v, new_k, new_v, cos, sin, lengths, return_softmax_lse=True, **options
    )

    (append, attend), (chosen,) = gpu.launches(), plans
    expected = common(gpu, chosen, q, k, v, 200, 9 * 48) | pointers(out=out, lse=lse, lengths=lengths, table=table)
    expected |= strided(new_k=new_k, new_v=new_v) | {"capacity": 9 * 48, "table_stride": 13, "appended": 170}
    expected |= {"rotary_positions": 500, "rotary_pairs": 24, "interleaved": interleaved, "queries_advance": 1}
    expected |= {"right": 0, "counter": attend.arguments["counter"]}
    rotated = made(gpu, append, rotated_q=(*q.shape, BF16))
    assert append.arguments == rotated | {"attention": expected | pointers(cos=cos, sin=sin)}
    pieces = BATCH * (2 * 170 * KV_HEADS + 200 * HEADS) * 64 // 8
    assert 0 <= append.grid[0] * append.threads - pieces < append.threads  # a thread for every 8 features

    rotated_q = gpu.made[rotated["rotated_q"]]
    assert attend.arguments == expected | strided(q=rotated_q) | {"new_k": None, "new_v": None}
    queries = tensor_map(rotated_q, chosen.pack, chosen.tile.rows // chosen.pack)
    assert attend.maps == [queries, tensor_map(k, 1, 16), tensor_map(v, 1, 16)]


@pytest.mark.parametrize(("capacity", "merged_by"), [(1000, "cluster"), (30_000, "kernel")])
def test_a_decode_step_over_a_quantized_cache(gpu, plans, capacity, merged_by):
    def cache(gap):
        codes = spaced(7, capacity, KV_HEADS, 64, gap=gap, dtype=torch.uint8)
        return QuantizedKV(codes, spaced(7, capacity, KV_HEADS, 4, gap=gap, dtype=F32), bits=4, rotated=True)

    q, new_k, new_v = (spaced(BATCH, 1, heads, 128, gap=gap) for gap, heads in enumerate([HEADS, KV_HEADS, KV_HEADS]))
    k, v, lengths, slots, (cos, sin) = cache(1), cache(2), index(BATCH), index(BATCH), torch.empty(2, 9, 32, dtype=BF16)
    out, lse = attention.flash_attn_with_kvcache(
        q, k, v, new_k, new_v, cos, sin, lengths, slots, softmax_scale=SCALE, return_softmax_lse=True
    )

    (attend, *merges), (chosen,) = gpu.launches(), plans
    expected = common(gpu, chosen, q, k.codes, v.codes, 1, capacity) | {"v_features": 128, "appended": 1}
    expected |= strided(k_scales=k.scales, v_scales=v.scales, new_k=new_k, new_v=new_v)
    expected |= pointers(out=out, lse=lse, lengths=lengths, slots=slots, cos=cos, sin=sin)
    expected |= {"rotary_positions": 9, "rotary_pairs": 32, "interleaved": 1, "rotated": 1}
    assert_runs_plan(attend, chosen)
    if merged_by == "cluster":
        assert attend.arguments == expected and attend.cluster > 1 and not merges
        return
    parts = partials(gpu, attend, chosen.slots, 1, 128) | made(gpu, attend, parts=(BATCH, 2, torch.int32))
    assert attend.arguments == expected | parts
    sizes = {"queries": 1, "heads": HEADS, "features": 128, "count": chosen.slots // BATCH, "slot_stride": 1}
    assert [merge.arguments for merge in merges] == [
        parts | pointers(out=out, lse=lse) | sizes | {"requests": BATCH, "q_offsets": None, "q_inner": 1}
    ]


def test_a_few_queries_over_equally_long_keys_are_split_evenly(gpu, plans):
    q, k = spaced(BATCH, 3, HEADS, 192, gap=1), spaced(BATCH, 4000, KV_HEADS, 192, gap=2)
    v = spaced(BATCH, 4000, KV_HEADS, 128, gap=3)
    out, lse = attention.flash_attn_func(q, k, v, softmax_scale=SCALE, return_lse=True)

    (attend, merge), (chosen,) = gpu.launches(), plans
    buffers = partials(gpu, attend, chosen.slots, 3, 128) | pointers(out=out, lse=lse)
    assert attend.arguments == common(gpu, chosen, q, k, v, 3, 4000) | buffers
    sizes = {"queries": 3, "heads": HEADS, "features": 128, "count": chosen.most_splits, "slot_stride": BATCH}
    assert merge.arguments == buffers | sizes | {"requests": BATCH, "parts": None, "q_offsets": None, "q_inner": 3}
    assert merge.grid == (BATCH * 3 * HEADS, 1)


@pytest.mark.parametrize("longest", [40, 900, 20_000])
@pytest.mark.parametrize("spare_rows", [0, 2])
def test_a_packed_decode_step_has_the_launches_of_a_plain_one_and_its_offsets(gpu, longest, spare_rows):
    q, (k, v) = spaced(BATCH + spare_rows, HEADS, 64, gap=1), spaced(2, 30, 16, KV_HEADS, 64, gap=2)
    q_offsets, lengths, table = index(BATCH + 1), index(BATCH), index(BATCH, -(-longest // 16))
    attention.flash_attn_with_kvcache(q[:BATCH, None], k, v, cache_seqlens=lengths, block_table=table)
    plain = gpu.launches()
    attention.flash_attn_varlen_func(q, k, v, q_offsets, None, 1, longest, block_table=table, seqused_k=lengths)
    packed = gpu.launches()

    def resources(launches):
        return [(one.kernel, one.grid, one.threads, one.shared_bytes, one.cluster) for one in launches]

    assert resources(packed) == resources(plain) and len(packed) == 1 + (longest == 20_000)
    for launched in packed:
        assert (launched.arguments["q_offsets"], launched.arguments["q_inner"]) == (q_offsets.data_ptr(), len(q))
    assert (packed[0].arguments["max_queries"], packed[0].arguments["packed_tiles"]) == (1, 0)
    assert all(merge.arguments["queries"] == 1 for merge in packed[1:])


def test_latent_tokens_with_returned_parts_and_their_merge(gpu, plans):
    q, k = spaced(BATCH, HEADS, 576, gap=1), spaced(80, KV_HEADS, 576, gap=2)
    v, k_offsets, table, counts = k[..., :512], index(BATCH + 1), index(70), index(BATCH)
    options = {"softmax_scale": SCALE, "num_kv_splits": counts, "max_kv_splits": 9, "return_partials": True}
    outputs, lses = attention.decode_attention(q, k, v, k_offsets, table, **options)

    (attend,), (chosen,) = gpu.launches(), plans
    parts = pointers(partial_out=outputs, partial_lse=lses)
    expected = common(gpu, chosen, q[:, None], k[:, None], v[:, None], 1, 70) | parts
    expected |= pointers(k_offsets=k_offsets, table=table, split_counts=counts)
    assert attend.arguments == expected | {"capacity": 70, "packed_keys": 1, "keep_parts": 1}
    assert chosen.variant.values_in_keys and outputs.shape == (9, BATCH, HEADS, 512)
    assert_runs_plan(attend, chosen)

    out, lse = attention.merge_attention_states(outputs, lses)
    (merge,) = gpu.launches()
    sizes = {"queries": 1, "heads": BATCH * HEADS, "features": 512, "count": 9, "slot_stride": 1, "q_inner": 1}
    sizes |= {"requests": 1}
    assert merge.arguments == parts | pointers(out=out, lse=lse) | sizes | {"parts": None, "q_offsets": None}
    assert merge.grid == (BATCH * HEADS, 4)


def test_a_warm_call_plans_nothing_and_takes_its_own_pointers(gpu, plans):
    calls = [torch.empty(3, BATCH, 200, HEADS, 64, dtype=BF16) for _ in range(2)]
    for q, k, v in calls:
        attention.flash_attn_func(q, k, v)
    for launched, tensors in zip(gpu.launches(), calls, strict=True):
        addresses = [tensor.data_ptr() for tensor in tensors]
        assert [launched.arguments[name] for name in "qkv"] == [one.base for one in launched.maps] == addresses
    assert len(plans) == 1


def test_an_uneven_head_runs_on_padded_copies_and_its_append_is_copied_back(gpu, plans, monkeypatch):
    (q, new_k, new_v), (k, v) = (
        [torch.randn(BATCH, length, heads, 36).to(BF16) for heads in counts]
        for length, counts in ((1, (HEADS, KV_HEADS, KV_HEADS)), (40, (KV_HEADS, KV_HEADS)))
    )
    given, lengths = {"q": q, "k": k.clone(), "v": v.clone(), "new_k": new_k, "new_v": new_v}, index(BATCH)

    def attend_and_append(queries, keys, scores, append, *rest):
        keys.k.data[:, 7:8], keys.v.data[:, 7:8] = append.k, append.v  # as the kernel would
        return backend.attend(queries, keys, scores, append, *rest)

    monkeypatch.setattr(attention.cuda, "attend", attend_and_append)
    out = attention.flash_attn_with_kvcache(q, k, v, new_k, new_v, cache_seqlens=lengths)
    given["k"][:, 7:8], given["v"][:, 7:8] = new_k, new_v
    assert torch.equal(k, given["k"]) and torch.equal(v, given["v"])

    (launched,), (chosen,) = gpu.launches(), plans
    padded = {name: gpu.made[launched.arguments[name]] for name in given}
    assert all(torch.equal(padded[name], pad(x, (0, 4))) for name, x in given.items())
    expected = common(gpu, chosen, padded["q"], padded["k"], padded["v"], 1, 40) | strided(**padded)
    expected |= made(gpu, launched, out=(BATCH, 1, HEADS, 40, BF16), lse=(BATCH, HEADS, 1, F32))
    assert launched.arguments == expected | pointers(lengths=lengths) | {"appended": 1, "scale": pytest.approx(1 / 6)}
    assert_runs_plan(launched, chosen)
    assert out.shape == q.shape and out.is_contiguous()


@pytest.mark.parametrize("card", [HOPPER, AMPERE])
@pytest.mark.parametrize("image", [2, 256])
def test_an_image_mask_launches_only_kernels_that_warm_up_lists(gpu, card, image):
    gpu.index, length = card, 300 + image
    visible = torch.ones(length, length, dtype=torch.bool).tril()
    visible[100 : 100 + image, 100 : 100 + image] = True
    q, k, v = (torch.empty(1, heads, length, 64, dtype=BF16) for heads in (HEADS, KV_HEADS, KV_HEADS))
    transformers_attention(None, q, k, v, segment(visible[None]))

    launches, names = gpu.launches(), ("batch", "max_queries", "max_keys", "left", "right", "k", "v", "inner")
    assert [[one.arguments[name] for name in names] for one in launches if "k" in one.arguments] == [
        [1, image, 100 + image, OPEN, OPEN, k.data_ptr(), v.data_ptr(), 1],
        [2, 200, length, OPEN, 0, k.data_ptr(), v.data_ptr(), 1],
    ]
    assert {one.kernel for one in launches} <= set(model_kernels(gpu.device, BF16, HEADS, KV_HEADS, 64))
