"""`dqgemm precompile`: builds kernels ahead of their first use. Needs no GPU."""

import argparse
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from dqgemm import _C
from dqgemm.attention.checks import MAX_WIDE_FEATURES
from dqgemm.attention.cuda import variants as attention_variants
from dqgemm.attention.padding import HEAD_STEP
from dqgemm.cli.options import (
    add_input_bits,
    add_layer_options,
    layer_choices,
    parse_any_group_size,
    parse_positive,
    require_transformers,
)
from dqgemm.decoder import kernels as decoder_kernels
from dqgemm.decoder.network import Network
from dqgemm.decoder.sampler import SAMPLE
from dqgemm.decoder.support import why_unfused
from dqgemm.experts import kernels as experts_kernels
from dqgemm.gemm.cuda import linked, resident, variants
from dqgemm.nn import QuantExperts, QuantLinear
from dqgemm.quant.formats import WEIGHT_TYPES, Codec
from dqgemm.runtime import Device, Kernel, cache, ceil_div, compile_all, compiler, device_facts, typical_device
from dqgemm.runtime.compiler import Job
from dqgemm.runtime.device import arch_name
from dqgemm.warmup import module_kernels

DTYPES = {"float16": torch.float16, "bfloat16": torch.bfloat16}
SCALE_DTYPES = {**DTYPES, "float32": torch.float32}
SYMMETRIES = {"no": [False], "yes": [True], "both": [False, True]}


def add_parser(subparsers: argparse._SubParsersAction) -> None:
    parser = subparsers.add_parser("precompile", help="compile GPU kernels ahead of time; needs no GPU")
    add = parser.add_argument
    add("model", nargs="?", metavar="MODEL", help="a model's name or folder (default: any of the formats below)")
    add("--arch", nargs="+", type=parse_arch, help="such as sm_80 sm_90a (default: this machine's GPUs)")
    add("--dtype", nargs="+", choices=DTYPES, help="of the activations (default: MODEL's, or both)")
    add("--scale-dtype", nargs="+", choices=SCALE_DTYPES, help="of the scales (default: those of --dtype, and float16)")
    add("--weight-type", nargs="+", choices=WEIGHT_TYPES, help="default: int")
    add("--bits", nargs="+", type=int, choices=(4, 8), help="default: 4")
    add("--group-size", nargs="+", type=parse_any_group_size, help="-1 is per channel (default: 128)")
    add("--symmetric", nargs="?", choices=SYMMETRIES, const="yes", help="default: no, with zero points")
    add_layer_options(add)
    add_input_bits(add)
    add("--head-size", nargs="+", type=parse_head_size, help="also attention and Decoder, for these heads")
    add("--kv-bits", nargs="+", type=int, choices=(4, 8, 16), default=[16], help="of its keys and values (default: 16)")
    add("--revision", help="a Hub model's branch, tag or commit")
    add("--trust-remote-code", action="store_true", help="run the Python code that comes with the model")
    add("--allow-pickle", action="store_true", help="read pytorch_model.bin if there are no safetensors files")
    add("--jobs", type=parse_positive, help="compilers to run at once (default: one per core)")
    add("--output", type=Path, metavar="FOLDER", help="also write the kernels there, in the form that a wheel ships")
    parser.set_defaults(run=run)


def run(arguments: argparse.Namespace) -> None:
    archs = list(dict.fromkeys(arguments.arch or local_archs()))
    folder = writable_destination(arguments.output)
    jobs = list(dict.fromkeys((format_jobs if arguments.model is None else model_jobs)(arguments, archs)))

    print(f"Preparing {len(jobs)} kernels for {', '.join(archs)}", flush=True)
    start = time.perf_counter()
    compile_all(jobs, arguments.jobs, progress=True)
    if arguments.output:
        compiler.export(jobs, folder)
    print(f"{len(jobs)} kernels are ready in {folder} after {time.perf_counter() - start:.0f} s")


def format_jobs(arguments: argparse.Namespace, archs: list[str]) -> Iterator[Job]:
    """For any model with one of the formats and head sizes that the options list."""
    if arguments.kv_bits != [16] and not arguments.head_size:
        raise ValueError("--kv-bits needs MODEL or --head-size")
    if arguments.skip is not None or arguments.layer_bits or arguments.embedding_bits:
        raise ValueError("--skip, --layer-bits and --embedding-bits need MODEL")
    names = arguments.dtype or list(DTYPES)
    dtypes = [DTYPES[name] for name in names]
    # GPTQ and AWQ checkpoints have float16 scales, whatever dtype they run in.
    scale_dtypes = [SCALE_DTYPES[name] for name in dict.fromkeys(arguments.scale_dtype or [*names, "float16"])]
    schemes = arguments.bits or [4], arguments.group_size or [128], SYMMETRIES[arguments.symmetric or "no"]
    weight_types, input_bits = arguments.weight_type or ["int"], arguments.input_bits or 16
    codecs = variants.codecs(*schemes, scale_dtypes, weight_types)
    for arch in archs:
        kernels = variants.kernels(arch, dtypes, *schemes, scale_dtypes, weight_types, input_bits)
        kernels += experts_kernels.kernels(dtypes)
        kernels += variants.routed_kernels(typical_device(arch), dtypes, codecs, input_bits)
        if arguments.head_size:
            kernels += attention_variants.kernels(arch, dtypes, arguments.head_size, arguments.kv_bits)
            kernels += [*decoder_kernels.kernels(dtypes), SAMPLE]
            kernels += step_gemms(typical_device(arch), dtypes, codecs)
        yield from ((kernel, arch) for kernel in kernels)


def model_jobs(arguments: argparse.Namespace, archs: list[str]) -> Iterator[Job]:
    """For the model's layers, for attn_implementation="dqgemm", and for a Decoder's fused step if it has one."""
    for model in stand_ins(arguments):
        kv_bits = [] if why_unfused(model, max_length=1) else arguments.kv_bits
        networks = [Network(model, 1, 1, None if bits == 16 else bits) for bits in kv_bits]
        codecs = [module.packed.format.codec for module in model.modules() if isinstance(module, QuantLinear)]
        codecs += [module.mixture.down.format.codec for module in model.modules() if isinstance(module, QuantExperts)]
        for device in map(typical_device, archs):
            kernels = [kernel for module in model.modules() for kernel in module_kernels(module, model.dtype, device)]
            kernels += (kernel for network in networks for kernel in network.kernels(device))
            kernels += step_gemms(device, [model.dtype], list(dict.fromkeys(codecs))) if networks else []
            yield from ((kernel, device.arch) for kernel in (*kernels, SAMPLE))


def step_gemms(device: Device, dtypes: list[torch.dtype], codecs: list[Codec]) -> list[Kernel]:
    """All the GEMMs of a fused step. Which of them a model takes depends on how many SMs its GPU has."""
    return [*linked.kernels(device, dtypes, codecs), *resident.kernels(device, dtypes, codecs)]


def stand_ins(arguments: argparse.Namespace) -> Iterator[Any]:
    """One for each dtype that the model is to run in."""
    if arguments.scale_dtype or arguments.head_size:
        raise ValueError("MODEL has scales and heads of its own: omit --scale-dtype and --head-size")
    scheme: list[Any] = [
        arguments.bits,
        arguments.group_size,
        SYMMETRIES.get(arguments.symmetric),
        arguments.weight_type,
    ]
    if any(values and len(values) > 1 for values in scheme):
        raise ValueError("with MODEL, --weight-type, --bits, --group-size and --symmetric take one value each")
    require_transformers("precompile MODEL")
    from dqgemm.integrations.quantizer import requested_config
    from dqgemm.integrations.transformers.source import Source
    from dqgemm.integrations.transformers.stand_in import stand_in

    bits, group_size, symmetric, weight_type = (values and values[0] for values in scheme)
    choices = layer_choices(arguments)
    config = requested_config(bits, group_size, symmetric, weight_type, *choices, input_bits=arguments.input_bits)
    source = Source(arguments.model, arguments.trust_remote_code, arguments.allow_pickle, revision=arguments.revision)
    on_gpu = source.dtype if source.dtype in DTYPES.values() else torch.bfloat16  # as from_pretrained chooses
    for dtype in [DTYPES[name] for name in arguments.dtype or ()] or [on_gpu]:
        yield stand_in(source, config, dtype)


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
    if not text.isdecimal() or int(text) not in (*range(1, MAX_WIDE_FEATURES + 1), 576):
        raise argparse.ArgumentTypeError(f"must be from 1 to {MAX_WIDE_FEATURES}, or 576, not {text}")
    return ceil_div(int(text), HEAD_STEP) * HEAD_STEP  # attention pads a head to this
