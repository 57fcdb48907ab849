"""The method that all the benchmarks share: check first, then let the contenders take turns, and report medians."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

COLD_BYTES = 200e6  # four times an H100's L2 cache
ROUNDS = 7
MAX_ERROR = 0.03  # of any row, relative to the mean norm of a row

T = TypeVar("T")
Call = Callable[[], Tensor]

left_out: dict[str, str] = {}  # the first failure of each contender


class Entry(NamedTuple):
    """One contender: the same work on different copies of the weights, and what the first call must return."""

    calls: Sequence[Call]
    expected: Tensor
    also_right: Sequence[Tensor] = ()  # for a contender that may or may not round its activations
    roundings: int = 1  # GEMMs in a row that may round them: a tiny error of the first moves some of the second's codes


def attempt(name: str, work: Callable[[], T]) -> T | None:
    """The result of `work`, or None after saying why contender `name` is left out."""
    try:
        return work()
    except Exception as error:
        if name not in left_out:
            left_out[name] = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
            print(f"# {name} left out: {left_out[name]}", flush=True)
        return None


def cold_copies(nbytes: int, cold_bytes: float = COLD_BYTES) -> int:
    """How many copies of a weight to rotate through, so that none is still cached when its turn comes again."""
    return max(4, math.ceil(cold_bytes / nbytes))


def build_copies(name: str, make: Callable[[], T], copies: int) -> list[T]:
    """The list is empty if contender `name` cannot be built."""
    return attempt(name, lambda: [make() for _ in range(copies)]) or []


def check(got: Tensor, *right: Tensor, roundings: int = 1) -> None:
    """Tells a wrong result from one that was rounded differently. The tests are the judge of accuracy."""

    def distance(expected: Tensor) -> float:
        errors = (got.float().reshape(expected.shape) - expected).norm(dim=-1)
        return (errors.max() / expected.float().norm(dim=-1).mean()).item()

    if not (error := min(map(distance, right))) < MAX_ERROR * roundings:
        raise ValueError(f"wrong result, relative error {error:.3g}")


def take_turns(timers: Mapping[str, Callable[[], float]], rounds: int = ROUNDS) -> dict[str, float]:
    """Each timer's median. Taking turns spreads drifting clocks and busy neighbours over all of them."""
    samples: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            samples[name].append(timer())
    return {name: statistics.median(times) for name, times in samples.items()}


def capture(entry: Entry, between: Call | None = None) -> torch.cuda.CUDAGraph:
    """A CUDA graph of the entry's calls, with `between` after each, whose replay has been checked."""
    for call in entry.calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in reversed(entry.calls):  # ends with the call whose result is known
            got = call()
            if between:
                between()
    got.fill_(math.nan)
    graph.replay()
    check(got, entry.expected, *entry.also_right, roundings=entry.roundings)
    return graph


def time_graph(graph: torch.cuda.CUDAGraph, calls: int) -> float:
    """Microseconds per call."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    graph.replay()  # keeps the GPU busy while the timed replay is submitted
    start.record()
    graph.replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / calls


def race(entries: Mapping[str, Entry], between: Call | None = None, rounds: int = ROUNDS) -> dict[str, float]:
    """GPU microseconds per call, for the contenders that run and are right."""
    timers = {}
    for name, entry in entries.items():
        if graph := attempt(name, partial(capture, entry, between)):
            timers[name] = partial(time_graph, graph, len(entry.calls))
    return take_turns(timers, rounds)


def time_host(calls: Sequence[Call]) -> float:
    """Microseconds per call on the host's clock."""
    start = time.perf_counter()
    for call in calls:
        call()
    return (time.perf_counter() - start) * 1e6 / len(calls)


def race_on_host(entries: Mapping[str, Entry], rounds: int = ROUNDS) -> dict[str, float]:
    """Like `race`, for work on the CPU."""

    def checked(entry: Entry) -> Callable[[], float]:
        check(entry.calls[0](), entry.expected, *entry.also_right, roundings=entry.roundings)
        return partial(time_host, entry.calls)

    timers = {name: attempt(name, partial(checked, entry)) for name, entry in entries.items()}
    return take_turns({name: timer for name, timer in timers.items() if timer}, rounds)
