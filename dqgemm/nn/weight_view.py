"""`QuantLinear.weight`, for code that reaches past a layer's forward."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_map_only

from dqgemm.gemm.linear import linear
from dqgemm.gemm.operators import dequantize_op
from dqgemm.nn.float32 import COMPUTE_DTYPE, needs_rounding
from dqgemm.quant import PackedWeight
from dqgemm.quant.header import flatten_weight

_READ_ONLY = "a quantized weight is read-only: change a float layer, and pass that to QuantLinear.from_float"


class WeightView(Tensor):
    """A read-only float tensor with no storage.

    Its shape, dtype and device cost nothing, `F.linear` runs on the packed weight, and any other operation
    works on a temporary dequantized copy. PyTorch's fused transformer layers step aside for a subclass.
    """

    packed: PackedWeight
    _is_hf_initialized = True  # some transformers models initialize a weight from its layer's parent

    def __new__(cls, packed: PackedWeight, dtype: torch.dtype) -> "WeightView":
        shape = (packed.format.out_features, packed.format.in_features)
        view = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.words.device)
        view.packed = packed
        return view

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView(shape={[*self.shape]}, dtype={self.dtype}, device={self.device})"

    def _dequantize(self) -> Tensor:
        return dequantize_op(*flatten_weight(self.packed), self.dtype)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is F.linear and len(args) > 1 and isinstance(args[1], cls) and not isinstance(args[0], cls):
            if needs_rounding(args[0], args[1].dtype):
                return linear(args[0].to(COMPUTE_DTYPE), args[1].packed, *args[2:], **kwargs).float()
            return linear(args[0], args[1].packed, *args[2:], **kwargs)
        if func in (Tensor.__setitem__, Tensor.data.__set__) and isinstance(args[0], cls):  # type: ignore[attr-defined]
            raise RuntimeError(_READ_ONLY)
        if func in (Tensor.tolist, Tensor.numpy, Tensor.__array__, Tensor.__deepcopy__):  # these bypass the dispatcher
            args = (args[0]._dequantize(), *args[1:])
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func is torch.ops.aten.detach.default:  # .data too, through which writes must not be silently lost
            return cls(args[0].packed, args[0].dtype)
        for position, argument in enumerate(func._schema.arguments):
            value = args[position] if position < len(args) else kwargs.get(argument.name)
            if argument.is_write and isinstance(value, cls):
                raise RuntimeError(_READ_ONLY)
        args, kwargs = tree_map_only(cls, cls._dequantize, (args, kwargs))
        return func(*args, **kwargs)
