"""What the C++ side calls things: template instances, types, and the values of its enums."""

import torch

from dqgemm import _C

TYPES = {
    torch.float16: "dq::f16",
    torch.bfloat16: "dq::bf16",
    torch.float32: "dq::f32",
    torch.float8_e4m3fn: "dq::e4m3",
    torch.int8: "dq::int8_t",
}
FLOAT_TYPES = {getattr(torch, name): member.value for name, member in _C.FloatType.__members__.items()}


def instance(template: str, *arguments: object) -> str:
    spelled = (str(argument).lower() if isinstance(argument, bool) else str(argument) for argument in arguments)
    return f"dq::{template}<{', '.join(spelled)}>"
