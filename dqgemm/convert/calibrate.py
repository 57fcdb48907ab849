"""Choosing a model's quantized weights by the inputs that its layers see."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from dqgemm.convert.block_fitting import BlockFitter, Layer
from dqgemm.convert.blocks import record_calls
from dqgemm.convert.fused_experts import is_fused_experts
from dqgemm.convert.model_inputs import is_of_transformers, model_inputs
from dqgemm.convert.progress import progress_bar
from dqgemm.convert.residence import block_of, one_block_at_a_time
from dqgemm.convert.samples import Calibration, calibration_batches, checking_ids
from dqgemm.nn.linear import float_weight
from dqgemm.quant import PackedWeight


def calibrate(
    model: nn.Module,
    schemes: dict[str, dict[str, Any]],
    calibration: Calibration,
    device: torch.device | None,
    progress: bool,
) -> dict[str, list[PackedWeight]]:
    """Packed matrices, on the CPU, for those layers named in `schemes` that the data reaches. The model stays as it is.

    A linear layer has one. Fused experts have every expert's gate and up in turn, and then every expert's down.
    """
    members: defaultdict[nn.Module, list[Layer]] = defaultdict(list)
    for name in schemes:
        block_name = block_of(model, name) or name
        layer = Layer(name, f"{name}.".removeprefix(f"{block_name}."), model.get_submodule(name))
        members[model.get_submodule(block_name)].append(layer)
    modules = {model.get_submodule(name) for name in schemes}

    packed: dict[str, list[PackedWeight]] = {}
    with _evaluating(model), one_block_at_a_time(model, device) as hold:
        batches = calibration_batches(model, calibration, max(map(_columns, modules)), progress)
        inputs = [model_inputs(model, batch, modules, device) for batch in batches]
        reading = progress_bar(inputs, desc="Reading samples", unit="batch", show=progress)
        with _without_caches(model), checking_ids(model):
            calls = record_calls(model, members, reading, device)
        for block in progress_bar(list(calls), desc="Calibrating", unit="block", show=progress):
            hold(block)
            packed |= BlockFitter(block, calls.pop(block), members[block], schemes).fit()
    if missed := [name for name in schemes if name not in packed]:
        listed = ", ".join(missed[:8]) + (f" and {len(missed) - 8} more" if len(missed) > 8 else "")
        warnings.warn(
            f"No calibration data reached these layers, so they are rounded to nearest: {listed}", stacklevel=3
        )
    return packed


def _columns(layer: Any) -> int:
    return max(layer.down_proj.shape[1:]) if is_fused_experts(layer) else float_weight(layer).shape[1]


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout, gradients, autocast and nn.Transformer's fast path.

    Autocast would round the Hessians, and the fast path would give the layers nested tensors.
    """
    modes = {module: module.training for module in model.modules()}
    has_fast_path = torch.backends.mha.get_fastpath_enabled()
    try:
        model.eval()
        torch.backends.mha.set_fastpath_enabled(False)
        with torch.no_grad(), torch._C._DisableAutocast():
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(has_fast_path)
        for module, training in modes.items():
            module.training = training


@contextmanager
def _without_caches(model: nn.Module) -> Iterator[None]:
    """For transformers models inside `model`, which no argument reaches. A cache would grow with each repeated call."""
    configs: list[Any] = [getattr(module, "config", None) for module in model.modules() if is_of_transformers(module)]
    caching = [config for config in configs if getattr(config, "use_cache", None) is True]
    try:
        for config in caching:
            config.use_cache = False
        yield
    finally:
        for config in caching:
            config.use_cache = True
