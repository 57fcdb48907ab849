"""Times every plausible plan for a model's layers, and says how far the planner's choice is from the best.

    python -m bench.sweep --models qwen2.5-7b --tokens 3 24 48 --json sweep.json

bench.fit turns the JSON into the cost model's constants.
"""

import argparse
import json
import math
import statistics
from collections.abc import Iterator
from dataclasses import astuple
from pathlib import Path

import torch

from bench.rounding import rounded_inputs
from bench.shapes import MODELS
from bench.timing import check, cold_copies, time_graph
from dqgemm.gemm.cuda import dequantize
from dqgemm.gemm.cuda.cost import microseconds
from dqgemm.gemm.cuda.plan import candidates
from dqgemm.gemm.cuda.problem import Gemm, Operands
from dqgemm.gemm.cuda.rounding import bind_rounding, rounded_bytes, rounded_type
from dqgemm.gemm.cuda.tile import GemmPlan, Launcher
from dqgemm.quant import WeightFormat, empty_packed, prepack, quantize
from dqgemm.quant.formats import WEIGHT_TYPES, resolve_scheme
from dqgemm.runtime import Device, compile_all, current_stream, device_facts

MOST_CALLS = 48  # small layers then stay in L2, as they do in a small model


class Case:
    """A GEMM with random operands, and copies of its weight to rotate through."""

    def __init__(self, gemm: Gemm) -> None:
        format, self.gemm = gemm.format, gemm
        weight = torch.randn(format[:2], device="cuda", dtype=format.scale_dtype) * 0.02
        scheme = (format.bits, format.group_size, not format.has_zeros)
        packed = prepack(quantize(weight, *scheme, weight_type=format.weight_type))
        copies = min(cold_copies(packed.words.nbytes), MOST_CALLS if gemm.tokens <= 256 else 4)
        self.weights = [(packed.words.clone(), packed.records.clone(), packed.exponent) for _ in range(copies)]
        self.x = torch.randn(gemm.tokens, format.in_features, device="cuda", dtype=gemm.dtype)
        self.expected = (self.x @ dequantize(packed, gemm.dtype).T).float()
        if gemm.rounded_to:  # only the GEMM is timed
            x, self.x = self.x, self.x.new_empty(rounded_bytes(gemm), dtype=torch.uint8)
            bind_rounding(gemm, format.in_features, 0)(current_stream(0), x.data_ptr(), 0, self.x.data_ptr())
            self.expected = rounded_inputs(x, gemm.rounded_to).float() @ dequantize(packed, gemm.dtype).float().T
        self.out = torch.empty_like(self.expected, dtype=gemm.dtype)
        self.operands = Operands(format.in_features, format.in_features, gemm.width, gemm.width)
        self.calls = [[tensor.data_ptr() for tensor in weight] for weight in self.weights]
        self.calls *= math.ceil(12 / copies) if gemm.tokens <= 256 else 1

    def time(self, launch: Launcher, rounds: int = 2) -> float:
        graph, x, out, stream = torch.cuda.CUDAGraph(), self.x.data_ptr(), self.out.data_ptr(), current_stream(0)
        self.out.fill_(math.nan)
        graph.capture_begin()  # torch.cuda.graph would also collect garbage, which takes longer than the timing
        for weight in self.calls:
            launch(stream, x, *weight, 0, 0, out, 0, 0)
        graph.capture_end()
        time = statistics.median(time_graph(graph, len(self.calls)) for _ in range(rounds))
        check(self.out, self.expected)
        return time


def plausible(gemm: Gemm, device: Device, args: argparse.Namespace) -> list[GemmPlan]:
    """The planner's choice first."""
    predicted = {plan: microseconds(gemm, plan, device) for plan in candidates(gemm, device, args.multistage)}
    ranked = sorted(predicted, key=predicted.__getitem__)
    return [plan for plan in ranked if predicted[plan] <= args.within * predicted[ranked[0]]]


def format_of(n: int, k: int, args: argparse.Namespace) -> WeightFormat:
    return empty_packed(
        n, k, args.bits, args.group, not args.asymmetric, args.dtype, "meta", weight_type=args.weight_type
    ).format


def sweep(args: argparse.Namespace) -> Iterator[dict[str, object]]:
    device = device_facts(0)
    codec = format_of(64, 1024, args).codec
    rounded_to = rounded_type(codec, device, args.multistage) if args.input_bits == 8 else None
    blocks = {
        (model, tokens): [
            Gemm(format_of(n, k, args), args.dtype, tokens, rounded_to=rounded_to) for _, n, k in MODELS[model]
        ]
        for model in args.models
        for tokens in args.tokens
    }
    plans = {gemm: plausible(gemm, device, args) for block in blocks.values() for gemm in block}
    kernels = {plan.kernel(gemm) for gemm in plans for plan in plans[gemm]}
    compile_all((kernel, device.arch) for kernel in kernels)

    for (model, tokens), block in blocks.items():
        chosen = best = 0.0
        for gemm in block:
            case = Case(gemm)
            times = {plan: case.time(plan.bind(gemm, case.operands, 0)) for plan in plans[gemm]}
            # The least of many timings is partly luck, so the two plans that are compared are timed again.
            finalists = plans[gemm][0], min(times, key=times.__getitem__)
            again = {plan: case.time(plan.bind(gemm, case.operands, 0), rounds=5) for plan in finalists}
            chosen, best = chosen + again[finalists[0]], best + min(again.values())
            rows = [
                [plan.tile.family, *astuple(plan.tile), plan.splits, plan.stages, round(time, 2)]
                for plan, time in times.items()
            ]
            yield {
                "model": model,
                "n": gemm.width,
                "k": gemm.format.in_features,
                "tokens": tokens,
                "rounded_to": rounded_to and str(rounded_to).removeprefix("torch."),
                "plans": rows,
            }
        print(
            f"{model} tokens={tokens}: planned {chosen:.1f} us, best {best:.1f} us, {chosen / best - 1:+.1%}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama3-8b"])
    parser.add_argument("--tokens", nargs="+", type=int, default=[3, 24, 48, 96, 200, 700])
    parser.add_argument("--dtype", type=lambda name: getattr(torch, name), default=torch.bfloat16)
    parser.add_argument("--weight-type", choices=WEIGHT_TYPES, default="int")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--group", type=int, default=128, help="-1: one scale per output channel")
    parser.add_argument("--input-bits", type=int, choices=(8, 16), default=16)
    parser.add_argument("--asymmetric", action="store_true")
    parser.add_argument("--multistage", action="store_true", help="the kernels for sm_80 and later, also on Hopper")
    parser.add_argument("--within", type=float, default=2.0, help="skip plans predicted this many times slower")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("this benchmark needs an NVIDIA GPU")
    args.bits, args.group = resolve_scheme(args.bits, args.group, args.weight_type)
    format = {
        "weight_type": args.weight_type,
        "bits": args.bits,
        "group": args.group,
        "asymmetric": args.asymmetric,
        "dtype": str(args.dtype)[6:],
    }
    cases = []
    try:
        with torch.cuda.stream(torch.cuda.Stream()):
            cases.extend(sweep(args))
    finally:  # an interrupted sweep keeps what it has measured
        if args.json:
            args.json.write_text(json.dumps({"device": device_facts(0), "format": format, "cases": cases}))


if __name__ == "__main__":
    main()
