"""The kernels around the experts' GEMMs, with their arguments. csrc/kernels/experts explains the fields."""

from collections.abc import Sequence

import torch

from dqgemm.gemm.cuda.arguments import ChoiceFormat
from dqgemm.runtime import Int64, Kernel, Struct
from dqgemm.runtime.names import TYPES, instance


class Dispatch(Struct, pointers=("x", "choices", "weights", "sorted_x", "places", "routes")):
    x_stride: Int64
    format: ChoiceFormat
    in_features: int
    out_vectors: int
    pairs: int
    top_k: int
    tile_tokens: int
    max_routes: int
    rows: int
    row_multiple: int
    x_type: int
    weight_type: int
    token_scales: int


class Combine(Struct, pointers=("results", "places", "choices", "weights", "out", "residual")):
    format: ChoiceFormat
    stride: int
    width: int
    top_k: int
    weight_type: int
    wide_results: bool


class Routing(Struct, pointers=("x", "gain", "weight", "bias", "normed", "choices", "weights")):
    tokens: int
    experts: int
    width: int
    top_k: int
    normalized: bool
    blocks: int
    epsilon: float


DISPATCH = Kernel("experts/dispatch.cuh", "dq::dispatch", Dispatch)


def combine_kernel(dtype: torch.dtype) -> Kernel:
    return Kernel("experts/combine.cuh", instance("combine", TYPES[dtype]), Combine)


def router_kernel(dtype: torch.dtype) -> Kernel:
    return Kernel("experts/router.cuh", instance("route", TYPES[dtype]), Routing)


def kernels(dtypes: Sequence[torch.dtype]) -> list[Kernel]:
    return [DISPATCH, *map(combine_kernel, dtypes), *map(router_kernel, dtypes)]
