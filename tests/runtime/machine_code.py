"""Reads a kernel's instructions out of its binary, which is an ELF file."""

import struct

LDG, HMMA = 0x981, 0x23C


def instructions(compiled):
    """Each as a 128-bit integer."""
    cubin = compiled.cubin
    table, size, count, names_index = struct.unpack_from("<Q10xHHH", cubin, 0x28)
    sections = [struct.unpack_from("<I20xQQ", cubin, table + index * size) for index in range(count)]
    names, wanted = sections[names_index][1], f".text.{compiled.symbol}\0".encode()
    start, length = next(place for name, *place in sections if cubin.startswith(wanted, names + name))
    return [int.from_bytes(cubin[at : at + 16], "little") for at in range(start, start + length, 16)]


def is_miscompiled_copy(instruction):
    """Hopper's `LDGSTS [R+UR0], desc[UR1]`, which NVRTC 13.2 can make of a copy with a cache hint."""
    adds_uniform_register, has_descriptor = instruction & 0xFFF == 0xDAE, instruction >> 70 & 1
    return adds_uniform_register and has_descriptor


def stalls_on_lookup(code):
    """Whether a decode kernel's multiplications wait for the load before them, which is for the next block's page."""
    opcodes = [instruction & 0xFFF for instruction in code]
    multiplications = [at for at, opcode in enumerate(opcodes) if opcode == HMMA]
    lookup = max(at for at, opcode in enumerate(opcodes[: multiplications[0]]) if opcode == LDG)
    scoreboard = code[lookup] >> 110 & 7
    return any(instruction >> 116 + scoreboard & 1 for instruction in code[lookup + 1 : multiplications[-1]])
