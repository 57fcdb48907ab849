"""GPTQ, versions 1 and 2: codes are packed along the inputs, and zero points along the outputs."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.foreign_writer import (
    FUSED,
    ForeignWriter,
    Layer,
    Layout,
    Layouts,
    in_whole_groups,
    join_words,
    layers_by_layout,
    layout_of,
)
from dqgemm.checkpoints.reader import Declared, Decoded, ForeignReader, Parts, Scheme, split_words, word_count
from dqgemm.quant import QuantizedWeight


class GptqReader(ForeignReader):
    markers, others = ("qweight", "qzeros"), ("scales", "g_idx")

    def __init__(self, settings: Settings) -> None:
        settings.forbid("is_marlin_format", "Marlin's layout is not read")
        settings.forbid("adapter", "load the adapter with PEFT instead")
        settings.forbid("rotation", "it needs transforms at run time")
        self._is_v1 = settings.choice("checkpoint_format format", "gptq", "gptq_v2") == "gptq"
        self._word = getattr(torch, settings.choice("pack_dtype", "int32", "int16", "int8", "int64"))
        base = settings.get("bits wbits", int), settings.get("group_size groupsize", int, -1)
        shuffled = settings.get("desc_act", bool, False)
        rules = [Settings(rule) for pattern, rule in settings.get("dynamic", dict, {}).items() if pattern[:2] != "-:"]
        declared = []
        for rule in (Settings({}), *rules):
            bits, group_size = rule.get("bits", int, base[0]), rule.get("group_size", int, base[1])
            needs_g_idx = rule.get("desc_act", bool, shuffled) and group_size != -1
            declared.append(Declared(bits, group_size, ("qweight", "qzeros", "scales", *["g_idx"] * needs_g_idx)))
        self._has_act_order = any("g_idx" in scheme.required for scheme in declared)
        super().__init__(declared)

    def shapes(self, parts: Parts, rows: int, columns: int, scheme: Declared, groups: int) -> dict[str, Sequence[int]]:
        return {
            "qweight": (word_count(columns, scheme.bits, self._word), rows),
            "qzeros": (groups, word_count(rows, scheme.bits, self._word)),
            "scales": (groups, rows),
            "g_idx": (columns,),
        }

    def decode(self, parts: Parts, rows: int, columns: int, scheme: Declared) -> Decoded:
        zeros, bits = parts["qzeros"], scheme.bits
        if self._is_v1 and zeros.dtype == self._word:
            zeros = zeros + _v1_offset(bits, self._word)
        codes = split_words(parts["qweight"].T, bits, self._word)[:, :columns]
        return Decoded(codes, parts["scales"].T, split_words(zeros, bits, self._word)[:, :rows].T)

    def g_idx(self, parts: Parts) -> Tensor | None:
        g_idx = parts.get("g_idx")
        # Without act-order, some exporters leave it as zeros, which ExLlama reads as no g_idx at all.
        is_unset = g_idx is not None and not self._has_act_order and not g_idx.any()
        return None if is_unset else g_idx


class GptqWriter(ForeignWriter):
    """It writes version 1, because a reader that knows only that one would misread version 2 without noticing."""

    side_file = "quantize_config.json"

    def check(self, layer: Layer, scheme: Scheme) -> None:
        if scheme.weight_type != "int":
            raise ValueError(f"it holds only integers, not {scheme.weight_type}: use compressed-tensors")
        if any(size % (per_word := 32 // scheme.bits) for size in layer.shape):
            raise ValueError(f"both sizes of a weight must be multiples of {per_word}: skip these layers")

    def encode(self, layer: Layer, weight: QuantizedWeight) -> tuple[Parts, Layout]:
        weight = in_whole_groups(layer, weight)
        parts = {
            "qweight": join_words(weight.codes, weight.bits).T,
            "qzeros": join_words(weight.zero_points().T, weight.bits) - _v1_offset(weight.bits, torch.int32),
            "scales": weight.scales.T,
            "g_idx": weight.column_groups(),
        }
        return parts, layout_of(weight)

    def settings(self, layouts: Layouts, floats: list[Layer]) -> dict[str, Any]:
        # These two hold for the whole model: every layer stores its zero points and its g_idx anyway.
        symmetric = all(layout.symmetric for layout in layouts.values())
        act_order = any(layout.act_order for layout in layouts.values())
        sizes = {layer: layout._replace(symmetric=symmetric, act_order=act_order) for layer, layout in layouts.items()}
        (usual, _), *others = layers_by_layout(sizes).items()
        dynamic = {f"+:{_pattern(layers)}": {"bits": own.bits, "group_size": own.group_size} for own, layers in others}
        if skipped := [layer for layer in floats if not layer.is_output]:
            dynamic[f"-:{_pattern(skipped)}"] = {}
        return {
            "quant_method": "gptq",
            "checkpoint_format": "gptq",
            "bits": usual.bits,
            "group_size": usual.group_size,
            "sym": symmetric,
            "desc_act": act_order,
            "lm_head": any(layer.is_output for layer in layouts),
            "pack_dtype": "int32",
            **({"dynamic": dynamic} if dynamic else {}),
        }

    def caveats(self, layer: Layer, layout: Layout | None, usual: Layout) -> Iterator[str]:
        if layout and not layout.symmetric:
            yield "vLLM refuses GPTQ with zero points (use compressed-tensors, or quantize with --symmetric)"
        if layout and layout.act_order:
            yield "vLLM refuses act-order"


def _v1_offset(bits: int, word: torch.dtype) -> int:
    """Version 1 subtracts 1 from every field of the whole word, so a zero point of 0 borrows from the next."""
    return sum(1 << shift for shift in range(0, 8 * word.itemsize, bits))


def _pattern(layers: Iterable[Layer]) -> str:
    """A regular expression for these layers, which also matches the modules into which vLLM fuses them."""
    patterns = []
    for layer in layers:
        for name in layer.spellings:
            parent, dot, last = name.rpartition(".")
            if layer.experts:
                patterns += [re.escape(name), re.escape(parent.rpartition(".")[0])]
            else:
                patterns += [re.escape(name), re.escape(parent + dot + FUSED.get(last, last))]
    return f"^({'|'.join(dict.fromkeys(patterns))})$"
