"""The time that a model's first prompts lose with an empty kernel cache: as they come, after warm_up, and in a Decoder.

A prompt loses what it takes beyond the same prompt's time once everything is compiled.
"""

import argparse
import functools
import multiprocessing
import os
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest import mock

import torch

import dqgemm
from bench import report
from bench.decoder import LLAMA3_8B, random_model
from bench.report import Row, count
from dqgemm.runtime import launch
from dqgemm.runtime.cores import usable_cores

SIZES = LLAMA3_8B | {"num_hidden_layers": 2, "vocab_size": 4096}  # neither changes which kernels it needs
PROMPTS = (1, 23, 57, 9, 100, 150, 260, 400, 700, 1100, 1700, 2500)
CASES = ("cold", "warm_up", "Decoder")
NEW_TOKENS = 2


def time_prompt(generator: Any, tokens: int) -> float:
    ids = torch.ones(1, tokens, dtype=torch.long, device=generator.device)
    start = time.perf_counter()
    generator.generate(ids, attention_mask=ids, max_new_tokens=NEW_TOKENS, do_sample=False).cpu()
    return time.perf_counter() - start


@functools.cache
def quantized_model(prompts: tuple[int, ...], device: str) -> Any:
    """The float model answers the prompts first, so that the start of PyTorch's own kernels is not counted."""
    model = random_model(SIZES, device)
    model.set_attn_implementation("eager")
    for tokens in prompts:
        time_prompt(model, tokens)
    model.set_attn_implementation("dqgemm")
    return dqgemm.quantize_model(model)


def prepare(prompts: tuple[int, ...], device: str) -> None:
    """Builds the model in a worker, without sending it back."""
    quantized_model(prompts, device)


def measure(case: str, prompts: tuple[int, ...], device: str) -> Row:
    """It needs a process that has compiled nothing yet."""
    generator, loads, load = quantized_model(prompts, device), [], launch.load

    def timed_load(*arguments: Any) -> Any:
        start = time.perf_counter()
        function = load(*arguments)
        loads.append(time.perf_counter() - start)
        return function

    with tempfile.TemporaryDirectory() as empty, mock.patch.dict(os.environ, DQGEMM_CACHE_DIR=empty):
        start = time.perf_counter()
        if case == "warm_up":
            dqgemm.warm_up(generator, progress=False)
        elif case == "Decoder":
            generator = dqgemm.Decoder(generator, max_batch=1, max_length=max(prompts) + NEW_TOKENS)
        before = time.perf_counter() - start
        with mock.patch.object(launch, "load", timed_load):
            first = [time_prompt(generator, tokens) for tokens in prompts]
        dqgemm.warm_up(generator, progress=False)  # so that nothing compiles beside the second round
    lost = [seconds - time_prompt(generator, tokens) for tokens, seconds in zip(prompts, first, strict=True)]
    return {"case": case, "before_s": before, "lost_s": lost, "waiting_for_kernels_s": sum(loads)}


def print_table(prompts: Sequence[int], rows: Sequence[Row]) -> None:
    lines = [("before the first prompt", [row["before_s"] for row in rows])]
    lines += [(f"lost at {tokens} tokens", [row["lost_s"][i] for row in rows]) for i, tokens in enumerate(prompts)]
    lines.append(("lost in all", [sum(row["lost_s"]) for row in rows]))
    lines.append(("of it, waiting for kernels", [row["waiting_for_kernels_s"] for row in rows]))
    print(f"seconds, on {usable_cores()} cores".ljust(28), *(f"{row['case']:>8}" for row in rows))
    for name, values in lines:
        print(name.ljust(28), *(f"{value:8.3f}" for value in values))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.first_use", description=__doc__)
    parser.add_argument("--prompts", type=count, nargs="+", default=PROMPTS, help="their lengths, in order")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--json", type=Path, default=Path("build/bench/first_use.json"), help="default: %(default)s")
    args = parser.parse_args(argv)
    report.require_gpu()
    rows = run(args.cases, tuple(args.prompts), "cuda")
    print_table(args.prompts, rows)
    report.save(args.json, torch.cuda.get_device_name(), vars(args), cores=usable_cores(), rows=rows)


def run(cases: Sequence[str], prompts: tuple[int, ...], device: str) -> list[Row]:
    """Each case has a process of its own. They start together, and are then timed one at a time."""
    with ExitStack() as stack:
        pools = [stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))) for _ in cases]
        wait([pool.submit(prepare, prompts, device) for pool in pools])
        return [pool.submit(measure, case, prompts, device).result() for pool, case in zip(pools, cases, strict=True)]


if __name__ == "__main__":
    main()
