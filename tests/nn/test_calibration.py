import copy
import math

import pytest
import torch
import transformers
from torch import nn

from bench import perplexity
from dqgemm import QuantExperts, QuantLinear, quantize_model
from dqgemm.convert.samples import calibration_batches
from dqgemm.integrations.calibration import calibration_tokens
from dqgemm.quant import dequantize
from dqgemm.quant.feedback import quantize_with_feedback
from tests.layers import assert_same_state, float_twin, from_hub, snapshot
from tests.nn.families import Sharing

VOCABULARY, PYTHIA = 50, "EleutherAI/pythia-14m"
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 3, "num_attention_heads": 4}
SIZES |= {"max_position_embeddings": 32, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
GROUPED = {"intermediate_size": 96, "num_key_value_heads": 2}
MODELS = {
    "llama": GROUPED,
    "gpt2": {},
    "bert": {"intermediate_size": 32, "num_hidden_layers": 1, "is_decoder": True},
    "gemma2": GROUPED | {"head_dim": 16, "sliding_window": 4},
    "opt": {"ffn_dim": 96, "word_embed_proj_dim": 32},  # has layers outside its blocks
    "bloom": {},  # its blocks return tuples
    "mixtral": GROUPED | {"num_local_experts": 4},
    "qwen3_moe": GROUPED | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
}


def tiny(kind="llama", **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | settings)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def tokens(samples=8, length=24):
    return torch.randint(VOCABULARY, (samples, length))


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, QuantLinear)}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.fc = nn.Linear(32, 32)

    def forward(self, x):
        return x.add_(self.fc(input=x).tanh())


class Plain(nn.Module):
    """No transformers model, with in-place blocks, work between them, a block used twice, and a layer never used."""

    def __init__(self):
        super().__init__()
        self.embed, self.unused = nn.Embedding(VOCABULARY, 32), nn.Linear(32, 32)
        self.blocks = nn.ModuleList([Residual(), nn.ModuleList([Residual(), Residual()])])

    def forward(self, ids):
        first, (second, third) = self.blocks
        return first(third(3 * second(first(self.embed(ids)))))


def inputs_of(model, layer, ids):
    seen = []
    with layer.register_forward_pre_hook(
        lambda _, args, kwargs: seen.append((*args, *kwargs.values())[0].flatten(0, -2).clone()), with_kwargs=True
    ):
        model(ids)
    return torch.cat(seen)


def assert_fitted(layer, weight, x, errors=None):
    shortfall = None if errors is None else errors.T @ x
    expected = dequantize(quantize_with_feedback(weight, x.T @ x, len(x), 4, 32, shortfall=shortfall))
    # A tie that falls the other way changes the rest of its row.
    assert (layer.dequantize() == expected).all(1).float().mean() > 0.9


def output_of(model, module, ids):
    seen = []
    with module.register_forward_hook(lambda _, args, y: seen.append(y[0] if isinstance(y, tuple) else y)):
        model(ids)
    return seen[0].flatten(0, -2)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "bloom"])
@torch.no_grad()
def test_each_layer_aims_at_the_float_model_from_the_quantized_layers_before_it(kind, device):
    original, ids = tiny(kind).to(device), tokens().to(device)
    model = quantize_model(copy.deepcopy(original), group_size=32, calibration=ids)
    last = {name: layer for name, layer in quantized_layers(model).items() if ".2." in name}
    assert len(last) >= 4
    for name, layer in last.items():
        source, twin = original.get_submodule(name), float_twin(copy.deepcopy(original), model)
        twin.set_submodule(name, source)
        weight, x = source.weight.T if kind == "gpt2" else source.weight, inputs_of(twin, source, ids)
        # Gemma normalizes its last layer's output, so that layer cannot mend the block's.
        aim = name[: name.index(".2.") + 2] if name == list(last)[-1] and kind != "gemma2" else name
        exact, drifted = (output_of(each, each.get_submodule(aim), ids) for each in (original, twin))
        assert_fitted(layer, weight, x, exact - drifted)


def test_separate_experts_are_fitted_to_their_own_tokens():
    class Routed(nn.Module):
        def __init__(self):
            super().__init__()
            self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 32)) for _ in range(2))

        def forward(self, x):
            return torch.cat([expert(x[(x[:, 0] > 0) == index]) for index, expert in enumerate(self.experts)])

    original, x = nn.Sequential(Routed()), torch.randn(200, 32)
    model = quantize_model(copy.deepcopy(original), group_size=32, calibration={"input": x})
    for index in range(2):
        assert_fitted(model[0].experts[index][0], original[0].experts[index][0].weight, x[(x[:, 0] > 0) == index])


def test_a_step_in_place_between_blocks_counts():
    first, second, batch = nn.Linear(32, 32), nn.Linear(32, 32), {"input": torch.randn(200, 32)}
    models = [copy.deepcopy(nn.Sequential(first, nn.ReLU(inplace), second)) for inplace in (True, False)]
    assert_same_state(*(quantize_model(model, calibration=batch).state_dict() for model in models))


def test_a_layer_that_the_blocks_share_with_their_owner():
    model = quantize_model(Sharing(), calibration={"x": torch.randn(200, 32)})
    assert len(quantized_layers(model)) == 3 and model.shared[0] is model.blocks[1][0]


class Choosing(nn.Module):
    """Its last layer gets the half of the tokens that score highest, in the order of their scores."""

    def __init__(self, drops_others):
        super().__init__()
        self.first, self.last, self.drops_others = nn.Linear(32, 32), nn.Linear(32, 32), drops_others

    def forward(self, x):
        x = x + self.first(x)
        index = x[:, 0].topk(len(x) // 2).indices
        return x[index] + self.last(x[index]) if self.drops_others else x.index_add(0, index, self.last(x[index]))


@pytest.mark.parametrize("drops_others", [False, True])
@torch.no_grad()
def test_no_token_is_aimed_at_the_result_of_another(drops_others):
    original, x = nn.Sequential(Choosing(drops_others), nn.Linear(32, 32)), torch.randn(2000, 32)
    model = quantize_model(copy.deepcopy(original), calibration={"input": x})
    for name, layer in quantized_layers(model).items():
        weight = original.get_submodule(name).weight
        assert (layer.dequantize() - weight).norm() < 0.12 * weight.norm()  # rounding errs by 0.06


@pytest.mark.parametrize("kind", ["llama", "gpt2", "opt", "qwen3_moe"])
@torch.no_grad()
def test_calibration_brings_the_logits_nearer(kind):
    original, ids = tiny(kind), tokens(16)
    nearest, fitted = (quantize_model(copy.deepcopy(original), calibration=c) for c in (None, ids))
    assert quantized_layers(fitted).keys() == quantized_layers(nearest).keys()
    exact = original(ids).logits
    assert (fitted(ids).logits - exact).norm() < 0.9 * (nearest(ids).logits - exact).norm()


@torch.no_grad()
def test_any_module_that_takes_token_ids():
    original, ids = Plain(), tokens()
    with pytest.warns(UserWarning, match="rounded to nearest: unused$"):
        model = quantize_model(copy.deepcopy(original), group_size=32, calibration=ids)
    assert torch.equal(model.unused.dequantize(), QuantLinear.from_float(original.unused, 4, 32).dequantize())
    for name in ("blocks.0.fc", "blocks.1.1.fc"):  # neither follows a quantized block directly
        source = original.get_submodule(name)
        assert_fitted(model.get_submodule(name), source.weight, inputs_of(original, source, ids))


def test_a_model_inside_a_module_gets_no_cache():
    model, ids = tiny(num_hidden_layers=1, attn_implementation="eager").model, tokens()
    expected = quantize_model(copy.deepcopy(model), calibration=ids)
    wrapper = nn.ModuleDict({"inner": model})
    wrapper.forward = lambda ids: model(ids)
    quantize_model(wrapper, calibration=ids)
    assert_same_state(model.state_dict(), expected.state_dict())
    assert model.config.use_cache


@pytest.mark.filterwarnings("error:No calibration data")
def test_torchs_own_encoder_with_padding():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(32, 2, 32, batch_first=True), 1)
    padding = torch.arange(8) >= torch.tensor([[8], [5]])
    quantize_model(model, calibration={"src": torch.randn(2, 8, 32), "src_key_padding_mask": padding})
    assert len(quantized_layers(model)) == 2 and torch.backends.mha.get_fastpath_enabled()


def test_a_module_that_only_resembles_a_transformers_model():
    model = Plain()
    model.get_output_embeddings, model.main_input_name = lambda: None, "tokens"
    model.forward = lambda input_ids, use_cache: Plain.forward(model, input_ids)
    assert quantized_layers(quantize_model(model, skip="unused", calibration=tokens()))


def test_mode_dtype_and_autocast_change_nothing(device):
    original, ids = tiny("gpt2").to(device, torch.bfloat16), tokens()
    expected = quantize_model(copy.deepcopy(original), skip=(), calibration=ids)
    original.train().transformer.h[1].eval()
    modes = {name: module.training for name, module in original.named_modules()}
    with torch.autocast(device, torch.float16):
        model = quantize_model(original, skip=(), calibration=list(ids.int()))
    assert_same_state(model.state_dict(), expected.state_dict())
    assert {name: module.training for name, module in model.named_modules()} == modes
    assert {(x.weight.dtype, x.weight.device.type) for x in quantized_layers(model).values()} == {
        (torch.bfloat16, device)
    }


def test_an_output_layer_sees_every_token():
    original, ids = tiny(tie_word_embeddings=False), tokens()
    model = quantize_model(copy.deepcopy(original), group_size=32, skip=(), calibration=ids)
    assert_fitted(model.lm_head, original.lm_head.weight, inputs_of(original, original.lm_head, ids).detach())


def test_a_layer_inside_the_head_sees_every_token():
    original, ids = tiny("bert"), tokens()
    model = quantize_model(copy.deepcopy(original), group_size=32, calibration=ids)
    source = original.cls.predictions.transform.dense
    assert_fitted(model.cls.predictions.transform.dense, source.weight, inputs_of(original, source, ids).detach())


def test_samples_of_any_length_are_batched_without_padding_and_cut_to_the_context():
    samples = [torch.arange(length) % VOCABULARY for length in (5, 70, 0, 5)]
    batches = calibration_batches(tiny("gpt2"), samples, 64, False)
    assert [tuple(batch.shape) for batch in batches] == [(2, 5), (1, 6), (2, 32)]


def test_own_text_is_varied_repeatable_and_leaves_the_generators_alone(device):
    original = tiny(num_hidden_layers=1).to(device)
    original.generation_config.update(do_sample=True, top_k=1, repetition_penalty=9.0, max_length=5)
    texts, states = [], [torch.get_rng_state] + [torch.cuda.get_rng_state] * (device == "cuda")
    for seed in (1, 2):
        torch.manual_seed(seed)
        before = [state() for state in states]
        texts.append(torch.cat([batch.flatten() for batch in calibration_batches(original, "self", 64, False)]))
        assert all(torch.equal(state(), old) for state, old in zip(states, before, strict=True))
    assert torch.equal(*texts) and len(texts[0]) > 1000 and len(texts[0].unique()) > 45
    assert quantized_layers(quantize_model(original, calibration="self"))


@pytest.mark.parametrize(
    "settings",
    [{"stop_strings": ["a"]}, {"suppress_tokens": [*range(40)]}, {"max_time": 1e-6}, {"prompt_lookup_num_tokens": 3}],
    ids=lambda settings: ",".join(settings),
)
def test_own_text_ignores_the_generation_config(settings):
    import peft

    model = tiny(num_hidden_layers=1)
    plain = calibration_batches(model, "self", 64, False)
    model.generation_config.update(**settings)
    wrapped = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(target_modules=["q_proj"])).eval()
    for each in (model, wrapped):
        torch.testing.assert_close(calibration_batches(each, "self", 64, False), plain, rtol=0, atol=0)
    assert settings.items() <= model.generation_config.to_dict().items()


def test_own_text_follows_the_models_distribution():
    model = tiny(num_hidden_layers=1)
    model.lm_head = nn.Linear(64, VOCABULARY)
    model.lm_head.weight.data.zero_()
    model.lm_head.bias.data.fill_(-50)[[7, 9]] = torch.tensor([0.75, 0.25]).log()
    text = torch.cat([batch[:, 1:].flatten() for batch in calibration_batches(model, "self", 64, False)])
    assert text.unique().tolist() == [7, 9] and 0.7 < (text == 7).float().mean() < 0.8


@pytest.mark.parametrize(
    ("calibration", "error", "message"),
    [
        ("some text", TypeError, "calibration_tokens reads text"),
        (["some text"], TypeError, "sample 0 is a str"),
        (torch.arange(5), ValueError, r"has shape \[5\]"),
        ([torch.ones(2, 2).long()], ValueError, r"sample 0 has shape \[2, 2\]"),
        (torch.ones(2, 5), TypeError, "sample 0 is torch.float32"),
        (torch.ones(2, 0).long(), ValueError, "no tokens"),
        (torch.tensor([[1, VOCABULARY]]), ValueError, "from 1 to 50, but the model's vocabulary has 50"),
        (torch.tensor([[-100, 1]]), ValueError, "from -100 to 1"),
        ("self", TypeError, "needs a model that generates text"),
    ],
)
def test_bad_calibration_is_refused(calibration, error, message):
    model = Plain()
    with pytest.raises(error, match=message):
        quantize_model(model, calibration=calibration)
    assert not quantized_layers(model)


@pytest.mark.parametrize("failure", ["overflow", "interrupt"])
def test_a_failure_in_the_last_block_loses_nothing(failure):
    model = tiny().train()
    mlp, calls = model.model.layers[2].mlp, []

    def fail(x):
        calls.append(x)
        if failure == "interrupt" and len(calls) == 2:
            raise KeyboardInterrupt
        return x * math.inf

    mlp.act_fn.forward = fail
    before, parameters = snapshot(model), list(model.parameters())
    overflow = pytest.raises(
        ValueError, match=r"cannot calibrate model\.layers\.2\.mlp\.down_proj: its inputs have NaN"
    )
    with overflow if failure == "overflow" else pytest.raises(KeyboardInterrupt):
        quantize_model(model, calibration=tokens())
    assert_same_state(model.state_dict(), before)
    assert all(a is b for a, b in zip(model.parameters(), parameters, strict=True))
    assert all(m.training and not m._forward_pre_hooks and not m._forward_hooks for m in model.modules())


@pytest.mark.parametrize(
    ("kind", "function", "activation"),
    [("mixtral", "silu", "swiglu"), ("qwen3_moe", "gelu", "geglu"), ("mixtral", "gelu_new", "geglu_tanh")],
)
@torch.no_grad()
def test_fused_experts_are_converted(kind, function, activation):
    original, ids = tiny(kind, hidden_act=function, initializer_range=0.1), tokens(2)
    model = quantize_model(copy.deepcopy(original), group_size=32, skip=["lm_head", "layers.2.mlp"])
    assert not isinstance(model.model.layers[2].mlp.experts, QuantExperts)
    for block, twin in zip(model.model.layers[:2], original.model.layers, strict=False):
        assert block.mlp.experts.activation == activation
        twin.mlp.experts.gate_up_proj.data, twin.mlp.experts.down_proj.data = block.mlp.experts.dequantize()
    torch.testing.assert_close(model(ids).logits, float_twin(original, model)(ids).logits, rtol=1e-4, atol=1e-4)
    assert model.generate(ids[:1, :4], max_new_tokens=2, min_new_tokens=2).shape == (1, 6)


@pytest.mark.parametrize("function", ["relu", "gelu_10"])
def test_other_experts_stay_with_a_warning(function):
    with pytest.warns(UserWarning, match=r"stay in float.*layers\.0\.mlp\.experts"):
        model = quantize_model(tiny("mixtral", hidden_act=function))
    assert quantized_layers(model) and not any(isinstance(module, QuantExperts) for module in model.modules())


def test_a_bad_expert_is_named_before_anything_changes():
    model = tiny("mixtral")
    model.model.layers[2].mlp.experts.down_proj.data[1, 2, 3] = math.nan
    with pytest.raises(ValueError, match=r"layers\.2\.mlp\.experts has NaN"):
        quantize_model(model)
    assert not quantized_layers(model)


class Characters:
    bos_token_id = 1

    def __init__(self, adds_bos=False):
        self.prefix = [1] * adds_bos

    def __call__(self, text, verbose):
        return {"input_ids": self.prefix + list(map(ord, text))}


def texts_of(samples):
    return ["".join(map(chr, sample.tolist())) for sample in samples]


def test_a_file_reads_the_same_with_a_byte_order_mark_and_crlf(tmp_path):
    path = tmp_path / "self"
    path.write_bytes("\ufeffcafé\r\nau\r\nlait".encode())
    for source in (path, str(path), ["café\nau\nlait"]):
        assert texts_of(calibration_tokens(source, Characters(), length=5)) == ["café\n", "au\nla", "it"]


def test_windows_are_counted_and_each_gets_the_tokenizers_bos():
    samples = calibration_tokens(("abcde", " ", "fgh", "ijk"), Characters(adds_bos=True), samples=3, length=4)
    assert texts_of(samples) == ["\1abc", "\1de", "\1fgh"]


def test_token_ids_and_self_need_no_tokenizer():
    ids = tokens()
    assert calibration_tokens("self", None) == "self"
    for source in (ids, list(ids), ids.tolist()):
        assert torch.equal(torch.stack(calibration_tokens(source, None)), ids)
    with pytest.raises(ValueError, match="needs the model's tokenizer"):
        calibration_tokens(["text"], None)


@pytest.mark.parametrize(
    ("content", "error", "message"),
    [
        (None, FileNotFoundError, "cannot read the text file .*text.txt: No such file"),
        (b"\xef\xbb\xbf \r\n", ValueError, "text.txt has no text"),
        ("text".encode("utf-16"), ValueError, "text.txt is not UTF-8"),
        ("text".encode("utf-16-le"), ValueError, "text.txt is not UTF-8"),
    ],
)
def test_a_bad_file_is_named(content, error, message, tmp_path):
    if content is not None:
        (tmp_path / "text.txt").write_bytes(content)
    with pytest.raises(error, match=message):
        calibration_tokens(tmp_path / "text.txt", Characters())


@torch.no_grad()
def test_perplexity_is_the_models_own_loss_and_a_rounded_cache_moves_it():
    model, ids = tiny(head_dim=32, initializer_range=0.2), tokens(3)
    exact = model(ids, labels=ids).loss.exp().item()
    errors = [abs(perplexity.perplexity(model, ids, bits) / exact - 1) for bits in (16, 8, 4)]
    assert errors[0] < 1e-5 < errors[1] < errors[2] < 0.2


def test_the_perplexity_command(tmp_path, capsys):
    from_hub(transformers.AutoModelForCausalLM, PYTHIA)
    text = tmp_path / "text.txt"
    text.write_text("The quick brown fox jumps over the lazy dog. " * 8)
    command = [str(text), "--model", PYTHIA, "--length=32", "--calibration", str(text), "--bits=8"]
    perplexity.main([*command, "--windows=2"])
    assert 1 < float(capsys.readouterr().out.split("perplexity ")[1]) < 100
    perplexity.main([str(text), "--model", PYTHIA, "--length=32", "--windows=2", "--weight-type=nvfp4"])
    assert "weights nvfp4, group 16," in capsys.readouterr().out
    with pytest.raises(SystemExit, match="too few for 16 windows"):
        perplexity.main(command)
