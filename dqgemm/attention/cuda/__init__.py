"""Attention on NVIDIA GPUs: its kernels' tiles, the planner that chooses among them, and their launches."""

from dqgemm.attention.cuda.backend import attend, merge

__all__ = ["attend", "merge"]
