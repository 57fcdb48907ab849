"""Turning a float model into a quantized one, with or without calibration."""

from dqgemm.convert.model import quantize_model

__all__ = ["quantize_model"]
