"""`dqgemm prepack`: write a model in dqgemm's own format, so that it loads without being converted."""

import argparse
from pathlib import Path
from typing import Any

from dqgemm.cli.options import add_model_options, config_from, parse_device, require_transformers

WORST_LAYERS = 5


def add_parser(subparsers: Any) -> None:
    summary = "write a float or quantized model in dqgemm's format; needs no GPU"
    parser = subparsers.add_parser("prepack", help=summary, description=summary[0].upper() + summary[1:] + ".")
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a Hugging Face model's name, or its folder")
    add("out", metavar="OUT", type=Path, help="the folder to create")
    add_model_options(add)
    add("--device", type=parse_device, default="cpu", help="where to do the work: cpu, cuda or cuda:N (default: cpu)")
    add("--force", action="store_true", help="replace the model in OUT, and keep its other files")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> None:
    require_transformers("prepack")
    from dqgemm.checkpoints.writer import check_destination
    from dqgemm.integrations.transformers.prepack import prepack_checkpoint
    from dqgemm.integrations.transformers.source import Source

    # These two come first, so that nothing is downloaded before a refusal.
    config = config_from(args)
    check_destination(args.out, Path(args.source), args.force)
    source = Source(args.source, args.trust_remote_code, args.allow_pickle, revision=args.revision)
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
