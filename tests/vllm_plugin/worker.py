"""What one rank does. All is vLLM's own code, but for two kernels that its wheel lacks on the CPU."""

import json
import logging
import os
from datetime import timedelta
from functools import cache
from importlib import import_module
from logging.handlers import BufferingHandler
from types import SimpleNamespace
from unittest.mock import Mock, patch

import torch
import vllm.v1.worker.cpu.shm  # noqa: F401  (makes torch.accelerator usable without one)
from pydantic import ValidationError
from torch._dynamo.utils import counters
from vllm.compilation.caching import compute_env_and_config_hashes
from vllm.config import CompilationMode, LoRAConfig, ParallelConfig, VllmConfig, set_current_vllm_config
from vllm.distributed import init_distributed_environment, initialize_model_parallel
from vllm.engine.arg_utils import EngineArgs
from vllm.forward_context import set_forward_context
from vllm.lora.layers.utils import _get_lora_device
from vllm.lora.utils import from_layer
from vllm.model_executor.layers import activation
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import _get_kv_b_proj_input_dtype
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.router import fused_topk_router
from vllm.model_executor.layers.quantization.utils.quant_utils import get_and_maybe_dequant_weights
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.utils.argparse_utils import FlexibleArgumentParser

state = SimpleNamespace(log=BufferingHandler(capacity=1 << 20))


def attend(layer, query, key, value, **options):
    """Causal attention over one sequence, without a cache."""
    q, k, v = (tensor.view(len(tensor), -1, layer.head_size).transpose(0, 1).float() for tensor in (query, key, value))
    k, v = (tensor.repeat_interleave(len(q) // len(k), 0) for tensor in (k, v))
    age = torch.arange(len(query))[:, None] - torch.arange(len(query))
    is_hidden = (age < 0) | (age >= (layer.sliding_window or len(query)))
    scores = (q @ k.mT * layer.impl.scale).masked_fill(is_hidden, -torch.inf)
    sinks = getattr(layer.impl, "sinks", None)
    total = scores.logsumexp(-1, keepdim=True)
    total = total if sinks is None else total.logaddexp(sinks.float()[:, None, None])
    return ((scores - total).exp() @ v).transpose(0, 1).flatten(1).to(query.dtype)


def route(weights, indices, token_indices, logits, renormalize):
    weights, indices = logits.float().softmax(-1).topk(weights.shape[-1])
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, indices.int()


def join(rank, count, store):
    state.count = count
    with set_current_vllm_config(VllmConfig(parallel_config=ParallelConfig(tensor_parallel_size=count))):
        init_distributed_environment(count, rank, store, rank, backend="gloo", timeout=timedelta(seconds=200))
        initialize_model_parallel(count)
    Attention.forward, fused_topk_router.vllm_topk_softmax = attend, route
    # vLLM inspects each architecture in a new process, to leave CUDA unstarted. That takes longer than most tests.
    registry._run_in_subprocess = lambda inspect: inspect()


@cache
def parser():
    return EngineArgs.add_cli_args(FlexibleArgumentParser())


def configure(folder, flags=("--quantization", "dqgemm"), dtype="auto", compiled=False):
    """From the arguments of `vllm serve`. Nothing here imports dqgemm: vLLM must find it by its entry point."""
    torch.compiler.set_stance("default" if compiled else "force_eager")  # vLLM compiles some helpers in any mode
    compilation = {"custom_ops": ["none"], "mode": CompilationMode.VLLM_COMPILE if compiled else CompilationMode.NONE}
    words = ["--model", folder, "--dtype", dtype, "--tensor-parallel-size", state.count, "--max-model-len", 32, *flags]
    words += ["--skip-tokenizer-init", "--compilation-config", json.dumps(compilation)]
    arguments = EngineArgs.from_cli_args(parser().parse_args([str(word) for word in words]))
    try:
        state.config = arguments.create_engine_config()
    except ValidationError as error:  # which cannot be pickled
        raise ValueError(error.errors()[0]["msg"]) from None
    logging.getLogger("vllm").addHandler(state.log)  # making a config resets the handlers
    return state.config.model_config.quantization


def load(folder, **options):
    configure(folder, **options)
    # vLLM refuses experts without a gate on the CPU, for want of kernels of its own.
    platform = Mock(wraps=moe_config.current_platform, is_xpu=lambda: True)
    with set_current_vllm_config(state.config), patch.object(moe_config, "current_platform", platform):
        state.model = get_model(vllm_config=state.config)
    return state.config.model_config.dtype


@torch.inference_mode()
def logits(input_ids):
    """Only rank 0 may get them."""
    results = []
    for ids in input_ids:
        with set_current_vllm_config(state.config), set_forward_context(None, state.config):
            results.append(state.model.compute_logits(state.model(ids.clone(), torch.arange(len(ids)))))
    return None if results[0] is None else torch.cat(results).float()


def graphs_compiled():
    return counters["stats"]["unique_graphs"]


def layers():
    """The tensors of each layer that runs on dqgemm."""
    return {name: layer.state_dict() for name, layer in state.model.named_modules() if hasattr(layer, "dqgemm")}


def pieces(name):
    return [getattr(piece, "packed", None) or piece.weight.data for piece in state.model.get_submodule(name).dqgemm]


def messages():
    return [record.getMessage() for record in state.log.buffer if "dqgemm" in record.name]


def load_again(name, tensor):
    state.model.load_weights([(name, tensor)])


def expert_weights(name):
    """Of the mixture within this module."""
    layers = state.model.get_submodule(name).modules()
    return next(layer for layer in layers if isinstance(layer, RoutedExperts)).dqgemm.dequantize()


def input_bits_of_calls(input_ids):
    """What the CPU's kernels are told in one forward pass."""
    gemm, experts = import_module("dqgemm.gemm.cpu"), import_module("dqgemm.experts.cpu")
    with patch.object(experts, "run", side_effect=lambda x, *_: x) as mixed, patch.object(gemm, "run") as dense:
        dense.side_effect = lambda *args: args[5].zero_()
        logits(input_ids)
    return {call.args[-1] for call in dense.mock_calls}, {call.args[1].input_bits for call in mixed.mock_calls}


def cache_key():
    return compute_env_and_config_hashes(state.config)[1]


def cache_dtype():
    return state.config.cache_config.cache_dtype


def helpers_view(name):
    """What vLLM's code for LoRA and latent attention finds in a layer."""
    layer = state.model.get_submodule(name)
    found = _get_lora_device(layer), _get_kv_b_proj_input_dtype(layer, use_fp8_prefill=True)
    return *found, get_and_maybe_dequant_weights(layer, layer.params_dtype), layer.weight.clone()


@torch.inference_mode()
def with_lora(name, x):
    """A layer's result inside vLLM's LoRA wrapper, whose own kernel is left out."""
    with set_current_vllm_config(state.config):
        wrapper = from_layer(state.model.get_submodule(name), 1, LoRAConfig(lora_dtype=x.dtype), [])
        wrapper.set_mapping(SimpleNamespace(add_lora_linear=lambda output, *args, **options: output))
        with set_forward_context(None, state.config):
            result = wrapper(x)
    return type(wrapper).__name__, result[0] if isinstance(result, tuple) else result


def load_with_mock_gpu(folder, **options):
    """The kernels that loading readies if the layers are on an H100."""
    loaded = set()
    with (
        patch.dict(os.environ, DQGEMM_COMPILE_AHEAD="1"),
        patch.multiple(
            "dqgemm.warmup",
            _gpu_of=lambda module: 0,
            device_facts=lambda index: import_module("dqgemm.runtime").typical_device("sm_90a"),
            load_all=lambda kernels, *rest: loaded.update(kernel.entry for kernel in kernels),
        ),
    ):
        load(folder, **options)
    return loaded


def activations(name, y, limit=None, alpha=None, beta=None):
    """Ours and vLLM's own."""
    options = {"swiglu_limit": limit, "swiglu_alpha": alpha, "swiglu_beta": beta}
    layer = SimpleNamespace(activation=MoEActivation(name), **options)
    ours = import_module("dqgemm.integrations.vllm.activations").activation_of(layer)
    with set_current_vllm_config(VllmConfig(compilation_config={"custom_ops": ["none"]})):
        if name == "swiglustep":
            theirs = activation.SwigluStepAndMul(limit)
        else:
            theirs = activation.SiluAndMulWithClamp(limit, alpha or 1.0, beta or 0.0)
    return import_module("dqgemm.gemm.activations").activate(y, *ours), theirs.forward_native(y)
