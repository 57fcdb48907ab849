"""Times dqgemm beside whichever peers are installed, on a transformer block's linear layers, in microseconds."""

import argparse
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F

import dqgemm
from bench import report
from bench.cutlass import dequantize_then_gemm
from bench.peers import PEERS, Linear
from bench.report import OURS, Row, count
from bench.rounding import INPUT_TYPES, rounded_inputs
from bench.rounding_peers import E4M3, ROUNDING_PEERS
from bench.shapes import MODELS, Layer
from bench.timing import Entry, build_copies, cold_copies, race
from bench.weights import Weight
from dqgemm.quant import dequantize, prepack
from dqgemm.quant.formats import WEIGHT_TYPES

CONTENDERS = [*PEERS, *ROUNDING_PEERS, "cutlass", OURS]
TINYGEMM_TOKENS = 64  # beyond this it is many times slower than the rest, and would take most of the run
MEMORY_BOUND_TOKENS = 256  # beyond this, calls are long and bound by arithmetic: a few are enough


def measure(layer: Layer, args: argparse.Namespace, device: str = "cuda") -> Iterator[Row]:
    weight = Weight(layer.n, layer.k, args.bits, args.group, getattr(torch, args.dtype), device, args.weight_type)
    quantized = weight.quantized(args.asymmetric, args.act_order)
    our_dense = dequantize(quantized).to(weight.dtype)
    makers: dict[str, Callable[[], Linear]] = {
        name: partial(peer, weight) for name, peer in (PEERS | ROUNDING_PEERS).items()
    }
    makers["cutlass"] = lambda: dequantize_then_gemm(prepack(quantized), weight.dtype)
    options = {"batch_invariant": args.batch_invariant, "input_bits": args.input_bits}
    makers[OURS] = lambda: partial(dqgemm.linear, packed=prepack(quantized), **options)
    built = {name: build_copies(name, makers[name], cold_copies(weight.nbytes)) for name in args.only}
    scratch = torch.ones(4096, device=device)

    for tokens in args.tokens:
        x = torch.randn(tokens, layer.k, dtype=weight.dtype, device=device)
        theirs, ours = F.linear(x, weight.dense).float(), F.linear(x, our_dense).float()
        entries = {}
        for name, linears in built.items():
            if linears and not (name == "tinygemm" and tokens > TINYGEMM_TOKENS):
                rotation = linears * 2 if tokens <= MEMORY_BOUND_TOKENS else linears[:4]
                entries[name] = Entry([partial(linear, x) for linear in rotation], theirs if name in PEERS else ours)
            if linears and name in ROUNDING_PEERS:
                expected = F.linear(rounded_inputs(x, E4M3).to(x.dtype), linears[0].dense)
                entries[name] = entries[name]._replace(expected=expected)
        if args.input_bits == 8 and OURS in entries:
            rounded = [F.linear(rounded_inputs(x, each).to(x.dtype), our_dense) for each in INPUT_TYPES.values()]
            entries[OURS] = entries[OURS]._replace(also_right=rounded)
        times = race(entries, partial(scratch.mul_, 1.0) if args.spaced else None)
        moved = weight.nbytes + tokens * (layer.n + layer.k) * weight.dtype.itemsize
        yield {"layer": layer.name, "n": layer.n, "k": layer.k, "tokens": tokens, "bytes": moved, "us": times}


def measure_roof(dtype: torch.dtype) -> dict[str, float]:
    """What this GPU reaches on a large copy and on a large dense GEMM."""
    square = torch.randn(8192, 8192, dtype=dtype, device="cuda")
    source = square.repeat(2, 1)
    copy = partial(torch.empty_like(source).copy_, source)
    multiply = partial(F.linear, square, square)
    times = race({"copy": Entry([copy] * 4, source), "gemm": Entry([multiply] * 4, multiply())})
    return {"tb_per_s": 2 * source.nbytes / times["copy"] / 1e6, "tflop_per_s": 2 * 8192**3 / times["gemm"] / 1e6}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.gemm", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=MODELS, default=["llama3-8b"])
    parser.add_argument("--tokens", "--m", nargs="+", type=count, default=[1, 8, 16, 32, 64, 128, 256, 1024, 4096])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, help="the contenders to time")
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--weight-type", choices=WEIGHT_TYPES, default="int", help="FP8 and FP4 have fewer peers")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--group", type=int, choices=(32, 64, 128, 256, -1), default=128, help="-1: per channel")
    parser.add_argument("--asymmetric", action="store_true", help="our weight has zero points; the peers' has none")
    parser.add_argument("--act-order", action="store_true", help="our weight has a g_idx; the peers' has none")
    parser.add_argument("--batch-invariant", action="store_true", help="dqgemm runs in that mode")
    parser.add_argument("--spaced", action="store_true", help="a small PyTorch kernel follows each GEMM")
    parser.add_argument("--input-bits", type=int, choices=(8, 16), default=16, help="8: dqgemm may round activations")
    parser.add_argument("--json", type=Path, default=Path("build/bench/gemm.json"), help="default: %(default)s")
    args = parser.parse_args(argv)
    peers_round = args.input_bits == 8 or args.weight_type == "fp8"  # FP8 checkpoints are commonly run that way
    args.only = args.only or [name for name in CONTENDERS if peers_round or name not in ROUNDING_PEERS]
    return args


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    report.require_gpu()
    torch.manual_seed(0)
    device, roof = torch.cuda.get_device_name(), measure_roof(getattr(torch, args.dtype))
    print(f"# {device}: copies {roof['tb_per_s']:.2f} TB/s, multiplies {roof['tflop_per_s']:.0f} TFLOP/s")
    rows: list[Row] = []
    for model in args.models:
        for layer in MODELS[model]:
            for row in measure(layer, args):
                report.print_times(f"{model} {layer.name} n={layer.n} k={layer.k} tokens={row['tokens']}", row["us"])
                rows.append({"model": model, **row})
                report.save(args.json, device, vars(args), roof=roof, rows=rows)  # an interrupted run keeps its rows

    for model in args.models:
        block = [row for row in rows if row["model"] == model]
        totals = {name: report.summed(block, name) for name in args.only}
        for tokens in args.tokens:
            times = {name: total[tokens] for name, total in totals.items() if tokens in total}
            report.print_times(f"{model} all layers tokens={tokens}", times)
        peers = ", ".join(name for name in args.only if name != OURS and any(name in row["us"] for row in block))
        report.print_speed_ups(f"{model} speed-up over the fastest of {peers}", report.speed_ups(block))
    print(f"wrote {args.json}")
    report.exit_unless_ours_ran()


if __name__ == "__main__":
    main()
