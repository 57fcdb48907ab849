"""Decoder: generating from a transformers model, with one CUDA graph for each decode step."""

from dqgemm.decoder.decoder import Decoder

__all__ = ["Decoder"]
