"""Other people's attention. Each function raises if its library is missing."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from bench.peers import load_vllm

FA3_LIBRARY = "vllm_flash_attn/_vllm_fa3_C.abi3.so"
FLASHMLA_LIBRARY = "_flashmla_C.abi3.so"
FA3_DEFAULTS = {
    "is_causal": False,
    "softcap": 0.0,
    "window_size_left": -1,
    "window_size_right": -1,
    "is_rotary_interleaved": True,
    "num_splits": 0,
    "sm_margin": 0,
    "cp_world_size": 1,
    "cp_rank": 0,
}


def sdpa(backend: SDPBackend, q: Tensor, k: Tensor, v: Tensor, causal: bool = False) -> Tensor:
    with sdpa_kernel(backend):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out = F.scaled_dot_product_attention(*heads_first, is_causal=causal, enable_gqa=k.shape[2] != q.shape[2])
    return out.transpose(1, 2)


def fa3(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    load_vllm(FA3_LIBRARY)
    op = torch.ops._vllm_fa3_C.fwd.default
    given = FA3_DEFAULTS | {"q": q, "k": k, "v": v, "softmax_scale": q.shape[-1] ** -0.5} | options
    return op(*(given.get(argument.name) for argument in op._schema.arguments))[0]


def fa3_prefill(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Callable[[], Tensor]:
    """vLLM's build takes only requests laid end to end."""
    batch, length, _, _ = q.shape
    starts = torch.arange(batch + 1, device=q.device, dtype=torch.int32) * length
    bounds = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "max_seqlen_q": length, "max_seqlen_k": length}
    return lambda: fa3(*(x.flatten(0, 1) for x in (q, k, v)), is_causal=causal, num_splits=1, **bounds)


def fa3_decode(q: Tensor, cache: Tensor, lengths: Tensor, table: Tensor) -> Callable[..., Tensor]:
    """The work is scheduled beforehand and not timed, since vLLM does it once for all layers."""
    load_vllm(FA3_LIBRARY)
    (batch, _, heads, features), (_, page, kv_heads, _) = q.shape, cache.shape
    length, starts = table.shape[1] * page, torch.arange(batch + 1, device=q.device, dtype=torch.int32)
    schedule = torch.ops._vllm_fa3_C.get_scheduler_metadata(
        batch, 1, length, heads, kv_heads, features, features, q.dtype, lengths, starts, None, None, None, None, page,
        0, False, -1, -1, False, 0, None, 0,
    )  # fmt: skip
    bounds = {"cu_seqlens_q": starts, "seqused_k": lengths, "max_seqlen_q": 1, "max_seqlen_k": length}
    return lambda k, v, q=q: fa3(q[:, 0], k, v, page_table=table, scheduler_metadata=schedule, **bounds)


def flashmla(q: Tensor, lengths: Tensor, table: Tensor, value_features: int) -> Callable[[Tensor], Tensor]:
    """The first call makes the schedule, and the timed ones reuse it."""
    load_vllm(FLASHMLA_LIBRARY)
    schedule: list[Tensor | None] = [None, None]

    def run(cache: Tensor) -> Tensor:
        out, _, *schedule[:] = torch.ops._flashmla_C.dense_decode_fwd(
            q, cache, value_features, lengths, table, q.shape[-1] ** -0.5, False, *schedule, None
        )
        return out

    return run
