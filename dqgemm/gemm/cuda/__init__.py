"""The GEMM on NVIDIA GPUs: its kernels' tiles, the planner that chooses among them, and their launches."""

from dqgemm.gemm.cuda.backend import run
from dqgemm.gemm.cuda.dense import dequantize, dequantize_pieces

__all__ = ["dequantize", "dequantize_pieces", "run"]
