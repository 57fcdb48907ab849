"""Times QuantLinear beside nn.Linear on the CPU, with weights rotated past the cache, in microseconds."""

import argparse
import copy
import platform
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import nn

from bench import report
from bench.report import OURS, count
from bench.timing import Entry, cold_copies, race_on_host
from dqgemm import _C, QuantLinear
from dqgemm.gemm.cpu import chosen_kernel
from dqgemm.quant import prepack, quantize
from dqgemm.quant.formats import WEIGHT_TYPES

FEW_TOKENS = 16  # beyond this, calls are long and bound by arithmetic: one is enough


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.cpu", description=__doc__)
    parser.add_argument("--shape", nargs=2, type=count, default=[4096, 14336], metavar=("OUT", "IN"))
    parser.add_argument("--tokens", "--m", nargs="+", type=count, default=[1, 4, 16, 128])
    parser.add_argument("--dtype", choices=("bfloat16", "float16", "float32"), default="bfloat16")
    parser.add_argument("--weight-type", choices=WEIGHT_TYPES, default="int")
    parser.add_argument("--bits", type=int, choices=(4, 8), default=4)
    parser.add_argument("--group", type=int, choices=(32, 64, 128, 256, -1), default=128, help="-1: per channel")
    parser.add_argument("--cold-mb", type=float, default=400, help="megabytes of weights to rotate through")
    parser.add_argument("--json", type=Path, default=Path("build/bench/cpu.json"), help="default: %(default)s")
    return parser.parse_args(argv)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    torch.manual_seed(0)
    device = f"{platform.machine()}, {_C.cpu_kernels()[chosen_kernel()]} kernel, {torch.get_num_threads()} threads"
    print(f"# {device}")
    (n, k), dtype = args.shape, getattr(torch, args.dtype)
    packed = prepack(
        quantize(torch.randn(n, k).to(dtype) / k**0.5, args.bits, args.group, weight_type=args.weight_type)
    )
    ours, our_bytes = QuantLinear.from_packed(packed), packed.words.nbytes + packed.records.nbytes
    exact = ours.dequantize()
    theirs = nn.Linear(k, n, bias=False, device="meta")
    theirs.weight = nn.Parameter(exact.to(dtype))
    layers = {
        name: [copy.deepcopy(layer) for _ in range(cold_copies(nbytes, args.cold_mb * 1e6))]
        for name, layer, nbytes in (("nn.Linear", theirs, theirs.weight.nbytes), (OURS, ours, our_bytes))
    }

    rows = []
    for tokens in args.tokens:
        x = torch.randn(tokens, k).to(dtype)
        expected, used = x.float() @ exact.T, slice(None if tokens <= FEW_TOKENS else 1)
        entries = {name: Entry([partial(layer, x) for layer in each[used]], expected) for name, each in layers.items()}
        times = race_on_host(entries, rounds=15)
        report.print_times(f"n={n} k={k} tokens={tokens}", times)
        rows.append({"tokens": tokens, "us": times})
    report.print_speed_ups(f"speed-up over {args.dtype} nn.Linear", report.speed_ups(rows))
    report.save(args.json, device, vars(args), rows=rows)
    report.exit_unless_ours_ran()


if __name__ == "__main__":
    main()
