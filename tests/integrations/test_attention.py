import copy
from contextlib import contextmanager
from inspect import signature

import pytest
import torch
import transformers
from transformers import AttentionInterface, AutoModel, AutoModelForCausalLM, DynamicCache, StaticCache

from dqgemm import quantize_model
from dqgemm.integrations.transformers.attention import attention, register
from dqgemm.integrations.transformers.attention_mask import make_mask
from tests.layers import float_twin, from_hub

PYTHIA = "EleutherAI/pythia-14m"
VOCABULARY, PROMPT, STEPS = 64, 11, 3
# One head size, that of pythia-14m, keeps the GPU's compiles few. Large weights make attention matter.
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
SIZES |= {"intermediate_size": 128, "initializer_range": 0.1, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"head_dim": 32, "num_key_value_heads": 2}
MODELS = {
    "llama": GROUPED,
    "mistral": GROUPED | {"sliding_window": 5},
    "gemma2": GROUPED | {"sliding_window": 5, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 20},
    "gpt_oss": GROUPED | {"sliding_window": 5, "num_local_experts": 2, "num_experts_per_tok": 2},  # has sinks
    "gemma3_text": GROUPED | {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": GROUPED | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 16},
    "deepseek_v3": {"num_key_value_heads": 4, "kv_lora_rank": 32, "q_lora_rank": 32},  # keys of 192, values of 128
    "bert": {},
    "modernbert": {"local_attention": 6, "cls_token_id": 1, "sep_token_id": 2},
    "bart": {"decoder_layers": 1, "decoder_attention_heads": 4, "encoder_ffn_dim": 64, "decoder_ffn_dim": 64},
}
PADDINGS = {
    "none": ["11111111111"] * 3,
    "left": ["11111111111", "00011111111", "00000000001"],
    "right": ["11111111111", "11111111000", "10000000000"],
    "both": ["00111111100", "11111111000", "00001111111"],
    "gaps": ["11100011111", "01010110110", "11111111111"],
}


@pytest.fixture(autouse=True)
def registered():
    register()
    with torch.no_grad():
        yield


def tiny(kind, device, loader=AutoModelForCausalLM, **settings):
    config = transformers.AutoConfig.for_model(kind, **SIZES | MODELS[kind] | settings)
    model = loader.from_config(config, attn_implementation="eager").eval()
    for name, parameter in model.named_parameters():
        if name.endswith("sinks"):
            parameter.normal_(1, 2)
    return model.to(device, torch.float16 if device == "cuda" else torch.float32)


def with_attention(model, name="dqgemm"):
    model = copy.deepcopy(model)
    model.set_attn_implementation(name)
    assert model.config._attn_implementation == name
    return model


def batch(padding, device, steps=STEPS):
    mask = torch.tensor([[*map(int, row + "1" * steps)] for row in PADDINGS[padding]], device=device)
    return torch.randint(3, VOCABULARY, mask.shape).to(device), mask


def passing(model, cache):
    return {"cache" if "cache" in signature(model.forward).parameters else "past_key_values": cache}


def logits(model, ids, mask, cache="dynamic", chunks=(PROMPT,), masked=True, compiled=None):
    """Those of the tokens that are no padding, through prefill in `chunks` and then one token at a time."""
    cache = DynamicCache(config=model.config) if cache == "dynamic" else StaticCache(model.config, max_cache_len=20)
    positions, parts, start = (mask.cumsum(1) - 1).clamp(min=0), [], 0
    for count in (*chunks, *[1] * (ids.shape[1] - sum(chunks))):
        new, start = slice(start, start + count), start + count
        inputs = {"attention_mask": mask[:, :start] if masked else None, "position_ids": positions[:, new]}
        parts.append((model if compiled is None else compiled)(ids[:, new], **inputs, **passing(model, cache)).logits)
    return torch.cat(parts, 1)[mask.bool()]


def assert_matches(result, twin, run):
    """`result` is run(twin), to within its dtype's rounding.

    In float16 on the CPU, these models' errors reach 0.009 of the results' spread, and their median 0.0011, with our
    attention as with PyTorch's. The bounds are about three times that.
    """
    if twin.dtype == torch.float32:
        expected = run(twin)
        torch.testing.assert_close(result, expected, rtol=1e-4, atol=1e-3 * expected.std().item())
        return
    exact = run(copy.deepcopy(twin).float())
    errors = (result - exact).abs() / exact.std()
    assert errors.median() < 0.003
    assert errors.max() < 0.03


def assert_quantized_matches_its_twin(original, device, paddings, caches):
    model = quantize_model(with_attention(original), bits=8)
    twin = float_twin(original, model)
    for padding in paddings:
        ids, mask = batch(padding, device)
        for cache in caches:
            assert_matches(logits(model, ids, mask, cache), twin, lambda m, inputs=(ids, mask): logits(m, *inputs))


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_real_models_match_their_dequantized_twins(name):
    original = from_hub(AutoModelForCausalLM, name, dtype=torch.float32, attn_implementation="eager")
    assert_quantized_matches_its_twin(original, "cpu", ["both"], ["dynamic"])


def test_pythia_matches_its_dequantized_twin():
    """With its scores scaled down. At their own size, even the twin misses the bound against itself in float64."""
    original = from_hub(AutoModelForCausalLM, PYTHIA, dtype=torch.float32, attn_implementation="eager")
    for layer in original.gpt_neox.layers:
        layer.attention.scaling /= 16
    assert_quantized_matches_its_twin(original, "cpu", ["left", "right"], ["dynamic", "static"])


@pytest.mark.parametrize(("padding", "cache"), [("left", "dynamic"), ("right", "static")])
def test_each_of_pythias_layers_in_float16(padding, cache, device):
    """Its scores are so large that float16 moves its logits by much of their spread, whatever computes attention.

    So each layer is compared with the CPU's float32 result for the same inputs.
    """
    model = from_hub(AutoModelForCausalLM, PYTHIA, dtype=torch.float16, attn_implementation="dqgemm").to(device)
    errors = []

    def compared(module, q, k, v, *arguments, **options):
        out, _ = attention(module, q, k, v, *arguments, **options)
        exact, _ = attention(module, *(x.cpu().float() for x in (q, k, v)), *arguments, **options)
        errors.append((out.cpu() - exact).abs().max() / exact.std())
        return out, None

    AttentionInterface.register("dqgemm", compared)
    try:
        logits(model, *batch(padding, device), cache)
    finally:
        register()
    assert len(errors) == model.config.num_hidden_layers * (1 + STEPS)
    assert torch.stack(errors).max() < 0.05


@pytest.mark.parametrize("kind", ["gemma2", "mistral"])
def test_windows_and_soft_caps_match_their_dequantized_twins(kind, device):
    assert_quantized_matches_its_twin(tiny(kind, device), device, ["left", "right", "both"], ["dynamic", "static"])


@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize(
    ("kind", "padding", "chunks"),
    [
        ("gpt_oss", "left", (3, 6, 2)),
        ("gemma2", "none", (2, 1, 1, 7)),
        ("llama", "none", (4, 7)),
        ("llama", "right", (9, 4)),
        ("llama", "gaps", (6, 5)),
        ("mistral", "gaps", (7, 4)),
    ],
)
def test_prefill_continues_a_cache(kind, padding, chunks, cache, device):
    twin, (ids, mask) = tiny(kind, device), batch(padding, device)
    result = logits(with_attention(twin), ids, mask, cache, chunks, masked=padding != "none")
    assert_matches(result, twin, lambda model: logits(model, ids, mask))


@pytest.mark.parametrize("kind", ["gemma3_text", "qwen3_5_text", "deepseek_v3"])
def test_families_with_several_kinds_of_layer_or_head(kind):
    twin, (ids, mask) = tiny(kind, "cpu"), batch("left", "cpu")
    assert_matches(logits(with_attention(twin), ids, mask), twin, lambda model: logits(model, ids, mask))


@pytest.mark.parametrize("padding", ["left", "gaps"])
def test_the_default_device_plays_no_part(padding):
    (q, k, v), tokens = torch.randn(3, 3, 4, PROMPT, 32), batch(padding, "cpu", steps=0)[1]

    def results():
        masks = (make_mask(3, n, PROMPT, PROMPT - n, attention_mask=tokens, device="cpu") for n in (PROMPT, 1))
        return [attention(None, queries, k, v, mask)[0] for queries, mask in zip((q, q[:, :, -1:]), masks, strict=True)]

    with torch.device("meta"):
        got = results()
    assert all(map(torch.equal, got, results()))


@pytest.mark.parametrize(
    ("kind", "padding"),
    [
        ("bert", "gaps"),
        ("bert", "both"),
        ("modernbert", "none"),
        ("modernbert", "both"),
        ("modernbert", "gaps"),
        ("bart", "both"),
    ],
)
def test_encoders_and_cross_attention(kind, padding, device):
    twin, (ids, mask) = tiny(kind, device, AutoModel), batch(padding, device, steps=0)

    def run(model):
        if kind == "bart":
            return model(ids, mask, decoder_input_ids=ids[:, :4]).last_hidden_state
        return model(ids, attention_mask=None if padding == "none" else mask).last_hidden_state[mask.bool()]

    assert_matches(run(with_attention(twin)), twin, run)


@pytest.mark.parametrize("options", [{}, {"cache_implementation": "static"}, {"num_beams": 2}], ids=str)
@pytest.mark.parametrize("kind", ["gemma2", "mistral"])
def test_generate(kind, options):
    twin, (ids, mask) = tiny(kind, "cpu"), batch("left", "cpu", steps=0)
    ours, theirs = (
        model.generate(ids, attention_mask=mask, max_new_tokens=4, do_sample=False, **options)
        for model in (with_attention(twin), twin)
    )
    assert torch.equal(ours, theirs)


def test_from_pretrained_takes_the_name(tmp_path):
    twin, (ids, _) = tiny("llama", "cpu"), batch("none", "cpu")
    twin.save_pretrained(tmp_path)
    model = AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="dqgemm")
    with torch.enable_grad(), torch.autocast("cpu", torch.bfloat16):  # rotary leaves q and k in float32, unlike v
        torch.testing.assert_close(model(ids).logits, twin(ids).logits, rtol=0, atol=0.2)


@pytest.mark.parametrize(("kind", "padding"), [("mistral", "both"), ("llama", "none")])
def test_compiles_to_one_graph(kind, padding, device):
    torch.compiler.reset()
    twin, (ids, mask) = tiny(kind, device, num_hidden_layers=1), batch(padding, device, steps=1)
    model = with_attention(twin)
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    result = logits(model, ids, mask, "static", masked=padding != "none", compiled=compiled)
    assert_matches(result, twin, lambda model: logits(model, ids, mask))


@contextmanager
def no_synchronization():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_a_padded_decoding_step_does_not_wait_for_the_gpu():
    model, (ids, mask) = with_attention(tiny("llama", "cuda")), batch("both", "cuda", steps=2)
    cache = StaticCache(model.config, max_cache_len=20)
    model(ids[:, :-2], attention_mask=mask[:, :-2], **passing(model, cache))
    model(ids[:, -2:-1], attention_mask=mask[:, :-1], **passing(model, cache))
    with no_synchronization():
        model(ids[:, -1:], attention_mask=mask, **passing(model, cache))


@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 3), (False, None), (False, 3)])
def test_without_a_mask_the_layers_own_settings_apply(causal, window):
    q, k, v = torch.randn(3, 2, 4, 7, 32)
    behind = torch.arange(7)[:, None] - torch.arange(7)
    visible = (behind.abs() < (window or 7)) & ((behind >= 0) | (not causal))
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)
    torch.testing.assert_close(attention(None, q, k, v, None, is_causal=causal, sliding_window=window)[0], expected)


@pytest.mark.parametrize(("causal", "window"), [(False, (3, 1)), (False, [2, 0]), (True, (3, 2)), (False, (-1, 2))])
def test_a_window_may_give_both_its_sides(causal, window):
    q, k, v = torch.randn(3, 2, 4, 7, 32)
    visible = (
        torch.ones(7, 7, dtype=torch.bool).tril(0 if causal else window[1]).triu(-window[0] if window[0] > 0 else -7)
    )
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)
    torch.testing.assert_close(attention(None, q, k, v, None, is_causal=causal, sliding_window=window)[0], expected)


@pytest.mark.parametrize("padding", ["none", "both"])
@pytest.mark.parametrize(("left", "right"), [(3, 1), (2, 0), (20, 2)])
def test_a_models_own_lopsided_window_is_recognized(left, right, padding):
    """Moonshine's streaming encoder builds its mask so."""
    (q, k, v), tokens = torch.randn(3, 3, 4, PROMPT, 32), batch(padding, "cpu", steps=0)[1].bool()
    config = transformers.LlamaConfig(attn_implementation="dqgemm")
    overlay = {"and_mask_function": lambda batch, head, query, key: (query - key <= left) & (key - query <= right)}
    mask = transformers.masking_utils.create_bidirectional_mask(config, q[:, 0], tokens, **overlay)
    visible = torch.ones(PROMPT, PROMPT, dtype=torch.bool).tril(right).triu(-left) & tokens[:, None, None]
    expected = torch.nn.functional.scaled_dot_product_attention(q, k, v, visible).transpose(1, 2)
    got = attention(None, q, k, v, mask, sliding_window=(left, right))[0]
    torch.testing.assert_close(got[tokens], expected[tokens])


@pytest.mark.parametrize("kind", ["llama", "mistral"])
def test_packed_sequences(kind, device):
    twin, (ids, _) = tiny(kind, device), batch("none", device)

    def run(model):
        return model(ids, position_ids=torch.arange(ids.shape[1], device=device)[None] % 8, use_cache=False).logits

    assert_matches(run(with_attention(twin)), twin, run)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"attention_mask": torch.randn(3, 1, PROMPT, PROMPT)}, "ready-made mask"),
        ({"cu_seq_lens_q": torch.tensor([0, 4, PROMPT])}, "packed sequences"),
        ({"position_bias": torch.zeros(1, 4, PROMPT, PROMPT)}, "a bias on the scores"),
    ],
)
def test_what_cannot_be_expressed_raises(inputs, message):
    model = with_attention(tiny("mistral", "cpu"))
    with pytest.raises(ValueError, match=f"{message}.*sdpa"):
        model(batch("none", "cpu", steps=0)[0], **inputs)


def test_a_models_own_pattern_is_judged_by_its_values():
    config, embeddings = with_attention(tiny("llama", "cpu")).config, torch.zeros(1, 6, 1)

    def mask_with(overlay):
        return transformers.masking_utils.create_causal_mask(config, embeddings, None, None, or_mask_function=overlay)

    assert mask_with(lambda batch, head, query, key: key < 1).window == (-1, 0)
    assert [call.window for call in mask_with(lambda batch, head, query, key: key < 2).calls] == [(-1, -1), (-1, 0)]
    with pytest.raises(ValueError, match=r"skips keys.*sdpa"):
        mask_with(lambda batch, head, query, key: key == 4)


def test_a_compiled_graph_asserts_that_its_mask_is_a_band():
    def prefix(batch, head, query, key):
        return (key <= query) | (key < 3)

    torch.compiler.reset()
    with pytest.raises(RuntimeError, match=r"no plain band.*sdpa"):
        torch.compile(make_mask, fullgraph=True, backend="eager")(1, 6, 6, mask_function=prefix)


def test_dropout_raises():
    with pytest.raises(ValueError, match=r"call model\.eval"):
        with_attention(tiny("bert", "cpu", AutoModel)).train()(batch("none", "cpu")[0])
