"""Check the user's arguments and turn them into the parts of a call. No tensor is read, unless it is a number."""

import operator
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dqgemm.attention.call import Rotary, Scores, Store
from dqgemm.attention.quantized import QuantizedKV
from dqgemm.quant.layout import FLOAT_DTYPES, HALF_DTYPES

ShapePattern = tuple[int | str, ...]  # a name stands for any size

MAX_FEATURES = 256  # with every option
MAX_WIDE_FEATURES = 512  # without dropout or a quantized cache
MAX_LENGTH = 2**30  # so that a position plus a window fits 32 bits
UNEQUAL_HEADS = ((192, 128),)  # features of keys and of values
LATENT_HEADS = ((576, 512), (288, 256))  # multi-head latent attention, for decoding only

_INDEX = (torch.int32,)
_INFINITY = float("inf")


def check_shape(name: str, tensor: Tensor | QuantizedKV, shape: ShapePattern) -> None:
    if not isinstance(tensor, (Tensor, QuantizedKV)):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    sizes = tensor.shape
    if len(sizes) == len(shape):
        for size, expected in zip(sizes, shape):  # noqa: B905 (a keyword would double this loop's cost)
            if not isinstance(expected, str) and size != expected:
                break
        else:
            return
    raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], but has {[*sizes]}")


def check_tensor(
    name: str, tensor: Any, shape: ShapePattern, dtypes: tuple[torch.dtype, ...], device: torch.device
) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, but is a {type(tensor).__name__}")
    check_shape(name, tensor, shape)
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, but is {tensor.dtype}")
    if tensor.device != device:
        raise ValueError(f"{name} must be on {device}, but is on {tensor.device}")


def check_query(q: Tensor, shape: ShapePattern) -> torch.device:
    """Returns the device that every other tensor must share."""
    check_shape("q", q, shape)
    if not isinstance(q, Tensor):
        raise TypeError("q must be a tensor: only keys and values can be quantized")
    check_device("q", q)
    if q.dtype not in (HALF_DTYPES if q.is_cuda else FLOAT_DTYPES):
        raise TypeError(f"q must be float16 or bfloat16, or float32 on the CPU, but is {q.dtype} on {q.device}")
    return q.device


def check_device(name: str, tensor: Tensor) -> None:
    if not (tensor.is_cuda or tensor.is_cpu or tensor.is_meta):
        raise ValueError(f"dqgemm runs on CPU and CUDA devices, but {name} is on {tensor.device}")


def check_index(name: str, index: Tensor | None, shape: ShapePattern, device: torch.device) -> Tensor | None:
    if index is None:
        return None
    check_tensor(name, index, shape, _INDEX, device)
    return index if index.stride(-1) == 1 else index.contiguous()


def check_offsets(name: str, offsets: Tensor | None, batch: int | None, device: torch.device) -> Tensor:
    check_tensor(name, offsets, ("batch + 1" if batch is None else batch + 1,), _INDEX, device)
    if offsets is None or offsets.shape[0] == 0:
        raise ValueError(f"{name} must have shape [batch + 1], but is empty")
    return offsets.contiguous()


def check_count(name: str, count: Any, least: int = 0, most: int = MAX_LENGTH) -> int:
    count = _integer(name, count)
    if not least <= count <= most:
        raise ValueError(f"{name} must be from {least} to {most}, but is {count}")
    return count


def check_stores(
    names: tuple[str, str],
    k: Tensor | QuantizedKV,
    v: Tensor | QuantizedKV,
    leading: ShapePattern,
    q: Tensor,
    latent: bool = False,
) -> tuple[Store, Store]:
    """`leading` is the shape before the heads. `latent` admits the head sizes that only the decode kernels have."""
    heads, features = q.shape[-2:]
    keys = _store(names[0], k, (*leading, "kv_heads", features), q)
    *shape, _ = keys.data.shape
    values = _store(names[1], v, (*shape, "features"), q)
    if shape[-1] == 0 or heads % shape[-1]:
        raise ValueError(f"q's {heads} heads must be a multiple of {names[0]}'s {shape[-1]}")
    if keys.bits != values.bits:
        raise TypeError(f"{names[0]} and {names[1]} must both be floats, or both be quantized to the same bits")
    if keys.rotated != values.rotated:
        raise TypeError(f"{names[0]} and {names[1]} must both be rotated, or neither")
    if keys.scales is not None and features > MAX_FEATURES:
        raise ValueError(f"a quantized {names[0]} must have a head size of at most {MAX_FEATURES}, but has {features}")

    if not has_kernels(features, values.features, latent):
        pairs = UNEQUAL_HEADS + LATENT_HEADS if latent else UNEQUAL_HEADS
        raise ValueError(
            f"{names[0]} and {names[1]} must have the same head size, from 1 to {MAX_WIDE_FEATURES}"
            f"{''.join(f', or {a} and {b}' for a, b in pairs)}, but have {features} and {values.features}"
        )
    return keys, values


def has_kernels(key_features: int, value_features: int, latent: bool = False) -> bool:
    if key_features == value_features:
        return 0 < key_features <= MAX_WIDE_FEATURES
    return (key_features, value_features) in (UNEQUAL_HEADS + LATENT_HEADS if latent else UNEQUAL_HEADS)


def with_unit_dimension(store: Store, dim: int) -> Store:
    scales = None if store.scales is None else store.scales.unsqueeze(dim)
    return Store(store.data.unsqueeze(dim), scales, store.bits, store.rotated)


def check_scores(
    q: Tensor,
    batch: int,
    softmax_scale: float | None,
    softcap: float,
    sinks: Tensor | None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
) -> Scores:
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else _real("softmax_scale", softmax_scale)
    softcap, dropout_p = _real("softcap", softcap), _real("dropout_p", dropout_p)
    if softcap < 0:
        raise ValueError(f"softcap must be positive, or 0 for none, but is {softcap}")
    if not 0 <= dropout_p < 1:
        raise ValueError(f"dropout_p must be at least 0 and less than 1, but is {dropout_p}")
    if dropout_p > 0 and q.shape[-1] > MAX_FEATURES:
        raise ValueError(f"dropout_p must be 0 with a head size above {MAX_FEATURES}")
    left, right = _window(window_size)

    if alibi_slopes is not None:
        heads = q.shape[-2]
        shape = (batch, heads) if getattr(alibi_slopes, "ndim", 1) == 2 else (heads,)
        check_tensor("alibi_slopes", alibi_slopes, shape, FLOAT_DTYPES, q.device)
        alibi_slopes = alibi_slopes.float().contiguous().expand(batch, heads)
    if sinks is not None:
        check_tensor("sinks", sinks, (q.shape[-2],), FLOAT_DTYPES, q.device)
        sinks = sinks.float().contiguous()
    return Scores(scale, left, 0 if causal else right, softcap, alibi_slopes, sinks, dropout_p)


def check_rotary(cos: Any, sin: Any, interleaved: bool, q: Tensor, scores: Scores) -> Rotary:
    check_tensor("rotary_cos", cos, ("positions", "rotary_dim / 2"), (q.dtype,), q.device)
    check_tensor("rotary_sin", sin, cos.shape, (q.dtype,), q.device)
    positions, pairs = cos.shape
    if positions == 0 or pairs % 8 or not 0 < 2 * pairs <= q.shape[-1]:
        raise ValueError(
            f"rotary_cos must have shape [positions, rotary_dim / 2], where rotary_dim is a multiple of 16 up to the "
            f"head size {q.shape[-1]}, but has {[*cos.shape]}"
        )
    return Rotary(cos.contiguous(), sin.contiguous(), bool(interleaved), scores.left >= 0 or scores.right >= 0)


def _store(name: str, tensor: Tensor | QuantizedKV, shape: ShapePattern, q: Tensor) -> Store:
    if not isinstance(tensor, QuantizedKV):
        check_tensor(name, tensor, shape, (q.dtype,), q.device)
        return Store(tensor)
    check_shape(name, tensor, shape)
    if tensor.device != q.device:
        raise ValueError(f"{name} must be on {q.device}, but is on {tensor.device}")
    return Store(tensor.codes, tensor.scales, tensor.bits, tensor.rotated)


def _window(size: Any) -> tuple[int, int]:
    is_pair = len(size) == 2 if isinstance(size, (tuple, list)) else getattr(size, "shape", None) == (2,)
    if not is_pair:
        raise TypeError(f"window_size must be a pair (left, right), but is {size!r}")
    return _reach(size[0]), _reach(size[1])


def _reach(keys: Any) -> int:
    keys = _integer("window_size", keys)
    return -1 if keys < 0 else keys if keys < MAX_LENGTH else MAX_LENGTH - 1


def _integer(name: str, value: Any) -> Any:
    if isinstance(value, (int, torch.SymInt)):
        return value
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, but is {value!r}") from None


def _real(name: str, value: Any) -> float:
    if not isinstance(value, (float, int, torch.SymFloat, Tensor, Real)):
        raise TypeError(f"{name} must be a number, but is {value!r}")
    value = float(value)
    if not -_INFINITY < value < _INFINITY:
        raise ValueError(f"{name} must be finite, but is {value}")
    return value
