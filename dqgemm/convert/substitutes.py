"""Quantized layers in place of float ones: what the two have in common, and how to put an empty one into a model."""

from typing import Any

import torch
from torch import nn

from dqgemm.convert.fused_experts import ExpertsForm, can_replace_experts, experts_form, replace_experts
from dqgemm.convert.selection import is_customized
from dqgemm.convert.tables import can_pack
from dqgemm.nn.embedding import QuantEmbedding
from dqgemm.nn.experts import QuantExperts, RoutedExperts
from dqgemm.nn.linear import QuantLinear, linear_class
from dqgemm.nn.packed_module import PackedModule
from dqgemm.nn.tied import tied_to


class Substitute(nn.Module):
    """A module that a quantized checkpoint needs in place of a model's own, and that has no packed weight itself."""

    @classmethod
    def put_in(cls, model: nn.Module, name: str, outline: dict[str, Any]) -> None:
        """Replace the model's own module by one on the meta device."""
        raise NotImplementedError

    def outline(self) -> dict[str, Any]:
        """What `put_in` needs to know."""
        return {}

    def take_out(self, model: nn.Module, name: str) -> None:
        """Put the model's own module back, once the layers around it are float."""
        raise NotImplementedError


def outline(module: Any) -> dict[str, Any]:
    """What a layer computes, but for its values. A float layer and its quantized form have the same outline."""
    if isinstance(module, QuantLinear) or linear_class(module):
        rows, columns = module.weight.shape[:: 1 if isinstance(module, nn.Linear) else -1]
        return {"in_features": columns, "out_features": rows, "bias": module.bias is not None}
    if isinstance(module, nn.Embedding):
        return {"num_embeddings": module.num_embeddings, "embedding_dim": module.embedding_dim}
    if experts := module if isinstance(module, RoutedExperts) else experts_form(module):
        fields = "num_experts", "hidden_size", "intermediate_size", "activation", "weights_on_input"
        return {field: getattr(experts, field) for field in fields} | {"gate": list(experts.gate)}
    return module.outline() if isinstance(module, Substitute) else {}


def put_in(model: nn.Module, name: str, kind: str, wanted: dict[str, Any], table: Any = None) -> None:
    """Make the module with this name one of the class `kind`. A new one is on the meta device, or tied to `table`."""
    source: Any = model.get_submodule(name)
    if kind_of(source) == kind:
        pass
    elif table is not None and can_pack(source) and source.weight.shape == table.weight.shape:
        model.set_submodule(name, tied_to(table, source))
    elif kind == "QuantEmbedding" and isinstance(source, nn.Embedding) and can_pack(source):
        model.set_submodule(name, QuantEmbedding.like(source))
    elif kind == "QuantLinear" and linear_class(source):
        _put_in_linear(model, name)
    elif kind == "QuantExperts" and experts_form(source):
        form = replaceable_form(model, name)
        experts = QuantExperts(*form[:3], bias=form.has_bias, **form.options, device="meta")
        if form.has_bias:
            experts.requires_grad_(source.down_proj_bias.requires_grad)
        replace_experts(model, name, experts)
    elif substitute := next((each for each in Substitute.__subclasses__() if each.__name__ == kind), None):
        substitute.put_in(model, name, wanted)
    else:
        raise ValueError(f"it is a {kind} in the file, which cannot replace the skeleton's {type(source).__name__}")
    layer = model.get_submodule(name).train(source.training)
    for field, own in outline(layer).items():
        if own != wanted.get(field):
            raise ValueError(f"it has {field}={wanted.get(field)} in the file, but {own} in the skeleton")


def kind_of(module: nn.Module) -> str | None:
    """The name of the class of ours that a quantized layer or a substitute derives from."""
    if not isinstance(module, PackedModule | Substitute):
        return None
    return next(base.__name__ for base in type(module).__mro__ if base.__module__.startswith("dqgemm."))


def replaceable_form(model: nn.Module, name: str) -> ExpertsForm:
    source = model.get_submodule(name)
    form = experts_form(source)
    if form is None or is_customized(source) or not can_replace_experts(model, name):
        raise ValueError(f"quantized experts cannot replace the skeleton's {type(source).__name__}")
    return form


def _put_in_linear(model: nn.Module, name: str) -> None:
    source: Any = model.get_submodule(name)
    # Loading a checkpoint quantizes Falcon's layers too: their own forward only adds the bias after rounding.
    if is_customized(source) and type(source).__name__ != "FalconLinear":
        raise ValueError("the skeleton's layer has a forward, hooks or state of its own, which would be lost")
    layer = QuantLinear(**outline(source), device=torch.device("meta"))
    layer.bias = source.bias
    model.set_submodule(name, layer)
