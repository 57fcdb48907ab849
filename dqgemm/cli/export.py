"""`dqgemm export`: write a model in another tool's format, so that it runs without dqgemm."""

import argparse
from pathlib import Path
from typing import Any

from dqgemm.cli.options import add_model_options, config_from, parse_device, require_transformers

FORMATS = ("compressed-tensors", "gptq")  # importing the writers would make every command need safetensors


def add_parser(subparsers: Any) -> None:
    summary = "write a float or quantized model as compressed-tensors or GPTQ; needs no GPU"
    parser = subparsers.add_parser("export", help=summary, description=summary[0].upper() + summary[1:] + ".")
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a Hugging Face model's name, or its folder")
    add("out", metavar="OUT", type=Path, help="the folder to create")
    add("--format", choices=FORMATS, default=FORMATS[0], help="what to write (default: %(default)s)")
    add_model_options(add)
    add("--device", type=parse_device, default="cpu", help="where to do the work: cpu, cuda or cuda:N (default: cpu)")
    add("--force", action="store_true", help="replace the model in OUT, and keep its other files")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    require_transformers("export")
    from dqgemm.checkpoints.writer import check_destination
    from dqgemm.integrations.transformers.export import export_checkpoint
    from dqgemm.integrations.transformers.source import Source

    # These two come first, so that nothing is downloaded before a refusal.
    config = config_from(args)
    check_destination(args.out, Path(args.source), args.force)
    source = Source(args.source, args.trust_remote_code, args.allow_pickle, revision=args.revision)
    layers, size = export_checkpoint(source, args.out, args.format, config, args.calibration, args.device, args.force)
    print(f"Wrote {args.out} as {args.format}: {layers} quantized layers, {size / 1e6:.1f} MB")
