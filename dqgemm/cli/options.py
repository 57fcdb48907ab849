"""What the commands share: options, their parsers, and the check for transformers."""

import argparse
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

import torch

from dqgemm.quant.formats import CODECS, WEIGHT_TYPES, check_scheme


def add_model_options(add: Callable[..., Any]) -> None:
    add("--weight-type", choices=WEIGHT_TYPES, help="what a float model's weights become (default: int)")
    add("--bits", type=int, choices=(4, 8), help="bits per integer weight (default: 4)")
    add(
        "--group-size",
        type=parse_any_group_size,
        metavar="N",
        help="weights that share a scale: a multiple of 32, or -1 for a whole row (default: 128; fixed for FP4)",
    )
    add("--symmetric", action="store_true", default=None, help="store no zero points")
    add_layer_options(add)
    add(
        "--calibration",
        metavar="FILE|self",
        help="fit the weights to a text or JSON Lines file, or the model's own text; holds the float model in memory",
    )
    add("--revision", help="a Hub model's branch, tag or commit")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the model")
    add("--allow-pickle", action="store_true", help="read pytorch_model.bin if there are no safetensors files")


def add_layer_options(add: Callable[..., Any]) -> None:
    add(
        "--skip",
        type=parse_patterns,
        action="extend",
        metavar="PATTERN,...",
        help="layers to leave in float, such as lm_head,layers.0; replaces the default of output layers and routers",
    )
    add(
        "--layer-bits",
        type=parse_layer_bits,
        action="extend",
        metavar="PATTERN=BITS,...",
        help="other bits for some layers, such as down_proj=8",
    )
    add("--embedding-bits", type=int, choices=(4, 8), help="also quantize the token embeddings and the output layer")


def config_from(args: argparse.Namespace, input_bits: int | None = None) -> Any:
    """The `DqgemmConfig` that the options of `add_model_options` ask for."""
    from dqgemm.integrations.quantizer import requested_config

    scheme = args.bits, args.group_size, args.symmetric, args.weight_type
    return requested_config(*scheme, *layer_choices(args), input_bits=input_bits)


def layer_choices(args: argparse.Namespace) -> tuple[Any, ...]:
    """The options of `add_layer_options`, as `requested_config` takes them."""
    return args.skip, args.layer_bits and dict(args.layer_bits), args.embedding_bits


def parse_patterns(text: str) -> list[str]:
    return text.replace(",", " ").split()


def parse_layer_bits(text: str) -> list[tuple[str, int]]:
    pairs = [item.partition("=") for item in parse_patterns(text)]
    if not pairs or not all(pattern and bits in ("4", "8") for pattern, _, bits in pairs):
        raise argparse.ArgumentTypeError(f"must be a pattern and 4 or 8 bits, such as down_proj=8, not {text!r}")
    return [(pattern, int(bits)) for pattern, _, bits in pairs]


def add_input_bits(add: Callable[..., Any]) -> None:
    add(
        "--input-bits",
        type=int,
        choices=(8, 16),
        help="8 lets a GPU round activations where that is faster (default: 16, or what the model declares)",
    )


def parse_device(text: str) -> torch.device:
    available = ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]
    if ("cuda:0" if text == "cuda" else text) not in available:
        raise argparse.ArgumentTypeError(f"{text!r} is not available: this machine has {', '.join(available)}")
    return torch.device(text)


def parse_group_size(text: str) -> int:
    try:
        check_scheme(4, int(text))
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be a positive multiple of 32, or -1, not {text!r}") from None
    return int(text)


def parse_any_group_size(text: str) -> int:
    """Also a size that a weight type fixes for itself."""
    is_fixed = any(text == str(codec.fixed_group_size) for codec in CODECS if codec.fixed_group_size)
    return int(text) if is_fixed else parse_group_size(text)


def parse_positive(text: str) -> int:
    if not text.isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"must be a positive integer, not {text!r}")
    return int(text)


def require_transformers(command: str) -> None:
    if find_spec("transformers") is None:
        raise ImportError(f"{command} needs transformers: pip install 'transformers>=5.17'")
