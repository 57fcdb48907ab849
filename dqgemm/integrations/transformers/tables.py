"""The steps that load embeddings and output layers: those that come packed, and those that `embedding_bits` packs."""

from functools import partial
from typing import Any

import torch
from torch import nn

from dqgemm.checkpoints import CheckpointError, Plain, Quantized, blame
from dqgemm.checkpoints.reader import Scheme
from dqgemm.convert.earlier_states import accept_float_table
from dqgemm.convert.float_model import dequantize_layers
from dqgemm.convert.tables import Table, find_tables, put_in_table, weight_groups
from dqgemm.integrations.transformers.steps import Recipe, Step, Weights, check_plain, stored_state
from dqgemm.nn.embedding import GROUP_SIZES
from dqgemm.quant import PackedWeight, empty_packed, prepack, quantize


def plan_tables(model: nn.Module, weights: Weights, recipe: Recipe, bits: int | None) -> list[Step]:
    """Swaps the packed modules into the model, and removes from `weights` what the steps use."""
    wanted, steps = find_tables(model) if bits else [], []
    for group in weight_groups(model):
        has_packed_embedding = any(_stays_packed(model, name, weights.get(f"{name}.weight")) for name in group)
        if group in wanted or has_packed_embedding:
            for table in _as_stored(group, weights):
                steps += _plan_table(model, table, weights, recipe, bits if group in wanted else None)
    return steps


def _as_stored(group: Table, weights: Weights) -> list[Table]:
    """As in transformers, a module is not tied after all if the checkpoint has other values for it."""
    stored = {name: weights[f"{name}.weight"] for name in group if f"{name}.weight" in weights}
    if not stored:
        return []
    first, *others = stored.items()
    loose = [name for name, weight in others if not _are_equal(weight, first[1])]
    return [[name for name in group if name not in loose], *([name] for name in loose)]


def _plan_table(model: nn.Module, table: Table, weights: Weights, recipe: Recipe, bits: int | None) -> list[Step]:
    name, keys = table[0], [key for key in (f"{name}.weight" for name in table) if key in weights]
    module: Any = model.get_submodule(name)
    weight, shape = weights[keys[0]], (module.weight.shape[0], module.weight.shape[1])
    if isinstance(weight, Quantized):
        scheme, pack = weight.scheme(shape), partial(weight.load, shape)
        if bits not in (None, scheme.bits):
            raise CheckpointError(f"{weight.where}: it has {scheme.bits}-bit weights already: omit embedding_bits")
        if not _stays_packed(model, name, weight):
            return []
        accept_float_table(model, name, dequantize_layers)
    elif bits:
        check_plain(weight, shape)
        scheme, pack = Scheme(bits, GROUP_SIZES[bits]), partial(_quantized, recipe, name, weight, bits)
    else:
        return []
    with blame(weight.where):
        put_in_table(model, table, empty_packed(*shape, scheme.bits, scheme.group_size, False, torch.half, "meta"))
    used = [stored_key for key in keys for stored_key in weights.pop(key).keys]
    return [Step(name, used, lambda device: stored_state(f"{name}.", pack(device)), scheme)]


def _stays_packed(model: nn.Module, name: str, weight: Plain | Quantized | None) -> bool:
    module = model.get_submodule(name)
    if not (isinstance(module, nn.Embedding) and isinstance(weight, Quantized)):
        return False
    scheme = weight.scheme((module.num_embeddings, module.embedding_dim))
    return scheme.weight_type == "int" and not scheme.act_order


def _are_equal(a: Plain | Quantized, b: Plain | Quantized) -> bool:
    return isinstance(a, Plain) and isinstance(b, Plain) and torch.equal(a.load(), b.load())


def _quantized(recipe: Recipe, name: str, weight: Plain, bits: int, device: torch.device) -> PackedWeight:
    matrix = weight.load().to(device)
    with blame(weight.where):
        return recipe.observed(name, matrix, prepack(quantize(matrix, bits, GROUP_SIZES[bits])))
