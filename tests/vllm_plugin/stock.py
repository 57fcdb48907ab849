"""A rank that runs vLLM's own quantization methods, without our plugin.

vLLM reads the config, chooses each layer's method, and loads and fuses the tensors. Its wheel has no quantized GEMM for
the CPU, so its own dequantizers feed PyTorch's matmul.
"""

import os
import sys
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import torch
import torch.nn.functional as F
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as float_experts
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import (
    WNA16MoEBackend,
    backend_to_kernel_cls,
    convert_to_wna16_moe_kernel_format,
)
from vllm.model_executor.layers.quantization import auto_gptq
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as packed_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w4a4_nvfp4 as nvfp4,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import (
    compressed_tensors_w8a16_fp8 as fp8,
)
from vllm.model_executor.layers.quantization.compressed_tensors.schemes import compressed_tensors_wNa16 as packed
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

from tests.vllm_plugin import worker

join = worker.join


def run_experts(method, layer, x, topk_weights, topk_ids, **options):
    """vLLM's emulation backend has dequantized the stacks by now."""
    gate, up = torch.einsum("th,tkih->tki", x.float(), layer.w13_weight[topk_ids].float()).chunk(2, -1)
    act = F.gelu(gate, approximate="tanh") if "gelu" in layer.activation.value else F.silu(gate)
    results = torch.einsum("tki,tkhi->tkh", act * up, layer.w2_weight[topk_ids].float())
    return (results * topk_weights[..., None]).sum(1).to(x.dtype)


def without_zero_points(**tensors):
    """vLLM takes only symmetric GPTQ. Its Marlin backend ignores qzeros, which its emulation reads as version 2."""
    return convert_to_wna16_moe_kernel_format(**tensors | {"w13_qzeros": None, "w2_qzeros": None})


def fp8_weight(layer):
    """vLLM has transposed the codes for its kernels."""
    return layer.weight.T.float() * layer.weight_scale.reshape(-1, 1)


def nvfp4_weight(layer):
    return dequantize_to_dtype(
        layer.weight, layer.weight_scale, layer.weight_global_scale, torch.float32, swizzle=False
    )


def plain_kernel(weight_of, *args, **options):
    return SimpleNamespace(
        config=SimpleNamespace(),
        input_quant_key=lambda: None,
        process_weights_after_loading=lambda layer: None,
        apply_weights=lambda layer, x, bias: F.linear(x, weight_of(layer).to(x.dtype), bias),
    )


def logits(folder, input_ids, dtype, flags=()):
    """The logits, and the names of the quantization methods that gave them."""
    emulation = WNA16MoEBackend.EMULATION, backend_to_kernel_cls(WNA16MoEBackend.EMULATION)[0]
    with ExitStack() as stack:
        enter = stack.enter_context
        for module in (packed, batch_invariant):
            enter(patch.object(module, "matmul_batch_invariant", torch.matmul))
        for module, method in ((auto_gptq, "AutoGPTQMoEMethod"), (packed_experts, "CompressedTensorsWNA16MoEMethod")):
            enter(patch.object(module, "select_wna16_moe_backend", lambda *args, **options: emulation))
            enter(patch.multiple(getattr(module, method), apply=run_experts, _setup_kernel=lambda *args: None))
        enter(patch.object(float_experts, "select_unquantized_moe_backend", lambda **options: (None, emulation[1])))
        enter(
            patch.multiple(
                float_experts.UnquantizedFusedMoEMethod,
                apply=run_experts,
                process_weights_after_loading=lambda *args: None,
            )
        )
        enter(patch.object(auto_gptq, "check_moe_marlin_supports_layer", lambda *args, **options: True))
        enter(patch.object(auto_gptq, "convert_to_wna16_moe_kernel_format", without_zero_points))
        enter(patch.object(fp8, "init_wfp8_a16_linear_kernel", partial(plain_kernel, fp8_weight)))
        enter(patch.object(nvfp4, "init_nvfp4_linear_kernel", partial(plain_kernel, nvfp4_weight)))
        enter(patch.dict(os.environ, VLLM_BATCH_INVARIANT="1"))  # this makes vLLM dequantize integers itself
        worker.load(folder, flags=flags, dtype=dtype)
        layers = [layer for layer in worker.state.model.modules() if hasattr(layer, "quant_method")]
        return worker.logits(input_ids), {type(layer.quant_method).__name__ for layer in layers}


def has_imported_dqgemm():
    return "dqgemm" in sys.modules
