"""Times a quantized model's own generate beside Decoder's, on the CPU or a GPU."""

import argparse
import statistics
import time
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import dqgemm
from bench.models import SHAPES, random_model
from bench.report import count

SAMPLING = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8, "repetition_penalty": 1.05}  # Qwen2.5's


class Stopwatch:
    """A streamer that notes when the prompt, and then each token, reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, tokens: Tensor) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def time_generate(generator: Any, prompts: Tensor, new_tokens: int, **settings: Any) -> dict[str, float]:
    options = {"attention_mask": torch.ones_like(prompts), "do_sample": False, "max_new_tokens": new_tokens} | settings
    generator.generate(prompts, **options)  # the whole length, since cuDNN plans anew for each
    start, watch = time.perf_counter(), Stopwatch()
    generator.generate(prompts, streamer=watch, **options)
    _, first, *later = watch.times
    return {"first_token_ms": (first - start) * 1e3, "tokens_per_s": len(prompts) * len(later) / (later[-1] - first)}


def measure(model: Any, args: argparse.Namespace) -> dict[str, float]:
    """Tokens a second after the first: the median of rounds in which the contenders take turns."""
    model.generation_config.eos_token_id = None
    decoder = dqgemm.Decoder(model, args.batch, args.context + args.new_tokens)
    print(f"Decoder runs {getattr(decoder, 'path', 'the fused step')}")  # release 0.1 can be timed too
    prompts = torch.randint(model.config.get_text_config().vocab_size, (args.batch, args.context), device=model.device)
    contenders: dict[str, tuple[Any, dict[str, Any]]] = {} if args.decoder_only else {"transformers": (model, {})}
    contenders |= {"Decoder": (decoder, {}), "Decoder, sampling": (decoder, SAMPLING)}
    rates: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(args.rounds):
        for name, (generator, settings) in contenders.items():
            rates[name].append(time_generate(generator, prompts, args.new_tokens, **settings)["tokens_per_s"])
    return {name: statistics.median(each) for name, each in rates.items()}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.generate", description=__doc__)
    parser.add_argument(
        "models",
        nargs="*",
        default=["HuggingFaceTB/SmolLM2-135M-Instruct"],
        help=f"checkpoints, or for random weights {', '.join(SHAPES)}; default: %(default)s",
    )
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--batch", type=count, default=1)
    parser.add_argument("--context", type=count, default=64, help="tokens in each prompt")
    parser.add_argument("--new-tokens", type=count, default=33)
    parser.add_argument("--embedding-bits", type=int, choices=(4, 8))
    parser.add_argument("--decoder-only", action="store_true", help="leave out transformers' generate, which is slow")
    parser.add_argument("--rounds", type=count, default=3)
    args = parser.parse_args(argv)
    if args.new_tokens < 2:
        parser.error("--new-tokens must be at least 2")
    return args


def load(name: str, args: argparse.Namespace) -> Any:
    scheme = {"embedding_bits": args.embedding_bits} if args.embedding_bits else {}
    if name in SHAPES:
        return random_model(SHAPES[name], args.device, **scheme)
    return dqgemm.from_pretrained(name, device=args.device, **scheme)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    for name in args.models:
        torch.manual_seed(0)
        rates = measure(load(name, args), args)
        figures = [f"{contender} {rate:.1f}" for contender, rate in rates.items()]
        figures += [] if args.decoder_only else [f"speed-up {rates['Decoder'] / rates['transformers']:.2f}"]
        print(f"{name}, tokens/s on {args.device}: {'; '.join(figures)}", flush=True)


if __name__ == "__main__":
    main()
