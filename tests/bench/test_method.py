import math
import sys

import pytest
import torch

from bench import peers, report, timing
from bench.experts import reference
from bench.weights import Weight
from dqgemm import QuantExperts
from dqgemm.experts.mixture import Mixture


def test_contenders_take_turns_and_get_their_median():
    order, times = [], iter([1, 10, 900, 30, 2, 20])

    def timer(name):
        return lambda: order.append(name) or next(times)

    assert timing.take_turns({name: timer(name) for name in "ab"}, rounds=3) == {"a": 2, "b": 20}
    assert "".join(order) == "ababab"


@pytest.mark.parametrize("fault", [0, math.nan])
def test_one_wrong_row_among_many_is_caught(fault):
    expected = torch.randn(4096, 64)
    got = expected.bfloat16()
    timing.check(got, expected)
    got[17] = fault
    with pytest.raises(ValueError, match="wrong result"):
        timing.check(got, expected)


def test_failed_contenders_are_reported_once_and_the_rest_are_timed(device, capsys):
    x, race = torch.randn(4, 8, device=device), timing.race if device == "cuda" else timing.race_on_host
    entries = {
        "wrong": timing.Entry([lambda: x * 3], x * 2),
        "broken": timing.Entry([lambda: 1 / 0], x * 2),
        "right": timing.Entry([lambda: x * 2], x * 2),
    }
    for _ in range(2):
        assert list(race(entries)) == ["right"]
    wrong, broken = capsys.readouterr().out.splitlines()
    assert "wrong left out: ValueError: wrong result" in wrong
    assert "broken left out: ZeroDivisionError" in broken


def test_our_own_failure_fails_the_run():
    timing.attempt("marlin", lambda: 1 / 0)
    report.exit_unless_ours_ran()
    timing.attempt("dqgemm", lambda: 1 / 0)
    with pytest.raises(SystemExit, match="dqgemm failed"):
        report.exit_unless_ours_ran()


def test_speed_up_takes_each_layers_fastest_peer_and_needs_every_layer():
    rows = [
        {"tokens": 1, "us": {"marlin": 10, "cublas": 30, "dqgemm": 5}},
        {"tokens": 1, "us": {"marlin": 50, "cublas": 20, "dqgemm": 15}},
        {"tokens": 8, "us": {"marlin": 10, "dqgemm": 5}},
        {"tokens": 8, "us": {"marlin": 10}},
        {"tokens": 9, "us": {"dqgemm": 5}},
    ]
    assert report.speed_ups(rows) == {1: 1.5}
    assert report.speed_ups(rows, baseline="marlin") == {1: 3}


@pytest.mark.parametrize("bits", [4, 8])
def test_the_gptq_form_holds_the_same_weight(bits):
    weight = Weight(24, 128, bits, 32, torch.float32, "cpu")
    words, scales = weight.gptq
    codes = torch.stack([words >> shift & 2**bits - 1 for shift in range(0, 32, bits)], 1).flatten(0, 1)
    assert torch.equal((codes - 2 ** (bits - 1)) * scales.repeat_interleave(32, 0), weight.dense.T)


def test_the_experts_reference_agrees_with_quant_experts():
    block = QuantExperts.from_float(torch.randn(4, 128, 64) / 8, torch.randn(4, 64, 64) / 8, group_size=32)
    x, (weights, index) = torch.randn(9, 64), torch.rand(9, 4).topk(2)
    torch.testing.assert_close(
        reference(x, Mixture(*block.packed, "swiglu"), index, weights)[2], block(x, index, weights)
    )


@pytest.mark.parametrize("is_package", [False, True])
def test_finds_vllms_library_without_importing_it(is_package, tmp_path, monkeypatch):
    library = tmp_path / "vllm" / peers.VLLM_LIBRARY
    library.parent.mkdir()
    if is_package:
        library.with_name("__init__.py").write_text("raise RuntimeError('imported')")
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.delitem(sys.modules, "vllm", raising=False)
    with pytest.raises(ModuleNotFoundError, match="pip install vllm"):
        peers.find_vllm_library()
    library.touch()
    assert peers.find_vllm_library() == library
