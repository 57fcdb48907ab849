"""Times a block of experts: dqgemm beside Humming, on the same routing, in microseconds."""

import argparse
import copy
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from bench import report
from bench.report import OURS, Row, count
from bench.rounding import INPUT_TYPES, rounded_inputs
from bench.timing import Entry, attempt, build_copies, cold_copies, race
from bench.weights import Weight
from dqgemm.experts.mixture import Mixture
from dqgemm.experts.operators import run_experts
from dqgemm.gemm.activations import PLAIN_GATE, Gate, activate
from dqgemm.quant import prepack

BLOCK, GEMMS = "humming-block", "humming-gemms"


class Block(NamedTuple):
    """Its sizes are multiples of 64."""

    experts: int
    top_k: int
    hidden: int
    intermediate: int
    weight_type: str = "int"
    has_biases: bool = False
    gate: Gate = PLAIN_GATE


BLOCKS = {
    "qwen3-30b-a3b": Block(experts=128, top_k=8, hidden=2048, intermediate=768),
    "gpt-oss-20b": Block(
        32, 4, 2880, 2880, "mxfp4", True, Gate(input_limit=7.0, up_limit=7.0, up_offset=1.0, slope=1.702)
    ),
}


def reference(
    x: Tensor, mixture: Mixture, index: Tensor, weights: Tensor, rounded_to: torch.dtype | None = None
) -> tuple[Tensor, ...]:
    """Each route's hidden activations, each route's unweighted output, and each token's result."""

    def inputs(rows: Tensor) -> Tensor:
        return (rounded_inputs(rows, rounded_to) if rounded_to else rows).float()

    hidden = x.new_empty(index.numel(), mixture.intermediate_size)
    outputs = x.new_empty(index.numel(), mixture.hidden_size, dtype=torch.float32)
    for expert in index.unique().tolist():
        (routes,) = torch.where(index.flatten() == expert)
        gate_up, down = mixture.dequantize_expert(expert)
        first_bias, second_bias = (None if bias is None else bias[expert].float() for bias in mixture.biases)
        sums = F.linear(inputs(x[routes // index.size(1)]), gate_up, first_bias)
        hidden[routes] = activate(sums, mixture.activation, mixture.gate).to(x.dtype)
        outputs[routes] = F.linear(inputs(hidden[routes]), down, second_bias)
    return hidden, outputs, (outputs.unflatten(0, index.shape) * weights[..., None]).sum(1)


def humming(*arguments: Any) -> Any:
    from bench.humming_experts import HummingExperts

    return HummingExperts(*arguments)


def gemms_alone(blocks: list[Any], x: Tensor, index: Tensor, hidden: Tensor, outputs: Tensor) -> Entry:
    return Entry([block.gemms_alone(x, index, hidden) for block in blocks], outputs)


def measure(block: Block, args: argparse.Namespace, device: str = "cuda") -> Iterator[Row]:
    dtype, shapes = (
        getattr(torch, args.dtype),
        ((2 * block.intermediate, block.hidden), (block.hidden, block.intermediate)),
    )
    stacks = [Weight(block.experts * n, k, 4, 128, dtype, device, block.weight_type) for n, k in shapes]
    biases = [
        torch.randn(block.experts, n, dtype=dtype, device=device) / 4 if block.has_biases else None for n, _ in shapes
    ]
    expert_bytes = sum(stack.nbytes for stack in stacks) // block.experts
    copies = cold_copies(block.top_k * expert_bytes)  # one token reads only its own experts

    def packed(asymmetric: bool) -> Mixture:
        gate_up, down = (prepack(stack.quantized(asymmetric)) for stack in stacks)
        return Mixture(gate_up, down, "swiglu", block.gate, biases[0], biases[1], input_bits=args.input_bits)

    theirs, ours = packed(False), packed(args.asymmetric)
    our_blocks = build_copies(OURS, partial(copy.deepcopy, ours), copies)
    their_blocks = build_copies("humming", partial(humming, stacks, biases, block.experts, block.gate), copies)

    for tokens in args.tokens:
        x = torch.randn(tokens, block.hidden, dtype=dtype, device=device)
        logits, index = torch.randn(tokens, block.experts, device=device).topk(block.top_k)
        index, weights = index.int(), logits.softmax(-1)
        entries = {}
        if their_blocks:
            hidden, outputs, result = reference(x, theirs, index, weights)
            if entry := attempt(GEMMS, partial(gemms_alone, their_blocks * 2, x, index, hidden, outputs)):
                entries[GEMMS] = entry
            entries[BLOCK] = Entry([partial(each, x, index, weights) for each in their_blocks * 2], result)
        *_, result = reference(x, ours, index, weights)
        input_types = INPUT_TYPES.values() if args.input_bits == 8 else ()
        rounded = [reference(x, ours, index, weights, each)[-1] for each in input_types]
        calls = [partial(run_experts, x, each, index, weights) for each in our_blocks * 2]
        entries[OURS] = Entry(calls, result, rounded, roundings=2 if rounded else 1)
        used = len(index.unique())
        yield {"tokens": tokens, "experts_used": used, "bytes": used * expert_bytes, "us": race(entries)}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.experts", description=__doc__)
    parser.add_argument("--model", choices=BLOCKS, default="qwen3-30b-a3b", help="int4, or MXFP4 for gpt-oss")
    parser.add_argument("--tokens", "--m", nargs="+", type=count, default=[1, 16, 256])
    parser.add_argument("--dtype", choices=("bfloat16", "float16"), default="bfloat16")
    parser.add_argument("--asymmetric", action="store_true", help="our weights have zero points; Humming's have none")
    parser.add_argument("--input-bits", type=int, choices=(8, 16), default=16, help="8: dqgemm may round activations")
    parser.add_argument("--json", type=Path, default=Path("build/bench/experts.json"), help="default: %(default)s")
    return parser.parse_args(argv)


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    report.require_gpu()
    torch.manual_seed(0)
    rows = []
    for row in measure(BLOCKS[args.model], args):
        report.print_times(
            f"tokens={row['tokens']} experts={row['experts_used']} MB={row['bytes'] / 1e6:.0f}", row["us"]
        )
        rows.append(row)
        report.save(args.json, torch.cuda.get_device_name(), vars(args), rows=rows)
    report.print_speed_ups("speed-up over Humming's whole block", report.speed_ups(rows, baseline=BLOCK))
    report.print_speed_ups("speed-up over Humming's two GEMMs alone", report.speed_ups(rows, baseline=GEMMS))
    print(f"wrote {args.json}")
    report.exit_unless_ours_ran()


if __name__ == "__main__":
    main()
