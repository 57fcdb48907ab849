"""AWQ's GEMM layout: codes and zero points are both packed along the outputs, even ones first."""

from collections.abc import Sequence

from torch import Tensor

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.reader import Declared, Decoded, ForeignReader, Parts, split_words, word_count


class AwqReader(ForeignReader):
    markers, others = ("qweight", "qzeros"), ("scales",)

    def __init__(self, *schemes: Settings) -> None:
        super().__init__([_declared(settings) for settings in schemes])

    def shapes(self, parts: Parts, rows: int, columns: int, scheme: Declared, groups: int) -> dict[str, Sequence[int]]:
        words = word_count(rows, scheme.bits)
        return {"qweight": (columns, words), "qzeros": (groups, words), "scales": (groups, rows)}

    def decode(self, parts: Parts, rows: int, columns: int, scheme: Declared) -> Decoded:
        def by_row(words: Tensor) -> Tensor:
            """A word holds outputs 0, 2, 4, 6, 1, 3, 5, 7."""
            return split_words(words, scheme.bits).unflatten(1, (-1, 2, 4)).permute(1, 3, 2, 0).flatten(0, 2)[:rows]

        zeros = by_row(parts["qzeros"]) if "qzeros" in parts else None
        return Decoded(by_row(parts["qweight"]), parts["scales"].T, zeros)


def _declared(settings: Settings) -> Declared:
    for key in ("version", "format", "checkpoint_format"):
        settings.choice(key, "gemm")
    if settings.get("backend", str, "") == "llm-awq":
        raise ValueError("the llm-awq layout is not supported, only AutoAWQ's gemm")
    if (bits := settings.get("bits w_bit", int)) != 4:
        raise ValueError(f"AWQ's gemm layout has 4 bits, not {bits}")
    required = ("qweight", "scales", *["qzeros"] * settings.get("zero_point", bool, True))
    return Declared(bits, settings.get("group_size q_group_size", int), required)
