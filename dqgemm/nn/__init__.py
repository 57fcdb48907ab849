"""Modules that hold packed weights."""

from importlib import import_module
from typing import Any

from dqgemm.nn.embedding import QuantEmbedding
from dqgemm.nn.experts import QuantExperts
from dqgemm.nn.linear import QuantLinear

__all__ = ["QuantEmbedding", "QuantExperts", "QuantLinear", "quantize_model"]


def __getattr__(name: str) -> Any:
    """Programs import quantize_model from here too. It is fetched late, because its package imports this one."""
    if name != "quantize_model":
        raise AttributeError(f"module 'dqgemm.nn' has no attribute {name!r}")
    return import_module("dqgemm.convert").quantize_model
