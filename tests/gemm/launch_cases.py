"""What `linear` and the experts hand to the driver. tests/runtime/mock_gpu.py says how these cases are run.

Every field of every launch is compared, and sizes and strides all differ, so that no two can be swapped unnoticed.
"""

import math

import pytest
import torch

import dqgemm
from dqgemm import _C
from dqgemm.experts import cuda as experts
from dqgemm.experts.mixture import Mixture
from dqgemm.experts.operators import run_experts
from dqgemm.gemm.activations import Gate
from dqgemm.gemm.cuda import backend, dequantize, linked, multistage, persistent, resident, stream
from dqgemm.gemm.cuda.tile import GemmPlan
from dqgemm.quant import QuantizedWeight, empty_packed
from tests.runtime.mock_gpu import AMPERE, HOPPER, Map

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32
N, K, WIDTH = 1408, 2600, 704
PANELS, CHUNKS, RECORDS = 22, 41, 21
PLAIN_GATE = {"input_limit": math.inf, "output_limit": math.inf, "up_limit": math.inf, "up_offset": 0, "slope": 1}
GELU, SILU = _C.Activation.gelu.value, _C.Activation.silu.value
FLOAT16, BFLOAT16, FLOAT32 = (getattr(_C.FloatType, name).value for name in ("float16", "bfloat16", "float32"))


def spaced(rows, columns, gap):
    return torch.empty(rows, columns + gap, dtype=BF16)[:, :columns]


def pointers(**tensors):
    return {name: tensor.data_ptr() for name, tensor in tensors.items()}


def weight_pointers(packed):
    return pointers(words=packed.words, records=packed.records, exponent=packed.exponent)


def matrix_map(tensor, box_rows):
    return Map(tensor.data_ptr(), [*reversed(tensor.shape)], [2 * tensor.stride(0)], [64, box_rows])


def gated_linear(gpu, monkeypatch, plan, tokens):
    """Its launches, its matrices, and the fields that do not depend on the family."""
    monkeypatch.setattr(backend, "plan", lambda *_: plan)
    packed, bias = empty_packed(N, K, 4, 128, False, BF16), torch.empty(N, dtype=F16)
    x, residual, out = spaced(tokens, K, 8), spaced(tokens, WIDTH, 16), spaced(tokens, WIDTH, 24)
    dqgemm.linear(x, packed, bias, activation="geglu", residual=residual, out=out)
    fields = weight_pointers(packed) | pointers(x=x, bias=bias, residual=residual, out=out) | {
        "routes": None, "workspace": None, "x_stride": K + 8, "residual_stride": WIDTH + 16, "out_stride": WIDTH + 24,
        "tokens": tokens, "width": WIDTH, "x_columns": K, "panels": PANELS, "chunks": CHUNKS,
        "records_per_panel": RECORDS, "bias_type": FLOAT16, "bias_width": WIDTH, "activation": GELU, "gated": 1,
        "gate": PLAIN_GATE, "wide_output": 0, "choices": {"experts": 0, "bytes": 0},
        "splits": plan.splits, "stages": plan.stages,
    }  # fmt: skip
    return gpu.launches(), (x, residual, out), fields


def shape_of(launched):
    return launched.grid, launched.threads, launched.cluster, launched.shared_bytes


def test_stream(gpu, monkeypatch):
    plan = GemmPlan(stream.StreamTile(32, 64, 2, teams_n=2, teams_k=1), splits=4, stages=5)
    (launched,), (x, _, _), fields = gated_linear(gpu, monkeypatch, plan, tokens=75)
    own = {"tile_tokens": 25, "channel_tiles": 11, "prefetch_steps": 5, "evict_weights": 0}
    assert launched.arguments == fields | own
    assert shape_of(launched) == ((11 * 3 * 4, 1), 288, 4, 5 * (17 * 1024 + 16))
    assert launched.maps == [matrix_map(x, 25)]


def test_linked(gpu, monkeypatch):
    monkeypatch.setattr(linked, "plan", lambda *_: GemmPlan(linked.LinkedTile(8, 64, 2, 1, 1), splits=2, stages=3))
    packed = empty_packed(N, 2560, 4, 128, False, BF16)
    x = linked.HalfNormed(torch.empty(3, 2560, dtype=BF16), torch.empty(3, 40), 0.25)
    (residual, out), gain = torch.empty(2, 3, N, dtype=BF16), torch.empty(N, dtype=BF16)
    result = linked.run(x, packed, None, None, residual, out, linked.NextNorm(gain, 0.5))
    (launched,) = gpu.launches()
    gemm = weight_pointers(packed) | pointers(x=x.weighted, residual=residual, out=out)
    assert gemm.items() <= launched.arguments.pop("gemm").items()
    links = pointers(squares=x.squares, gain=gain, weighted=result.weighted, out_squares=result.squares)
    assert launched.arguments == links | {"epsilon": 0.25}
    assert (result.squares.shape, result.epsilon) == ((3, PANELS), 0.5)
    assert launched.grid == (2 * PANELS, 1) and launched.maps == [matrix_map(x.weighted, 3)]


def test_resident(gpu):
    packed, bias = empty_packed(8960, 640, 4, 64, False, BF16), torch.empty(8960, dtype=F16)
    (x, gain), (residual, out) = torch.empty(2, 1, 640, dtype=BF16), torch.empty(2, 1, 4480, dtype=BF16)
    resident.run(resident.Unnormed(x, gain, 0.25), packed, bias, "swiglu", residual, out)
    (launched,) = gpu.launches()
    tensors = weight_pointers(packed) | pointers(x=x, gain=gain, bias=bias, residual=residual, out=out)
    assert launched.arguments == tensors | {
        "choices": None, "shares": None, "strips": 280, "steps": 5, "expert_steps": 5, "experts": 1, "top_k": 1,
        "records_per_panel": 10, "bias_type": FLOAT16, "activation": SILU, "gated": 1,
        "inverse_width": pytest.approx(1 / 640), "epsilon": 0.25,
    }  # fmt: skip
    assert shape_of(launched) == ((132, 1), 512, 1, resident.LEAST_SHARED_BYTES)


def test_persistent(gpu, monkeypatch):
    plan = GemmPlan(persistent.TILES[0], splits=1, stages=6)
    (launched,), (x, residual, out), fields = gated_linear(gpu, monkeypatch, plan, tokens=3019)
    own = {"tile_tokens": 126, "channel_tiles": 3, "prefetch_steps": 6, "evict_weights": 0}
    assert launched.arguments["gemm"] == fields | own
    assert launched.arguments["waves"] == {
        "workers": 66, "token_tiles": 24, "whole_tiles": 66, "left_over_units": 12, "ragged_units": 0,
        "early_workers": 66, "early_share": 1, "early_units": 12, "late_share": 0,
    }  # fmt: skip
    assert shape_of(launched) == ((132, 1), 384, 2, 6 * 25 * 1024 + (32 + 3) * 1024 + 16 * 7)
    assert launched.maps == [matrix_map(x, 32), matrix_map(x, 11), matrix_map(out, 64), matrix_map(residual, 64)]


def test_multistage_and_its_reduction(gpu, monkeypatch):
    gpu.index, workspace, asked = AMPERE, torch.empty(1), []
    empty = torch.empty

    def empty_on_any_device(*shape, device=None, **options):
        if getattr(device, "type", None) != "cuda":
            return empty(*shape, device=device, **options)
        asked.append((*shape, options["dtype"], device.index))
        return workspace

    monkeypatch.setattr(torch, "empty", empty_on_any_device)
    plan = GemmPlan(multistage.MultistageTile(16, 32, 2, teams_n=4, teams_k=2), splits=8, stages=3)
    (multiply, reduce), _, fields = gated_linear(gpu, monkeypatch, plan, tokens=13)
    own = {"tile_tokens": 13, "channel_tiles": 11, "prefetch_steps": 5, "evict_weights": 1}
    assert multiply.arguments == reduce.arguments == fields | own | pointers(workspace=workspace)
    assert asked == [(11 * 8 * 16 * 128, F32, AMPERE)]
    assert shape_of(multiply) == ((11 * 8, 1), 256, 1, 3 * 25 * 1024)
    assert shape_of(reduce) == ((11, 2), 128, 1, 0)


def test_act_order_gathers_first(gpu):
    codes, g_idx = torch.zeros(70, 200, dtype=torch.uint8), torch.arange(200) % 2
    packed = dqgemm.prepack(QuantizedWeight(codes, torch.ones(70, 2, dtype=BF16), None, 4, 128, g_idx))
    x = spaced(5, 200, 3)
    dqgemm.linear(x, packed)
    gather, gemm = gpu.launches()
    gathered = gpu.made[gemm.arguments["x"]]
    sizes = {"x_stride": 203, "in_features": 200, "out_vectors": 32, "staged": 1}
    assert gather.arguments == pointers(x=x, columns=packed.columns, out=gathered) | sizes
    assert shape_of(gather) == ((5, 1), 512, 1, 400)
    assert gathered.nbytes == 5 * 256 * 2 and gemm.arguments["x_stride"] == gemm.arguments["x_columns"] == 256


@pytest.mark.parametrize("index", [HOPPER, AMPERE])
def test_a_long_prompt_is_rounded_first(gpu, index):
    gpu.index, packed, x = index, empty_packed(8192, K, 4, 128, False, BF16), spaced(3000, K, 3)
    dqgemm.linear(x, packed, input_bits=8)
    rounding, gemm = gpu.launches()
    codes, problem = gpu.made[rounding.arguments["out"]], gemm.arguments.get("gemm", gemm.arguments)
    sizes = {"columns": None, "x_stride": K + 3, "in_features": K, "out_vectors": 4 * CHUNKS}
    assert rounding.arguments == pointers(x=x, out=codes) | sizes and shape_of(rounding) == ((3000, 1), 96, 1, 0)
    assert problem["x"] == codes.data_ptr() and problem["x_stride"] == problem["x_columns"] == 64 * CHUNKS
    type, scales = ("e4m3", 1) if index == HOPPER else ("int8_t", RECORDS)
    assert type in rounding.kernel.entry and type in gemm.kernel.entry
    assert codes.nbytes == 3000 * (64 * CHUNKS + 4 * scales) + 1024
    assert gemm.maps[:1] == [Map(codes.data_ptr(), [64 * CHUNKS, 3000], [64 * CHUNKS], [128, 32])] * (index == HOPPER)


@pytest.mark.parametrize(("tokens", "invariant"), [(64, False), (3000, True)])
def test_short_and_invariant_calls_are_not_rounded(gpu, tokens, invariant):
    packed = empty_packed(8192, K, 4, 128, False, BF16)
    dqgemm.linear(torch.empty(tokens, K, dtype=BF16), packed, batch_invariant=invariant, input_bits=8)
    assert ["e4m3" in launched.kernel.entry for launched in gpu.launches()] == [False]


def test_dequantize(gpu):
    packed = empty_packed(N - 3, K, 4, 16, True, BF16, weight_type="nvfp4")
    dense = dequantize(packed, F16)
    (launched,) = gpu.launches()
    sizes = {"piece_rows": N - 3, "stored_pieces": 1, "in_features": K, "chunks": CHUNKS, "records_per_panel": 44}
    sizes |= {"columns": None, "picks": None}
    assert launched.arguments == weight_pointers(packed) | pointers(out=dense) | sizes
    assert launched.grid == (PANELS * CHUNKS, 1) and "dq::f16, dq::Nvfp4" in launched.kernel.entry


EXPERTS, TOP_K, HIDDEN, INTERMEDIATE = 7, 3, 296, 72
GATE = Gate(input_limit=7, output_limit=6, up_limit=5, up_offset=1, slope=1.5)


def routed(gpu, monkeypatch, tokens, weights_on_input):
    tile = stream.StreamTile(8, 128, 2, teams_n=1, teams_k=1)
    monkeypatch.setattr(experts, "plan_experts", lambda *_: (GemmPlan(tile, 1, 3), GemmPlan(tile, 1, 1)))
    stacks = [
        empty_packed(EXPERTS * rows, columns, 4, 32, True, BF16, weight_type="mxfp4")
        for rows, columns in ((256, HIDDEN), (320, INTERMEDIATE))
    ]
    biases = torch.empty(EXPERTS, 2 * INTERMEDIATE, dtype=F16), torch.empty(EXPERTS, HIDDEN, dtype=BF16)
    mixture = Mixture(*stacks, "swiglu", GATE, *biases, weights_on_input)
    x, index, weights = spaced(tokens, HIDDEN, 8), torch.zeros(tokens, TOP_K).long(), torch.empty(tokens, TOP_K)
    out = run_experts(x, mixture, index, weights)
    return mixture, x, index, weights, out, gpu.launches()


@pytest.mark.parametrize("weights_on_input", [False, True])
def test_experts(gpu, monkeypatch, weights_on_input):
    mixture, x, index, weights, out, launches = routed(gpu, monkeypatch, 11, weights_on_input)
    dispatch, gate_up, down, combine = (launched.arguments for launched in launches)
    scratch = gpu.made[dispatch["sorted_x"]]
    starts = [dispatch["sorted_x"], gate_up["out"], down["out"], dispatch["places"], dispatch["routes"]]
    sizes = [33 * 320 * 2, 33 * 128 * 2, 33 * 320 * 4, 33 * 4, 10 * 16]
    ends = [*starts[1:], scratch.data_ptr() + scratch.nbytes]
    assert all(start + size <= end for start, size, end in zip(starts, sizes, ends, strict=True))
    sorted_x, hidden, results, places, routes = starts

    format, (before, after) = (
        {"experts": EXPERTS, "bytes": 8},
        [None, weights.data_ptr()][:: -1 if weights_on_input else 1],
    )
    assert dispatch == pointers(x=x, choices=index) | {
        "weights": before, "sorted_x": sorted_x, "places": places, "routes": routes, "x_stride": HIDDEN + 8,
        "format": format, "in_features": HIDDEN, "out_vectors": 40, "pairs": 33, "top_k": TOP_K, "tile_tokens": 8,
        "max_routes": 10, "rows": 33, "row_multiple": 1, "x_type": BFLOAT16, "weight_type": FLOAT32, "token_scales": 0,
    }  # fmt: skip
    both = {
        "residual": None, "routes": routes, "workspace": None, "residual_stride": 0, "tokens": 33, "tile_tokens": 8,
        "choices": {"experts": 0, "bytes": 0}, "splits": 1, "evict_weights": 1,
    }  # fmt: skip
    assert gate_up == both | weight_pointers(mixture.gate_up) | pointers(bias=mixture.gate_up_bias) | {
        "x": sorted_x, "out": hidden, "x_stride": 320, "x_columns": 320, "out_stride": 128, "width": 128, "panels": 4,
        "chunks": 5, "records_per_panel": 6, "bias_type": FLOAT16, "bias_width": INTERMEDIATE, "activation": SILU,
        "gated": 1, "gate": GATE._asdict(), "wide_output": 0, "channel_tiles": 2, "stages": 3, "prefetch_steps": 0,
    }  # fmt: skip
    assert down == both | weight_pointers(mixture.down) | pointers(bias=mixture.down_bias) | {
        "x": hidden, "out": results, "x_stride": 128, "x_columns": 128, "out_stride": 320, "width": 320, "panels": 5,
        "chunks": 2, "records_per_panel": 2, "bias_type": BFLOAT16, "bias_width": HIDDEN, "activation": 0,
        "gated": 0, "gate": PLAIN_GATE, "wide_output": 1, "channel_tiles": 3, "stages": 1, "prefetch_steps": 8,
    }  # fmt: skip
    assert combine == pointers(choices=index, out=out) | {
        "results": results, "places": places, "weights": after, "format": format, "stride": 320, "width": HIDDEN,
        "top_k": TOP_K, "weight_type": FLOAT32, "wide_results": 1, "residual": None,
    }  # fmt: skip
    assert [launched.grid for launched in launches] == [(3, 1), (2 * 10, 1), (3 * 10, 1), (11, 1)]


def test_experts_with_many_rounded_tokens_start_on_whole_units(gpu, monkeypatch):
    monkeypatch.setattr(experts, "rounded_if_faster", lambda gemms, *_: [g.rounded(torch.float8_e4m3fn) for g in gemms])
    stacks = [empty_packed(EXPERTS * n, k, 4, 128, True, BF16) for n, k in ((2048, 1536), (1536, 1024))]
    x, index = torch.empty(1000, 1536, dtype=BF16), torch.zeros(1000, TOP_K).long()
    run_experts(x, Mixture(*stacks, "swiglu", input_bits=8), index, torch.empty(1000, TOP_K))
    _, dispatch, gate_up, round_hidden, down, combine = gpu.launches()
    rows, routes = 3392, 33  # 3000 and 63 for each expert, in whole units; and tiles of 128
    assert dispatch.arguments.items() >= {"rows": rows, "row_multiple": 64, "max_routes": routes}.items()
    assert round_hidden.grid == (rows, 1) and not combine.arguments["wide_results"]
    for launched, width in ((gate_up, 1024), (down, 1536)):
        gemm = launched.arguments["gemm"]
        assert (gemm["tokens"], gemm["routes"]) == (rows, dispatch.arguments["routes"])
        assert launched.arguments["waves"]["token_tiles"] == routes
        assert launched.maps[2] == Map(gemm["out"], [width, rows], [2 * width], [64, 64])
    assert dispatch.arguments["places"] - down.arguments["gemm"]["out"] >= rows * 1536 * 2


def test_a_lone_token_is_read_where_it_lies(gpu, monkeypatch):
    _, x, index, _, _, (gate_up, down, combine) = routed(gpu, monkeypatch, 1, weights_on_input=False)
    unsorted = {"routes": index.data_ptr(), "choices": {"experts": EXPERTS, "bytes": 8}, "tile_tokens": 1}
    assert gate_up.arguments.items() >= (unsorted | {"x": x.data_ptr(), "x_stride": 0, "x_columns": HIDDEN}).items()
    assert down.arguments.items() >= unsorted.items()
    assert gate_up.maps == [Map(x.data_ptr(), [HIDDEN, 1], [2 * HIDDEN], [64, 1])]
    assert combine.arguments["places"] is None
