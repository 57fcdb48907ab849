"""The kernels that a Decoder can need beside those of its model's quantized layers."""

from typing import Any

from dqgemm.attention.cuda import variants as attention
from dqgemm.decoder.kernels import norm_kernel
from dqgemm.experts.kernels import CHOOSE_EXPERTS, score_kernel
from dqgemm.runtime import Device, Kernel


def model_kernels(device: Device, model: Any, kv_bits: int | None = None) -> list[Kernel]:
    """Every norm, attention and router kernel for any batch and length, the likeliest first.

    The model is one that Decoder accepts, but only its shapes are read, so it may be on the meta device.
    """
    config, layers, dtype = model.config, model.model.layers, model.model.embed_tokens.weight.dtype
    heads, kv_heads, features = config.num_attention_heads, config.num_key_value_heads, layers[0].self_attn.head_dim
    found = [norm_kernel(dtype, config.hidden_size)]
    if hasattr(layers[0].self_attn, "q_norm"):
        found.append(norm_kernel(dtype, features))
    if any(hasattr(layer.mlp, "experts") for layer in layers):
        found += [score_kernel(dtype), CHOOSE_EXPERTS]
    found += attention.model_kernels(device, dtype, heads, kv_heads, features, kv_bits=kv_bits, paged_cache=True)
    return list(dict.fromkeys(found))
