"""Checks on a kernel's instructions."""

LDG, HMMA = 0x981, 0x23C


def stalls_on_lookup(code):
    """Whether a decode kernel's multiplications wait for the load before them, which is for the next block's page."""
    opcodes = [instruction & 0xFFF for instruction in code]
    multiplications = [at for at, opcode in enumerate(opcodes) if opcode == HMMA]
    lookup = max(at for at, opcode in enumerate(opcodes[: multiplications[0]]) if opcode == LDG)
    scoreboard = code[lookup] >> 110 & 7
    return any(instruction >> 116 + scoreboard & 1 for instruction in code[lookup + 1 : multiplications[-1]])
