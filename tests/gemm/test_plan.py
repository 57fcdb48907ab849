"""Whatever the shape and the GPU, a plan is one that the kernels can run."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from kernel_checks import BF16, E4M3, F16, F32

from dqgemm.gemm.activations import ACTIVATIONS
from dqgemm.gemm.cuda import multistage, persistent, stream, variants
from dqgemm.gemm.cuda.plan import plan, plan_experts
from dqgemm.gemm.cuda.problem import Gemm
from dqgemm.gemm.cuda.rounding import rounded_if_faster
from dqgemm.quant import empty_packed
from dqgemm.runtime import ceil_div, typical_device

TILES = [*stream.TILES, *persistent.TILES, *multistage.TILES]
HOPPER = typical_device("sm_90a")
devices = st.builds(
    lambda arch, sms: typical_device(arch)._replace(sm_count=sms),
    st.sampled_from(["sm_80", "sm_86", "sm_90a", "sm_90a", "sm_120"]),
    st.sampled_from([8, 14, 46, 78, 108, 114, 132]),
)
groups, scale_dtypes = st.sampled_from([32, 64, 96, 128, -1]), st.sampled_from([F16, BF16, F32])
schemes = st.one_of(
    st.tuples(st.just("int"), st.sampled_from([4, 8]), groups, st.booleans(), scale_dtypes),
    st.tuples(st.just("fp8"), st.just(8), groups, st.just(True), scale_dtypes),
    st.sampled_from([("mxfp4", 4, 32, True, BF16), ("nvfp4", 4, 16, True, BF16)]),
)


@st.composite
def gemms(draw):
    activation = draw(st.sampled_from([None, *ACTIVATIONS]))
    n = 128 * draw(st.integers(1, 500)) if activation and ACTIVATIONS[activation].gated else draw(st.integers(1, 60000))
    weight_type, *scheme = draw(schemes)
    format = empty_packed(n, draw(st.integers(1, 30000)), *scheme, "meta", weight_type=weight_type).format
    tokens = draw(st.integers(1, 300) | st.integers(1, 100_000))
    return Gemm(format, draw(st.sampled_from([F16, BF16])), tokens, activation, n % 8 == 0 and draw(st.booleans()))


def dense(n, k, tokens):
    return Gemm(empty_packed(n, k, 4, 128, False, BF16, "meta").format, BF16, tokens)


@settings(max_examples=150)
@given(gemms(), devices, st.booleans(), st.booleans())
def test_plans_can_run(gemm, device, wants_multistage, invariant):
    tile, splits, stages = plan(gemm, device, wants_multistage, invariant)
    assert (tile.family == "multistage") == (wants_multistage or device.arch != "sm_90a")
    assert 1 <= splits <= tile.steps(gemm)
    assert stages >= min(2, ceil_div(tile.steps(gemm), splits))
    assert tile.shared_bytes(gemm.encoding, gemm.gated, stages) <= device.shared_per_block
    assert tile.family != "persistent" or (gemm.aligned_output and splits == 1)
    assert not gemm.gated or tile.rows % 128 == 0


@given(gemms(), devices)
def test_precompiling_covers_the_plan(gemm, device):
    format, chosen = gemm.format, plan(gemm, device)
    scheme = ([format.bits], [format.group_size], [not format.has_zeros])
    listed = variants.kernels(device.arch, [gemm.dtype], *scheme, [format.scale_dtype], [format.weight_type])
    assert chosen.kernel(gemm) in listed


@given(gemms(), devices, st.booleans(), st.booleans())
def test_a_layer_lists_the_kernel_of_any_plan(gemm, device, wants_multistage, invariant):
    listed = variants.layer_kernels(gemm.format, gemm.dtype, device, [gemm.activation], wants_multistage)
    assert plan(gemm, device, wants_multistage, invariant).kernel(gemm) in listed


@settings(max_examples=100)
@given(gemms(), devices, st.booleans())
def test_rounding_has_a_plan_whose_kernel_is_listed(gemm, device, wants_multistage):
    (chosen,) = rounded_if_faster((gemm,), device, wants_multistage)
    assert chosen.rounded_to in (None, *(gemm.format.codec.byte_types if gemm.tokens > 64 else ()))
    listed = variants.layer_kernels(gemm.format, gemm.dtype, device, [gemm.activation], wants_multistage, 8)
    assert plan(chosen, device, wants_multistage).kernel(chosen) in listed


@pytest.mark.parametrize(("arch", "dtype"), [("sm_80", torch.int8), ("sm_89", E4M3), ("sm_90a", E4M3)], ids=str)
def test_a_long_prompt_is_rounded_to_the_gpu_s_own_type(arch, dtype):
    assert rounded_if_faster((dense(28672, 4096, 2048),), typical_device(arch))[0].rounded_to == dtype


@given(gemms(), devices, st.integers(1, 5000), st.booleans())
def test_invariant_plans_sum_in_one_order(gemm, device, tokens, wants_multistage):
    other = gemm._replace(tokens=tokens, aligned_output=False)
    assert (
        plan(gemm, device, wants_multistage, True).summation_order
        == plan(other, device, wants_multistage, True).summation_order
    )


@given(st.integers(1, 3000), st.sampled_from(TILES))
def test_tiles_share_the_tokens_evenly(tokens, tile):
    gemm = dense(64, 64, tokens)
    tiles, each = tile.token_tiles(gemm), tile.most_tokens(gemm)
    assert each <= tile.tokens
    assert 0 <= tiles * each - tokens < min(tiles, each)


def test_a_ragged_wave_is_not_cut_into_slivers():
    tile = next(tile for tile in TILES if tile.tokens == 192)
    assert tile.waves(dense(4096, 4096, 700), HOPPER._replace(sm_count=132))[1] == {(3,), (2,)}


@given(st.lists(st.integers(0, 300), min_size=1, max_size=20).filter(any), devices)
def test_experts_have_a_tile_for_any_routing(counts, device):
    gate_up = dense(1536, 2048, sum(counts))._replace(activation="swiglu", aligned_output=False, experts=len(counts))
    down = dense(2048, 768, sum(counts))._replace(aligned_output=False, experts=len(counts))
    first, second = plan_experts(gate_up, down, device)
    assert first.tile.tokens == second.tile.tokens
    assert sum(ceil_div(count, first.tile.tokens) for count in counts) <= first.tile.token_tiles(gate_up)


@pytest.mark.parametrize(("tokens", "family"), [(1, "stream"), (64, "stream"), (4096, "persistent")])
def test_hopper_changes_kernel_with_the_batch(tokens, family):
    assert plan(dense(28672, 4096, tokens), HOPPER).tile.family == family
