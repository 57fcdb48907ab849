"""The `dqgemm` command. Each subcommand is a module whose add_parser sets `run`."""

import argparse
import logging
import sys
from collections.abc import Sequence

from dqgemm import __version__
from dqgemm.cli import export, generate, info, precompile, prepack


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        prog="dqgemm", description="Run, prepack and export language models with int4, int8, FP8 and FP4 weights."
    )
    parser.add_argument("--version", action="version", version=f"dqgemm {__version__}")
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    for command in (generate, prepack, export, precompile, info):
        command.add_parser(subparsers)
    for each in (parser, *subparsers.choices.values()):
        # The flag has no default, because the subcommand's default would undo `dqgemm --traceback COMMAND`.
        each.add_argument(
            "--traceback", action="store_true", default=argparse.SUPPRESS, help="show where an error came from"
        )
    arguments = parser.parse_args(argv)

    logging.basicConfig(format="%(name)s: %(message)s")
    logging.getLogger("dqgemm").setLevel(logging.INFO)
    try:
        return arguments.run(arguments) or 0
    except KeyboardInterrupt:
        return 130
    except (ImportError, OSError, RuntimeError, ValueError) as error:
        if "traceback" in arguments:
            raise
        print(f"dqgemm: error: {error}", file=sys.stderr)
        return 1
