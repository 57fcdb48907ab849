"""Chooses a GEMM's kernel, tile, split and pipeline depth from its shape and the device. Pure, and needs no GPU."""

import functools
from collections.abc import Iterator

from dqgemm.gemm.cuda.cost import microseconds
from dqgemm.gemm.cuda.problem import Gemm, Plan
from dqgemm.gemm.cuda.tiles import RESERVED_SHARED, TILES, Encoding, Tile
from dqgemm.runtime import Device, ceil_div

MAX_STAGES = 12
MAX_MULTISTAGE_STAGES = 5
SPLITS = {"multistage": (1, 2, 4, 8), "stream": (1, 2, 4), "persistent": (1,)}
INVARIANT_TOKENS = (1, 64, 2048)  # a batch-invariant order of summation is chosen for the best balance over these


@functools.cache
def tiles_for(encoding: Encoding, device: Device, multistage: bool) -> list[Tile]:
    """The tiles that can be built for this encoding and device."""
    multistage = multistage or device.arch != "sm_90a"
    family = dict.fromkeys(tile.suited_to(encoding) for tile in TILES if (tile.kernel == "multistage") == multistage)
    return [tile for tile in family if stage_counts(tile, encoding, False, device)]


@functools.cache
def stage_counts(tile: Tile, encoding: Encoding, gated: bool, device: Device) -> list[int]:
    """The deepest pipelines with which one, two or more blocks share an SM."""

    def deepest(blocks: int) -> int:
        budget = min(device.shared_per_block, device.shared_per_sm // blocks - RESERVED_SHARED)
        return max((n for n in range(MAX_STAGES + 1) if tile.shared_bytes(encoding, gated, n) <= budget), default=0)

    if tile.kernel == "multistage":  # its depth is compiled in, so there is only one
        depth = deepest(2) if deepest(2) >= 3 else deepest(1)
        return [min(depth, MAX_MULTISTAGE_STAGES)] if depth >= 2 else []
    sharing = (1,) if tile.kernel == "persistent" else (1, 2, 3, 4)
    depths = sorted({n for n in map(deepest, sharing) if n >= 2})
    return [n for n in depths if n > 2] or depths  # with two, nothing loads while a stage is handed over


def candidates(gemm: Gemm, device: Device, multistage: bool = False) -> Iterator[Plan]:
    """Every plan that computes `gemm` correctly."""
    for tile in tiles_for(gemm.encoding, device, multistage):
        if not _suits(tile, gemm):
            continue
        steps = gemm.steps(tile)
        most_splits = 1 if gemm.experts and tile.kernel == "multistage" else steps  # no workspace for absent tiles
        for splits in (n for n in SPLITS[tile.kernel] if n <= most_splits):
            depths = stage_counts(tile, gemm.encoding, gemm.gated, device)
            if tile.kernel == "stream":
                depths = sorted({min(n, ceil_div(steps, splits)) for n in depths})
            yield from (Plan(tile, splits, stages) for stages in depths)


def _suits(tile: Tile, gemm: Gemm) -> bool:
    if tile.kernel == "persistent":
        return gemm.aligned_output and not gemm.experts and (tile.team_rows == 128 or not gemm.gated)
    return tile.rows % 128 == 0 or not gemm.gated


@functools.lru_cache(maxsize=4096)
def plan(gemm: Gemm, device: Device, multistage: bool = False, batch_invariant: bool = False) -> Plan:
    """The candidate that the cost model expects to be fastest."""
    plans = list(candidates(gemm, device, multistage))
    if batch_invariant:
        order = _invariant_order(gemm._replace(tokens=1, aligned_output=False), device, multistage)
        plans = [plan for plan in plans if plan.summation_order == order]
    return min(plans, key=lambda plan: microseconds(gemm, plan, device))


@functools.lru_cache(maxsize=4096)
def plan_experts(gate_up: Gemm, down: Gemm, device: Device, multistage: bool = False) -> tuple[Plan, Plan]:
    """The two GEMMs share one list of token tiles, so their tiles must hold equally many tokens."""

    def best_by_tokens(gemm: Gemm) -> dict[int, tuple[float, Plan]]:
        timed = [(microseconds(gemm, plan, device), plan) for plan in candidates(gemm, device, multistage)]
        return {plan.tile.tokens: (time, plan) for time, plan in sorted(timed, reverse=True)}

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
