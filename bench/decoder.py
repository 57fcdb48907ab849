"""Times a whole Llama-3-8B with random int4 weights through Decoder, beside vLLM's kernels and transformers."""

import argparse
import copy
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForCausalLM, LlamaConfig

import dqgemm
from bench import report
from bench.generate import time_generate
from bench.report import Row, count
from bench.timing import attempt, take_turns
from bench.vllm_step import VllmStep

LLAMA3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
}
STEPS = 8  # in each timed round


def random_model(sizes: dict[str, int], device: str) -> Any:
    config = LlamaConfig(**sizes, eos_token_id=None)
    with torch.device(device):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def time_steps(decoder: dqgemm.Decoder, tokens: Tensor, context: int) -> float:
    """GPU microseconds from tokens to logits. Each step is rewound, so that its token is the last of `context`."""
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    for step in range(STEPS + 1):
        if step == 1:  # the first keeps the GPU busy while the others are submitted
            start.record()
        decoder._runner.lengths.fill_(context - 1)
        decoder._runner.step(tokens)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) * 1e3 / STEPS


def measure(sizes: dict[str, int], args: argparse.Namespace, device: str = "cuda") -> Iterator[Row]:
    plain = random_model(sizes, device)
    options = {name: getattr(args, name) for name in ("symmetric", "input_bits", "embedding_bits")}
    model = dqgemm.quantize_model(copy.deepcopy(plain), **options)
    for batch in args.batches:
        decoder = dqgemm.Decoder(model, batch, args.context + args.new_tokens, kv_bits=args.kv_bits)
        prompts = torch.randint(sizes["vocab_size"], (batch, args.context), device=device)
        row: Row = {"batch": batch, "Decoder": time_generate(decoder, prompts, args.new_tokens)}
        if device == "cuda":
            decoder.prefill(prompts[:, 1:])
            row |= take_turns({"step_us": partial(time_steps, decoder, prompts[:, 0], args.context)})
        yield row | {"transformers": time_generate(plain, prompts, args.new_tokens)}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.decoder", description=__doc__)
    parser.add_argument("--batches", nargs="+", type=count, default=[1, 16, 64])
    parser.add_argument("--context", type=count, default=1024, help="tokens in each prompt")
    parser.add_argument("--new-tokens", type=count, default=17)
    parser.add_argument("--kv-bits", type=int, choices=(4, 8))
    parser.add_argument("--embedding-bits", type=int, choices=(4, 8), help="of the embedding and the output layer")
    parser.add_argument("--symmetric", action="store_true", help="weights without zero points")
    parser.add_argument("--input-bits", type=int, choices=(8, 16), default=16, help="8: prefill may round activations")
    parser.add_argument("--json", type=Path, default=Path("build/bench/decoder.json"), help="default: %(default)s")
    args = parser.parse_args(argv)
    if min(args.context, args.new_tokens) < 2:
        parser.error("--context and --new-tokens must be at least 2")
    return args


@torch.no_grad()
def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    report.require_gpu()
    torch.manual_seed(0)
    rows, vllm = [], attempt("vllm", VllmStep)
    for row in measure(LLAMA3_8B, args):
        print(f"batch={row['batch']}: a Decoder step takes {row['step_us']:.0f} us")
        if vllm:
            row["vllm_step_us"] = vllm.microseconds(row["batch"], args.context)
            report.print_times(f"batch={row['batch']}: a step of vLLM's kernels, in us, with", row["vllm_step_us"])
        for name in ("Decoder", "transformers"):
            report.print_times(f"batch={row['batch']} {name}.generate:", row[name])
        rows.append(row)
        report.save(args.json, torch.cuda.get_device_name(), vars(args), rows=rows)
    print(f"wrote {args.json}")


if __name__ == "__main__":
    main()
