"""QuantLinear: nn.Linear with a packed weight."""

from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.gemm.checks import check_bias
from dqgemm.gemm.linear import linear
from dqgemm.gemm.operators import dequantize_op
from dqgemm.nn.float32 import COMPUTE_DTYPE, needs_rounding
from dqgemm.nn.packed_module import PackedModule, bias_parameter
from dqgemm.nn.weight_view import WeightView
from dqgemm.quant import PackedWeight, QuantizedWeight, check_packed, dequantize, empty_packed, prepack, quantize
from dqgemm.quant.header import flatten_weight


class QuantLinear(PackedModule, nn.Linear):
    """y = x @ W.T + bias, with W kept packed.

    The constructor makes a layer of zeros, to load a state dict into. `dtype` is that of the bias and of `weight`;
    the result always has x's dtype. It is an nn.Linear so that libraries such as PEFT recognize it.
    Set `batch_invariant` to make each row's bits independent of the rest of the batch.
    """

    bias: nn.Parameter | None  # type: ignore[assignment]
    batch_invariant: bool = False
    _is_hf_initialized = True  # transformers must not try to initialize it

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        *,
        bits: int = 4,
        group_size: int = 128,
        symmetric: bool = False,
        weight_type: str = "int",
        input_bits: int = 16,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        dtype = dtype or torch.get_default_dtype()
        self.in_features, self.out_features, self.input_bits = in_features, out_features, input_bits
        self._weight_dtype = dtype
        empty = empty_packed(
            out_features, in_features, bits, group_size, symmetric, dtype, device, weight_type=weight_type
        )
        self._set_packed("", empty)
        zeros = nn.Parameter(torch.zeros(out_features, device=device, dtype=dtype)) if bias else None
        self.register_parameter("bias", zeros)

    @classmethod
    def from_packed(
        cls, packed: PackedWeight, bias: Tensor | None = None, *, dtype: torch.dtype | None = None, input_bits: int = 16
    ) -> "QuantLinear":
        """A layer that shares `packed`'s tensors. A bias that is a Parameter is shared too; another is copied."""
        check_packed(packed)
        format = packed.format
        dtype = dtype or (format.scale_dtype if bias is None else bias.dtype)
        layer = cls(
            format.in_features, format.out_features, bias=False, input_bits=input_bits, device="meta", dtype=dtype
        )
        layer._set_packed("", packed)
        if bias is not None:
            check_bias(bias, (format.out_features,), packed.words.device)
            layer.bias = bias_parameter(bias)
        return layer

    @classmethod
    def from_float(
        cls,
        linear: nn.Module,
        bits: int = 4,
        group_size: int = 128,
        symmetric: bool = False,
        *,
        weight_type: str = "int",
        input_bits: int = 16,
    ) -> "QuantLinear":
        """Quantize an nn.Linear or a transformers Conv1D, which stays as it is. group_size=-1 is per channel."""
        weight = float_weight(linear)
        if weight.is_meta:
            raise ValueError("the weight is on the meta device, so it has no values: load the layer first")
        packed = prepack(quantize(weight, bits, group_size, symmetric, weight_type=weight_type))
        bias: Any = linear.bias
        if bias is not None:
            bias = nn.Parameter(bias.detach().clone(), bias.requires_grad)
        return cls.from_packed(packed, bias, dtype=weight.dtype, input_bits=input_bits).train(linear.training)

    @classmethod
    def from_quantized(
        cls,
        codes: Tensor,
        scales: Tensor,
        zeros: Tensor | None = None,
        *,
        bits: int,
        group_size: int,
        g_idx: Tensor | None = None,
        bias: Tensor | None = None,
        weight_type: str = "int",
        global_scales: Tensor | None = None,
        input_bits: int = 16,
    ) -> "QuantLinear":
        """A layer whose weight is (codes - zeros) * scales.

        codes is uint8 [out, in]; scales and zeros are [out, groups]; zeros=None means 2 ** (bits - 1).
        g_idx gives each input column's group, for act-order weights. `QuantizedWeight` describes the other types.
        """
        weight = QuantizedWeight(
            codes, scales, zeros, bits, group_size, g_idx, weight_type=weight_type, global_scales=global_scales
        )
        return cls.from_packed(prepack(weight), bias, input_bits=input_bits)

    @property
    def packed(self) -> PackedWeight:
        """The weight, as `dqgemm.linear` takes it. It shares the layer's buffers."""
        return self._get_packed("")

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A read-only stand-in for nn.Linear's weight, which takes no memory until its values are used."""
        if torch.compiler.is_compiling():  # the compiler drops this unless the values are used
            return dequantize_op(*flatten_weight(self.packed), self._weight_dtype)
        return WeightView(self.packed, self._weight_dtype)

    def dequantize(self) -> Tensor:
        """The weight as float32 [out_features, in_features]."""
        return dequantize(self.packed)

    def forward(self, input: Tensor) -> Tensor:
        if needs_rounding(input, self._weight_dtype):
            return QuantLinear.forward(self, input.to(COMPUTE_DTYPE)).float()
        try:
            bias = self._parameters["bias"]  # Module.__getattr__ takes half a microsecond
        except KeyError:  # pruning and parametrizations put it elsewhere
            bias = self.bias
        return linear(
            input, self._get_packed(""), bias, batch_invariant=self.batch_invariant, input_bits=self._input_bits
        )

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, bias={self.bias is not None}, "
            f"{self._scheme_repr()}, symmetric={not self._format.has_zeros}"
        )


def linear_class(module: nn.Module) -> type | None:
    """nn.Linear or transformers' Conv1D, if the module is a float instance of one. transformers is not imported."""
    if isinstance(module, QuantLinear):
        return None
    for base in type(module).__mro__:
        if base is nn.Linear or (base.__name__ == "Conv1D" and base.__module__.startswith("transformers.")):
            return base
    return None


def float_weight(module: nn.Module) -> Tensor:
    """The [out, in] weight of an nn.Linear or a Conv1D."""
    base = linear_class(module)
    if base is None:
        raise TypeError(f"expected an nn.Linear or a transformers Conv1D, but got a {type(module).__name__}")
    weight: Any = module.weight
    return weight.detach() if base is nn.Linear else weight.detach().T
