"""A linear layer's `weight`, for the parts of vLLM that reach past its forward, such as LoRA and latent attention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.nn.weight_view import WeightView
from dqgemm.quant import PackedWeight

Piece = PackedWeight | Tensor  # some rows of a merged layer, which the checkpoint may have left in float


def shape_of(piece: Piece) -> tuple[int, int]:
    if isinstance(piece, Tensor):
        return piece.shape[0], piece.shape[1]
    return piece.format.out_features, piece.format.in_features


def weight_view(pieces: Sequence[Piece], dtype: torch.dtype) -> Tensor:
    return _view(pieces[0], dtype) if len(pieces) == 1 else _PiecesView(pieces, dtype)


def _view(piece: Piece, dtype: torch.dtype) -> Tensor:
    return piece if isinstance(piece, Tensor) else WeightView(piece, dtype)


class _PiecesView(WeightView):
    """Of weights of different formats, one below the other."""

    packed: Any

    def __new__(cls, pieces: Sequence[Piece], dtype: torch.dtype) -> "_PiecesView":
        shape = sum(shape_of(piece)[0] for piece in pieces), shape_of(pieces[0])[1]
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=_view(pieces[0], dtype).device)
        view.packed = pieces
        return view

    def _dequantize(self) -> Tensor:
        return torch.cat([_view(piece, self.dtype) for piece in self.packed])

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear:  # no one GEMM can run it
            args = [each._dequantize() if isinstance(each, cls) else each for each in args]
        return super().__torch_function__(func, types, args, kwargs)
