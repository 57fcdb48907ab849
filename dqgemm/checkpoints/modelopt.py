"""NVIDIA ModelOpt's exports, with FP8, NVFP4 or MXFP4 weights, or a mixture of them."""

from collections.abc import Sequence

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.reader import Declared
from dqgemm.checkpoints.row_major import ACTIVATION_SCALES, CACHE_SCALES, MXFP4, MXFP8, RowMajorReader, fp8_blocks

NVFP4 = Declared(4, 16, ("weight_scale_2",), "nvfp4")
# The weights of each `quant_algo`. Those with the same weights differ in their activations.
_ALGORITHMS = {
    **dict.fromkeys(("fp8", "fp8_per_channel_per_token"), fp8_blocks()),
    "fp8_pb_wo": fp8_blocks([128, 128]),
    "mxfp8": MXFP8,
    **dict.fromkeys(("nvfp4", "w4a16_nvfp4"), NVFP4),
    **dict.fromkeys(("mxfp4", "w4a8_mxfp4_fp8"), MXFP4),
}
_WEIGHT_ONLY = ("fp8_pb_wo", "w4a16_nvfp4")
_MIXED = "mixed_precision"


class ModelOptReader(RowMajorReader):
    scale_names = ("weight_scale", "weight_scale_inv")
    markers, others = (*scale_names, "weight_scale_2"), ("weight", "pre_quant_scale")  # the last is refused
    mx_scheme = MXFP8
    ignored = ACTIVATION_SCALES + CACHE_SCALES

    def __init__(self, layers: Sequence[Settings]) -> None:
        super().__init__([_declared(layer) for layer in layers])
        self.input_bits = 16 if all(layer.get("quant_algo", str) in _WEIGHT_ONLY for layer in layers) else 8


def modelopt_reader(settings: Settings) -> ModelOptReader | None:
    """None if only the KV cache is quantized."""
    if not settings.get("quant_algo", str, "") and settings.has("kv_cache_quant_algo kv_cache_scheme"):
        return None
    if settings.get("quant_algo", str) != _MIXED:
        return ModelOptReader([settings])
    if not (layers := settings.get("quantized_layers", dict)):
        raise ValueError("quantized_layers is empty")
    return ModelOptReader([Settings(layer) for layer in layers.values()])


def _declared(settings: Settings) -> Declared:
    scheme = _ALGORITHMS[settings.choice("quant_algo", *_ALGORITHMS)]
    return scheme._replace(group_size=settings.get("group_size", int, 16)) if scheme is NVFP4 else scheme
