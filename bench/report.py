"""What the benchmarks' command lines share: checks, printing and saving."""

import argparse
import json
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from bench.timing import left_out

OURS = "dqgemm"
Row = dict[str, Any]  # describes a case; row["us"] has the microseconds of each contender that ran


def count(text: str) -> int:
    """An argparse type."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return int(text)


def require_gpu() -> None:
    if not torch.cuda.is_available():
        sys.exit("This benchmark needs an NVIDIA GPU. `python -m bench.cpu` runs without one.")


def print_times(case: str, times: Mapping[str, float]) -> None:
    print(case, *(f" {name} {us:.1f}" for name, us in times.items()), flush=True)


def summed(rows: Iterable[Row], contender: str | None = None) -> dict[int, float]:
    """Microseconds over all layers, by token count: a contender's, or by default those of each layer's fastest peer.

    A token count is left out unless every layer has a time.
    """
    layers: dict[int, list[float]] = {}
    for row in rows:
        times = [us for name, us in row["us"].items() if (name == contender if contender else name != OURS)]
        layers.setdefault(row["tokens"], []).append(min(times, default=0.0))
    return {tokens: sum(times) for tokens, times in sorted(layers.items()) if all(times)}


def speed_ups(rows: list[Row], contender: str = OURS, baseline: str | None = None) -> dict[int, float]:
    theirs = summed(rows, baseline)
    return {tokens: theirs[tokens] / us for tokens, us in summed(rows, contender).items() if tokens in theirs}


def print_speed_ups(label: str, ratios: Mapping[int, float]) -> None:
    if ratios:
        print(f"{label}:", "; ".join(f"{tokens} tokens {ratio:.2f}" for tokens, ratio in ratios.items()))


def save(path: Path, device: str, settings: Mapping[str, Any], **results: Any) -> None:
    report = {"device": device, "torch": torch.__version__, "settings": settings, "left_out": left_out, **results}
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=1, default=str) + "\n")


def exit_unless_ours_ran() -> None:
    """A missing peer is ordinary. A failure of our own must not pass for a result."""
    if failures := [f"{name} failed: {why}" for name, why in left_out.items() if name.startswith(OURS)]:
        sys.exit("\n".join(failures))
