"""The weight formats, one module each, and the schemes that they allow."""

import warnings

from dqgemm.quant.formats.codec import Codec, Scales
from dqgemm.quant.formats.fp4 import Mxfp4, Nvfp4
from dqgemm.quant.formats.fp8 import Fp8
from dqgemm.quant.formats.integer import Integer

# Saved states hold positions in this list, so it may only grow.
CODECS: tuple[type[Codec], ...] = (Integer, Fp8, Mxfp4, Nvfp4)

WEIGHT_TYPES = tuple(codec.name for codec in CODECS)
DEFAULT_BITS, DEFAULT_GROUP_SIZE = 4, 128

__all__ = ["CODECS", "WEIGHT_TYPES", "Codec", "Scales", "check_scheme", "codec_class", "resolve_scheme"]


def codec_class(weight_type: str) -> type[Codec]:
    if weight_type not in WEIGHT_TYPES:
        raise ValueError(f"weight_type must be one of {', '.join(WEIGHT_TYPES)}, not {weight_type!r}")
    return CODECS[WEIGHT_TYPES.index(weight_type)]


def check_scheme(bits: int, group_size: int, *, has_g_idx: bool = False, weight_type: str = "int") -> None:
    """Raise unless the kernels support this width and group size."""
    codec = codec_class(weight_type)
    if not isinstance(bits, int) or bits not in codec.widths:
        of_type = "" if codec is Integer else f" for {weight_type}"
        raise ValueError(f"bits must be {' or '.join(map(str, codec.widths))}{of_type}, not {bits!r}")
    if codec.fixed_group_size:
        if not isinstance(group_size, int) or group_size != codec.fixed_group_size:
            raise ValueError(f"group_size must be {codec.fixed_group_size} for {weight_type}, not {group_size!r}")
        return
    multiple = 1 if has_g_idx else min(codec.scale_spans)
    if not isinstance(group_size, int) or not (group_size == -1 or (group_size > 0 and group_size % multiple == 0)):
        allowed = "a positive integer" if has_g_idx else f"a positive multiple of {multiple}"
        raise ValueError(f"group_size must be -1 (per channel) or {allowed}, not {group_size!r}")


def resolve_scheme(bits: int, group_size: int, weight_type: str) -> tuple[int, int]:
    """The checked bits and group size that a user's options stand for. A type's own take the place of the defaults."""
    codec = codec_class(weight_type)
    if bits == DEFAULT_BITS and bits not in codec.widths:
        bits = codec.widths[0]
    if fixed := codec.fixed_group_size:
        if group_size not in (fixed, DEFAULT_GROUP_SIZE):
            warnings.warn(f"{weight_type} always has groups of {fixed}, not {group_size!r}", stacklevel=3)
        group_size = fixed
    check_scheme(bits, group_size, weight_type=weight_type)
    return bits, group_size
