"""attn_implementation="dqgemm": transformers' attention on our kernels."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from dqgemm.attention import flash_attn_varlen_func, flash_attn_with_kvcache
from dqgemm.attention.operators import forward_only
from dqgemm.attention.padding import HEAD_STEP, padded_heads
from dqgemm.gemm.autocast import autocast
from dqgemm.integrations.transformers.attention_errors import ADVICE, unsupported
from dqgemm.integrations.transformers.attention_guard import guard_models
from dqgemm.integrations.transformers.attention_mask import Mask, make_mask, window_of
from dqgemm.integrations.transformers.attention_segments import SegmentedMask, Segments, read_mask
from dqgemm.integrations.transformers.attention_support import BIAS, NAME, SPARSE, head_obstacle

UNSUPPORTED = {
    "position_bias": BIAS,
    "indices": SPARSE,
    "block_indices": SPARSE,
    "cu_seq_lens_q": "packed sequences or continuous batching",
}


def register() -> None:
    """Make attn_implementation="dqgemm" known to transformers."""
    AttentionInterface.register(NAME, attention)
    AttentionMaskInterface.register(NAME, make_mask)
    guard_models()


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Mask | SegmentedMask | Tensor | None,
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
            raise unsupported(f"{feature} ({name})")
    if dropout:
        raise ValueError(f"dqgemm attention is for inference, but dropout is {dropout}: call model.eval(). {ADVICE}")
    if obstacle := head_obstacle(key.shape[3], value.shape[3]):
        raise unsupported(obstacle)
    if torch._C._is_any_autocast_enabled():
        query, key, value = autocast(query), autocast(key), autocast(value)

    scores: dict[str, Any] = {"softmax_scale": scaling, "softcap": softcap or 0.0}
    scores["sinks"] = sinks if s_aux is None else s_aux
    if isinstance(attention_mask, Tensor):
        with torch.no_grad():
            out = _attend_under_tensor(query, key, value, attention_mask, **scores)
        sources = [x for x in (query, key, value, scores["sinks"]) if x is not None and x.requires_grad]
        return forward_only(out, sources) if sources and torch.is_grad_enabled() else out, None
    mask = _layers_own_mask(module, options) if attention_mask is None else attention_mask
    return _attend(query, key, value, mask.to(query.device), scores), None


@torch.library.custom_op("dqgemm::attention_under_mask", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _attend_under_tensor(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor,
    softmax_scale: float | None,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    """An operator, so that a compiled graph reads the mask when it runs."""
    segments = read_mask(mask, query.shape[0], query.shape[2], key.shape[2]).to(query.device)
    return _attend(query, key, value, segments, {"softmax_scale": softmax_scale, "softcap": softcap, "sinks": sinks})


@_attend_under_tensor.register_fake
def _blank_output(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return query.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])


def _attend(query: Tensor, key: Tensor, value: Tensor, mask: Mask | SegmentedMask, scores: dict[str, Any]) -> Tensor:
    if (features := query.shape[3]) % HEAD_STEP:
        # Token pages overlap, so padding them later would copy the keys and values once for each head.
        if scores["softmax_scale"] is None:
            scores = scores | {"softmax_scale": features**-0.5}
        out = _attend(padded_heads(query), padded_heads(key), padded_heads(value), mask, scores)
        return out[..., :features].contiguous()
    if isinstance(mask, SegmentedMask):
        return _attend_in_segments(query, key, value, mask, scores)
    return _attend_in_band(query, key, value, mask, scores)


def _attend_in_band(query: Tensor, key: Tensor, value: Tensor, mask: Mask, scores: dict[str, Any]) -> Tensor:
    q, k, v, table = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), None
    if mask.key_order is not None:
        k, v, table = _token_pages(key), _token_pages(value), _token_table(mask, key)
    if mask.query_order is not None:
        q = q.take_along_dim(mask.query_order, dim=1)
    keys: dict[str, Any] = {"cache_seqlens": mask.lengths, "cache_leftpad": mask.left_pad, "block_table": table}
    out: Tensor = flash_attn_with_kvcache(q, k, v, window_size=mask.window, **keys, **scores)
    if mask.query_order is not None:
        out = torch.empty_like(out).scatter(1, mask.query_order.expand_as(out), out)
    return out


def _attend_in_segments(
    query: Tensor, key: Tensor, value: Tensor, mask: SegmentedMask, scores: dict[str, Any]
) -> Tensor:
    """Segments share keys, as an image does with the text before it, so each reads its own through a table."""
    batch, heads, length, _ = query.shape
    q, k, v = query.transpose(1, 2).flatten(0, 1), _token_pages(key), _token_pages(value)
    out = q.new_zeros(batch * length, heads, value.shape[3])
    for call in mask.calls:
        table = _token_table(call, key)
        out[call.rows] = flash_attn_varlen_func(
            q[call.rows],
            k,
            v,
            cu_seqlens_q=call.offsets,
            cu_seqlens_k=None,
            max_seqlen_q=call.most_queries,
            max_seqlen_k=table.shape[1],
            window_size=call.window,
            block_table=table,
            seqused_k=call.lengths,
            **scores,
        )
    return out.unflatten(0, (batch, length))


def _layers_own_mask(module: nn.Module, options: dict[str, Any]) -> Mask:
    """For a model that builds no mask, as a vision encoder does not."""
    causal = options.get("is_causal")
    causal = _is_causal(module) if causal is None else causal
    size = options.get("sliding_window")
    if isinstance(size, (tuple, list)):  # the keys to the left and right, as FlashAttention takes them
        left, right = size
        return Mask((left, 0 if causal else right))
    return Mask(window_of(causal, size if causal or size is None else size - 1))


def _is_causal(module: nn.Module) -> bool:
    """Eager attention ignores a layer's flag, so some of transformers' own layers lack it or have it wrong."""
    layer = type(module)
    if layer.__name__ == "BridgeTowerSelfAttention":  # flagged as causal even over an image
        return False
    return getattr(module, "is_causal", not layer.__module__.startswith("transformers."))


def _token_pages(states: Tensor) -> Tensor:
    """A view of [batch, heads, length, features] as pages of one token: [b, :, p] is page b * heads * length + p."""
    batch, heads, length, features = states.shape
    pages = ((batch - 1) * heads + 1) * length
    return states.contiguous().as_strided((pages, 1, heads, features), (features, features, length * features, 1))


def _token_table(listed: Mask | Segments, key: Tensor) -> Tensor:
    assert listed.key_order is not None and listed.key_starts is not None
    return torch.add(listed.key_order, listed.key_starts, alpha=key.shape[1])
