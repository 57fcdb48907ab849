import copy
import pickle
import subprocess
import sys

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

import dqgemm
from dqgemm import QuantEmbedding
from dqgemm.nn import embedding as embedding_module
from dqgemm.quant import to_device
from dqgemm.quant.lookup import dequantize_rows
from tests.layers import BF16


@given(
    rows=st.integers(1, 200),
    columns=st.integers(1, 400),
    bits=st.sampled_from([4, 8]),
    group_size=st.sampled_from([-1, 32, 64, 96, 128, 256]),
    symmetric=st.booleans(),
    dtype=st.sampled_from([torch.float16, BF16]),
)
def test_rows_are_those_of_the_whole_weight(device, rows, columns, bits, group_size, symmetric, dtype):
    packed = dqgemm.prepack(dqgemm.quantize(torch.randn(rows, columns, dtype=dtype), bits, group_size, symmetric))
    ids = torch.stack([torch.randperm(rows), torch.randint(rows, (rows,))]).int()
    got = dequantize_rows(to_device(packed, torch.device(device)), ids.to(device))
    assert torch.equal(got.cpu(), dqgemm.dequantize(packed)[ids])
    for out_dtype in (torch.float16, BF16):
        layer = QuantEmbedding.like(nn.Embedding(rows, columns, dtype=out_dtype), packed).to(device)
        assert torch.equal(layer(ids.T.to(device)), got.transpose(0, 1).to(out_dtype))


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3, 4)])
def test_ids_of_any_shape(shape, device):
    layer = QuantEmbedding.from_float(nn.Embedding(70, 40, device=device, dtype=BF16))
    ids = torch.randint(70, shape, device=device)
    assert torch.equal(layer(ids), layer.dequantize().to(BF16)[ids])


@pytest.mark.parametrize(
    ("ids", "error"), [([70], IndexError), ([-1], IndexError), ([128], IndexError), ([1.0], TypeError)]
)
def test_bad_ids_raise_as_they_do_for_a_float_table(ids, error):
    with pytest.raises(error):
        QuantEmbedding.from_float(nn.Embedding(70, 40))(torch.tensor(ids))


@pytest.mark.gpu
@pytest.mark.parametrize("bad", [70, -1])
def test_a_bad_id_fails_on_the_gpu_as_it_does_for_a_float_table(bad):
    """In a process of its own, which cannot use the GPU afterwards."""
    layer = "dqgemm.QuantEmbedding(70, 40, device='cuda', dtype=torch.bfloat16)"
    code = f"import dqgemm, torch; {layer}(torch.tensor([3, {bad}]).cuda()).cpu()"
    assert "index out of range" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr


def test_one_row_of_the_weight_dequantizes_no_other(monkeypatch):
    layer = QuantEmbedding.from_float(nn.Embedding(70, 40))
    whole = layer.dequantize()
    assert torch.equal(layer.weight[3:5], whole[3:5]) and torch.equal(layer.weight[-1], whole[-1])
    monkeypatch.setattr(embedding_module.WeightView, "_dequantize", None)
    assert torch.equal(layer.weight[69, :], whole[69]) and torch.equal(layer.weight[0, 2:4], whole[0, 2:4])


def test_compiles_whole():
    layer, ids = QuantEmbedding.from_float(nn.Embedding(70, 40), bits=4), torch.tensor([[3, 69]])
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(ids), layer(ids))


def test_a_state_dict_loads_into_a_new_layer():
    layer, empty = QuantEmbedding.from_float(nn.Embedding(70, 40), symmetric=True), QuantEmbedding(70, 40)
    empty.load_state_dict(layer.state_dict())
    assert torch.equal(empty(torch.arange(70)), layer.dequantize())


def test_refuses_an_embedding_that_does_more():
    with pytest.raises(TypeError, match="only looks rows up"):
        QuantEmbedding.from_float(nn.Embedding(4, 32, max_norm=1.0))
    with pytest.warns(UserWarning, match="embedding_bits leaves these in float.*: 0"):
        dqgemm.quantize_model(nn.Sequential(nn.Embedding(4, 32, max_norm=1.0), nn.Linear(32, 4)), embedding_bits=8)


def tied(device=None):
    model = nn.Sequential(nn.Embedding(100, 64, device=device), nn.Linear(64, 100, device=device))
    model[1].weight = model[0].weight
    return model


@torch.no_grad()
def test_a_tied_table_is_held_once_wherever_it_goes(tmp_path, device):
    model, ids = dqgemm.quantize_model(tied(), embedding_bits=8), torch.tensor([5, 99])
    table = model[0].dequantize()
    expected = table[ids] @ table.T + model[1].bias
    dqgemm.save(model, tmp_path / "model.safetensors")
    loaded = dqgemm.load(tied("meta"), tmp_path / "model.safetensors")
    for each in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), loaded):
        torch.testing.assert_close(each(ids), expected)
        each.to(device, torch.float16)
        assert each[1].packed.words is each[0].words and each[1].weight.dtype == torch.float16
        assert [key for key in each.state_dict() if key.startswith("1.")] == ["1.bias"]
        torch.testing.assert_close(each(ids.to(device)).cpu().float(), expected, rtol=2e-3, atol=2e-2)
    with pytest.raises(ValueError, match="tied to an embedding outside it"):
        dqgemm.save(model[1], tmp_path / "head.safetensors")
    dqgemm.dequantize_model(model)
    assert type(model[1]) is nn.Linear and model[1].weight is model[0].weight


@pytest.mark.parametrize("bits", [3, True, "8"])
def test_embedding_bits_are_checked_before_anything_changes(bits):
    model = tied()
    with pytest.raises(ValueError, match="embedding_bits must be 8, 4 or None"):
        dqgemm.quantize_model(model, embedding_bits=bits)
    assert type(model[0]) is nn.Embedding
