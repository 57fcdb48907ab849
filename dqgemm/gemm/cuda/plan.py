"""Chooses a GEMM's kernel, tile, split and pipeline depth from its shape and the device. Pure, and needs no GPU."""

import functools
from collections.abc import Iterator

from dqgemm.gemm.cuda import multistage as multistage_family
from dqgemm.gemm.cuda import persistent, stream
from dqgemm.gemm.cuda.cost import microseconds
from dqgemm.gemm.cuda.problem import Encoding, Gemm
from dqgemm.gemm.cuda.tile import GemmPlan, Tile
from dqgemm.runtime import Device

INVARIANT_TOKENS = (1, 64, 2048)  # a batch-invariant order of summation is chosen for the best balance over these


@functools.cache
def tiles_for(encoding: Encoding, device: Device, multistage: bool) -> list[Tile]:
    """The tiles that can be built for this encoding and device."""
    families = (stream, persistent) if device.arch == "sm_90a" and not multistage else (multistage_family,)
    tiles = (tile for family in families for tile in (family.BYTE_TILES if encoding.is_rounded else family.TILES))
    suited = dict.fromkeys(tile.suited_to(encoding) for tile in tiles)
    return [tile for tile in suited if tile.stage_counts(encoding, False, device)]


def candidates(gemm: Gemm, device: Device, multistage: bool = False) -> Iterator[GemmPlan]:
    """Every plan that computes `gemm` correctly."""
    for tile in tiles_for(gemm.encoding, device, multistage):
        # Past the end of K a stage's codes are stale. 8-bit instructions take them as they are, and 0 times NaN is NaN.
        if not (gemm.rounded_to and gemm.format.codec.has_nan_codes and gemm.chunks % tile.chunks):
            yield from tile.plans(gemm, device)


@functools.lru_cache(maxsize=4096)
def plan(gemm: Gemm, device: Device, multistage: bool = False, batch_invariant: bool = False) -> GemmPlan:
    """The candidate that the cost model expects to be fastest."""
    plans = list(candidates(gemm, device, multistage))
    if batch_invariant:
        order = _invariant_order(gemm._replace(tokens=1, aligned_output=False), device, multistage)
        plans = [plan for plan in plans if plan.summation_order == order]
    return min(plans, key=lambda plan: microseconds(gemm, plan, device))


@functools.lru_cache(maxsize=4096)
def plan_experts(gate_up: Gemm, down: Gemm, device: Device, multistage: bool = False) -> tuple[GemmPlan, GemmPlan]:
    """The two GEMMs share one list of token tiles, so their tiles must hold equally many tokens."""

    def best_by_tokens(gemm: Gemm) -> dict[int, tuple[float, GemmPlan]]:
        timed = [(microseconds(gemm, plan, device), plan) for plan in candidates(gemm, device, multistage)]
        return {plan.tile.tokens: (time, plan) for time, plan in sorted(timed, key=lambda pair: pair[0], reverse=True)}

    first, second = best_by_tokens(gate_up), best_by_tokens(down)
    tokens = min(sorted(first.keys() & second.keys()), key=lambda tokens: first[tokens][0] + second[tokens][0])
    return first[tokens][1], second[tokens][1]


@functools.lru_cache(maxsize=1024)
def _invariant_order(gemm: Gemm, device: Device, multistage: bool) -> tuple[int, ...]:
    """The order of summation that, kept at every batch size, loses least to the best plan of each."""
    slowdowns: dict[tuple[int, ...], float] = {}
    for tokens in INVARIANT_TOKENS:
        sized = gemm._replace(tokens=tokens)
        best: dict[tuple[int, ...], float] = {}
        for plan in candidates(sized, device, multistage):
            time = microseconds(sized, plan, device)
            best[plan.summation_order] = min(time, best.get(plan.summation_order, time))
        for order, time in best.items():
            slowdowns[order] = slowdowns.get(order, 0) + time / min(best.values())
    return min(slowdowns, key=slowdowns.__getitem__)
