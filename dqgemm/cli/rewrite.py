"""What `dqgemm prepack` and `dqgemm export` share."""

import argparse
from pathlib import Path
from typing import Any

from dqgemm.cli.options import add_model_options, config_from, parse_device


def add_rewrite_parser(subparsers: Any, command: str, summary: str) -> Any:
    parser = subparsers.add_parser(command, help=summary, description=summary[0].upper() + summary[1:] + ".")
    add = parser.add_argument
    add("source", metavar="SOURCE", help="a Hugging Face model's name, or its folder")
    add("out", metavar="OUT", type=Path, help="the folder to create")
    add_model_options(add)
    add("--device", type=parse_device, default="cpu", help="where to do the work: cpu, cuda or cuda:N (default: cpu)")
    add("--force", action="store_true", help="replace the model in OUT, and keep its other files")
    return parser


def source_and_config(args: argparse.Namespace, input_bits: int | None = None) -> tuple[Any, Any]:
    """The `Source` comes last, so that nothing is downloaded before a refusal."""
    from dqgemm.checkpoints.writer import check_destination
    from dqgemm.integrations.transformers.source import Source

    config = config_from(args, input_bits)
    check_destination(args.out, Path(args.source), args.force)
    return Source(args.source, args.trust_remote_code, args.allow_pickle, revision=args.revision), config
