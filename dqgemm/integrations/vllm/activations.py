"""vLLM's activations of experts, in our terms."""

import math
from typing import Any

from dqgemm.gemm.activations import PLAIN_GATE, Gate

_PLAIN = {
    **{"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"},
    **{f"{name}_no_mul": name for name in ("silu", "gelu", "gelu_tanh", "relu2")},
}
# vLLM's defaults.
_LIMIT, _GPT_OSS_SLOPE = 7.0, 1.702


def activation_of(layer: Any) -> tuple[str, Gate]:
    name, limit, slope, offset = layer.activation.value, layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta
    if name == "swigluoai":
        limit, slope, offset = limit or _LIMIT, slope or _GPT_OSS_SLOPE, 1.0 if offset is None else offset
    if name in ("swigluoai", "swigluoai_uninterleave"):
        return "swiglu", Gate(limit, math.inf, limit, up_offset=offset or 0.0, slope=slope or 1.0)
    if slope in (None, 1) and not offset:
        if name == "swiglustep":
            return "swiglu", Gate(output_limit=limit or _LIMIT, up_limit=limit or _LIMIT)
        if name == "silu" and limit:
            return "swiglu", Gate(input_limit=limit, up_limit=limit)
        if name in _PLAIN and not limit:
            return _PLAIN[name], PLAIN_GATE
    options = f" with limit {limit}, alpha {slope} and beta {offset}" if name in _PLAIN else ""
    raise ValueError(f"dqgemm does not support the experts' activation {name}{options}")


def is_interleaved(layer: Any) -> bool:
    """Whether gate and up rows alternate in its checkpoint, as gpt-oss's do."""
    return bool(layer.activation.value == "swigluoai")
