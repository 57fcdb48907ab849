"""A kernel finds in shared memory what the one before it left. Tests leave NaN there."""

from pathlib import Path

from dqgemm.runtime import Kernel, Struct, bind_kernel, current_stream, device_facts


class Fill(Struct):
    words: int


POISON = Kernel(str(Path(__file__).with_suffix(".cuh")), "poison", Fill)


def poison_shared_memory():
    device = device_facts(0)
    size = device.shared_per_block
    bind_kernel(POISON, 0, (device.sm_count, 1), 256, Fill(words=size // 4), size)(current_stream(0))
