"""A sample of transformers' families: each agrees with eager attention, or is refused with advice."""

import copy
import operator

import pytest
import torch
import transformers
from transformers import AutoConfig, AutoModel

from dqgemm.integrations.transformers.attention import attention
from dqgemm.integrations.transformers.attention_mask import make_mask
from tests.integrations.test_attention import GROUPED, SIZES, assert_matches, batch, with_attention

SMALL = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 64}
VISION = SMALL | {"image_size": 8, "patch_size": 2}
REFUSED = {
    "minicpm3": ("keys of 96 features with values of 64", {"num_hidden_layers": 1}),
    "deepseek_v4": ("compressed keys", {"num_hidden_layers": 1}),
    "deepseek_v32": ("sparse attention", {"num_hidden_layers": 1}),
    "swin": ("a bias on the scores", {}),
    "parakeet_encoder": ("a bias on the scores", {"num_hidden_layers": 1}),
    "doge": ("computes with its attention mask", {"num_hidden_layers": 1}),
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def build(kind, name, **settings):
    config = AutoConfig.for_model(kind, **copy.deepcopy(settings))  # some configs write into their parts' dicts
    return AutoModel.from_config(config, attn_implementation=name).eval()


@pytest.mark.parametrize("kind", REFUSED)
def test_refused_when_built_or_switched(kind):
    reason, settings = REFUSED[kind]
    with torch.device("meta"):
        with pytest.raises(ValueError, match=f"{reason}.*sdpa"):
            build(kind, "dqgemm", **settings)
        model = build(kind, "eager", **settings)
    with pytest.raises(ValueError, match=f"{reason}.*sdpa"):
        model.set_attn_implementation("dqgemm")
    assert model.config._attn_implementation == "eager"


@pytest.mark.parametrize(
    ("kind", "reason"),
    [("t5", "a bias"), *((kind, "computes attention itself") for kind in ("bloom", "mpnet", "gpt_neo", "sam"))],
)
def test_refused_when_built(kind, reason):
    """transformers does not switch these, or in some versions does not, so they keep running as they did."""
    with torch.device("meta"), pytest.raises(ValueError, match=f"{reason}.*sdpa"):
        build(kind, "dqgemm")


def test_from_pretrained_refuses(tmp_path):
    build("llama", "eager", **SIZES, head_dim=520).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"a head size of 520.*LlamaAttention.*sdpa"):
        AutoModel.from_pretrained(tmp_path, attn_implementation="dqgemm")


def test_a_refusal_leaves_every_part_as_it_was():
    model = build("llava", "eager", text_config=SIZES | {"head_dim": 520}, vision_config=VISION | {"hidden_size": 1040})
    model.set_attn_implementation({"vision_config": "dqgemm"})
    with pytest.raises(ValueError, match="a head size of 520"):
        model.set_attn_implementation("dqgemm")
    configs = model.config, model.config.text_config, model.config.vision_config
    assert [config._attn_implementation for config in configs] == ["eager", "eager", "dqgemm"]


def test_a_tower_that_cannot_run_raises_only_when_it_is_used():
    parts = {"text_config": SIZES, "vision_config": VISION | {"hidden_size": 1040}}
    model, (ids, _) = build("llava", "dqgemm", **parts), batch("none", "cpu")
    assert_matches(model(ids)[0], with_attention(model, "eager"), lambda twin: twin(ids)[0])
    with pytest.raises(ValueError, match=r"a head size of 520.*sdpa"):
        model.vision_tower(torch.randn(1, 3, 8, 8))


GROUPS = {"depths": [1], "num_group_tokens": [2], "num_output_groups": [2]}


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("flava", {"text_config": SIZES, "image_config": VISION, "multimodal_config": SMALL}),
        ("groupvit", {"text_config": SIZES, "vision_config": VISION | GROUPS}),  # its parts are plain modules
        ("llava", {"text_config": SIZES | {"head_dim": 520}, "vision_config": VISION}),
    ],
)
def test_a_model_with_a_part_that_runs_is_warned_of_and_its_other_parts_raise(kind, settings):
    with pytest.warns(UserWarning, match=r"Only parts of this \w+ can run, such as (image|vision)_.*sdpa"):
        model = build(kind, "dqgemm", **settings)
    twin, image, (ids, _) = build(kind, "eager", **settings), torch.randn(1, 3, 8, 8), batch("none", "cpu")
    twin.load_state_dict(model.state_dict())
    assert_matches(model.get_image_features(image)[0], twin, lambda twin: twin.get_image_features(image)[0])
    with pytest.raises(ValueError, match="sdpa"):
        getattr(model, "get_text_features", model)(ids)


def test_an_encoder_runs_without_its_decoder():
    sizes = {"d_model": 32, "encoder_layers": 1, "decoder_layers": 1, "attention_window": 4, "vocab_size": 64}
    with pytest.warns(UserWarning, match="LEDDecoder.*such as encoder"):
        model = build("led", "dqgemm", **sizes)
    assert model.get_encoder()(torch.arange(8)[None])[0].shape == (1, 8, 32)


def test_a_model_that_ignores_the_name_is_not_refused():
    model, (ids, mask) = build("deberta-v2", "dqgemm", **SIZES), batch("right", "cpu")
    twin = build("deberta-v2", "eager", **SIZES)
    twin.load_state_dict(model.state_dict())
    assert torch.equal(model(ids, mask)[0], twin(ids, mask)[0])


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("llama", {"head_dim": 20}),
        ("llama4_text", GROUPED | {"attention_chunk_size": 4, "intermediate_size_mlp": 64, "num_local_experts": 2}),
        ("markuplm", {}),  # makes its own mask of numbers
        ("gemma4_text", GROUPED | {"global_head_dim": 512, "vocab_size_per_layer_input": 64, "sliding_window": 5}),
    ],
)
def test_text_models_match_eager_attention(kind, settings, device):
    loader = transformers.AutoModelForCausalLM if kind == "llama4_text" else AutoModel
    twin = loader.from_config(AutoConfig.for_model(kind, **SIZES | settings), attn_implementation="eager").eval()
    twin, (ids, mask) = twin.to(device, torch.float16 if device == "cuda" else torch.float32), batch("left", device)

    def run(model):
        return model(ids, attention_mask=mask)[0][mask.bool()]

    assert_matches(run(with_attention(twin)), twin, run)


def test_layers_whose_causal_flag_is_wrong_or_missing():
    from transformers.models.bridgetower.modeling_bridgetower import BridgeTowerSelfAttention
    from transformers.models.mllama.modeling_mllama import MllamaTextCrossAttention

    q, k, v = torch.randn(3, 2, 4, 7, 32)
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2)
    bridgetower = BridgeTowerSelfAttention(transformers.BridgeTowerTextConfig(**SMALL), is_causal=True)
    for layer in (bridgetower, MllamaTextCrossAttention(transformers.MllamaTextConfig(**SMALL))):
        torch.testing.assert_close(attention(layer, q, k, v, None)[0], expected)


@pytest.mark.parametrize(
    "use",
    [
        operator.attrgetter("dtype"),
        operator.itemgetter(0),
        operator.invert,
        lambda mask: 1.0 - mask,
        lambda mask: torch.zeros(3) + mask,
        lambda mask: torch.cat([mask, mask]),
        lambda mask: torch.zeros(3).masked_fill(mask, 1.0),
    ],
)
def test_computing_with_our_mask_raises_with_advice(use):
    with pytest.raises(ValueError, match=r"computes with its attention mask.*sdpa"):
        use(make_mask(1, 3, 3))
