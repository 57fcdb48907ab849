"""Bad arguments raise, and are named."""

import pytest
import torch

from dqgemm import attention
from dqgemm.attention import QuantizedKV, backend
from dqgemm.attention.call import Append, Keys, Queries, Store


def floats(*shape, **options):
    return torch.zeros(shape, **options)


def ints(*shape):
    return torch.zeros(shape, dtype=torch.int32)


def heads_of(keys, values):
    return {"q": floats(2, 3, 4, keys), "k": floats(2, 5, 2, keys), "v": floats(2, 5, 2, values)}


INT8, INT4 = (QuantizedKV.empty((2, 5, 2, 32), bits) for bits in (8, 4))
WIDE_INT8 = QuantizedKV.empty((2, 5, 2, 512))
NEW = {"k": floats(2, 1, 2, 32), "v": floats(2, 1, 2, 32), "cache_seqlens": 0}
ROTARY = NEW | {"rotary_cos": floats(5, 8), "rotary_sin": floats(5, 8)}
RAGGED = {"cu_seqlens_q": ints(3), "cu_seqlens_k": ints(3), "max_seqlen_q": 3, "max_seqlen_k": 5}
POOL = {"k_buffer": floats(9, 2, 32), "v_buffer": floats(9, 2, 32), "kv_indptr": ints(3), "kv_indices": ints(4)}

VALID = {
    "flash_attn_func": heads_of(32, 32),
    "flash_attn_kvpacked_func": {"q": floats(2, 3, 4, 32), "kv": floats(2, 5, 2, 2, 32)},
    "flash_attn_qkvpacked_func": {"qkv": floats(2, 5, 3, 2, 32)},
    "flash_attn_varlen_func": {"q": floats(6, 4, 32), "k": floats(9, 2, 32), "v": floats(9, 2, 32), **RAGGED},
    "flash_attn_with_kvcache": {
        "q": floats(2, 1, 4, 32),
        "k_cache": floats(2, 5, 2, 32),
        "v_cache": floats(2, 5, 2, 32),
    },
    "decode_attention": {"q": floats(2, 4, 32), **POOL},
    "merge_attention_states": {"outputs": floats(2, 3, 8), "lses": floats(2, 3)},
}
BAD = {
    "flash_attn_func": [
        (TypeError, "q must be a tensor", {"q": [1.0]}),
        (TypeError, "q must be a tensor", {"q": INT8}),
        (ValueError, r"q must have shape \[batch, queries, heads, features\]", {"q": floats(3, 4, 32)}),
        (TypeError, "q must be float16", {"q": floats(2, 3, 4, 32).double()}),
        (TypeError, "k must be torch.float32", {"k": floats(2, 5, 2, 32).half()}),
        (ValueError, "k must have shape", {"k": floats(3, 5, 2, 32)}),
        (ValueError, "k must have shape", {"k": floats(2, 5, 2, 64)}),
        (ValueError, "v must have shape", {"v": floats(2, 6, 2, 32)}),
        (ValueError, "v must be on cpu", {"v": floats(2, 5, 2, 32, device="meta")}),
        (ValueError, "v must be on cpu", {"k": INT8, "v": INT8.to("meta")}),
        (ValueError, "3 heads must be a multiple of k's 2", {"q": floats(2, 3, 3, 32)}),
        *(
            (ValueError, "head size", heads_of(*sizes))
            for sizes in ((0, 0), (20, 24), (513, 513), (520, 520), (64, 32), (576, 512))
        ),
        (TypeError, "same bits", {"k": INT8}),
        (TypeError, "same bits", {"k": INT8, "v": INT4}),
        (TypeError, "both be rotated", {"k": INT4, "v": QuantizedKV.empty(INT4.shape, 4, rotated=True)}),
        (ValueError, "quantized k .* at most 256", heads_of(512, 512) | {"k": WIDE_INT8, "v": WIDE_INT8}),
        (ValueError, "dropout_p .* above 256", heads_of(264, 264) | {"dropout_p": 0.1}),
        (ValueError, "dropout_p", {"k": INT8, "v": INT8, "dropout_p": 0.1}),
        *((ValueError, "dropout_p", {"dropout_p": rate}) for rate in (-0.1, 1, torch.nan)),
        (ValueError, "softmax_scale", {"softmax_scale": torch.inf}),
        (TypeError, "softmax_scale", {"softmax_scale": "0.1"}),
        (ValueError, "softcap", {"softcap": -1.0}),
        *(
            (TypeError, "window_size", {"window_size": size})
            for size in (5, (1, 2, 3), (1.5, 0), torch.tensor(5), torch.ones(2))
        ),
        (ValueError, "alibi_slopes", {"alibi_slopes": floats(2)}),
        (ValueError, "alibi_slopes", {"alibi_slopes": floats(3, 4)}),
        (TypeError, "alibi_slopes", {"alibi_slopes": [1.0] * 4}),
        (ValueError, "sinks", {"sinks": floats(2)}),
        (TypeError, "seqused_k", {"seqused_k": ints(2).long()}),
        (ValueError, "leftpad_k", {"leftpad_k": ints(3)}),
    ],
    "flash_attn_kvpacked_func": [(ValueError, "kv must have shape", {"kv": floats(2, 5, 3, 2, 32)})],
    "flash_attn_qkvpacked_func": [(ValueError, "qkv must have shape", {"qkv": floats(2, 5, 2, 2, 32)})],
    "flash_attn_varlen_func": [
        (TypeError, "cu_seqlens_q must be torch.int32", {"cu_seqlens_q": ints(3).long()}),
        (ValueError, "cu_seqlens_q", {"cu_seqlens_q": ints(0)}),
        (ValueError, "cu_seqlens_k", {"cu_seqlens_k": ints(4)}),
        (TypeError, "cu_seqlens_k", {"cu_seqlens_k": None}),
        (ValueError, "max_seqlen_q", {"max_seqlen_q": -1}),
        (TypeError, "max_seqlen_k", {"max_seqlen_k": None}),
        (ValueError, r"k must have shape \[pages", {"block_table": ints(2, 1)}),
        (ValueError, "block_table", {"k": INT8, "v": INT8, "block_table": ints(3, 1)}),
    ],
    "flash_attn_with_kvcache": [
        (ValueError, "k_cache must have a slot", {"q": floats(3, 1, 4, 32)}),
        (ValueError, "cache_batch_idx cannot", {"cache_batch_idx": ints(2), "block_table": ints(2, 1)}),
        (ValueError, "page size", {"k_cache": INT8[:, :0], "v_cache": INT8[:, :0], "block_table": ints(2, 1)}),
        *((ValueError, "k, v and cache_seqlens", NEW | {missing: None}) for missing in NEW),
        (ValueError, "k must have shape", NEW | {"k": floats(2, 1, 4, 32)}),
        (ValueError, "v must have shape", NEW | {"v": floats(2, 2, 2, 32)}),
        (ValueError, "k has 6 tokens", NEW | {"k": floats(2, 6, 2, 32), "v": floats(2, 6, 2, 32)}),
        (ValueError, "cache_seqlens must be from 0 to 4", NEW | {"cache_seqlens": 5}),
        (ValueError, "cache_seqlens must be on cpu", {"cache_seqlens": ints(2).to("meta")}),
        (TypeError, "cache_seqlens", {"cache_seqlens": [1, 2]}),
        (ValueError, "need new keys", ROTARY | {"k": None, "v": None}),
        (TypeError, "rotary_sin", ROTARY | {"rotary_sin": None}),
        (TypeError, "rotary_cos", ROTARY | {"rotary_cos": floats(5, 8).half()}),
        *((ValueError, "rotary_dim", NEW | {"rotary_cos": floats(5, n), "rotary_sin": floats(5, n)}) for n in (4, 24)),
        (ValueError, "num_splits", {"num_splits": 129}),
    ],
    "decode_attention": [
        (ValueError, "k_buffer must have shape", {"k_buffer": floats(9, 1, 2, 32)}),
        (ValueError, "kv_indptr", {"kv_indptr": ints(2)}),
        (TypeError, "kv_indices", {"kv_indices": floats(4)}),
        (ValueError, "num_kv_splits", {"num_kv_splits": ints(3)}),
        (ValueError, "num_kv_splits", {"num_kv_splits": 5, "max_kv_splits": 4}),
        (ValueError, "num_kv_splits needs max_kv_splits", {"num_kv_splits": ints(2)}),
        (ValueError, "max_kv_splits", {"max_kv_splits": 0}),
        (ValueError, "return_partials needs max_kv_splits", {"return_partials": True}),
    ],
    "merge_attention_states": [
        (ValueError, "outputs must have shape", {"outputs": floats(2)}),
        (TypeError, "outputs", {"outputs": floats(2, 3, 8).double()}),
        (TypeError, "outputs", {"outputs": []}),
        (ValueError, "each of outputs", {"outputs": [floats(3, 8), floats(4, 8)]}),
        (ValueError, "lses must have shape", {"lses": floats(3, 2)}),
        (TypeError, "lses", {"lses": floats(2, 3).half()}),
    ],
}


@pytest.mark.parametrize("name", VALID)
def test_bad_arguments(name):
    function = getattr(attention, name)
    function(**VALID[name])
    for error, message, change in BAD[name]:
        with pytest.raises(error, match=message):
            function(**VALID[name] | change)


@pytest.mark.gpu
def test_float32_is_refused_on_the_gpu():
    with pytest.raises(TypeError, match="q must be float16 or bfloat16"):
        attention.flash_attn_func(*floats(3, 1, 1, 1, 64, device="cuda"))


@pytest.mark.parametrize("odd", [floats(2, 5, 2, 36)[..., 1:33], floats(2, 5, 2, 33)[..., :32], floats(2, 5, 32, 2).mT])
def test_unaligned_tensors_are_copied_unless_they_are_written(odd):
    even = floats(2, 5, 2, 32)
    queries, keys, _ = backend.align(Queries(odd, 5), Keys(Store(even), Store(odd), 5), None)
    _, _, append = backend.align(queries, keys, Append(odd, even))
    assert keys.k.data is even and append.v is even
    assert all(x.stride() == even.stride() and x.data_ptr() % 16 == 0 for x in (queries.q, keys.v.data, append.k))
    with pytest.raises(ValueError, match="v_cache must have a last stride of 1"):
        backend.align(queries, Keys(Store(even), Store(odd), 5), append)
