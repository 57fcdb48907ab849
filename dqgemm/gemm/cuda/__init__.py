"""The GEMM on NVIDIA GPUs: its kernels' tiles, the planner that chooses among them, and their launches."""

from dqgemm.gemm.cuda.backend import dequantize, run

__all__ = ["dequantize", "run"]
