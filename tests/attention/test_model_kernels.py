"""model_kernels lists exactly the kernels that a layer's calls can ask for."""

import itertools

import pytest
import torch

from dqgemm.attention import QuantizedKV
from dqgemm.attention.call import Keys, Queries, Scores, Splits, Store
from dqgemm.attention.cuda import backend, launch
from dqgemm.attention.cuda.signature import NewRows, signature_of
from dqgemm.attention.cuda.variants import model_kernels
from dqgemm.runtime import typical_device

DTYPE, PAGE_SIZE = torch.bfloat16, 64
LAYERS = {  # heads, KV heads, key features, value features, options
    "llama": (32, 8, 128, 128, {}),
    "gpt-oss": (64, 8, 64, 64, {}),
    "gemma-2": (8, 4, 256, 256, {"softcap": True}),
    "deepseek": (16, 16, 192, 128, {}),
    "phi-2": (32, 32, 80, 80, {}),
    "gemma-4": (16, 2, 512, 512, {}),
    "latent": (16, 1, 576, 512, {}),
    "qwen3 in a Decoder": (16, 8, 128, 128, {"paged_cache": True}),
    "int8 cache": (9, 3, 64, 64, {"paged_cache": True, "kv_bits": 8}),
    "int4 cache, heads in pairs": (16, 8, 128, 128, {"paged_cache": True, "kv_bits": 4}),
    "int4 cache": (64, 4, 128, 128, {"paged_cache": True, "kv_bits": 4}),
}


def meta(*shape, dtype=DTYPE):
    return torch.empty(shape, dtype=dtype, device="meta")


def store(shape, bits):
    if not bits:
        return Store(meta(*shape))
    cache = QuantizedKV.empty(shape, bits, "meta")
    return Store(cache.codes, cache.scales, bits)


def ways_to_give_keys(batch, queries, length, kv_heads, features, paged_cache=False, kv_bits=None, softcap=False):
    def stores(*shape):
        return [store((*shape, kv_heads, own), kv_bits) for own in features]

    lengths = meta(batch, dtype=torch.int32)
    if paged_cache:
        pages = -(-length // PAGE_SIZE)
        yield Keys(*stores(batch * pages, PAGE_SIZE), pages * PAGE_SIZE, lengths, queries, table=meta(batch, pages))
        return
    yield Keys(*stores(batch, length), length)
    yield Keys(*stores(batch, length), length, lengths, left_pad=lengths)
    yield Keys(*stores(batch * length, 1), length, lengths, table=meta(batch, length))
    yield Keys(*(Store(one.data.expand(batch, -1, -1, -1)) for one in stores(1, length)), length)
    if features[0] == 576:
        keys, _ = stores(batch, length)
        yield Keys(keys, Store(keys.data[..., :512]), length)


@pytest.mark.parametrize(
    ("arch", "family"), [("sm_90a", "auto"), ("sm_90a", "multistage"), ("sm_80", "auto"), ("sm_120", "auto")]
)
@pytest.mark.parametrize("layer", LAYERS)
def test_calls_ask_for_exactly_the_listed_kernels(layer, arch, family, monkeypatch):
    (heads, kv_heads, *features, options), device, asked = LAYERS[layer], typical_device(arch), set()
    monkeypatch.setenv("DQGEMM_KERNELS", family)
    monkeypatch.setattr(launch, "bind_kernel", lambda kernel, *_: asked.add(kernel))
    for module in (backend, launch):
        monkeypatch.setattr(module, "device_facts", lambda index: device)

    sizes = itertools.product([1, 3, 600], [1, 3, 12, 100, 9000], [0, 700, 40_000], [-1, 127])
    for batch, queries, cached, left in sizes:
        q, scores = meta(batch, queries, heads, features[0]), Scores(1.0, left, 0, 30.0 * options.get("softcap", 0))
        for keys in ways_to_give_keys(batch, queries, cached + queries, kv_heads, features, **options):
            signature = signature_of(Queries(q, queries), keys, scores, Splits())
            backend._prepare.__wrapped__(signature, NewRows() if keys.appended else None, False, 0)
    listed = model_kernels(device, DTYPE, heads, kv_heads, *features, **options)
    assert asked == set(listed) and len(listed) == len(asked)
