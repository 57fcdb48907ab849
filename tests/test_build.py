"""Without a GPU: kernels that cover every code path compile for each architecture, spill nothing and fit.

The compiler refuses serialized wgmma, and each kernel checks the planner's shared memory against its own types.
"""

import itertools
import os
import re
from dataclasses import astuple
from pathlib import Path

import pytest
from kernel_checks import BF16, BYTE_ENCODINGS, DEFAULT, F16, F32, FP4_ENCODINGS, FP8_ENCODINGS, INTEGER_ENCODINGS

from dqgemm.attention.cuda import variants as attention
from dqgemm.attention.cuda.tiles import Mode, Variant, decode_tiles
from dqgemm.decoder import kernels as decoder
from dqgemm.decoder.sampler import SAMPLE
from dqgemm.experts import kernels as experts
from dqgemm.gemm.cuda import linked, resident
from dqgemm.gemm.cuda import variants as gemm
from dqgemm.gemm.cuda.plan import tiles_for
from dqgemm.gemm.cuda.rounding import rounded_type, rounding_kernel
from dqgemm.quant.formats import WEIGHT_TYPES
from dqgemm.runtime import compile_all, compile_kernel, toolchain, typical_device
from dqgemm.runtime.machine_code import has_miscompiled_copy, instructions
from tests.runtime.machine_code import stalls_on_lookup

ARCHS = ["sm_80", "sm_89", "sm_90a", "sm_120"]
ATTENTION = [
    Variant(F16, 32, 32),
    Variant(BF16, 64, 64),
    Variant(F16, 96, 96, paged=True, mode=Mode.GENERAL),
    Variant(BF16, 128, 128),
    Variant(BF16, 128, 128, paged=True, bits=4),
    Variant(F16, 160, 160, mode=Mode.DROPOUT),
    Variant(BF16, 192, 128, mode=Mode.PROBABILITIES),
    Variant(F16, 192, 192, paged=True, bits=8),
    Variant(BF16, 256, 256, paged=True),
    Variant(F16, 320, 256, paged=True),
    Variant(BF16, 512, 512, paged=True),
    Variant(BF16, 576, 512, paged=True, values_in_keys=True),
]


def gemm_cases(arch):
    """Each tile with an integer encoding, and every other one with a float one. The strides vary all the fields."""
    device, turn = typical_device(arch), ARCHS.index(arch)
    integers = itertools.cycle(INTEGER_ENCODINGS[turn * 5 :: 7] + INTEGER_ENCODINGS[::11])
    floats = itertools.cycle(itertools.chain(*zip(FP8_ENCODINGS[turn::7], FP4_ENCODINGS, strict=False)))
    for multistage in {False, arch == "sm_90a"}:
        for position in range(len(tiles_for(DEFAULT, device, multistage))):
            for encoding in (next(integers), *([next(floats)] if position % 2 == turn % 2 else [])):
                tiles = tiles_for(encoding, device, multistage)
                yield tiles[position % len(tiles)], encoding


def byte_cases(arch):
    """Each tile for 8-bit activations, with encodings that this GPU would choose."""
    device = typical_device(arch)
    for multistage in {False, arch == "sm_90a"}:
        native = [e for e in BYTE_ENCODINGS if e.input == rounded_type(e.codec, device, multistage)]
        encodings = [*native[ARCHS.index(arch) :: 5], native[-1]]
        yield from zip(tiles_for(encodings[0], device, multistage), itertools.cycle(encodings[::-1]))


def byte_jobs(arch):
    device = typical_device(arch)
    for tile, encoding in byte_cases(arch):
        stages, activation = tile.stage_counts(encoding, False, device)[-1], "swiglu" if tile.can_gate else None
        yield tile.kernel(encoding, stages, activation), tile.shared_bytes(encoding, tile.can_gate, stages)
        yield rounding_kernel(encoding.output, encoding.input), 0
    routed = gemm.routed_kernels(device, [BF16], [DEFAULT.codec], input_bits=8)
    yield from ((kernel, 0) for kernel in routed[4::7])


def gemm_jobs(arch):
    device = typical_device(arch)
    for tile, encoding in gemm_cases(arch):
        for activation in (None, "geglu") if tile.can_gate else (None, "silu", "gelu", "gelu_tanh", "relu2"):
            gated = activation == "geglu"
            stages = tile.stage_counts(encoding, gated, device)[-1]
            yield tile.kernel(encoding, stages, activation), tile.shared_bytes(encoding, gated, stages)
    dense = [gemm.dequantize_kernel(e.codec, e.output) for e in (encoding, FP4_ENCODINGS[ARCHS.index(arch)])]
    small = [*tile.kernels(encoding, device, None)[1:], *dense, gemm.GATHER, *experts.kernels([BF16])]
    yield from ((kernel, 0) for kernel in small)


def attention_jobs(arch):
    for variant in ATTENTION:
        for tile in attention.tiles_of(variant, typical_device(arch)):
            yield attention.attention_kernel(variant, tile), tile.shared_bytes(variant)
    small = [attention.append_kernel(F16, bits, features) for bits, features in ((4, 96), (8, 256), (16, 576))]
    yield from (
        (kernel, 0) for kernel in [*small, attention.merge_kernel(F32, BF16, 4), attention.merge_kernel(F16, F16, 1)]
    )


def decoder_jobs(arch):
    yield from ((kernel, 0) for kernel in [*decoder.kernels([(F16, BF16)[ARCHS.index(arch) % 2]]), SAMPLE])
    if linked.has_kernels(BF16, device := typical_device(arch)):
        for position, encoding in enumerate((DEFAULT, FP8_ENCODINGS[0], FP4_ENCODINGS[2])):
            yield resident.kernel(encoding.codec), resident.MOST_SHARED_BYTES
            for tile in linked.tiles(encoding, device)[position::3]:
                stages = tile.stage_counts(encoding, False, device)[-1]
                yield tile.kernel(encoding, stages, None), tile.shared_bytes(encoding, False, stages)


def sample_jobs(arch):
    """The first kernel of each source file, and the latent ones, in which some compilers misplace a cache hint."""
    jobs = [*gemm_jobs(arch), *byte_jobs(arch), *attention_jobs(arch), *decoder_jobs(arch)]
    yield from {kernel.source: (kernel, shared_bytes) for kernel, shared_bytes in reversed(jobs)}.values()
    yield from itertools.islice(byte_jobs(arch), 1)
    yield from (job for job in jobs if "576, 512" in job[0].entry and arch == "sm_90a")


def check_builds(arch, jobs):
    shared_bytes, faults = dict(jobs(arch)), []
    for kernel, compiled in zip(shared_bytes, compile_all((kernel, arch) for kernel in shared_bytes), strict=True):
        local = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", compiled.log)
        static = sum(map(int, re.findall(r"(\d+) bytes smem", compiled.log)))
        assert local, f"no report from ptxas for {kernel.entry}"
        # Beside 8-bit activations, the thread that loads the persistent kernel's weights is a few registers short.
        allowed = 64 if "PersistentTile<dq::Encoding<dq::e4m3" in kernel.entry else 0
        if max(map(int, local)) > allowed or "warning" in compiled.log or re.search(r"\(C75\d\d\)", compiled.log):
            faults.append(f"{kernel.entry}:\n{compiled.log}")
        if shared_bytes[kernel] + static > typical_device(arch).shared_per_block:
            faults.append(f"{kernel.entry} needs {shared_bytes[kernel] + static} bytes of shared memory")
        if arch == "sm_90a" and has_miscompiled_copy(compiled):
            faults.append(f"{kernel.entry} has an illegal LDGSTS from NVRTC {compiled.compiler}")
    assert not faults, "\n".join(faults)


@pytest.mark.timeout(900)
@pytest.mark.parametrize("jobs", [gemm_jobs, byte_jobs, attention_jobs, decoder_jobs])
@pytest.mark.parametrize("arch", ARCHS)
def test_kernels_build_cleanly(arch, jobs):
    check_builds(arch, jobs)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90a"])
def test_a_sample_builds_cleanly(arch):
    """`make test-nvrtc` runs this with other versions of NVRTC."""
    if folder := os.environ.get("NVRTC_UNDER_TEST"):
        assert toolchain.find_compiler().library.is_relative_to(Path(folder).resolve())
    check_builds(arch, sample_jobs)


@pytest.mark.parametrize("variant", [ATTENTION[4], ATTENTION[8], ATTENTION[10]], ids=["int4", "256", "latent"])
def test_decode_hides_the_page_table_s_latency(variant):
    kernel = attention.attention_kernel(variant, decode_tiles(variant, rows=4, hopper=True, paired=True)[0])
    assert not stalls_on_lookup(instructions(compile_kernel(kernel, "sm_90a")))


def test_the_gemm_set_covers_every_field_of_an_encoding():
    for family in ("multistage", "stream"):
        encodings = [encoding for arch in ARCHS for tile, encoding in gemm_cases(arch) if tile.family == family]
        assert {encoding.codec.name for encoding in encodings} == set(WEIGHT_TYPES)
        integers = [(e.input, *astuple(e.codec)) for e in encodings if e.codec.name == "int"]
        assert len({fields[:2] for fields in integers}) == 4
        assert [len(set(values)) for values in zip(*integers, strict=True)] == [2, 2, 3, 2, 4]


def test_later_gpus_build_the_multistage_family():
    kernel, _ = next(gemm_jobs("sm_120"))
    assert compile_kernel(kernel, "sm_100").cubin
