from collections.abc import Sequence
from typing import ClassVar

# csrc/runtime. All but TensorMap raise RuntimeError without a driver for CUDA 12.8 or later.

def driver_version() -> int: ...
def device_count() -> int: ...
def is_green(stream: int) -> bool: ...

class Device:
    name: str
    major: int
    minor: int
    sm_count: int
    shared_per_block: int
    shared_per_sm: int
    l2_bytes: int
    def __init__(self, index: int) -> None: ...

class Function:
    def __init__(self, cubin: bytes, symbol: str, index: int) -> None: ...

class TensorMap:
    def __init__(
        self,
        pointer: int,
        element_bytes: int,
        dims: Sequence[int],
        strides_bytes: Sequence[int],
        box: Sequence[int],
        swizzle_bytes: int,
    ) -> None: ...

class Launch:
    def __init__(
        self,
        function: Function,
        grid: Sequence[int],
        threads: int,
        shared_bytes: int,
        cluster: int,
        overlap: bool,
        tail: bytes,
        maps: Sequence[TensorMap],
    ) -> None: ...
    def __call__(self, stream: int, /, *pointers: int) -> None: ...

# csrc/cpu, and the enums that it shares with the CUDA kernels

class FloatType:
    __members__: ClassVar[dict[str, FloatType]]
    value: int

class Activation:
    __members__: ClassVar[dict[str, Activation]]
    value: int

_Matrix = tuple[int, int, int, int]

def cpu_kernels() -> list[str]: ...
def cpu_formats() -> list[str]: ...
def cpu_is_threaded() -> bool: ...
def cpu_linear(
    kernel: int,
    format: int,
    threads: int,
    tokens: int,
    x: _Matrix,
    weight: tuple[int, ...],
    bias: _Matrix,
    residual: _Matrix,
    out: _Matrix,
    function: int,
    gated: bool,
    /,
) -> None: ...
def cpu_rms_norm(
    threads: int,
    tokens: int,
    groups: int,
    width: int,
    epsilon: float,
    x: _Matrix,
    addend: _Matrix,
    gain: _Matrix,
    out: _Matrix,
    /,
) -> None: ...
def cpu_attention_step(*fields: float | _Matrix) -> None: ...  # the threads, then AttentionStep's fields in order
