"""A model's vocabulary tables: its token embeddings and output layers, which `embedding_bits` quantizes."""

import warnings
from collections import defaultdict
from contextlib import suppress
from typing import Any

from torch import nn

from dqgemm.convert.originals import unwrapped
from dqgemm.convert.selection import is_customized, place_of
from dqgemm.nn.embedding import GROUP_SIZES, QuantEmbedding
from dqgemm.nn.linear import QuantLinear
from dqgemm.nn.packed_module import PackedModule
from dqgemm.nn.tied import Tied, tied_to
from dqgemm.quant import PackedWeight, prepack, quantize

Table = list[str]  # the names of the modules that share one weight, embeddings first


def check_embedding_bits(bits: int | None) -> None:
    if bits is not None and (type(bits) is not int or bits not in GROUP_SIZES):
        raise ValueError(f"embedding_bits must be 8, 4 or None, not {bits!r}")


def find_tables(model: nn.Module) -> list[Table]:
    """Those that are still float. A model without transformers' methods has one for each nn.Embedding."""
    wanted = _vocabulary_modules(model) or {module for module in model.modules() if isinstance(module, nn.Embedding)}
    tables = [table for table in weight_groups(model) if any(model.get_submodule(name) in wanted for name in table)]
    wanted -= {model.get_submodule(name) for table in tables for name in table}
    if left := [name for name, each in model.named_modules() if each in wanted and not isinstance(each, PackedModule)]:
        reason = "a forward, hooks or a use of their weight that a packed layer would lose"
        warnings.warn(f"embedding_bits leaves these in float, for {reason}: {', '.join(left)}", stacklevel=3)
    return tables


def weight_groups(model: nn.Module) -> list[Table]:
    """Embeddings and linear layers by the weight that they share, unless anything else needs it in float."""
    ties = getattr(model, "all_tied_weights_keys", None) or {}  # on the meta device, only names tell what is tied
    keys: defaultdict[object, list[str]] = defaultdict(list)
    for key, parameter in model.named_parameters(remove_duplicate=False):
        keys[ties.get(key, key) if parameter.is_meta else place_of(parameter)].append(key)
    groups = []
    for group in keys.values():
        names = [key.removesuffix(".weight") for key in group if key.endswith(".weight")]
        modules = {name: model.get_submodule(name) for name in names}
        embeddings = [name for name, module in modules.items() if isinstance(module, nn.Embedding)]
        if len(names) == len(group) and (embeddings or len(names) == 1) and all(map(can_pack, modules.values())):
            groups.append(list(dict.fromkeys(embeddings + names)))
    return groups


def quantize_table(model: nn.Module, table: Table, bits: Any) -> None:
    weight = model.get_parameter(f"{table[0]}.weight").detach()
    put_in_table(model, table, prepack(quantize(weight, bits, GROUP_SIZES[bits])))


def put_in_table(model: nn.Module, table: Table, packed: PackedWeight) -> None:
    """The first name gets a layer that holds `packed`, and the others one that uses it."""
    source: Any = model.get_submodule(table[0])
    owner: Any
    if isinstance(source, nn.Embedding):
        owner = QuantEmbedding.like(source, packed)
    else:
        owner = QuantLinear.from_packed(packed, source.bias, dtype=source.weight.dtype).train(source.training)
    model.set_submodule(table[0], owner)
    for name in table[1:]:
        if not isinstance(module := model.get_submodule(name), PackedModule):  # it may lie in a shared parent
            model.set_submodule(name, tied_to(owner, module))
    update_ties(model)


def update_ties(model: nn.Module) -> None:
    """transformers ties weights as parameters. So it must forget a packed one's ties, until that is float again."""
    owner: Any
    for owner in (module for module in model.modules() if "all_tied_weights_keys" in vars(module)):
        modules = owner.named_modules(remove_duplicate=False)
        packed = {f"{unwrapped(name)}.weight" for name, module in modules if isinstance(module, QuantEmbedding)}
        if packed:
            vars(owner).setdefault("_float_ties", (owner._tied_weights_keys or {}, owner.all_tied_weights_keys))
        if float_ties := vars(owner).get("_float_ties"):
            owner._tied_weights_keys, owner.all_tied_weights_keys = (
                {target: source for target, source in ties.items() if source not in packed} for ties in float_ties
            )


def check_ties(model: nn.Module) -> None:
    """A tied layer holds no weight, so a model without its embedding would lose it."""
    names = {module: name for name, module in model.named_modules()}
    for module, name in names.items():
        if isinstance(module, Tied) and module.source not in names:
            raise ValueError(
                f"{name} is tied to a packed embedding that is not in this model. To replace the embedding or to "
                "keep a part of the model, call dqgemm.dequantize_model first, or load it without embedding_bits"
            )


def packed_tables(model: nn.Module) -> list[str]:
    vocabulary = _vocabulary_modules(model)
    return [name for name, module in model.named_modules() if module in vocabulary and isinstance(module, PackedModule)]


def _vocabulary_modules(model: nn.Module) -> set[nn.Module]:
    found = set()
    for name, module in model.named_modules():
        if name.endswith("embed_tokens_per_layer"):  # Gemma 3n's and Gemma 4's second table
            found.add(module)
        for getter in ("get_input_embeddings", "get_output_embeddings"):
            with suppress(AttributeError, NotImplementedError):
                if isinstance(table := getattr(module, getter)(), nn.Embedding) or getter == "get_output_embeddings":
                    found.add(table)
    return found - {None}


def can_pack(module: nn.Module) -> bool:
    is_float = isinstance(module, nn.Embedding | nn.Linear) and not isinstance(module, PackedModule)
    return is_float and not is_customized(module)
