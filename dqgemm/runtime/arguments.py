"""A kernel's arguments by name. Building the kernel proves that its C++ struct has the same layout."""

import ctypes
import dataclasses
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, get_args

from typing_extensions import dataclass_transform

Int64 = Annotated[int, ctypes.c_int64]

_SCALARS = {int: ctypes.c_int32, bool: ctypes.c_int32, float: ctypes.c_float}

# NVRTC has no <cstddef>, so this is the definition that its own headers give offsetof.
_PRELUDE = """
#define DQ_OFFSET(field) __INTADDR__(&static_cast<Arguments*>(nullptr)->field)
#define DQ_FIELD(field) static_cast<Arguments*>(nullptr)->field
template <class First, class... Rest> First first_parameter(void (*)(First, Rest...));
template <class T> constexpr char kKind = 'i';
template <> constexpr char kKind<float> = 'f';
template <class T> constexpr char kKind<T*> = 'p';
"""
_KINDS = {ctypes.c_void_p: "p", ctypes.c_float: "f"}


@dataclass_transform(kw_only_default=True, frozen_default=True)
class Struct:
    """The first parameter of a kernel, or a part of it. Fields are int, Int64, bool, float or another Struct.

    It starts with the `pointers`, which every call of a launch passes anew. An instance holds the other fields.
    """

    layout: ClassVar[type[ctypes.Structure]]

    def __init_subclass__(cls, pointers: Sequence[str] = ()) -> None:
        dataclasses.dataclass(frozen=True, kw_only=True)(cls)
        fields: list[tuple[str, Any]] = [(name, ctypes.c_void_p) for name in pointers]
        fields += [(name, _c_type(annotation)) for name, annotation in cls.__annotations__.items()]
        cls.layout = type(cls.__name__, (ctypes.Structure,), {"_fields_": fields})

    def tail(self) -> bytes:
        """The bytes that follow the pointers."""
        first_constant = next(offset for _, offset, kind in _leaves(self.layout) if kind is not ctypes.c_void_p)
        return bytes(self._in_c())[first_constant:]

    @classmethod
    def assertions(cls, entry: str) -> str:
        """C++ that compiles only if the kernel `entry` takes every field where, and as what, it is declared here."""
        lines = [f"using Arguments = decltype(first_parameter(&{entry}));"]
        for name, offset, kind in _leaves(cls.layout):
            size, letter = ctypes.sizeof(kind), _KINDS.get(kind, "i")
            same_type = f"sizeof(DQ_FIELD({name})) == {size} && kKind<decltype(DQ_FIELD({name}))> == '{letter}'"
            lines.append(f'static_assert(DQ_OFFSET({name}) == {offset} && {same_type}, "Python has another {name}");')
        lines.append(f'static_assert(sizeof(Arguments) == {ctypes.sizeof(cls.layout)}, "Python lacks a field");')
        return _PRELUDE + "\n".join(lines) + "\n"

    def _in_c(self) -> ctypes.Structure:
        values = {name: value._in_c() if isinstance(value, Struct) else value for name, value in vars(self).items()}
        in_c = self.layout(**values)
        for name, value in values.items():  # ctypes would keep the low bits
            if isinstance(value, int) and isinstance(kept := getattr(in_c, name), int) and kept != value:
                raise ValueError(f"{name} is {value}, which is too large for the kernel")
        return in_c


def _c_type(annotation: Any) -> Any:
    if get_args(annotation):
        return get_args(annotation)[1]
    return _SCALARS.get(annotation) or annotation.layout


def _leaves(layout: Any, prefix: str = "", start: int = 0) -> Iterator[tuple[str, int, Any]]:
    """The dotted name, offset and type of each field, with those of nested structs in their place."""
    for name, kind in layout._fields_:
        offset = start + getattr(layout, name).offset
        if issubclass(kind, ctypes.Structure):
            yield from _leaves(kind, f"{prefix}{name}.", offset)
        else:
            yield prefix + name, offset, kind
