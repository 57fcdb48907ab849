import math

import pytest
import torch

from dqgemm.quant import dequantize, prepack, quantize, unpack
from dqgemm.quant.feedback import quantize_with_feedback

OUT, IN = 40, 168  # a short last group, and a short last block of columns


def correlated_inputs(*counts):
    mixing = torch.randn(IN, IN) * torch.logspace(0, -2, IN)[:, None] * torch.randn(IN).exp()
    return [torch.randn(count, IN) @ mixing for count in counts]


def calibrated(weight, x, *format, **options):
    return quantize_with_feedback(weight, x.T @ x, len(x), *format, **options)


def output_error(quantized, weight, x):
    return (x.double() @ (dequantize(quantized).double() - weight.double()).T).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("format", [(4, 64, False), (4, 32, True), (8, 128, False), (4, -1, False), (8, -1, True)])
def test_beats_rounding_on_unseen_inputs_in_the_same_format(format, dtype, device):
    weight = torch.randn(OUT, IN).to(device, dtype)
    x, unseen = (inputs.to(device) for inputs in correlated_inputs(2000, 500))
    before = weight.clone()
    result, nearest = calibrated(weight, x, *format), quantize(weight, *format)
    assert output_error(result, weight, unseen) < 0.6 * output_error(nearest, weight, unseen)
    assert prepack(result).format == prepack(nearest).format and result.g_idx is None
    assert unpack(prepack(result)) == result and torch.equal(weight, before)


@pytest.mark.parametrize("weight_type", ["fp8", "mxfp4", "nvfp4"])
def test_float_types_beat_rounding_and_stay_finite(weight_type, device):
    weight = torch.randn(OUT, IN).to(device, torch.bfloat16)
    x, unseen = (inputs.to(device) for inputs in correlated_inputs(2000, 500))
    result, nearest = calibrated(weight, x, weight_type=weight_type), quantize(weight, weight_type=weight_type)
    assert output_error(result, weight, unseen) < 0.6 * output_error(nearest, weight, unseen)
    assert prepack(result).format == prepack(nearest).format and unpack(prepack(result)) == result

    extreme = (torch.rand(OUT, IN) * 2 - 1).mul(65504).to(device, torch.float16)
    extreme[:, 128:] = extreme[3] = 0
    values = dequantize(calibrated(extreme, x, weight_type=weight_type))
    values = values.half()  # MXFP4 has no scale of zero, but its least is far below float16's range
    assert values.isfinite().all() and not values[:, 128:].any() and not values[3].any()


def test_a_shortfall_moves_the_weight_towards_the_wanted_outputs():
    weight, x = torch.randn(OUT, IN), torch.randn(4000, IN)
    wanted = weight + torch.randn(OUT, IN) / 4
    result = calibrated(weight, x, 8, shortfall=(x @ (wanted - weight).T).T @ x)
    assert output_error(result, wanted, x) < 0.35 * output_error(calibrated(weight, x, 8), wanted, x)


def test_codes_are_those_of_refitting_the_other_columns_after_each():
    weight, (x,) = torch.randn(OUT, IN), correlated_inputs(2000)
    result = calibrated(weight, x, 4, 64)
    hessian = x.double().T @ x.double()
    hessian += 0.01 * (hessian.diag() + hessian.diag().median()).diag()
    order = hessian.diag().argsort(descending=True)
    scales, zeros = (t[:, result.column_groups()].double() for t in (result.scales, result.zeros))
    errors = weight - dequantize(result).double()
    for count, column in enumerate(order):
        done, free = order[:count], order[count:]
        best = (
            weight[:, column] + errors[:, done] @ torch.linalg.solve(hessian[free][:, free], hessian[free][:, done])[0]
        )
        ideal = (best / scales[:, column] + zeros[:, column]).clamp(0, 15)
        assert (result.codes[:, column] - ideal).abs().max() < 0.501


@pytest.mark.parametrize("tokens", [1, 8, 64])
def test_a_few_tokens_do_no_harm(tokens, device):
    weight = torch.randn(OUT, IN, device=device)
    x, unseen = (inputs.to(device) for inputs in correlated_inputs(tokens, 500))
    result, nearest = calibrated(weight, x), quantize(weight)
    assert output_error(result, weight, x) < output_error(nearest, weight, x)
    assert output_error(result, weight, unseen) < 1.1 * output_error(nearest, weight, unseen)


def test_columns_without_input_keep_their_weights():
    weight, (x,) = torch.randn(OUT, IN), correlated_inputs(2000)
    x[:, :100] = 0
    x[:, 101] = x[:, 100]
    result = calibrated(weight, x, 8, 32)
    torch.testing.assert_close(dequantize(result)[:, :100], weight[:, :100], rtol=0, atol=0.06)
    assert calibrated(weight, torch.zeros(5, IN)) == quantize(weight)


def test_an_indefinite_hessian_gets_more_damping():
    weight, noise = torch.randn(OUT, IN), torch.randn(IN, IN).fill_diagonal_(0) / 10
    result = quantize_with_feedback(weight, torch.eye(IN) + noise + noise.T, 10**6, 8)
    torch.testing.assert_close(dequantize(result), weight, rtol=0, atol=0.1)


@pytest.mark.parametrize("symmetric", [False, True])
def test_zero_groups_stay_zero_and_large_weights_finite(symmetric):
    weight, (x,) = (torch.rand(OUT, IN) * 2 - 1).mul(65504).half(), correlated_inputs(2000)
    weight[:, 32:64] = weight[3] = 0
    values = dequantize(calibrated(weight, x, 4, 32, symmetric))
    assert values.half().isfinite().all() and not values[:, 32:64].any() and not values[3].any()


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_bad_inputs_are_refused(value):
    (x,) = correlated_inputs(10)
    x[2, 3] = value
    with pytest.raises(ValueError, match="inputs have NaN or infinite"):
        calibrated(torch.randn(OUT, IN), x)
