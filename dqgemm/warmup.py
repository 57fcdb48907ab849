"""`dqgemm.warm_up`: finds the kernels that a model's modules can need, and readies them all at once."""

import functools
import itertools
from collections import defaultdict
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from dqgemm.attention.checks import has_kernels
from dqgemm.attention.cuda.variants import model_kernels
from dqgemm.experts.cuda import experts_kernels
from dqgemm.gemm.cuda.variants import dequantize_kernel, layer_kernels
from dqgemm.nn import QuantEmbedding, QuantExperts, QuantLinear
from dqgemm.nn.tied import Tied
from dqgemm.quant.layout import HALF_DTYPES
from dqgemm.runtime import Device, Kernel, device_facts, load_all, wants_multistage

# What transformers' attention modules call the size of a key head, in order of precedence.
HEAD_SIZE_NAMES = ("qk_head_dim", "head_dim", "attention_head_size", "head_size")

_layer_kernels = functools.cache(layer_kernels)  # a model has many layers of few formats


@runtime_checkable
class WarmsItself(Protocol):
    """A Decoder, which knows its own kernels."""

    def _warm_up(self, progress: bool) -> None: ...


def warm_up(model: nn.Module | WarmsItself, *, dtype: torch.dtype | None = None, progress: bool = True) -> None:
    """Compiles and loads every GPU kernel that the model can need, so that no later call of it waits for one.

    It covers quantized layers and attn_implementation="dqgemm", at any batch size and length, on the GPUs where they
    are now. Modules on the CPU need nothing.

    Args:
        dtype: of a module's activations. By default those of its 16-bit parameters and of autocast, or else both.
        progress: show a bar on standard error while kernels are compiled.
    """
    if isinstance(model, WarmsItself):
        return model._warm_up(progress)
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be an nn.Module or a Decoder, but is a {type(model).__name__}")
    if dtype is not None and dtype not in HALF_DTYPES:
        raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, not {dtype!r}")
    dtypes = [dtype] if dtype else _activation_dtypes(model)
    kernels: defaultdict[int, list[Kernel]] = defaultdict(list)
    for module in model.modules():
        if (_is_quantized(module) or _uses_our_attention(module)) and (index := _gpu_of(module)) is not None:
            for each in dtypes:
                kernels[index] += module_kernels(module, each, device_facts(index))
    for index, needed in kernels.items():
        load_all(dict.fromkeys(needed), index, progress)
        if any(map(_uses_our_attention, model.modules())):
            _load_mask_kernels(index)


def module_kernels(module: nn.Module, dtype: torch.dtype, device: Device) -> list[Kernel]:
    """For a quantized layer, or an attention module of transformers' that runs on our kernels. Others have none."""
    if isinstance(module, QuantLinear):
        return _layer_kernels(module.packed.format, dtype, device, (None,), wants_multistage(), module.input_bits)
    if isinstance(module, QuantEmbedding):
        return [dequantize_kernel(module.packed.format.codec, dtype)]
    if isinstance(module, QuantExperts):
        return experts_kernels(module.mixture, dtype, device, wants_multistage())
    return _attention_kernels(module, dtype, device)


def head_sizes(module: nn.Module) -> tuple[int, int]:
    """Of the keys and values of an attention module of transformers', or 0 where it does not tell them."""
    keys = next((size for name in HEAD_SIZE_NAMES if isinstance(size := getattr(module, name, None), int)), 0)
    return keys, getattr(module, "v_head_dim", None) or keys


def _attention_kernels(module: Any, dtype: torch.dtype, device: Device) -> list[Kernel]:
    """A head size that attention refuses has no kernels. The call says why."""
    keys, values = head_sizes(module)
    if not has_kernels(keys, values):
        return []
    group, softcap = getattr(module, "num_key_value_groups", 1), getattr(module, "attn_logit_softcapping", None)
    return model_kernels(device, dtype, group, 1, keys, values, softcap=bool(softcap))


def _load_mask_kernels(index: int) -> None:
    """PyTorch loads a kernel at its first launch, which is slow for those that count and sort a mask's keys."""
    visible = torch.ones(1, 8, dtype=torch.bool, device=index)
    visible.sum(1, dtype=torch.int32)
    visible.byte().argsort(dim=1, stable=True)


def _is_quantized(module: nn.Module) -> bool:
    return isinstance(module, QuantLinear | QuantExperts | QuantEmbedding)


def _uses_our_attention(module: nn.Module) -> bool:
    return getattr(getattr(module, "config", None), "_attn_implementation", None) == "dqgemm"


def _activation_dtypes(model: nn.Module) -> list[torch.dtype]:
    seen = {parameter.dtype for parameter in model.parameters()}
    if torch.is_autocast_enabled("cuda"):
        seen.add(torch.get_autocast_dtype("cuda"))
    return [dtype for dtype in HALF_DTYPES if dtype in seen] or list(HALF_DTYPES)


def _gpu_of(module: nn.Module) -> int | None:
    """Where the module runs. One that accelerate has offloaded has its weights there only during a call."""
    module = module.source if isinstance(module, Tied) else module
    for tensor in itertools.chain(module.buffers(), module.parameters()):
        if tensor.is_cuda:
            return tensor.get_device()
    for part in module.modules():
        place = getattr(getattr(part, "_hf_hook", None), "execution_device", None)
        if place is not None and (device := torch.device(place)).type == "cuda":
            return torch.cuda.current_device() if device.index is None else device.index
    return None
