"""attn_implementation="dqgemm": transformers' attention on our kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from dqgemm.attention import flash_attn_with_kvcache
from dqgemm.gemm.autocast import autocast
from dqgemm.integrations.transformers.attention_mask import ADVICE, Mask, make_mask, window_of

NAME = "dqgemm"
UNSUPPORTED = {
    "position_bias": "a bias on the scores",
    "indices": "sparse attention",
    "block_indices": "sparse attention",
    "cu_seq_lens_q": "packed sequences or continuous batching",
}


def register() -> None:
    """Make attn_implementation="dqgemm" known to transformers."""
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    *,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, length, features], and returns [batch, length, heads, features]."""
    for name, feature in UNSUPPORTED.items():
        if options.get(name) is not None:
            raise ValueError(f"dqgemm attention does not support {feature} ({name}). {ADVICE}")
    if dropout:
        raise ValueError(f"dqgemm attention is for inference, but dropout is {dropout}: call model.eval(). {ADVICE}")
    mask = _mask_for(module, attention_mask, options).to(query.device)
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)

    q, k, v, table = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None
    if mask.key_order is not None:
        k, v, table = _token_pages(key), _token_pages(value), mask.token_table(heads=key.shape[1])
    if mask.query_order is not None:
        q = q.take_along_dim(mask.query_order, dim=1)
    out: Any = flash_attn_with_kvcache(
        q,
        k,
        v,
        cache_seqlens=mask.lengths,
        cache_leftpad=mask.left_pad,
        block_table=table,
        softmax_scale=scaling,
        window_size=mask.window,
        softcap=softcap or 0.0,
        sinks=sinks if s_aux is None else s_aux,
    )
    if mask.query_order is not None:
        out = torch.empty_like(out).scatter(1, mask.query_order.expand_as(out), out)
    return out, None


def _mask_for(module: nn.Module, mask: Mask | Tensor | None, options: dict[str, Any]) -> Mask:
    if isinstance(mask, Mask):
        return mask
    if mask is not None:
        raise ValueError(
            f"dqgemm attention cannot apply a ready-made mask of shape {list(mask.shape)}: give the model a "
            f"[batch, length] padding mask. {ADVICE}"
        )
    # The model builds no mask, as a vision encoder does not.
    causal = options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    size = options.get("sliding_window")
    if isinstance(size, (tuple, list)):  # the keys to the left and right, as FlashAttention takes them
        left, right = size
        return Mask((left, 0 if causal else right))
    return Mask(window_of(causal, size if causal or size is None else size - 1))


def _token_pages(states: Tensor) -> Tensor:
    """A view of [batch, heads, length, features] as pages of one token: [b, :, p] is page b * heads * length + p."""
    batch, heads, length, features = states.shape
    pages = ((batch - 1) * heads + 1) * length
    return states.contiguous().as_strided((pages, 1, heads, features), (features, features, length * features, 1))
