"""quant_method fp8 and mxfp8, as DeepSeek, Qwen, Mistral and MiniMax write them."""

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.modelopt import NVFP4
from dqgemm.checkpoints.row_major import ACTIVATION_SCALES, CACHE_SCALES, MXFP4, MXFP8, RowMajorReader, fp8_blocks


class Fp8Reader(RowMajorReader):
    scale_names = ("weight_scale_inv", "weight_scale", "qscale_weight", "scale")  # each multiplies, even the first
    markers, others = scale_names[:-1], ("weight", "scale", "weight_scale_2")  # a norm may have a `scale` too
    ignored = ACTIVATION_SCALES + CACHE_SCALES

    def __init__(self, settings: Settings, default_block: list[int] | None = None) -> None:
        settings.choice("fmt", "e4m3")
        self.input_bits = 8 if settings.get("activation_scheme", str, "") in ("dynamic", "static") else 16
        # A mixture's experts may be FP4, as DeepSeek-V4's are. These settings do not say so, but the tensors do.
        super().__init__([fp8_blocks(settings.get("weight_block_size", list, default_block)), MXFP4, NVFP4])


class Mxfp8Reader(Fp8Reader):
    mx_scheme = MXFP8

    def __init__(self, settings: Settings) -> None:
        super().__init__(settings, default_block=[1, 32])
