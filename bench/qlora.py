"""Times a forward and backward pass through two decoder blocks with LoRA: int4 beside bfloat16, in milliseconds."""

import argparse
import copy
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

import dqgemm
from bench import report
from bench.report import OURS, count
from bench.timing import take_turns

BASELINE = "bfloat16"
MAX_ERROR = 0.2  # of the input's gradient; rounding sends a few tokens to other experts
ATTENTION = {"target_modules": ["q_proj", "k_proj", "v_proj", "o_proj"]}
DENSE = {"hidden_size": 4096, "intermediate_size": 14336, "num_attention_heads": 32, "num_key_value_heads": 8}
MIXTURE = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_attention_heads": 32, "num_key_value_heads": 4}
MIXTURE |= {"head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8}
SMALL = {"hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 64, "num_attention_heads": 4}
SMALL |= {"num_key_value_heads": 2, "head_dim": 32, "num_experts": 8, "num_experts_per_tok": 2}
# The blocks of Llama-3-8B and of Qwen3-30B-A3B, and what the adapter targets.
CASES: dict[str, tuple[str, dict[str, int], dict[str, Any]]] = {
    "dense": ("llama", DENSE, {"target_modules": "all-linear"}),
    "frozen-experts": ("qwen3_moe", MIXTURE, ATTENTION),
    "adapted-experts": ("qwen3_moe", MIXTURE, ATTENTION | {"target_parameters": ["gate_up_proj", "down_proj"]}),
}


def contenders(case: str, args: argparse.Namespace) -> dict[str, nn.Module]:
    """The float model has the quantized one's values, and both have the same adapter."""
    kind, sizes, targets = CASES[case]
    config = transformers.AutoConfig.for_model(
        kind, **(SMALL if args.small else sizes), num_hidden_layers=2, vocab_size=8, use_cache=False
    )
    with torch.device(args.device):
        ours = dqgemm.quantize_model(transformers.AutoModel.from_config(config, dtype=torch.bfloat16))
    models = {}
    for name, model in ((BASELINE, dqgemm.dequantize_model(copy.deepcopy(ours))), (OURS, ours)):
        torch.manual_seed(0)
        models[name] = peft.get_peft_model(model, peft.LoraConfig(r=args.rank, **targets)).train()
    return models


def step(model: nn.Module, x: Tensor, grad: Tensor) -> Tensor:
    """The gradient of x. The adapter gets its own too."""
    model.zero_grad()
    leaf = x.detach().requires_grad_()
    model(inputs_embeds=leaf).last_hidden_state.backward(grad)
    assert leaf.grad is not None
    return leaf.grad


def time_step(model: nn.Module, x: Tensor, grad: Tensor) -> float:
    """On the host's clock, since training is often bound by the host."""
    synchronize = torch.get_device_module(x.device).synchronize
    synchronize()
    start = time.perf_counter()
    step(model, x, grad)
    synchronize()
    return (time.perf_counter() - start) * 1e3


def measure(models: dict[str, Any], tokens: int, device: str) -> dict[str, float]:
    x, grad = torch.randn(2, 1, tokens, models[OURS].config.hidden_size, dtype=torch.bfloat16, device=device)
    expected, got = (step(model, x, grad).float() for model in models.values())
    if not (error := float((got - expected).norm() / expected.norm())) < MAX_ERROR:
        raise ValueError(f"wrong gradient, relative error {error:.3g}")
    return take_turns({name: partial(time_step, model, x, grad) for name, model in models.items()})


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.qlora", description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--tokens", nargs="+", type=count, default=[512, 2048])
    parser.add_argument("--rank", type=count, default=16)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--small", action="store_true", help="tiny blocks, which a CPU runs in seconds")
    parser.add_argument("--json", type=Path, default=Path("build/bench/qlora.json"), help="default: %(default)s")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    if args.device == "cuda":
        report.require_gpu()
    torch.manual_seed(0)
    rows = []
    for case in args.cases:
        models = contenders(case, args)
        for tokens in args.tokens:
            times = measure(models, tokens, args.device)
            report.print_times(f"{case} tokens={tokens} ratio={times[OURS] / times[BASELINE]:.2f}", times)
            rows.append({"case": case, "tokens": tokens, "ms": times})
    report.save(args.json, torch.cuda.get_device_name() if args.device == "cuda" else "cpu", vars(args), rows=rows)
    print(f"wrote {args.json}")


if __name__ == "__main__":
    main()
