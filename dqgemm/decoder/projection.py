"""Layers that read the same input, run as one GEMM on the layers' own memory."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor

from dqgemm.gemm import cpu, cuda
from dqgemm.gemm.activations import ACTIVATIONS, output_width
from dqgemm.gemm.cuda import linked, resident
from dqgemm.gemm.cuda.linked import HalfNormed, NextNorm
from dqgemm.gemm.cuda.resident import Unnormed
from dqgemm.gemm.cuda.variants import layer_kernels
from dqgemm.nn import QuantLinear
from dqgemm.quant import PackedWeight
from dqgemm.quant.layout import PANEL_ROWS
from dqgemm.quant.shards import can_stack_panels, stack_panels
from dqgemm.runtime import Device, Kernel, device_facts, typical_device, wants_multistage

_adjoined: WeakValueDictionary[tuple[object, ...], Tensor] = WeakValueDictionary()  # by where their parts lie


class Part(NamedTuple):
    """The operands of one GEMM."""

    packed: PackedWeight
    bias: Tensor | None
    input_bits: int


class Projection:
    """The layers' outputs side by side; or, for a gate and an up layer with an activation, their gated product.

    Layers that cannot be merged take a GEMM each.
    """

    may_be_resident = False  # `keep_resident` decides

    def __init__(self, *layers: QuantLinear, activation: str | None = None) -> None:
        self.activation = activation
        self.width = output_width(sum(layer.out_features for layer in layers), activation)
        self.parts = [_merge(layers)] if _can_merge(layers) else [_merge([layer]) for layer in layers]

    def __call__(
        self,
        x: Tensor | HalfNormed | Unnormed,
        out: Tensor | None = None,
        residual: Tensor | None = None,
        *,
        input_bits: int = 16,
    ) -> Tensor:
        """Only a single GEMM takes a residual, which may be `out`. x is rounded only if `input_bits` allows it too."""
        if isinstance(x, HalfNormed):
            out = x.weighted.new_empty(len(x.weighted), self.width) if out is None else out
            linked.run(x, *self.parts[0][:2], self.activation, residual, out)
            return out
        rows = x.x if isinstance(x, Unnormed) else x
        out = rows.new_empty(len(rows), self.width) if out is None else out
        if isinstance(x, Unnormed) or self.takes_norm(x):
            resident.run(x, *self.parts[0][:2], self.activation, residual, out)
            return out
        multiply = partial(_multiply, x, input_bits)
        if len(self.parts) == 1:
            return multiply(self.parts[0], self.activation, residual, out)
        if self.activation:
            gate = multiply(self.parts[0], ACTIVATIONS[self.activation].function, None, out)
            return gate.mul_(multiply(self.parts[1], None, None, torch.empty_like(out)))
        widths = [part.packed.format.out_features for part in self.parts]
        for part, columns in zip(self.parts, out.split(widths, 1), strict=True):
            multiply(part, None, None, columns)
        return out

    def add_and_start_norm(self, x: Tensor, residual: Tensor, norm: NextNorm) -> HalfNormed | None:
        return linked.run(x, *self.parts[0][:2], self.activation, residual, residual, norm)

    def can_link(self, dtype: torch.dtype, device: Device) -> bool:
        """Whether it can start a norm, and finish one."""
        is_plain = len(self.parts) == 1 and self.width % PANEL_ROWS == 0
        return is_plain and linked.can_link(self.parts[0].packed, dtype, device)

    def takes_norm(self, x: Tensor) -> bool:
        """Whether its kernel for this input can do a norm by itself."""
        return (
            x.is_cuda
            and len(x) == 1
            and self.may_be_resident
            and self.fits_resident(x.dtype, device_facts(x.get_device()))
        )

    def fits_resident(self, dtype: torch.dtype, device: Device) -> bool:
        return self.can_link(dtype, device) and resident.can_run(self.parts[0].packed, self.activation, dtype, device)

    def linked_kernels(self, device: Device) -> list[Kernel]:
        return linked.layer_kernels(self.parts[0].packed.format, self.activation, device)

    def kernels(self, dtype: torch.dtype, device: Device) -> Iterator[Kernel]:
        if self.may_be_resident and self.fits_resident(dtype, device):
            yield resident.kernel(self.parts[0].packed.format.codec)
        activation = self.activation
        if activation and len(self.parts) > 1:
            activation = ACTIVATIONS[activation].function
        for packed, _, input_bits in self.parts:
            yield from layer_kernels(packed.format, dtype, device, (activation,), wants_multistage(), input_bits)
            activation = None


def keep_resident(projections: Sequence[Projection]) -> None:
    """Allows the resident kernel only if it can run every projection, since between other GEMMs it is slower."""
    hopper = typical_device("sm_90a")
    if all(projection.fits_resident(resident.DTYPE, hopper) for projection in projections):
        for projection in projections:
            projection.may_be_resident = True


def _multiply(
    x: Tensor, input_bits: int, part: Part, activation: str | None, residual: Tensor | None, out: Tensor
) -> Tensor:
    run = partial(cuda.run, spread=True) if x.is_cuda else cpu.run
    input_bits = max(input_bits, part.input_bits)
    run(x, part.packed, part.bias, activation, residual, out, batch_invariant=False, input_bits=input_bits)
    return out


def _can_merge(layers: Sequence[QuantLinear]) -> bool:
    bias_dtypes = {None if layer.bias is None else layer.bias.dtype for layer in layers}
    return len(bias_dtypes) == 1 and can_stack_panels([layer.packed for layer in layers])


def _merge(layers: Sequence[QuantLinear]) -> Part:
    """One weight and bias on the layers' own memory, which they keep alive for a graph even if the layers move."""
    merged = stack_panels([layer.packed for layer in layers], _adjoin)
    biases: list[Tensor] = [layer.bias for layer in layers if layer.bias is not None]
    return Part(merged, _adjoin(biases) if biases else None, max(layer.input_bits for layer in layers))


def _adjoin(tensors: Sequence[Tensor]) -> Tensor:
    """Concatenate the tensors and make them views of the result, unless another Decoder has done so already."""

    def places() -> tuple[object, ...]:
        return tuple((tensor.device, tensor.data_ptr(), tensor.shape, tensor.dtype) for tensor in tensors)

    if len(tensors) == 1:
        return tensors[0].detach().contiguous()
    if (whole := _adjoined.get(places())) is None:
        with torch.inference_mode(tensors[0].is_inference()):
            whole = torch.cat([tensor.detach() for tensor in tensors])
            for tensor, view in zip(tensors, whole.split([len(tensor) for tensor in tensors]), strict=True):
                tensor.data = torch.from_dlpack(view)  # a storage of its own, since safetensors refuses parts of one
        _adjoined[places()] = whole
    return whole
