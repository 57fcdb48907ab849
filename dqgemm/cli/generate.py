"""`dqgemm generate`: load a language model on quantized layers and stream its answer to a prompt."""

import argparse
import sys
import time
from typing import Any

import torch

from dqgemm.cli.options import (
    add_input_bits,
    add_model_options,
    config_from,
    parse_device,
    parse_positive,
    require_transformers,
)
from dqgemm.convert.model_classes import packed_parameter_count
from dqgemm.decoder import Decoder
from dqgemm.decoder.settings import checked_settings
from dqgemm.nn.packed_module import PackedModule


def add_parser(subparsers: Any) -> None:
    summary = "quantize or load a language model and stream its answer to a prompt"
    parser = subparsers.add_parser("generate", help=summary, description=summary.capitalize() + ".")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hugging Face model's name or folder: float, quantized or prepacked")
    add("prompt", metavar="PROMPT", help="a chat model's question, or the text to continue")
    add_model_options(add)
    add_input_bits(add)
    add("--device", type=parse_device, help="cpu, cuda or cuda:N (default: cuda if there is one)")
    add(
        "--max-new-tokens",
        type=parse_positive,
        default=128,
        metavar="N",
        help="the longest answer (default: %(default)s)",
    )
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    """The answer goes to stdout, and everything else to stderr."""
    require_transformers("generate")
    device = args.device or torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model, tokenizer = _load(args, device)
    inputs = _encode(tokenizer, args.prompt).to(device)
    prompt_tokens = inputs["input_ids"].shape[1]
    new_tokens = min(args.max_new_tokens, _room_after(prompt_tokens, model.config))
    before, after = _megabytes(model)
    generator = _fastest_generator(model, prompt_tokens + new_tokens)
    options = {**inputs, "do_sample": False, "tokenizer": tokenizer}  # a model's stop strings need the tokenizer
    if device.type == "cuda":  # so that compiling is not timed
        generator.generate(**options, max_new_tokens=min(2, new_tokens))

    from transformers import TextStreamer

    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
    echoed = 1 if model.config.is_encoder_decoder else prompt_tokens  # output tokens that are not new
    start = time.perf_counter()
    output = generator.generate(**options, max_new_tokens=new_tokens, streamer=streamer)
    seconds, tokens = time.perf_counter() - start, output.shape[1] - echoed
    print(
        f"\nWeights: {before:.1f} MB -> {after:.1f} MB, {before - after:.1f} MB saved ({1 - after / before:.0%})\n"
        f"Speed: {tokens} tokens in {seconds:.2f} s, {tokens / seconds:.1f} tokens/s on {device}",
        file=sys.stderr,
    )
    return 0


def _load(args: argparse.Namespace, device: torch.device) -> tuple[Any, Any]:
    from dqgemm.integrations.transformers.pretrained import load_model
    from dqgemm.integrations.transformers.source import Source

    config = config_from(args, args.input_bits)
    try:
        source = Source(args.model, args.trust_remote_code, args.allow_pickle, revision=args.revision)
        tokenizer = source.tokenizer()
        model = load_model(source, config, args.calibration, device, None)
    except (OSError, ValueError, ImportError) as error:
        raise OSError(f"cannot load {args.model}: {error}") from error
    if not model.can_generate():
        raise ValueError(f"{args.model} is a {type(model).__name__}, which does not generate text")
    return model, tokenizer


def _fastest_generator(model: Any, length: int) -> Any:
    try:
        decoder = Decoder(model, max_batch=1, max_length=length)
        checked_settings(model, {})
    except NotImplementedError as reason:
        print(f"Generating with transformers: {reason}", file=sys.stderr)
        return model
    print(f"Generating with dqgemm.Decoder, on {decoder.path}", file=sys.stderr)
    return decoder


def _encode(tokenizer: Any, prompt: str) -> Any:
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}]
        return tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    return tokenizer(prompt, return_token_type_ids=False, return_tensors="pt")


def _room_after(prompt_tokens: int, config: Any) -> int:
    """How many tokens the model's context still holds."""
    context = getattr(config.get_text_config(), "max_position_embeddings", None) or sys.maxsize
    if prompt_tokens == 0:
        raise ValueError("the prompt is empty")
    if prompt_tokens >= context:
        raise ValueError(f"the prompt has {prompt_tokens} tokens, but the model's context is {context}")
    return context - prompt_tokens


def _megabytes(model: Any) -> tuple[float, float]:
    """The model's size if it were all float, and as it is."""
    size = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    layers = [layer for layer in model.modules() if isinstance(layer, PackedModule)]
    packed = sum(buffer.nbytes for layer in layers for buffer in layer.buffers())
    saved = packed_parameter_count(model) * model.dtype.itemsize - packed
    return (size + saved) / 1e6, size / 1e6
