"""`dqgemm export`: write a model in another tool's format, so that it runs without dqgemm."""

import argparse
from typing import Any

from dqgemm.cli.options import require_transformers
from dqgemm.cli.rewrite import add_rewrite_parser, source_and_config

FORMATS = ("compressed-tensors", "gptq")  # importing the writers would make every command need safetensors


def add_parser(subparsers: Any) -> None:
    summary = "write a float or quantized model as compressed-tensors or GPTQ; needs no GPU"
    parser = add_rewrite_parser(subparsers, "export", summary)
    parser.add_argument("--format", choices=FORMATS, default=FORMATS[0], help="what to write (default: %(default)s)")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    require_transformers("export")
    from dqgemm.integrations.transformers.export import export_checkpoint

    source, config = source_and_config(args)
    layers, size = export_checkpoint(source, args.out, args.format, config, args.calibration, args.device, args.force)
    print(f"Wrote {args.out} as {args.format}: {layers} quantized layers, {size / 1e6:.1f} MB")
