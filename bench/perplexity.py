"""Measures a language model's perplexity on the first windows of a text file, in float32, with quantized weights."""

import argparse
import math
from collections.abc import Sequence
from inspect import signature
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from bench.report import count
from bench.rounding import INPUT_TYPES, rounded_inputs
from dqgemm import QuantExperts, QuantLinear, quantize_model
from dqgemm.attention import QuantizedKV
from dqgemm.integrations.calibration import calibration_tokens, read_text
from dqgemm.quant.formats import WEIGHT_TYPES, codec_class, resolve_scheme


class RoundedCache(DynamicCache):
    """Gives attention the keys (after rotary) and values that a quantized cache would hold."""

    def __init__(self, bits: int, rotated: bool) -> None:
        super().__init__()
        self.bits, self.rotated = bits, rotated

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        keys, values = (
            QuantizedKV.from_float(x, self.bits, rotated=self.rotated).dequantize(x.dtype) for x in (keys, values)
        )
        return super().update(keys, values, *args, **kwargs)


def simulate_rounding(model: nn.Module, dtype: torch.dtype) -> None:
    """The CPU never rounds activations, so hooks do it, for each layer whose format a GPU could run on this type."""

    def round_input(_: nn.Module, args: tuple[Tensor]) -> Tensor:
        (x,) = args
        return rounded_inputs(x.flatten(0, -2), dtype).to(x.dtype).view(x.shape)

    if any(isinstance(layer, QuantExperts) for layer in model.modules()):
        raise SystemExit("the rounding of experts' inputs can only be measured on a GPU")
    layers = [layer for layer in model.modules() if isinstance(layer, QuantLinear)]
    layers = [layer for layer in layers if dtype in layer.packed.format.codec.byte_operands]
    if not layers:
        raise SystemExit(f"no GPU multiplies these weights by {dtype} activations")
    for layer in layers:
        layer.register_forward_pre_hook(round_input)


@torch.no_grad()
def perplexity(model: nn.Module, windows: Tensor, kv_bits: int = 16, rotated: bool = False) -> float:
    """Each window is read from its start, and every token but its first is scored."""
    keyword = "cache" if "cache" in signature(model.forward).parameters else "past_key_values"  # by version
    losses = []
    for window in windows:
        cache = {"use_cache": False} if kv_bits == 16 else {keyword: RoundedCache(kv_bits, rotated)}
        losses.append(F.cross_entropy(model(window[None], **cache).logits[0, :-1].float(), window[1:]).item())
    return math.exp(sum(losses) / len(losses))


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.perplexity", description=__doc__)
    parser.add_argument("text", type=Path, help="a UTF-8 file")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M", help="default: %(default)s")
    parser.add_argument("--weight-type", choices=WEIGHT_TYPES, default="int")
    parser.add_argument("--bits", type=int, choices=(4, 8, 16), default=4, help="16: leave the weights in float")
    parser.add_argument("--group", type=int, choices=(32, 64, 128, 256, -1), help="-1: per channel; default: 64")
    parser.add_argument("--symmetric", action="store_true")
    parser.add_argument("--embedding-bits", type=int, choices=(4, 8), help="for the embedding and the output layer")
    parser.add_argument("--calibration", metavar="FILE|self", help="another text than the one that is measured")
    parser.add_argument("--calibration-windows", type=count, default=32)
    parser.add_argument("--input-bits", type=int, choices=(8, 16), default=16, help="of the layers' activations")
    parser.add_argument("--input-type", choices=INPUT_TYPES, help="the 8 bits that the CPU simulates; default: e4m3")
    parser.add_argument("--kv-bits", nargs="+", type=int, choices=(4, 8, 16), default=[16], help="16: a float cache")
    parser.add_argument("--rotated", action="store_true", help="the quantized caches are rotated")
    parser.add_argument("--windows", type=count, default=16)
    parser.add_argument("--length", type=count, default=512, help="tokens in a window")
    parser.add_argument("--device", default="cpu", help="a GPU computes in bfloat16")
    args = parser.parse_args(argv)
    if args.length < 2:
        parser.error("a window needs at least 2 tokens")
    if args.calibration and args.bits == 16:
        parser.error("--bits 16 leaves the weights in float, so there is nothing to calibrate")
    if args.bits == 16 and args.weight_type != "int":
        parser.error(f"--bits 16 leaves the weights in float, so they cannot be {args.weight_type}")
    if args.bits == 16 and args.input_bits == 8:
        parser.error("--input-bits 8 needs quantized weights")
    if args.input_bits == 8 and args.device == "cpu":
        args.input_type = args.input_type or "e4m3"
    elif args.input_type:
        parser.error("--input-type needs --input-bits 8 and the CPU: a GPU chooses its own")
    if args.bits != 16:
        group = args.group or codec_class(args.weight_type).fixed_group_size or 64
        try:
            args.bits, args.group = resolve_scheme(args.bits, group, args.weight_type)
        except ValueError as error:
            parser.error(str(error))
    return args


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    try:
        tokens = tokenizer(read_text(args.text), return_tensors="pt", verbose=False).input_ids[0]
        calibration = args.calibration and calibration_tokens(
            args.calibration, tokenizer, samples=args.calibration_windows, length=args.length
        )
    except (OSError, ValueError) as error:
        raise SystemExit(error) from error
    if len(tokens) < args.windows * args.length:
        raise SystemExit(f"{args.text} has {len(tokens)} tokens, too few for {args.windows} windows of {args.length}")
    windows = tokens[: args.windows * args.length].view(args.windows, -1).to(args.device)

    dtype = torch.bfloat16 if windows.is_cuda else torch.float32
    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=dtype).to(args.device)
    weights = "float"
    if args.bits != 16:
        options = {"symmetric": args.symmetric, "weight_type": args.weight_type, "calibration": calibration}
        quantize_model(model, args.bits, args.group, **options, input_bits=args.input_bits, progress=True)
        name = f"int{args.bits}" if args.weight_type == "int" else args.weight_type
        weights = f"{name}, group {args.group}, calibration {args.calibration or 'none'}"
    if args.embedding_bits:
        quantize_model(model, skip="*", embedding_bits=args.embedding_bits)
        weights += f", embedding int{args.embedding_bits}"
    if args.input_type:
        simulate_rounding(model, INPUT_TYPES[args.input_type])
    if args.input_bits == 8:
        weights += f"; activations {args.input_type or '8 bits'}"
    for kv_bits in args.kv_bits:
        cache = "float" if kv_bits == 16 else f"int{kv_bits}" + ", rotated" * args.rotated
        result = perplexity(model, windows, kv_bits, args.rotated)
        print(f"weights {weights}; cache {cache}: perplexity {result:.2f}", flush=True)


if __name__ == "__main__":
    main()
