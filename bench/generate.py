"""Times a quantized model's own generate beside Decoder's, on the CPU or a GPU."""

import argparse
import statistics
from collections.abc import Sequence
from typing import Any

import torch

import dqgemm
from bench.decoder import time_generate
from bench.report import count

ROUNDS = 3


def measure(model: Any, args: argparse.Namespace) -> dict[str, float]:
    """Tokens a second after the first: the median of rounds in which the two take turns."""
    model.generation_config.eos_token_id = None
    decoder = dqgemm.Decoder(model, args.batch, args.context + args.new_tokens)
    print(f"Decoder runs {decoder.path}")
    prompts = torch.randint(model.config.get_text_config().vocab_size, (args.batch, args.context), device=model.device)
    generators = {"transformers": model, "Decoder": decoder}
    rounds = [
        {name: time_generate(generator, prompts, args.new_tokens) for name, generator in generators.items()}
        for _ in range(ROUNDS)
    ]
    return {name: statistics.median(times[name]["tokens_per_s"] for times in rounds) for name in generators}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.generate", description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=count, default=1)
    parser.add_argument("--context", type=count, default=64, help="tokens in each prompt")
    parser.add_argument("--new-tokens", type=count, default=33)
    args = parser.parse_args(argv)
    if args.new_tokens < 2:
        parser.error("--new-tokens must be at least 2")
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    torch.manual_seed(0)
    theirs, ours = measure(dqgemm.from_pretrained(args.model, device=args.device), args).values()
    print(f"tokens/s on {args.device}: transformers {theirs:.1f}, Decoder {ours:.1f}, speed-up {ours / theirs:.2f}")


if __name__ == "__main__":
    main()
