"""How attn_implementation="dqgemm" says what it cannot do."""

from typing import Any, ClassVar, NoReturn

from torch import Tensor

ADVICE = 'Use attn_implementation="sdpa" or "eager" for this.'
READS_ITS_MASK = "a model that computes with its attention mask"


def unsupported(what: str) -> ValueError:
    return ValueError(f"dqgemm attention does not support {what}. {ADVICE}")


class NoTensor:
    """Passes through a model in place of a mask tensor, and raises if the model uses it as one."""

    ndim: ClassVar[int] = 4  # tells transformers that it is no padding mask

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"{type(self).__name__} has no attribute {name!r}")
        raise unsupported(READS_ITS_MASK)

    @classmethod
    def __torch_function__(cls, *arguments: Any, **options: Any) -> NoReturn:
        raise unsupported(READS_ITS_MASK)

    def _refuse(self, *operands: Any) -> NoReturn:
        raise unsupported(READS_ITS_MASK)

    __getitem__ = __setitem__ = __invert__ = __neg__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __and__ = __or__ = _refuse
