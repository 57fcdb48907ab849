"""FP8: weight = e4m3 code * scale. Scales per tensor or per block of rows are repeated for each row."""

import torch
from torch import Tensor

from dqgemm.quant.formats.codec import Codec, Scales
from dqgemm.quant.formats.fp4 import Mxfp4
from dqgemm.quant.formats.minifloat import E4M3, LARGEST_E4M3, decode_e4m3, encode_e4m3, group_magnitudes, nearest_codes
from dqgemm.quant.groups import divided, group_count, nudged
from dqgemm.quant.layout import HALF_DTYPES

NAN_MAGNITUDE = 0x7F


class Fp8(Codec):
    name = "fp8"
    header = "formats/fp8.cuh"
    widths = (8,)
    has_nan_codes = True

    @classmethod
    def round(cls, weight: Tensor, bits: int, group_size: int, symmetric: bool) -> tuple[Tensor, Scales]:
        """Scales are rounded up to 16 bits. That costs no accuracy, since the codes are floats themselves."""
        ideal = divided(group_magnitudes(weight, group_size), LARGEST_E4M3)
        scales = ideal.float().to(weight.dtype if weight.dtype in HALF_DTYPES else torch.bfloat16)
        scales = nudged(scales, scales.double() < ideal, +1)
        return nearest_codes(weight, scales, group_size, encode_e4m3, decode_e4m3), Scales(scales)

    @classmethod
    def values(cls, codes: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
        return decode_e4m3(codes)

    @property
    def byte_types(self) -> tuple[torch.dtype, ...]:
        return () if self.record_span == 32 else (E4M3,)

    @classmethod
    def encode(cls, values: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
        return encode_e4m3(values)

    def cpp_type(self, scale_type: str) -> str:
        return f"dq::Fp8<{scale_type}, {self.record_span}>"

    @classmethod
    def checked_codes(cls, codes: Tensor, bits: int) -> Tensor:
        """They may be float8_e4m3fn values, or their bytes."""
        if codes.is_floating_point() and codes.dtype != E4M3:
            raise TypeError(f"fp8 codes must be {E4M3} or their bytes, not {codes.dtype}")
        codes = super().checked_codes(codes.detach().view(torch.uint8) if codes.dtype == E4M3 else codes, bits)
        _refuse_nan(codes)
        return codes

    @classmethod
    def checked_scales(cls, scales: Tensor) -> Tensor:
        """They may also be e8m0, as in MXFP8 and DeepSeek-V4."""
        if scales.dtype == Mxfp4.scale_type:
            scales = Mxfp4.scale_values(scales.detach().view(torch.uint8))
        return super().checked_scales(scales)

    @classmethod
    def scales_by_row(cls, scales: Tensor, rows: int, group_size: int) -> Tensor:
        """Checkpoints have one for the whole tensor, a vector for its channels, or a table for square blocks."""
        if group_size == -1:
            is_shared = scales.numel() == 1 or scales.shape == (rows,)
            return scales.reshape(-1, 1).expand(rows, 1) if is_shared else scales
        is_by_block = scales.dim() == 2 and len(scales) == group_count(rows, group_size)
        return scales.repeat_interleave(min(group_size, rows), dim=0)[:rows] if is_by_block else scales

    def check_words(self, words: Tensor) -> None:
        _refuse_nan(words.view(torch.uint8))


def _refuse_nan(codes: Tensor) -> None:
    """The two NaN codes are the largest signed byte and the largest unsigned one."""
    if not codes.is_meta and (codes.view(torch.int8).amax() == NAN_MAGNITUDE or codes.amax() == NAN_MAGNITUDE | 0x80):
        raise ValueError("codes contain NaN")
