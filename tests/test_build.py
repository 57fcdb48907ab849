"""Without a GPU: kernels that cover every code path compile for each architecture, spill nothing and fit.

The compiler refuses serialized wgmma, and each kernel checks the planner's shared memory against its own types.
"""

import itertools
import re

import pytest
from kernel_checks import BF16, ENCODINGS, F16, F32

from dqgemm.attention.cuda import variants as attention
from dqgemm.attention.cuda.tiles import Mode, Variant
from dqgemm.decoder import kernels as decoder
from dqgemm.experts import kernels as experts
from dqgemm.gemm.cuda import variants as gemm
from dqgemm.gemm.cuda.plan import stage_counts, tiles_for
from dqgemm.runtime import compile_all, compile_kernel, typical_device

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
    Variant(BF16, 576, 512, paged=True, values_in_keys=True),
]


def gemm_jobs(arch):
    """Each tile with one encoding. The stride through the encodings varies all their fields."""
    device, encodings = typical_device(arch), itertools.cycle(ENCODINGS[ARCHS.index(arch) * 5 :: 7] + ENCODINGS[::11])
    for multistage in {False, arch == "sm_90a"}:
        for position in range(len(tiles_for(ENCODINGS[0], device, multistage))):
            encoding = next(encodings)
            tiles = tiles_for(encoding, device, multistage)
            tile = tiles[position % len(tiles)]
            activations = [None, "silu", "gelu", "gelu_tanh"] if tile.kernel == "persistent" else [None]
            for activation in activations if tile.team_rows < 128 else [None, "geglu"]:
                gated = activation == "geglu"
                stages = stage_counts(tile, encoding, gated, device)[-1]
                yield gemm.gemm_kernel(tile, encoding, stages, activation), tile.shared_bytes(encoding, gated, stages)
    small = [gemm.reduce_kernel(tile, F16), gemm.dequantize_kernel(encoding)]
    yield from ((kernel, 0) for kernel in [*small, gemm.GATHER, *experts.kernels([BF16])])


def attention_jobs(arch):
    for variant in ATTENTION:
        for tile in attention.tiles_of(variant, typical_device(arch)):
            yield attention.attention_kernel(variant, tile), tile.shared_bytes(variant)
    small = [attention.append_kernel(F16, bits, features) for bits, features in ((4, 96), (8, 256), (16, 576))]
    yield from (
        (kernel, 0) for kernel in [*small, attention.merge_kernel(F32, BF16, 4), attention.merge_kernel(F16, F16, 1)]
    )


def decoder_jobs(arch):
    return ((kernel, 0) for kernel in decoder.kernels([(F16, BF16)[ARCHS.index(arch) % 2]]))


@pytest.mark.timeout(900)
@pytest.mark.parametrize("jobs", [gemm_jobs, attention_jobs, decoder_jobs])
@pytest.mark.parametrize("arch", ARCHS)
def test_kernels_build_cleanly(arch, jobs):
    shared_bytes, faults = dict(jobs(arch)), []
    for kernel, compiled in zip(shared_bytes, compile_all((kernel, arch) for kernel in shared_bytes), strict=True):
        local = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", compiled.log)
        static = sum(map(int, re.findall(r"(\d+) bytes smem", compiled.log)))
        assert local, f"no report from ptxas for {kernel.entry}"
        if any(map(int, local)) or "warning" in compiled.log or re.search(r"\(C75\d\d\)", compiled.log):
            faults.append(f"{kernel.entry}:\n{compiled.log}")
        if shared_bytes[kernel] + static > typical_device(arch).shared_per_block:
            faults.append(f"{kernel.entry} needs {shared_bytes[kernel] + static} bytes of shared memory")
    assert not faults, "\n".join(faults)


def test_the_gemm_set_covers_every_field_of_an_encoding():
    entries = " ".join(kernel.entry for arch in ARCHS for kernel, _ in gemm_jobs(arch))
    for kernel in ("MultistageTile", "StreamTile"):
        formats = re.findall(kernel + r"<dq::Format<(\S+), (\d), (\S+), (\w+), (\d+)>", entries)
        assert len({fields[:2] for fields in formats}) == 4
        assert [len(set(values)) for values in zip(*formats, strict=True)] == [2, 2, 3, 2, 4]


def test_later_gpus_build_the_multistage_family():
    kernel, _ = next(gemm_jobs("sm_120"))
    assert compile_kernel(kernel, "sm_100").cubin
