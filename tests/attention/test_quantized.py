import pickle

import numpy as np
import pytest
import torch

from dqgemm.attention import QuantizedKV
from tests.attention.tensors import randn

pytestmark = pytest.mark.parametrize("bits", [8, 4])


def round_group(group, bits):
    """The codes and the scale, by the documented rule, in NumPy's float32."""
    if bits == 8:
        scale = np.abs(group).max() / np.float32(127)
    else:
        scale = (group.max() if group.max() >= -group.min() else group.min()) / np.float32(-8)
    steps = np.rint(group / scale) if scale else 0 * group
    return np.clip(steps + 2 ** (bits - 1), 0, 2**bits - 1), scale


def test_rounding_and_layout(device, bits):
    x = randn(200, 96, device=device)
    x[0], x[1, ::2], x[1, 1::2], x[2], x[3] = 0, 5, -5, torch.arange(96) % 32 / 2 - 8, -x[3].abs()
    kv = QuantizedKV.from_float(x, bits)
    groups = x.float().cpu().numpy().reshape(-1, 32 if bits == 4 else 96)
    codes, scales = (np.array(parts) for parts in zip(*(round_group(group, bits) for group in groups), strict=True))
    stored = codes if bits == 8 else codes[:, ::2] + 16 * codes[:, 1::2]
    assert np.array_equal(kv.codes.cpu().numpy().ravel(), stored.ravel())
    assert np.array_equal(kv.scales.cpu().numpy().ravel(), scales)
    assert np.array_equal(kv.dequantize().cpu().numpy().ravel(), ((codes - 2 ** (bits - 1)) * scales[:, None]).ravel())


def test_a_rotated_cache_holds_the_product_with_a_hadamard_matrix(bits):
    signs = [[(-1) ** (row & column).bit_count() for column in range(32)] for row in range(32)]
    matrix = torch.block_diag(*3 * [torch.tensor(signs) / 32**0.5])
    x = torch.randint(-100, 100, (50, 96)).float()
    kv = QuantizedKV.from_float(x, bits, rotated=True)
    stored = QuantizedKV(kv.codes, kv.scales, bits).dequantize()
    assert (stored - x @ matrix).abs().max() <= kv.scales.abs().max() * (1 if bits == 4 else 0.501)
    torch.testing.assert_close(kv.dequantize(), stored @ matrix, rtol=0, atol=1e-3)
    assert repr(kv).endswith("rotated=True)") and pickle.loads(pickle.dumps(kv)).rotated


def test_empty_stands_for_zeros(bits):
    kv = QuantizedKV.empty((3, 5, 2, 64), bits)
    assert (kv.shape, kv.ndim, len(kv), kv.device) == ((3, 5, 2, 64), 4, 3, torch.device("cpu"))
    assert kv.nbytes == 30 * {8: 64 + 4, 4: 32 + 8}[bits]
    assert torch.equal(kv.dequantize(torch.float16), torch.zeros(3, 5, 2, 64, dtype=torch.float16))
    assert QuantizedKV.from_float(torch.zeros(0, 64), bits).dequantize().shape == (0, 64)
    assert kv.to("meta").scales.is_meta


@pytest.mark.parametrize("rotated", [False, True])
def test_indices_and_views_act_as_on_a_tensor(bits, rotated):
    kv = QuantizedKV.from_float(torch.randn(4, 6, 2, 64), bits, rotated=rotated)
    for view in (
        lambda x: x[1],
        lambda x: x[1:, ::2, None],
        lambda x: x[[3, 0], [1, 2]],
        lambda x: x[torch.arange(24).view(4, 6) % 5 == 0],
        lambda x: x[..., 1, :],
        lambda x: x[2, ...],
        lambda x: x[:, :, :, :],
        lambda x: x.view(-1, 3, 2, 64),
        lambda x: x.view((24, 2, 64)),
        lambda x: x.flatten(0, 1),
        lambda x: x.transpose(1, -2),
    ):
        assert torch.equal(view(kv).dequantize(), view(kv.dequantize()))


def test_assignment_reaches_through_views(bits):
    kv, x = QuantizedKV.empty((4, 6, 2, 64), bits), torch.randn(2, 2, 64)
    untouched = kv.clone()
    kv.flatten(0, 1)[torch.tensor([7, 20])] = x
    kv[0] = kv[1]
    expected = torch.zeros(4, 6, 2, 64)
    expected[[1, 3], [1, 2]] = QuantizedKV.from_float(x, bits).dequantize()
    expected[0] = expected[1]
    assert torch.equal(kv.dequantize(), expected) and not untouched.dequantize().any()


def test_the_features_stay_whole(bits):
    kv = QuantizedKV.empty((4, 2, 64), bits)
    for index in ((..., 0), (..., slice(32)), (0, 0, slice(32)), (0, 0, 0)):
        with pytest.raises(IndexError):
            kv[index]
    for rearrange in (lambda: kv.view(4, 128), lambda: kv.flatten(1, 2), lambda: kv.transpose(0, -1)):
        with pytest.raises(ValueError, match=r"features|last dimension"):
            rearrange()


def test_bad_arguments(bits):
    kv = QuantizedKV.empty((4, 64), bits)
    for error, message, call in (
        (ValueError, "bits", lambda: QuantizedKV.empty((4, 64), bits + 1)),
        (ValueError, "multiple of 32", lambda: QuantizedKV.empty((4, 48), bits)),
        (TypeError, "floats", lambda: QuantizedKV.from_float(kv.codes, bits)),
        (TypeError, "float32", lambda: QuantizedKV(kv.codes, kv.scales.half(), bits)),
        (ValueError, "scales must have shape", lambda: QuantizedKV(kv.codes, kv.scales[1:], bits)),
        (ValueError, "scales are on", lambda: QuantizedKV(kv.codes, kv.scales.to("meta"), bits)),
        (TypeError, "dequantize", lambda: kv.to(torch.float16)),
        (ValueError, "bits or features", lambda: kv.__setitem__(0, QuantizedKV.empty((64,), 12 - bits))),
        (ValueError, "only one is rotated", lambda: kv.__setitem__(0, QuantizedKV.empty((64,), bits, rotated=True))),
        (TypeError, "rotated", lambda: QuantizedKV.empty((4, 64), bits, rotated="yes")),
        (TypeError, "tensor", lambda: kv.__setitem__(0, 1.0)),
    ):
        with pytest.raises(error, match=message):
            call()
