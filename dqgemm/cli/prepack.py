"""`dqgemm prepack`: write a model in dqgemm's own format, so that it loads without being converted."""

import argparse
from typing import Any

from dqgemm.cli.options import add_input_bits, require_transformers
from dqgemm.cli.rewrite import add_rewrite_parser, source_and_config

WORST_LAYERS = 5


def add_parser(subparsers: Any) -> None:
    summary = "write a float or quantized model in dqgemm's format; needs no GPU"
    parser = add_rewrite_parser(subparsers, "prepack", summary)
    add_input_bits(parser.add_argument)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    require_transformers("prepack")
    from dqgemm.integrations.transformers.prepack import prepack_checkpoint

    source, config = source_and_config(args, args.input_bits)
    before, after, layers, errors = prepack_checkpoint(
        source, args.out, config, args.calibration, args.device, args.force
    )
    print(f"Wrote {args.out}: {layers} quantized layers, {before / 1e6:.1f} MB -> {after / 1e6:.1f} MB")
    if not errors:
        print("The source was quantized already: its codes, scales and zero points are unchanged.")
        return
    print("Layers with the largest error, relative to the norm of their weight:")
    for layer in sorted(errors, key=errors.__getitem__, reverse=True)[:WORST_LAYERS]:
        print(f"  {errors[layer]:6.2%}  {layer}")
