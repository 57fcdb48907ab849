"""A kernel, before and after compilation."""

from typing import NamedTuple

from dqgemm.runtime.arguments import Struct


class Kernel(NamedTuple):
    source: str  # a header, relative to csrc/kernels
    entry: str  # the C++ name of a __global__ function in it, with any template arguments
    arguments: type[Struct] | None = None  # its first parameter, whose layout the build then checks
    includes: tuple[str, ...] = ()  # further headers, which define types that `entry` names

    @property
    def text(self) -> str:
        """What the compiler is given."""
        lines = "".join(f'#include "{header}"\n' for header in (self.source, *self.includes))
        return lines + (self.arguments.assertions(self.entry) if self.arguments else "")


class Compiled(NamedTuple):
    cubin: bytes
    symbol: str  # the entry's mangled name
    log: str  # includes ptxas's report of registers, spills and shared memory
    compiler: str  # NVRTC's version, such as "13.0"


class CompileError(RuntimeError):
    """A kernel did not build, or something needed to build it is missing."""
