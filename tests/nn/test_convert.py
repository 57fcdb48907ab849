import copy
import math

import pytest
import torch
import transformers
from torch import nn

from dqgemm import QuantLinear, quantize_model
from tests.layers import assert_same_state, float_twin, snapshot


def converted(model):
    return {name for name, module in model.named_modules(remove_duplicate=False) if isinstance(module, QuantLinear)}


def small_model():
    blocks = [nn.ModuleDict({"q_proj": nn.Linear(32, 32), "fc": nn.Linear(32, 32)}) for _ in range(2)]
    return nn.ModuleDict({"layers": nn.ModuleList(blocks), "lm_head": nn.Linear(32, 8)})


def t5():
    config = transformers.T5Config(vocab_size=50, d_model=32, d_kv=8, d_ff=64, num_layers=1, num_heads=4)
    return transformers.T5ForConditionalGeneration(config).eval()


def test_converts_in_place_all_but_the_output_layer():
    model = small_model().eval()
    bias = model.layers[0].fc.bias
    assert quantize_model(model, 8, 32, symmetric=True) is model
    assert converted(model) == {f"layers.{i}.{name}" for i in (0, 1) for name in ("q_proj", "fc")}
    layer = model.layers[0].fc
    assert (layer.bits, layer.group_size, layer.packed.format.has_zeros, layer.training) == (8, 32, False, False)
    assert layer.bias is bias
    with pytest.warns(UserWarning, match="Nothing was quantized"):
        assert quantize_model(model, bits=8).layers[0].fc is layer


@pytest.mark.parametrize(
    ("skip", "left"),
    [
        ((), set()),
        ("fc", {"layers.0.fc", "layers.1.fc"}),
        (["layers.1", "lm_head"], {"layers.1.q_proj", "layers.1.fc", "lm_head"}),
        (["*_proj"], {"layers.0.q_proj", "layers.1.q_proj"}),
        (lambda name, layer: layer.out_features == 8 or name == "layers.0.fc", {"lm_head", "layers.0.fc"}),
    ],
)
def test_skip(skip, left):
    model = quantize_model(small_model(), skip=skip)
    assert {name for name, module in model.named_modules() if type(module) is nn.Linear} == left


def test_a_pattern_that_matches_nothing_is_refused():
    model = small_model()
    with pytest.raises(ValueError, match=r"match no module.*\['proj'\]"):
        quantize_model(model, skip=["fc", "proj"])
    assert not converted(model)


def test_routers_stay_in_float_by_default():
    names = {"gate", "router", "shared_expert_gate", "gate_proj"}
    model = nn.ModuleDict({name: nn.Linear(32, 8) for name in names})
    assert converted(quantize_model(model)) == {"gate_proj"}
    assert converted(quantize_model(model, skip=())) == names


def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Embedding(32, 32), *(nn.Linear(32, 32) for _ in range(4)))
    model[1].weight, model[3].weight.data = model[0].weight, model[2].weight.data
    assert converted(quantize_model(model, skip=())) == {"4"}


def test_shared_layers_stay_shared():
    shared = nn.Linear(32, 32)
    model = quantize_model(nn.Sequential(shared, shared, nn.Sequential(shared)))
    assert isinstance(model[0], QuantLinear) and model[0] is model[1] is model[2][0]


def test_customized_layers_stay_with_a_warning():
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    class Renamed(nn.Linear):
        pass

    normed = nn.utils.parametrizations.weight_norm(nn.Linear(32, 32))
    model = nn.Sequential(Doubled(32, 32), nn.Linear(32, 32), nn.Linear(32, 32), normed, Renamed(32, 32))
    model[1].register_forward_hook(lambda _, args, y: -y)
    model[2].forward = torch.relu
    with pytest.warns(UserWarning, match="stay in float.*: 0, 1, 2, 3$"):
        assert converted(quantize_model(model)) == {"4"}


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_bad_weight_is_named_before_anything_changes(value):
    model = small_model()
    model.layers[1].fc.weight.data[3, 4] = value
    with pytest.raises(ValueError, match=r"layers\.1\.fc has NaN or infinite"):
        quantize_model(model)
    assert not converted(model)


def test_bad_arguments_change_nothing():
    model = small_model()
    before = snapshot(model)
    with pytest.raises(ValueError, match="bits must be 4 or 8"):
        quantize_model(model, bits=5)
    with pytest.raises(TypeError, match="from_float"):
        quantize_model(model.lm_head)
    assert_same_state(model.state_dict(), before)
    with pytest.raises(ValueError, match=r"layers\.0\.q_proj is on the meta device"):
        quantize_model(model.to("meta"))


@pytest.mark.parametrize("training", [False, True], ids=["fast path", "training"])
def test_pytorch_transformers_keep_working(training):
    block = nn.TransformerEncoderLayer(32, 4, 64, dropout=0, batch_first=True)
    original = nn.TransformerEncoder(block, 2).train(training)
    model = quantize_model(copy.deepcopy(original))
    assert converted(model) == {f"layers.{i}.linear{j}" for i in (0, 1) for j in (1, 2)}
    x, padding = torch.randn(2, 5, 32), torch.arange(5) >= torch.tensor([[5], [3]])
    with torch.set_grad_enabled(training):
        y, expected = (m(x, src_key_padding_mask=padding) for m in (model, float_twin(original, model)))
    torch.testing.assert_close(y[~padding], expected[~padding])


def test_t5_can_read_its_weights_dtype():
    original, tokens = t5(), torch.randint(50, (2, 5))
    model = quantize_model(copy.deepcopy(original))
    assert "encoder.block.0.layer.1.DenseReluDense.wo" in converted(model)
    y, expected = (m(tokens, decoder_input_ids=tokens).logits for m in (model, float_twin(original, model)))
    torch.testing.assert_close(y, expected, rtol=1e-4, atol=1e-4)


def test_layers_that_a_float16_model_keeps_in_float32_stay(tmp_path):
    t5().save_pretrained(tmp_path)
    model = quantize_model(transformers.T5ForConditionalGeneration.from_pretrained(tmp_path, dtype=torch.float16))
    mlp = model.encoder.block[0].layer[1].DenseReluDense
    assert isinstance(mlp.wi, QuantLinear) and type(mlp.wo) is nn.Linear


def test_conv1d_is_transposed():
    config = transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=4, tie_word_embeddings=False)
    original, tokens = transformers.GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 5))
    model = quantize_model(copy.deepcopy(original))
    assert len(converted(model)) == 4 and type(model.lm_head) is nn.Linear
    torch.testing.assert_close(model(tokens).logits, float_twin(original, model)(tokens).logits)


def test_a_name_is_not_a_model():
    with pytest.raises(TypeError, match="from_pretrained"):
        quantize_model("EleutherAI/pythia-14m")
