"""dequantize_model: turn a quantized model back into an ordinary one, in place."""

from collections import defaultdict
from collections.abc import Iterable
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.convert import earlier_states
from dqgemm.convert.fused_experts import ExpertsForm, experts_form
from dqgemm.convert.model import Model
from dqgemm.convert.originals import Originals
from dqgemm.convert.rollback import unchanged_on_error
from dqgemm.convert.substitutes import Substitute, outline
from dqgemm.convert.tables import update_ties
from dqgemm.nn.embedding import QuantEmbedding
from dqgemm.nn.experts import RoutedExperts
from dqgemm.nn.linear import QuantLinear, linear_class
from dqgemm.nn.packed_module import PackedModule
from dqgemm.nn.tied import Tied
from dqgemm.quant.header import METHOD


def dequantize_model(model: Model) -> Model:
    """Replace every quantized layer in `model` by a float one with its dequantized weight, and return `model`.

    A transformers model gets its own classes and layouts back, and is no longer marked as quantized. Each weight takes
    the dtype that the layer's float weight would have now. If this raises, the model is unchanged.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model must be a module, but is a {type(model).__name__}")
    if isinstance(model, PackedModule):
        raise TypeError("a lone layer cannot be replaced in place: its dequantize() gives its weights")
    with unchanged_on_error(model):
        dequantize_layers(model, [name for name, _ in model.named_modules(remove_duplicate=False)])
        for name, module in list(model.named_modules()):
            if isinstance(module, Substitute):
                module.take_out(model, name)
    for module in model.modules():
        _remove_marks(module)
    return model


def dequantize_layers(model: nn.Module, names: Iterable[str]) -> None:
    """Those of the named modules that are quantized. A layer that has several of the names stays shared."""
    places: defaultdict[Any, list[str]] = defaultdict(list)
    for name in _with_tied_ones(model, list(names)):
        is_in_experts = any(isinstance(parent, RoutedExperts) for parent in _parents(model, name))
        if isinstance(layer := model.get_submodule(name), PackedModule | RoutedExperts) and not is_in_experts:
            check_has_values(name, layer)
            places[layer].append(name)
    originals, has_adapter = Originals(model), any("base_layer" in module._modules for module in model.modules())
    weights: dict[nn.Module, Any] = {}  # the float weight that each table has become
    for layer, aliases in sorted(places.items(), key=lambda place: isinstance(place[0], Tied)):
        original = originals.get(aliases[0])
        if original is not None and outline(original) != outline(layer):  # the model was edited after it was built
            original = None
        if isinstance(layer, QuantLinear):
            restored = float_linear(layer, layer.weight.dtype, original)
        elif isinstance(layer, QuantEmbedding) and (original or layer.embed_scale is None):
            restored = _float_embedding(layer, original)
        elif form := original and experts_form(original):
            restored = _float_experts(layer, original, form)
        else:
            raise ValueError(
                f"{aliases[0]} has no float module to go back to, because no transformers model's config describes it. "
                "Its dequantize() gives its weights"
            )
        if isinstance(layer, QuantEmbedding | Tied):
            restored.weight = weights.setdefault(_table_of(layer), restored.weight)
        if has_adapter:  # which trains in place of the model's own weights
            for parameter in set(restored.parameters()) - set(layer.parameters()):
                parameter.requires_grad_(False)
        if hook := getattr(layer, "_hf_hook", None):  # a device_map's, which brings the inputs to the layer
            from accelerate.hooks import add_hook_to_module  # type: ignore[import-untyped]

            add_hook_to_module(restored, hook)
        for name in aliases:
            _put_back(model, name, restored)
    if weights:
        update_ties(model)


def _with_tied_ones(model: nn.Module, names: list[str]) -> list[str]:
    """Layers that share a packed weight turn float together."""
    tables = {_table_of(model.get_submodule(name)) for name in names}
    modules = model.named_modules(remove_duplicate=False)
    return list(dict.fromkeys(names + [name for name, module in modules if _table_of(module) in tables]))


def _table_of(layer: nn.Module) -> nn.Module:
    return layer.source if isinstance(layer, Tied) else layer


def check_has_values(name: str, layer: nn.Module) -> None:
    if any(buffer.is_meta for buffer in layer.buffers()):
        raise ValueError(f"{name} is offloaded or on the meta device, so it has no values: load the model into memory")


def float_linear(layer: QuantLinear, dtype: torch.dtype, original: nn.Module | None = None) -> nn.Module:
    """An nn.Linear, or one like `original`. It shares the layer's bias."""
    linear = _empty_copy(original or nn.Linear(layer.in_features, layer.out_features, device="meta"))
    weight = layer.dequantize().to(dtype)
    linear.weight = nn.Parameter(weight if linear_class(linear) is nn.Linear else weight.T.contiguous())
    linear.bias = layer.bias  # type: ignore[assignment]
    return linear.train(layer.training)


def _float_embedding(layer: QuantEmbedding, original: nn.Module | None) -> nn.Module:
    view, sizes = layer.weight, (layer.num_embeddings, layer.embedding_dim, layer.padding_idx)
    embedding = _empty_copy(original or nn.Embedding(*sizes, device="meta"))
    embedding.weight = nn.Parameter(layer.dequantize().to(view.dtype))
    if layer.rounds_scale:
        embedding._buffers = {"embed_scale": torch.tensor(layer.embed_scale, device=view.device)}
    return embedding.train(layer.training)


def _float_experts(experts: RoutedExperts, original: Any, form: ExpertsForm) -> nn.Module:
    restored = _empty_copy(original)
    dtype, device = experts.dtype_and_device

    def empty(name: str) -> Tensor:
        setattr(restored, name, nn.Parameter(torch.empty(getattr(original, name).shape, dtype=dtype, device=device)))
        return form.by_rows(getattr(restored, name).detach())

    def fill(prefix: str, share: Tensor, gate_first: Tensor) -> None:
        places = form.projections(prefix).values()
        for rows, values in zip(places, gate_first.chunk(len(places)), strict=True):
            share[rows] = values

    weights = [empty(f"{prefix}proj") for prefix in form.prefixes]
    for expert in range(form.num_experts):  # all at once would take twice the result's memory, in float32
        for prefix, stack, matrix in zip(form.prefixes, weights, experts.dequantize_expert(expert), strict=True):
            fill(prefix, stack[expert], matrix)
    for prefix, bias in zip(form.prefixes, (experts.gate_up_bias, experts.down_bias), strict=True):
        if bias is not None:
            fill(prefix, empty(f"{prefix}proj_bias").T, bias.detach().T)
    if "post_expert_norm" in experts._modules:
        restored.post_expert_norm = experts.post_expert_norm
    return restored.train(experts.training)


def _empty_copy(original: nn.Module) -> nn.Module:
    """The skeleton may share one module between places where the model no longer does."""
    module = copy(original)
    module._parameters, module._modules = dict(original._parameters), dict(original._modules)
    return module


def _put_back(model: nn.Module, name: str, restored: nn.Module) -> None:
    parents: list[Any] = _parents(model, name)
    if getattr(model.get_submodule(name), "weights_on_input", False):  # Llama 4's block goes back to its own forward
        del next(parent for parent in reversed(parents) if "base_layer" not in parent._modules).forward
    if "base_layer" in parents[-1]._modules and linear_class(restored) not in (None, nn.Linear):
        parents[-1].fan_in_fan_out = True  # how PEFT's wrapper knows a Conv1D
    model.set_submodule(name, restored)


def _parents(model: nn.Module, name: str) -> list[nn.Module]:
    parts = name.split(".")
    return [model.get_submodule(".".join(parts[:depth])) for depth in range(len(parts))]


def _remove_marks(module: Any) -> None:
    hooks = module._load_state_dict_pre_hooks
    for key, hook in list(hooks.items()):
        if getattr(getattr(hook.hook, "func", None), "__module__", None) == earlier_states.__name__:
            del hooks[key]
    if vars(module).get("quantization_method") == METHOD:
        module.hf_quantizer.remove_quantization_config(module)
        vars(module).pop("_weight_conversions", None)  # so that transformers 5.17 too saves the family's usual layout
    if hasattr(config := vars(module).get("config"), "save_pretrained"):
        mark = getattr(config, "quantization_config", None)
        if mark is None or dict(mark).get("quant_method") == METHOD:
            for attribute in ("quantization_config", "_is_quantized"):
                vars(config).pop(attribute, None)
