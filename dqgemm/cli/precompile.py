"""`dqgemm precompile`: builds kernels ahead of their first use. Needs no GPU."""

import argparse
import os
import re
import time
from pathlib import Path

import torch

from dqgemm import _C
from dqgemm.attention.cuda import variants as attention_variants
from dqgemm.attention.cuda.tiles import WIDEST_FOR_ONE_WARP
from dqgemm.cli.options import parse_group_size, parse_positive
from dqgemm.decoder import kernels as decoder_kernels
from dqgemm.experts import kernels as experts_kernels
from dqgemm.gemm.cuda import variants
from dqgemm.runtime import cache, compile_all, compiler, device_facts
from dqgemm.runtime.device import arch_name

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
SCALE_DTYPES = {**DTYPES, "float32": torch.float32}
SYMMETRIES = {"no": [False], "yes": [True], "both": [False, True]}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("precompile", help="compile GPU kernels ahead of time; needs no GPU")
    add = parser.add_argument
    add("--arch", nargs="+", type=parse_arch, help="such as sm_80 sm_90a (default: this machine's GPUs)")
    add("--dtype", nargs="+", choices=DTYPES, default=list(DTYPES), help="of the activations (default: both)")
    add("--scale-dtype", nargs="+", choices=SCALE_DTYPES, help="of the scales (default: those of --dtype, and float16)")
    add("--bits", nargs="+", type=int, choices=(4, 8), default=[4], help="default: 4")
    add("--group-size", nargs="+", type=parse_group_size, default=[128], help="-1 is per channel (default: 128)")
    add("--symmetric", nargs="?", choices=SYMMETRIES, const="yes", default="no", help="default: no, with zero points")
    add("--head-size", nargs="+", type=parse_head_size, default=[], help="also attention and Decoder, for these heads")
    add("--kv-bits", nargs="+", type=int, choices=(4, 8, 16), default=[16], help="of its keys and values (default: 16)")
    add("--jobs", type=parse_positive, help="compilers to run at once (default: one per core)")
    add("--output", type=Path, metavar="FOLDER", help="also write the kernels there, in the form that a wheel ships")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    archs = list(dict.fromkeys(arguments.arch or local_archs()))
    dtypes = [DTYPES[name] for name in arguments.dtype]
    # GPTQ and AWQ checkpoints have float16 scales, whatever dtype they run in.
    scale_names = dict.fromkeys(arguments.scale_dtype or [*arguments.dtype, "float16"])
    scale_dtypes = [SCALE_DTYPES[name] for name in scale_names]
    formats = (dtypes, arguments.bits, arguments.group_size, SYMMETRIES[arguments.symmetric], scale_dtypes)
    jobs = list(dict.fromkeys((kernel, arch) for arch in archs for kernel in variants.kernels(arch, *formats)))
    jobs += ((kernel, arch) for arch in archs for kernel in experts_kernels.kernels(dtypes))
    if arguments.head_size:
        heads = (dtypes, arguments.head_size, arguments.kv_bits)
        jobs += ((kernel, arch) for arch in archs for kernel in attention_variants.kernels(arch, *heads))
        jobs += ((kernel, arch) for arch in archs for kernel in decoder_kernels.kernels(dtypes))
    folder = writable_destination(arguments.output)

    print(f"Preparing {len(jobs)} kernels for {', '.join(archs)}", flush=True)
    start = time.perf_counter()
    compile_all(jobs, arguments.jobs)
    if arguments.output:
        compiler.export(jobs, folder)
    print(f"{len(jobs)} kernels are ready in {folder} after {time.perf_counter() - start:.0f} s")


def local_archs() -> list[str]:
    try:
        return [device_facts(index).arch for index in range(_C.device_count())]
    except RuntimeError as error:
        raise RuntimeError(f"name the GPUs with --arch, such as --arch sm_80 sm_90a ({error})") from error


def writable_destination(output: Path | None) -> Path:
    """Checked first: kernels that stay in memory are of no use here."""
    folder = output or cache.prepare()
    folder.mkdir(parents=True, exist_ok=True)
    if not os.access(folder, os.W_OK):
        raise PermissionError(f"cannot write to {folder}")
    return folder


def parse_arch(text: str) -> str:
    match = re.fullmatch(r"(?:sm_)?(\d{1,2})\.?(\d)a?", text)
    if not match:
        raise argparse.ArgumentTypeError(f"{text!r} is not an architecture such as sm_80, sm_90a or 8.9")
    try:
        return arch_name(int(match[1] + match[2]))
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def parse_head_size(text: str) -> int:
    if not text.isdecimal() or int(text) not in (*range(8, WIDEST_FOR_ONE_WARP + 1, 8), 288, 576):
        raise argparse.ArgumentTypeError(f"must be a multiple of 8 up to {WIDEST_FOR_ONE_WARP}, 288 or 576, not {text}")
    return int(text)
