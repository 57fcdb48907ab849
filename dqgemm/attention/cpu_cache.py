"""The CPU backend's reads and writes of keys and values."""

import torch
from torch import Tensor

from dqgemm.attention.call import Keys, Store
from dqgemm.attention.quantized import QuantizedKV


class Request:
    """One request's keys, at the positions from `first` to `end`."""

    def __init__(self, keys: Keys, index: int) -> None:
        self.keys, self.index = keys, index
        inner, offsets, table = keys.k.data.shape[1], keys.offsets, keys.table
        room = inner if table is None else table.shape[-1] * inner
        in_pages = table is not None and table.ndim == 2
        self.offset = 0 if offsets is None or in_pages else max(0, min(int(offsets[index]), room))
        self.capacity = room - self.offset
        if keys.lengths is not None:
            end = int(keys.lengths[index]) + keys.appended
        else:
            end = keys.max_length if offsets is None else int(offsets[index + 1]) - int(offsets[index])
        self.end = max(0, min(end, self.capacity))
        self.first = 0 if keys.left_pad is None else max(0, min(int(keys.left_pad[index]), self.end))

    def read(self, start: int, stop: int) -> tuple[Tensor, Tensor]:
        """Keys and values, float32 [kv_heads, stop - start, features]. A rotation is not undone."""
        outer, inner, found = self._locate(torch.arange(start, stop, device="cpu"))

        def gather(store: Store) -> Tensor:
            rows = _indexable(store._replace(rotated=False))[outer, inner]
            values = rows.float() if isinstance(rows, Tensor) else rows.dequantize()
            if len(values) < len(found):
                values = values.new_zeros(len(found), *values.shape[1:]).index_put_((found,), values)
            return values.transpose(0, 1)

        return gather(self.keys.k), gather(self.keys.v)

    def write(self, start: int, k: Tensor, v: Tensor) -> None:
        positions = torch.arange(start, start + len(k), device="cpu")
        fits = (positions >= 0) & (positions < self.capacity)
        outer, inner, found = self._locate(positions[fits])
        _indexable(self.keys.v)[outer, inner] = v[fits][found]
        _indexable(self.keys.k)[outer, inner] = k[fits][found]

    def _locate(self, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """The two indices of those positions that lie within the stores, and which positions they are."""
        keys, positions = self.keys, self.offset + positions
        outer_size, inner_size, _, _ = keys.k.data.shape
        if keys.table is not None:
            pages = keys.table[self.index] if keys.table.ndim == 2 else keys.table
            outer, inner = pages[positions // inner_size].long(), positions % inner_size
        else:
            slot = 0 if keys.offsets is not None else self.index if keys.slots is None else int(keys.slots[self.index])
            outer, inner = torch.full_like(positions, slot), positions
        found = (outer >= 0) & (outer < outer_size)
        return outer[found], inner[found], found


def _indexable(store: Store) -> Tensor | QuantizedKV:
    data, scales, bits, rotated = store
    return data if scales is None else QuantizedKV(data, scales, bits, rotated=rotated)
