"""transformers' attention masks, in the terms of our kernels: a band around each query, over a request's own keys."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from dqgemm.integrations.transformers.attention_errors import ADVICE, NoTensor
from dqgemm.integrations.transformers.attention_segments import SegmentedMask, segment

UNBOUNDED = (-1, -1)
# Given positions but no padding mask or cache, transformers wraps an overlay in its mask for packed sequences. A traced
# function's closure cannot be read, so the overlay then goes unnoticed until the graph runs.
NO_BAND = "a mask that is no plain band, such as that of packed sequences. With images, pass an attention_mask"


@dataclass(eq=False)
class Mask(NoTensor):
    """One band for the whole batch, which takes a single call."""

    window: tuple[int, int]  # keys to the left and right of a query; the last query stands at the last key
    lengths: Tensor | None = None  # int32 [batch]: where each request's keys end
    left_pad: Tensor | None = None  # int32 [batch]: where they start
    key_order: Tensor | None = None  # int32 [batch, keys]: instead of left_pad, visible positions and then hidden ones
    key_starts: Tensor | None = None  # int32 [batch, 1]: keys * request
    query_order: Tensor | None = None  # int64 [batch, queries, 1, 1]: the padding's positions, then the tokens'

    def to(self, device: torch.device, non_blocking: bool = False) -> "Mask":
        if self.lengths is None or self.lengths.device == device:
            return self
        tensors = (self.lengths, self.left_pad, self.key_order, self.key_starts, self.query_order)
        return Mask(self.window, *(None if x is None else x.to(device, non_blocking=non_blocking) for x in tensors))


def window_of(causal: bool, size: int | None) -> tuple[int, int]:
    """A causal window's size counts the query itself. A bidirectional one's is a distance."""
    if causal:
        return -1 if size is None else size - 1, 0
    return UNBOUNDED if size is None else (size, size)


def make_mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int = 0,
    mask_function: Callable[..., Tensor] = masking_utils.causal_mask_function,
    attention_mask: Tensor | Mask | SegmentedMask | None = None,
    local_size: int | None = None,
    use_vmap: bool = False,
    device: torch.device | str = "cpu",
    **options: Any,
) -> Mask | SegmentedMask | Tensor:
    """The function that transformers calls once in a forward pass for each kind of layer."""
    if isinstance(attention_mask, Mask | SegmentedMask):  # generate() makes it beforehand for a static cache
        return attention_mask
    if attention_mask is not None and (attention_mask.dim() != 2 or attention_mask.shape[0] != batch_size):
        raise ValueError(f"attention_mask must be [{batch_size}, length], not {list(attention_mask.shape)}. {ADVICE}")

    def dense(function: Callable[..., Tensor]) -> Tensor:
        sizes = (batch_size, q_length, kv_length, q_offset, kv_offset)
        settings = {"allow_is_causal_skip": False, "use_vmap": use_vmap, "device": device}
        return masking_utils.sdpa_mask(*sizes, function, attention_mask, **settings)

    causal = "allow_is_bidirectional_skip" not in options  # only the bidirectional masks' makers pass it
    window, band = window_of(causal, local_size), _band_function(causal, local_size)
    is_band = mask_function is band or (not torch.compiler.is_compiling() and _same_closure(mask_function, band))
    if q_length == 1 and (attention_mask is not None or not is_band):
        return _listed(UNBOUNDED, dense(mask_function)[:, 0, 0])  # any mask of one query is just a set of keys

    def ahead() -> Tensor:
        """[queries, keys]: how far each key lies to the right of each query."""
        queries, keys = (torch.arange(length, device=device) for length in (q_length, kv_length))
        return (keys + kv_offset) - (queries + q_offset)[:, None]

    def in_segments(wanted: Tensor) -> SegmentedMask:
        if causal and attention_mask is not None:  # the padding's own queries would only add calls
            wanted = wanted & dense(_window_function(0, 0)).any(3, keepdim=True)
        return segment(wanted[:, 0])

    if not is_band:
        wanted = dense(mask_function)
        # An overlay of the model's own, as for images, seldom leaves a band. The layers read it when the graph runs.
        if torch.compiler.is_compiling() and (use_vmap or getattr(mask_function, "__name__", "") == "or_mask"):
            return wanted
        if _can_read(wanted) and not torch.equal(wanted, dense(band)):  # it may be a band of another size
            distances = ahead() * wanted.any(0)[0]
            window = max(-int(distances.min()), 0), max(int(distances.max()), 0)
            band = _window_function(*window)
        if not _holds((wanted == dense(band)).all(), NO_BAND):
            return in_segments(wanted)

    # A static cache has room beyond the last query, and knows its length only on the device.
    end = kv_length if window == UNBOUNDED else q_offset + (q_length - kv_offset)
    if attention_mask is None and isinstance(end, int) and end == kv_length:
        return Mask(window)
    is_bidirectional_window = window[1] > 0 or (not causal and window != UNBOUNDED)
    if is_bidirectional_window and not (isinstance(end, int) and end == kv_length):
        # The kernels put the last query at the last key, so keys past that query are cut off.
        is_cut = (dense(band) & (ahead()[-1] > 0)).any()
        if not _holds(~is_cut & (end <= kv_length), "a window that reaches past the last query (cross attention?)"):
            return in_segments(dense(band))
    ends = torch.zeros(batch_size, dtype=torch.int32, device=device) + end
    if attention_mask is None:
        return Mask(window, ends)
    padding = masking_utils.prepare_padding_mask(attention_mask.bool(), kv_length, kv_offset)
    visible = padding[:, kv_offset : kv_offset + kv_length] & (torch.arange(kv_length, device=device) < ends[:, None])
    return _padded(window, visible, ends, q_length) or in_segments(dense(band))


def _padded(window: tuple[int, int], visible: Tensor, ends: Tensor, queries: int) -> Mask | None:
    """A mask for several queries, of which the last stands at key `ends` - 1. None if gaps bend the band."""
    seen = visible.cumsum(1)
    left_pad = (seen == 0).sum(1, dtype=torch.int32).minimum(ends)
    run_ends = left_pad + seen[:, -1].int()
    has_no_gaps = (visible & (torch.arange(visible.shape[1], device=ends.device) >= run_ends[:, None])).sum() == 0
    if window[1] <= 0 and _can_read(visible) and has_no_gaps:
        return Mask(window, run_ends if window == UNBOUNDED else ends, left_pad)  # causal queries never look right
    if window == UNBOUNDED:
        return _listed(window, visible)
    slides = 0 <= window[0] < visible.shape[1] - 1 or 0 < window[1] < visible.shape[1] - 1
    if slides and not _holds(has_no_gaps, "a sliding window over padding that lies between tokens"):
        return None
    # With the padding taken out of the keys and moved to the front of the queries, each query stands at its own key.
    is_token = visible.gather(1, torch.arange(-queries, 0, device=ends.device) + ends[:, None])
    return _listed(window, visible, is_token.byte().argsort(dim=1, stable=True)[..., None, None])


def _listed(window: tuple[int, int], visible: Tensor, query_order: Tensor | None = None) -> Mask:
    """A mask that lists each request's visible keys, for the kernels to read as pages of one token."""
    batch, keys = visible.shape
    return Mask(
        window,
        lengths=visible.sum(1, dtype=torch.int32),
        key_order=(~visible).byte().argsort(dim=1, stable=True).int(),
        key_starts=torch.arange(batch, dtype=torch.int32, device=visible.device)[:, None] * keys,
        query_order=query_order,
    )


def _band_function(causal: bool, size: int | None) -> Callable[..., Tensor]:
    if size is None:
        return masking_utils.causal_mask_function if causal else masking_utils.bidirectional_mask_function
    if causal:
        return masking_utils.sliding_window_causal_mask_function(size)
    return masking_utils.sliding_window_bidirectional_mask_function(size)


def _window_function(left: int, right: int) -> Callable[..., Tensor]:
    return lambda batch, head, query, key: (key >= query - left) & (key <= query + right)


def _same_closure(found: Any, known: Any) -> bool:
    """Whether two functions have the same code and captured values, which spares comparing all their results."""
    if type(found) is not type(known):
        return False
    if isinstance(known, tuple):
        return len(found) == len(known) and all(map(_same_closure, found, known))
    if not callable(known):
        return found == known
    found_values, known_values = (tuple(cell.cell_contents for cell in f.__closure__ or ()) for f in (found, known))
    return found.__code__ is known.__code__ and _same_closure(found_values, known_values)


def _can_read(x: Tensor) -> bool:
    return not torch.compiler.is_compiling() and not (x.is_cuda and torch.cuda.is_current_stream_capturing())


def _holds(condition: Tensor, otherwise: str) -> bool:
    """A graph cannot branch on the condition, so there it becomes an assertion on the device."""
    if _can_read(condition):
        return bool(condition)
    message = f"in a graph, dqgemm attention cannot express {otherwise}. {ADVICE}"
    torch._assert_async(condition, message.replace('"', "'"))  # the compiler pastes it into a string literal
    return True
