"""quant_method mxfp4: gpt-oss's stacked experts, whose codes lie in blocks of 16 bytes."""

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.row_major import MXFP4, RowMajorReader


class Mxfp4Reader(RowMajorReader):
    code_names, scale_names = ("blocks",), ("scales",)
    markers, others = ("blocks",), ("scales",)

    def __init__(self, settings: Settings) -> None:
        super().__init__([MXFP4])
