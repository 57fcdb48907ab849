"""Choosing a model's quantized weights by the inputs that its layers see."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert.blocks import Call, block_of, record_calls
from dqgemm.convert.progress import progress_bar
from dqgemm.convert.samples import Calibration, calibration_batches
from dqgemm.nn.linear import float_weight
from dqgemm.quant import PackedWeight, dequantize, prepack, to_device
from dqgemm.quant.feedback import quantize_with_feedback


def check_can_calibrate(weight_type: str) -> None:
    if weight_type != "int":
        raise ValueError(f"calibration fits only integer weights: omit it to round to the nearest {weight_type} values")


def calibrate(
    model: nn.Module,
    schemes: dict[str, dict[str, Any]],
    calibration: Calibration,
    progress: bool,
) -> dict[str, PackedWeight]:
    """Packed weights, on the CPU, for those of the named layers that the data reaches. The model stays as it is.

    Each block is fitted to the output of the quantized blocks before it.
    """
    members: defaultdict[nn.Module, dict[str, str]] = defaultdict(dict)  # layers' names, in the model and in the block
    names = list(schemes)
    for name in names:
        block_name = block_of(model, name)
        members[model.get_submodule(block_name)][name] = f"{name}.weight".removeprefix(f"{block_name}.")
    layers = {name: model.get_submodule(name) for name in names}
    columns = max((float_weight(layer).shape[1] for layer in layers.values()), default=1)

    packed = {}
    with _evaluating(model):
        batches = calibration_batches(model, calibration, columns, progress)
        calls = record_calls(model, members, progress_bar(batches, desc="Reading text", unit="batch", show=progress))
        for block in progress_bar(list(calls), desc="Calibrating", unit="block", show=progress):
            weights = {}
            for name, hessian, tokens in _hessians(
                block, calls[block], {name: layers[name] for name in members[block]}
            ):
                weight = float_weight(layers[name])
                bits, group_size, symmetric, _ = schemes[name].values()
                try:
                    quantized = quantize_with_feedback(weight, hessian, tokens, bits, group_size, symmetric)
                except ValueError as error:
                    raise ValueError(f"cannot calibrate {name}: {error}; the model was not changed") from error
                packed[name] = to_device(prepack(quantized), torch.device("cpu"))
                values = dequantize(quantized).to(weight.dtype)
                weights[members[block][name]] = values if isinstance(layers[name], nn.Linear) else values.T
            for call in calls.pop(block):
                if call.follower:
                    call.run(block, weights)
                call.args.clear()
    if missed := [name for name in names if name not in packed]:
        listed = ", ".join(missed[:8]) + (f" and {len(missed) - 8} more" if len(missed) > 8 else "")
        warnings.warn(
            f"No calibration data reached these layers, so they are rounded to nearest: {listed}", stacklevel=3
        )
    return packed


@contextmanager
def _evaluating(model: nn.Module) -> Iterator[None]:
    """Turn off dropout, gradients and autocast. Autocast would round the Hessians."""
    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        with torch.no_grad(), torch._C._DisableAutocast():
            yield
    finally:
        for module, training in modes.items():
            module.training = training


def _hessians(block: nn.Module, calls: list[Call], layers: dict[str, nn.Module]) -> list[tuple[str, Tensor, int]]:
    """For each layer that gets inputs X: its name, X^T X, and the number of tokens."""
    hessians: dict[str, Tensor] = {}
    tokens: Counter[str] = Counter()
    last: list[Tensor] = []  # an input and its product: q, k and v share theirs, and so do gate and up

    def observer(name: str) -> Callable[..., None]:
        def observe(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            (x,) = (*args, *kwargs.values())
            rows = x.reshape(-1, x.shape[-1]).float()
            if not last or x is not last[0]:
                last[:] = x, rows.T @ rows
            hessians[name] = hessians[name].add_(last[1]) if name in hessians else last[1].clone()
            tokens[name] += len(rows)

        return observe

    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(observer(name), with_kwargs=True))
        for call in calls:
            call.run(block, {})
    return [(name, hessian, tokens[name]) for name, hessian in hessians.items() if tokens[name]]
