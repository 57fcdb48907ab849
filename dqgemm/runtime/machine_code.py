"""Reads a kernel's instructions out of its binary, which is an ELF file, to find a fault of the compiler's."""

import struct

from dqgemm.runtime.kernel import Compiled

INSTRUCTION_BYTES = 16


def instructions(compiled: Compiled) -> list[int]:
    cubin = compiled.cubin
    table, size, count, names_index = struct.unpack_from("<Q10xHHH", cubin, 0x28)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    names, wanted = sections[names_index][1], f".text.{compiled.symbol}\0".encode()
    start, length = next(place for name, *place in sections if cubin.startswith(wanted, names + name))
    places = range(start, start + length, INSTRUCTION_BYTES)
    return [int.from_bytes(cubin[at : at + INSTRUCTION_BYTES], "little") for at in places]


def has_miscompiled_copy(compiled: Compiled) -> bool:
    """Hopper's illegal `LDGSTS [R+UR0], desc[UR1]`, which CUDA 13.0 to 13.3 can make of a copy with a cache hint."""
    adds_uniform_register, descriptor_bit = 0xDAE, 70
    return any(word & 0xFFF == adds_uniform_register and word >> descriptor_bit & 1 for word in instructions(compiled))
