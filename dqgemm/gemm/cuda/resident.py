"""A lone token's GEMM in a decode step, on weights that wait in shared memory (csrc/kernels/gemm/sm90_resident.cuh)."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.gemm.activations import is_gated, kernel_function
from dqgemm.gemm.cuda.arguments import ResidentProblem
from dqgemm.gemm.cuda.backend import weight_pointers
from dqgemm.gemm.cuda.linked import DTYPE, can_link, has_kernels
from dqgemm.gemm.cuda.problem import Encoding
from dqgemm.quant import PackedWeight, WeightFormat
from dqgemm.quant.formats import Codec
from dqgemm.runtime import Device, Kernel, addresses, bind_kernel, ceil_div, current_stream, device_facts, plan_cache
from dqgemm.runtime.names import FLOAT_TYPES, instance

WARPS, STRIP_ROWS, STEP_CHUNKS, STEP_COLUMNS = 16, 16, 2, 128
THREADS = 32 * WARPS
MOST_COLUMNS = 3 * 8 * THREADS
MOST_CHOICES = 32  # a lane for each
# An SM must hold two kernels' blocks at once, so these two sizes add up to what it has. Beside a block that asks for
# 90 KB or less, a large one starts late, probably because the SM has then given the rest of its memory to L1.
LEAST_SHARED_BYTES, MOST_SHARED_BYTES = 95 << 10, 126 << 10


class Unnormed(NamedTuple):
    """An RMSNorm that is left to the kernel that takes its result."""

    x: Tensor
    gain: Tensor
    epsilon: float


class Layer(NamedTuple):
    """A dense layer; or a stack of experts' down matrices, of which the token has chosen `top_k`."""

    format: WeightFormat
    activation: str | None = None
    experts: int = 1
    top_k: int = 1

    @property
    def halves(self) -> int:
        return 1 + is_gated(self.activation)

    @property
    def strips(self) -> int:
        """Of the output."""
        return self.format.out_features // (self.experts * self.halves * STRIP_ROWS)

    @property
    def columns(self) -> int:
        return self.top_k * self.format.in_features

    def shared_bytes(self, device: Device) -> int:
        strip_bytes = self.columns // STEP_COLUMNS * _piece_bytes(self.format.codec) + 4 * WARPS * STRIP_ROWS
        return ceil_div(self.strips, device.sm_count) * self.halves * strip_bytes + self.columns * DTYPE.itemsize

    def fits(self, device: Device) -> bool:
        is_small = self.columns <= MOST_COLUMNS and self.strips <= WARPS * device.sm_count
        return (
            is_small and self.format.in_features % STEP_COLUMNS == 0 and self.shared_bytes(device) <= MOST_SHARED_BYTES
        )


def can_run(packed: PackedWeight, activation: str | None, dtype: torch.dtype, device: Device) -> bool:
    """A gated weight also needs whole panels in each half."""
    return can_link(packed, dtype, device) and Layer(packed.format, activation).fits(device)


def run(
    x: Tensor | Unnormed,
    packed: PackedWeight,
    bias: Tensor | None,
    activation: str | None,
    residual: Tensor | None,
    out: Tensor,
) -> None:
    """Writes activation(x W^T + bias) + residual to out, which may not be x. All tensors are contiguous.

    The kernel reads the weight, bias and gains while the kernels before it still run, so those may not write them.
    """
    x, gain, epsilon = x if isinstance(x, Unnormed) else (x, None, 0.0)
    index = x.get_device()
    launch = _bind(Layer(packed.format, activation), DTYPE if bias is None else bias.dtype, epsilon, index)
    launch(current_stream(index), *addresses(x, gain), *weight_pointers(packed), *addresses(bias, residual, out), 0, 0)


def can_add_experts(down: PackedWeight, experts: int, top_k: int, dtype: torch.dtype, device: Device) -> bool:
    """Scales of whole rows would differ between the experts, and so cannot wait for the finished sums."""
    is_plain = can_link(down, dtype, device) and not down.format.codec.channel_records and top_k <= MOST_CHOICES
    return is_plain and Layer(down.format, None, experts, top_k).fits(device)


def add_experts(
    hidden: int, down: PackedWeight, experts: int, choices: Tensor, shares: Tensor, residual: Tensor
) -> None:
    """Adds each chosen expert's share of `hidden[i] @ down[choices[i]].T` to a residual of whole panels.

    `hidden` is an address. The choices are int32 and all name an expert, and their shares are float32.
    """
    index, out = residual.get_device(), residual.data_ptr()
    launch = _bind(Layer(down.format, None, experts, choices.numel()), DTYPE, 0.0, index)
    launch(current_stream(index), hidden, 0, *weight_pointers(down), 0, out, out, choices.data_ptr(), shares.data_ptr())


def kernel(codec: Codec) -> Kernel:
    entry = instance("sm90_resident", Encoding.of(codec, DTYPE).cpp_type, _piece_bytes(codec))
    return Kernel("gemm/sm90_resident.cuh", entry, ResidentProblem, (codec.header,))


def kernels(device: Device, dtypes: Sequence[torch.dtype], codecs: Sequence[Codec]) -> list[Kernel]:
    return [kernel(codec) for codec in codecs for dtype in dtypes if has_kernels(dtype, device)]


def _piece_bytes(codec: Codec) -> int:
    records = Encoding.of(codec, DTYPE).records_in(STEP_CHUNKS) * codec.record_bytes
    return STRIP_ROWS * STEP_COLUMNS * codec.bits // 8 + records + 16


@plan_cache
def _bind(layer: Layer, bias_dtype: torch.dtype, epsilon: float, index: int) -> _C.Launch:
    """Every SM gets a block, even one with no strip. An SM left empty would take two of the next kernel's."""
    device, format = device_facts(index), layer.format
    arguments = ResidentProblem(
        strips=layer.strips,
        steps=layer.columns // STEP_COLUMNS,
        expert_steps=format.in_features // STEP_COLUMNS,
        experts=layer.experts,
        top_k=layer.top_k,
        records_per_panel=format.records_per_panel,
        bias_type=FLOAT_TYPES[bias_dtype],
        activation=kernel_function(layer.activation),
        gated=is_gated(layer.activation),
        inverse_width=1 / layer.columns,
        epsilon=epsilon,
    )
    # The experts' first GEMM leaves some SMs early, and those must have no room for a second block.
    least = device.shared_per_sm // 2 if layer.experts > 1 else LEAST_SHARED_BYTES
    shared_bytes = max(layer.shared_bytes(device), least)
    return bind_kernel(kernel(format.codec), index, (device.sm_count, 1), THREADS, arguments, shared_bytes)
