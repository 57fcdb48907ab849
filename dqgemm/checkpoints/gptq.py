"""GPTQ, versions 1 and 2: codes are packed along the inputs, and zero points along the outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.reader import Declared, Decoded, ForeignReader, Parts, split_words, word_count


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
            # Version 1 subtracted 1 from every field of the whole word, so a zero point of 0 borrowed from the next.
            zeros = zeros + sum(1 << shift for shift in range(0, 8 * self._word.itemsize, bits))
        codes = split_words(parts["qweight"].T, bits, self._word)[:, :columns]
        return Decoded(codes, parts["scales"].T, split_words(zeros, bits, self._word)[:, :rows].T)

    def g_idx(self, parts: Parts) -> Tensor | None:
        g_idx = parts.get("g_idx")
        # Without act-order, some exporters leave it as zeros, which ExLlama reads as no g_idx at all.
        is_unset = g_idx is not None and not self._has_act_order and not g_idx.any()
        return None if is_unset else g_idx
