"""MXFP4 and NVFP4: e2m1 codes, with a scale of one byte for every 32 or 16 columns.

Outside the records, scales are bfloat16, which holds every e8m0 and e4m3 value exactly.
"""

from abc import abstractmethod
from typing import ClassVar

import torch
from torch import Tensor

from dqgemm.quant.formats.codec import Codec, Scales
from dqgemm.quant.formats.minifloat import (
    E4M3,
    LARGEST_E2M1,
    LARGEST_E4M3,
    decode_e2m1,
    decode_e4m3,
    encode_e2m1,
    encode_e4m3,
    group_magnitudes,
    nearest_codes,
)
from dqgemm.quant.groups import divided, in_steps
from dqgemm.quant.interleave import permuted
from dqgemm.quant.layout import PANEL_ROWS, SCALE_DTYPES

# Where the bits of a word's nibbles 0 to 3 go, lowest first; nibbles 4 to 7 go 16 bits further round the word. With
# them there, nine instructions turn a word into four pairs of bfloat16 (csrc/kernels/formats/fp4.cuh).
BIT_PLACES = (0, 1, 2, 9, 4, 5, 6, 13, 10, 11, 12, 19, 14, 7, 8, 15)

# The axes of a table of scales, as in interleave.py, with: i record, w word of a lane, g which of that word's groups.
TABLE_AXES, RECORD_AXES = "pshriwg", "pisrwhg"

USUAL_GLOBAL_SCALE = 2.0**-7  # with it, NVFP4's normal scales suit groups whose largest magnitude is 0.0007 to 21


class Fp4(Codec):
    header = "formats/fp4.cuh"
    widths = (4,)
    scale_dtypes = (torch.bfloat16,)
    scales_exactly = True
    scale_type: ClassVar[torch.dtype]  # of the stored bytes
    largest_scale_byte: ClassVar[int]
    scale_shifts: ClassVar[tuple[int, ...]]  # the neighbouring bytes that calibration tries

    @staticmethod
    @abstractmethod
    def scale_bytes(scales: Tensor) -> Tensor: ...

    @staticmethod
    @abstractmethod
    def scale_values(bytes: Tensor) -> Tensor: ...

    @classmethod
    def values(cls, codes: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
        return decode_e2m1(codes)

    @classmethod
    def encode(cls, values: Tensor, zeros: Tensor | None, bits: int) -> Tensor:
        return encode_e2m1(values)

    @classmethod
    def candidate_scales(cls, weight: Tensor, bits: int, group_size: int, symmetric: bool) -> list[Scales]:
        """A larger scale can err less too: it keeps a group out of the wide gap between 4 and 6."""
        (own,) = super().candidate_scales(weight, bits, group_size, symmetric)
        bytes = cls.scale_bytes(own.groups).int()
        neighbours = ((bytes + shift).clamp(0, cls.largest_scale_byte).to(torch.uint8) for shift in cls.scale_shifts)
        return [own, *(own._replace(groups=cls.scale_values(neighbour)) for neighbour in neighbours)]

    @classmethod
    def checked_scales(cls, scales: Tensor) -> Tensor:
        """They may be of the format's own type, its bytes, or wider floats that it holds exactly."""
        if scales.dtype in (cls.scale_type, torch.uint8):
            scales = cls.scale_values(scales.detach().view(torch.uint8))
        elif scales.dtype not in SCALE_DTYPES:
            raise TypeError(
                f"{cls.name} scales must be {cls.scale_type}, its bytes or wider floats, not {scales.dtype}"
            )
        scales = super().checked_scales(scales)
        narrow = scales.bfloat16()
        if not scales.is_meta and ((scales < 0) | (cls.scale_values(cls.scale_bytes(narrow)) != scales)).any():
            raise ValueError(f"{cls.name} scales must be values of {cls.scale_type} that are not negative")
        return narrow

    @property
    def record_bytes(self) -> int:
        return PANEL_ROWS * self.scales_per_record

    def pack_codes(self, codes: Tensor) -> Tensor:
        return _moved_bits(super().pack_codes(codes), _TO_PLACES)

    def unpack_codes(self, words: Tensor) -> Tensor:
        return super().unpack_codes(_moved_bits(words, _FROM_PLACES))

    def pack_records(self, scales: Scales) -> Tensor:
        panels = len(scales.groups) // PANEL_ROWS
        table = self.scale_bytes(scales.groups).view(panels, 4, 2, 8, -1, self.scales_per_record // 2, 2)
        return permuted(table, TABLE_AXES, RECORD_AXES).flatten(2)

    def unpack_records(self, records: Tensor) -> Scales:
        table = permuted(records.unflatten(2, (4, 8, -1, 2, 2)), RECORD_AXES, TABLE_AXES)
        return Scales(self.scale_values(table.reshape(len(records) * PANEL_ROWS, -1)))


class Mxfp4(Fp4):
    """weight = code * 2 ** (scale's byte - 127)."""

    name = "mxfp4"
    fixed_group_size, scale_spans, scales_per_record = 32, (32,), 2
    scale_type, largest_scale_byte, scale_shifts = torch.float8_e8m0fnu, 252, (-1, 1)

    @property
    def byte_types(self) -> tuple[torch.dtype, ...]:
        return (E4M3,)

    @classmethod
    def round(cls, weight: Tensor, bits: int, group_size: int, symmetric: bool) -> tuple[Tensor, Scales]:
        """A group's largest magnitude becomes 3.5 to 7 steps. Clipping those past 6 errs less than a coarser scale."""
        magnitudes = group_magnitudes(weight, group_size).float()
        # This is the exponent field, plus 1 where the mantissa is 1.75 or more.
        rounded_up = (magnitudes.view(torch.int32) + (1 << 21)) >> 23
        scales = cls.scale_values((rounded_up - 2).clamp(0, cls.largest_scale_byte).to(torch.uint8))
        return nearest_codes(weight, scales, group_size, encode_e2m1, decode_e2m1), Scales(scales)

    def cpp_type(self, scale_type: str) -> str:
        return "dq::Mxfp4"

    @staticmethod
    def scale_bytes(scales: Tensor) -> Tensor:
        return (scales.view(torch.int16) >> 7).to(torch.uint8)

    @staticmethod
    def scale_values(bytes: Tensor) -> Tensor:
        """A byte is bfloat16's exponent field, except that 0 stands for the subnormal 2 ** -127."""
        return (bytes.to(torch.int16) << 7).clamp_(min=0x40).view(torch.bfloat16)


class Nvfp4(Fp4):
    """weight = code * e4m3 scale * global scale.

    Each row has its own copy of the global scale, so that weights can be joined. It is a float64, because some
    checkpoints divide by a float32, and only so wide a reciprocal gives their products exactly.
    """

    name = "nvfp4"
    fixed_group_size, scale_spans, scales_per_record = 16, (16,), 4
    channel_records = 2
    scale_type, largest_scale_byte, scale_shifts = E4M3, 126, (-2, -1, 1, 2, 3, 4, 5, 6)

    @classmethod
    def round(cls, weight: Tensor, bits: int, group_size: int, symmetric: bool) -> tuple[Tensor, Scales]:
        ideal = divided(group_magnitudes(weight, group_size), LARGEST_E2M1)
        overall = cls._global_scale(ideal.amax())
        scales = cls.scale_values(encode_e4m3(in_steps(ideal, overall)).maximum((ideal > 0).to(torch.uint8)))
        codes = nearest_codes(weight, scales.double() * overall, group_size, encode_e2m1, decode_e2m1)
        return codes, Scales(scales, None, overall.repeat(len(weight)))

    @staticmethod
    def _global_scale(largest_step: Tensor) -> Tensor:
        """Matrices of an ordinary size all get the same one, because vLLM keeps only one for the layers that it fuses.

        Any other gets the one that puts its largest step on the largest scale.
        """
        least = divided(largest_step, LARGEST_E4M3).float()
        is_ordinary = (least <= USUAL_GLOBAL_SCALE) & ((least >= USUAL_GLOBAL_SCALE / 2048) | (largest_step == 0))
        return torch.where(is_ordinary, USUAL_GLOBAL_SCALE, least.clamp(min=2.0**-117)).double()  # no step is subnormal

    def cpp_type(self, scale_type: str) -> str:
        return "dq::Nvfp4"

    @staticmethod
    def scale_bytes(scales: Tensor) -> Tensor:
        return encode_e4m3(scales)

    @staticmethod
    def scale_values(bytes: Tensor) -> Tensor:
        return decode_e4m3(bytes).bfloat16()

    def pack_records(self, scales: Scales) -> Tensor:
        assert scales.channels is not None
        channels = permuted(scales.channels.view(-1, 4, 2, 8), "pshr", "psrh").flatten(1).view(torch.uint8)
        return torch.cat([super().pack_records(scales), channels.unflatten(1, (self.channel_records, -1))], dim=1)

    def unpack_records(self, records: Tensor) -> Scales:
        groups, channels = records[:, : -self.channel_records], records[:, -self.channel_records :]
        channels = channels.flatten(1).view(torch.float64).unflatten(1, (4, 8, 2))
        return super().unpack_records(groups)._replace(channels=permuted(channels, "psrh", "pshr").flatten())


def _rotations(moves: list[tuple[int, int]]) -> dict[int, int]:
    """For moves of single bits in both halves of a word: each rotation to the left, and the bits that make it."""
    masks: dict[int, int] = {}
    for source, target in moves:
        turn = (target - source) % 32
        masks[turn] = masks.get(turn, 0) | 1 << source | 1 << (source + 16) % 32
    return masks


_TO_PLACES = _rotations(list(enumerate(BIT_PLACES)))
_FROM_PLACES = _rotations([(place, bit) for bit, place in enumerate(BIT_PLACES)])


def _moved_bits(words: Tensor, rotations: dict[int, int]) -> Tensor:
    wide = words.long()
    moved = torch.zeros_like(wide)
    for turn, mask in rotations.items():
        moved |= (wide & mask) << turn
    return (moved | moved >> 32).int()
