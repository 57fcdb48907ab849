"""A linear layer's `weight`, for the parts of vLLM that reach past its forward, such as LoRA and latent attention."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dqgemm.nn.weight_view import WeightView
from dqgemm.quant import PackedWeight


def weight_view(pieces: Sequence[PackedWeight], dtype: torch.dtype) -> Tensor:
    return WeightView(pieces[0], dtype) if len(pieces) == 1 else _PiecesView(pieces, dtype)


class _PiecesView(WeightView):
    """Of weights of different formats, one below the other."""

    packed: Any

    def __new__(cls, pieces: Sequence[PackedWeight], dtype: torch.dtype) -> "_PiecesView":
        shape = sum(piece.format.out_features for piece in pieces), pieces[0].format.in_features
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=pieces[0].words.device)
        view.packed = pieces
        return view

    def _dequantize(self) -> Tensor:
        return torch.cat([WeightView(piece, self.dtype) for piece in self.packed])

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is F.linear:  # no one GEMM can run it
            args = [each._dequantize() if isinstance(each, cls) else each for each in args]
        return super().__torch_function__(func, types, args, kwargs)
