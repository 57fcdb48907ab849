"""The steps that take a checkpoint into a model, one layer at a time. Loading and prepacking both run them."""

import re
import warnings
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.checkpoints import Checkpoint, CheckpointError, Plain, Quantized, blame
from dqgemm.checkpoints.awq import AwqReader
from dqgemm.checkpoints.errors import MissingWeights
from dqgemm.checkpoints.reader import ForeignReader
from dqgemm.convert.float_share import report_float_share
from dqgemm.convert.fused_experts import can_replace_experts, experts_form, is_fused_experts
from dqgemm.convert.selection import (
    CUSTOMIZED,
    TIED,
    accept_packed_routers,
    check_layer_bits_match,
    choose_layers,
    is_customized,
)
from dqgemm.integrations.modules import ScaledActivation
from dqgemm.integrations.transformers.experts import plan_experts
from dqgemm.integrations.transformers.names import by_model_name
from dqgemm.integrations.transformers.steps import (
    Recipe,
    Step,
    check_given_options,
    check_plain,
    placeholder_options,
    stored_state,
)
from dqgemm.integrations.transformers.tables import plan_tables
from dqgemm.nn import QuantLinear
from dqgemm.nn.linear import float_weight, linear_class
from dqgemm.nn.packed_module import PackedModule
from dqgemm.quant import PackedWeight, dequantize

# Parts that a base model has or lacks depending on its head: BERT has no pooler under its masked-LM head.
_ONLY_UNDER_SOME_HEADS = r"(^|\.)(pooler\.|mask_token$)"


class LoadingPlan:
    """Checks every name and shape in `checkpoint` against `model`, and swaps quantized layers into the model.

    The model is on the meta device and stays there. `new_head` says that the checkpoint was saved with another head, so
    the weights that only this head needs may be missing.
    """

    def __init__(
        self, model: Any, checkpoint: Checkpoint, conversions: Sequence[Any], recipe: Recipe, new_head: bool = False
    ) -> None:
        self.steps: list[Step] = []
        self.input_bits = recipe.input_bits or checkpoint.input_bits
        self._model, self._reader, self._recipe = model, checkpoint.reader, recipe
        self._weights = by_model_name(checkpoint, model, conversions)  # each is removed when it gets its step
        _keep_in_float32(model)
        _simplify_linears(model)
        if checkpoint.is_quantized:
            self._chosen, reasons = set[str](), _reasons_in_a_quantized_checkpoint(model)
        else:
            self._chosen, reasons = _layers_to_quantize(model, recipe)
        try:
            bits = recipe.given.get("embedding_bits") if checkpoint.is_quantized else recipe.embedding_bits
            self.steps += (tables := plan_tables(model, self._weights, recipe, bits))
            for name, module in list(model.named_modules()):
                if (form := experts_form(module)) and can_replace_experts(model, name):
                    self.steps += plan_experts(model, name, form, self._weights, recipe, name in self._chosen)
            for name, module in list(model.named_modules()):
                if linear_class(module):
                    self._add_linear(name, module)
                elif f"{name}.scales" in self._weights:
                    self._scale_activation(name, module)
            self._add_tensors(new_head)
        except MissingWeights as error:
            raise CheckpointError(f"{checkpoint.folder}: {error}") from None
        self._check_leftovers()
        accept_packed_routers(model)
        if checkpoint.is_quantized:
            with blame(checkpoint.folder):
                check_given_options(recipe.given, self.steps[len(tables) :])
        for module in model.modules():
            if isinstance(module, PackedModule):
                module.input_bits = self.input_bits
        self.unused = [key for weight in self._weights.values() for key in weight.keys]
        packed = {step.name for step in self.steps if step.scheme}  # a float bias must not make them count as float
        report_float_share(model, {name: reason for name, reason in reasons.items() if name not in packed})

    def _add_linear(self, name: str, module: Any) -> None:
        key, (rows, columns) = f"{name}.weight", float_weight(module).shape
        weight = self._weights.get(key)
        if isinstance(weight, Quantized) and not is_customized(module) and self._untie(key):
            scheme, pack = weight.scheme((rows, columns)), partial(weight.load, (rows, columns))
        elif isinstance(weight, Plain) and name in self._chosen:
            check_plain(weight, module.weight.shape)
            scheme, pack = self._recipe.scheme_of(name), partial(_quantized, self._recipe, name, module, weight)
        else:
            return
        with blame(weight.where):
            layer = QuantLinear(columns, rows, bias=False, **placeholder_options(scheme, module.weight.dtype))
        layer.bias = module.bias
        self._model.set_submodule(name, layer)
        keys = self._weights.pop(key).keys
        self.steps.append(Step(name, keys, lambda device: stored_state(f"{name}.", pack(device)), scheme))

    def _untie(self, key: str) -> bool:
        """Stop a quantized output layer from sharing the embedding. Returns False if others are tied to `key`."""
        if self._model.all_tied_weights_keys.pop(key, None):
            self._model.config.tie_word_embeddings = False
        return key not in self._model.all_tied_weights_keys.values()

    def _scale_activation(self, name: str, module: nn.Module) -> None:
        scales = self._weights[f"{name}.scales"]
        if isinstance(scales, Plain) and not module.state_dict():
            self._model.set_submodule(name, ScaledActivation(module, scales.like.numel(), self._model.dtype))

    def _add_tensors(self, new_head: bool) -> None:
        """Add a step for every tensor that is not part of a packed weight."""
        model, packed = self._model, {step.name for step in self.steps}
        slots = {
            name: tensor
            for name, tensor in model.state_dict().items()
            if name.endswith("bias") or name.rpartition(".")[0] not in packed
        }
        present = slots.keys() & self._weights.keys()
        present |= {source for target, source in model.all_tied_weights_keys.items() if target in present}
        present |= {target for target, source in model.all_tied_weights_keys.items() if source in present}
        optional = list(model._keys_to_ignore_on_load_missing or ())
        if new_head:
            optional.append(_ONLY_UNDER_SOME_HEADS)
        if new_head and model.base_model is not model:
            optional.append(rf"^(?!{model.base_model_prefix}\.)")
        if missing := [name for name in slots if name not in present and not any(re.search(p, name) for p in optional)]:
            raise MissingWeights(missing)

        for name, slot in slots.items():
            if weight := self._weights.pop(name, None):
                self.steps.append(_tensor_step(name, weight, slot))

    def _check_leftovers(self) -> None:
        """Ignoring another tool's tensor that belongs to a quantized layer would change that layer's result."""
        steps = {key.rpartition(".")[0]: step for step in self.steps if step.scheme for key in step.keys}
        for name, weight in list(self._weights.items()):
            step = steps.get(weight.keys[0].rpartition(".")[0])
            if step and isinstance(weight, Plain) and name.endswith(".bias"):
                if weight.load().float().any():
                    raise CheckpointError(f"{weight.where}: by the config, this layer has no bias")
                step.keys.extend(self._weights.pop(name).keys)  # AutoGPTQ wrote zeros for a layer without a bias
            elif (step and isinstance(self._reader, ForeignReader)) or (
                name.endswith(".scales") and isinstance(self._reader, AwqReader)
            ):
                raise CheckpointError(f"{weight.where}: dqgemm does not know how to apply this tensor")


def _keep_in_float32(model: Any) -> None:
    """Give the few parameters that overflow in 16 bits the dtype that transformers would load them in."""
    for pattern, dtype in model._get_dtype_plan(model.dtype).items():
        for name, tensor in model.state_dict(keep_vars=True).items():
            if tensor.is_floating_point() and re.search(pattern.replace("*", ".*"), name):
                tensor.data = tensor.data.to(dtype)


def _simplify_linears(model: nn.Module) -> None:
    """Treat Falcon's layers as plain ones: their own forward only adds the bias after rounding."""
    for module in model.modules():
        if type(module).__name__ == "FalconLinear":
            module.__class__ = nn.Linear


def _layers_to_quantize(model: Any, recipe: Recipe) -> tuple[set[str], dict[str, str]]:
    """The layers that `quantize_model` would choose, and its reasons for leaving the others.

    No weight is tied before loading, so names tell which will be.
    """
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    layers, reasons = choose_layers(model, recipe.skip)
    reasons |= {name: TIED for name, *aliases in layers if aliases or f"{name}.weight" in tied}
    chosen = [name for name, *_ in layers if name not in reasons]
    check_layer_bits_match(recipe.layer_bits, chosen)
    return set(chosen), reasons


def _reasons_in_a_quantized_checkpoint(model: nn.Module) -> dict[str, str]:
    return {
        name: CUSTOMIZED if is_customized(module) else "layers that the checkpoint stores in float"
        for name, module in model.named_modules()
        if linear_class(module) or is_fused_experts(module)
    }


def _quantized(recipe: Recipe, name: str, module: nn.Module, weight: Plain, device: torch.device) -> PackedWeight:
    matrix = weight.load().to(device)
    return recipe.pack(name, weight, matrix if isinstance(module, nn.Linear) else matrix.T)


def _tensor_step(name: str, weight: Plain | Quantized, slot: Tensor) -> Step:
    if isinstance(weight, Plain):
        check_plain(weight, slot.shape, slot.is_floating_point())
        return Step(name, weight.keys, lambda _: {name: weight.load()})
    if slot.dim() != 2:
        raise CheckpointError(f"{weight.where}: it is quantized, but the model's {name} is not a matrix")
    shape = (slot.shape[0], slot.shape[1])
    weight.scheme(shape)
    warnings.warn(f"{name} is dequantized, because it is not the weight of a plain linear layer", stacklevel=1)
    return Step(name, weight.keys, lambda device: {name: dequantize(weight.load(shape, device)).to(slot.dtype)})
