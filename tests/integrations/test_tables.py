"""`embedding_bits` on transformers' models, and checkpoints whose embedding is quantized."""

import copy

import pytest
import torch
import transformers
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file

import dqgemm
from dqgemm import Decoder, QuantEmbedding, QuantLinear
from dqgemm.cli import main
from tests.checkpoints import writers as w
from tests.decoder.models import float_model, padded, quantized
from tests.decoder.test_unfused import FAMILIES
from tests.layers import BF16, assert_same_state

IDS = torch.tensor([[5, 9, 70, 99, 3]])
SMALL = {"vocab_size": 100, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 64}
BART = {"d_model": 64, "encoder_ffn_dim": 32, "decoder_ffn_dim": 32, "encoder_layers": 1, "decoder_layers": 1}
MODELS = {
    "untied": ("LlamaForCausalLM", SMALL | {"intermediate_size": 64}),
    "gemma-4": ("Gemma4ForCausalLM", FAMILIES["gemma4_text"]),
    "qwen3.5": ("Qwen3_5ForConditionalGeneration", FAMILIES["qwen3_5"] | {"tie_word_embeddings": True}),
    "bert": ("BertForMaskedLM", SMALL | {"intermediate_size": 64}),
    "bart": ("BartForConditionalGeneration", BART | {"vocab_size": 100, "scale_embedding": True}),
}


def tiny(name):
    model_class = getattr(transformers, MODELS[name][0])
    return model_class(model_class.config_class(**copy.deepcopy(MODELS[name][1]))).eval()


@torch.no_grad()
def logits(model):
    return model(input_ids=IDS).logits


@pytest.mark.parametrize("name", MODELS)
def test_every_way_gives_the_same_packed_tables(name, tmp_path):
    model = tiny(name)
    model.save_pretrained(tmp_path / "float")
    count, twin = model.num_parameters(), dqgemm.quantize_model(copy.deepcopy(model), bits=8)
    dqgemm.quantize_model(model, bits=8, embedding_bits=4)
    for layer_name, layer in model.named_modules():
        if isinstance(layer, QuantEmbedding) or layer is model.get_output_embeddings():
            twin.get_submodule(layer_name).weight.data.copy_(layer.dequantize())
    torch.testing.assert_close(logits(model), logits(twin))
    assert isinstance(model.get_input_embeddings(), QuantEmbedding) and model.get_output_embeddings().bits == 4
    stored_tables = [layer for layer in model.modules() if "words" in layer._buffers and layer.bits == 4]
    assert len(stored_tables) == (2 if name in ("untied", "gemma-4") else 1)  # Gemma 4 has one for its layers too

    model.save_pretrained(tmp_path / "saved")
    assert main(["prepack", str(tmp_path / "float"), str(tmp_path / "packed"), "--bits=8", "--embedding-bits=4"]) == 0
    others = [
        dqgemm.from_pretrained(tmp_path / "float", bits=8, embedding_bits=4),
        dqgemm.from_pretrained(tmp_path / "packed"),
        type(model).from_pretrained(tmp_path / "saved"),
    ]
    for other in others:
        other.tie_weights()
        assert_same_state(other.state_dict(), model.state_dict())
        assert torch.equal(logits(other), logits(model)) and other.num_parameters() == count

    restored = dqgemm.dequantize_model(others[-1])
    torch.testing.assert_close(logits(restored), logits(twin))
    restored.save_pretrained(tmp_path / "restored")
    assert (
        load_file(tmp_path / "restored/model.safetensors").keys()
        == load_file(tmp_path / "float/model.safetensors").keys()
    )


@pytest.mark.parametrize("name", ["untied", "gemma-4", "bart"])
def test_resizing_gives_what_it_does_for_the_dequantized_tables(name, tmp_path):
    model = dqgemm.quantize_model(tiny(name), embedding_bits=8)
    twin, table = dqgemm.dequantize_model(copy.deepcopy(model)), model.get_input_embeddings()
    assert model.resize_token_embeddings(table.num_embeddings) is table is model.get_input_embeddings()
    with pytest.warns(UserWarning, match="Resizing turns these to float: .*lm_head"):
        for each in (model, twin):
            torch.manual_seed(1)
            each.resize_token_embeddings(table.num_embeddings + 5, mean_resizing=False)
    torch.testing.assert_close(logits(model), logits(twin), rtol=0, atol=2e-4)
    dqgemm.quantize_model(model, embedding_bits=8).save_pretrained(tmp_path)
    assert isinstance(model.get_input_embeddings(), QuantEmbedding)
    assert torch.equal(logits(dqgemm.from_pretrained(tmp_path)), logits(model))


def test_a_tied_layer_is_not_parted_from_its_embedding_unnoticed(tmp_path):
    model = dqgemm.quantize_model(tiny("bart"), embedding_bits=8)
    with pytest.raises(ValueError, match="embed_tokens is tied to a packed embedding that is not in this model"):
        model.get_encoder().save_pretrained(tmp_path)
    model.set_input_embeddings(torch.nn.Embedding(100, 64))
    for call in (model.tie_weights, lambda: model.save_pretrained(tmp_path)):
        with pytest.raises(ValueError, match="lm_head is tied to a packed embedding"):
            call()
    assert not any(tmp_path.iterdir())


def test_an_offloaded_embedding_is_named_by_the_layer_that_is_tied_to_it(tmp_path):
    w.float_checkpoint(tmp_path, tie_word_embeddings=True)
    device_map = {"model": "cpu", "model.embed_tokens": "disk", "lm_head": "cpu"}
    offloading = {"device_map": device_map, "offload_buffers": True, "offload_folder": tmp_path / "offloaded"}
    model = dqgemm.from_pretrained(tmp_path, embedding_bits=8, **offloading)
    with pytest.raises(RuntimeError, match="tied to an embedding that is offloaded"):
        model(IDS[:, :2])


@pytest.mark.gpu
def test_a_tied_layer_takes_its_input_from_another_device():
    head = dqgemm.quantize_model(float_model("qwen3", "cuda", BF16), embedding_bits=8).lm_head
    x = torch.randn(3, head.in_features, dtype=BF16)
    assert torch.equal(head(x), head(x.cuda()).cpu())


@pytest.mark.parametrize("differs", [False, True])
def test_a_checkpoint_that_also_stores_the_tied_output_layer(differs, tmp_path):
    w.float_checkpoint(tmp_path, tie_word_embeddings=True)
    tensors = load_file(tmp_path / "model.safetensors")
    head = tensors["model.embed_tokens.weight"] * (1 + differs)
    w.save_tensors(tmp_path / "model.safetensors", tensors | {"lm_head.weight": head})
    model = dqgemm.from_pretrained(tmp_path, embedding_bits=8)
    assert ("lm_head.words" in model.state_dict()) == differs
    assert torch.equal(model.lm_head.dequantize(), dqgemm.dequantize(dqgemm.quantize(head, 8, 128)))


def test_the_float_tables_of_a_quantized_checkpoint(tmp_path):
    w.quantized_checkpoint(folder := tmp_path / "gptq")
    model = dqgemm.from_pretrained(folder, bits=4, embedding_bits=8)
    expected = dqgemm.quantize_model(dqgemm.from_pretrained(folder), embedding_bits=8)
    assert_same_state(model.state_dict(), expected.state_dict())
    with pytest.raises(ValueError, match="never requantized: omit bits"):
        dqgemm.from_pretrained(folder, bits=8, embedding_bits=8)
    model.save_pretrained(tmp_path / "saved")
    with pytest.raises(ValueError, match="8-bit weights already: omit embedding_bits"):
        dqgemm.from_pretrained(tmp_path / "saved", embedding_bits=4)
    with pytest.raises(ValueError, match=r"embed_tokens.*not QuantEmbedding"):
        dqgemm.export(model, tmp_path / "exported")


def test_a_stored_tied_embedding_stays_packed_and_takes_a_float_state(tmp_path):
    """Release 0.1 dequantized it, so its state dicts have it in float."""
    options = {"scheme": lambda _: {"dtype": torch.float32}, "also": ["model.embed_tokens"]}
    twin = w.quantized_checkpoint(folder := tmp_path / "gptq", **options, tie_word_embeddings=True)
    model = dqgemm.from_pretrained(folder)
    assert isinstance(model.lm_head, QuantLinear) and model.lm_head.packed.words is model.model.embed_tokens.words
    w.assert_same_model(model, twin)
    state = {key: tensor for key, tensor in model.state_dict().items() if "embed_tokens" not in key}
    model.load_state_dict(state | dict.fromkeys(["model.embed_tokens.weight", "lm_head.weight"], twin.lm_head.weight))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    w.assert_same_model(model, twin)


@pytest.mark.parametrize("name", ["llama", "gemma3"])
def test_the_fused_step_reads_packed_tables(name, device):
    model = dqgemm.quantize_model(float_model(name, device, torch.float16), embedding_bits=8)
    exact, (prompts, mask) = dqgemm.dequantize_model(copy.deepcopy(model).float()), padded([9, 4], device)
    decoders = [Decoder(each, 2, 16) for each in (model, exact)]
    assert [decoder.is_fused for decoder in decoders] == [True, False]
    got, expected = (torch.cat([d.prefill(prompts, mask), *map(d.step, prompts.T[-3:])]).float() for d in decoders)
    assert (got - expected).norm() < 0.005 * expected.norm()


def test_gemmas_scale_is_rounded_as_its_own_is():
    embedding = float_model("gemma3", dtype=BF16).model.embed_tokens
    layer = QuantEmbedding.from_float(embedding)
    embedding.weight.data.copy_(layer.dequantize())
    assert torch.equal(layer(IDS), embedding(IDS))


def test_adapters_on_tied_tables():
    model = dqgemm.quantize_model(float_model("gemma3"), embedding_bits=8)
    config = LoraConfig(target_modules=["embed_tokens", "lm_head"], init_lora_weights=False)
    adapted = []
    for base in (dqgemm.dequantize_model(copy.deepcopy(model)), model):
        torch.manual_seed(1)
        adapted.append(get_peft_model(base, copy.deepcopy(config)))
    torch.testing.assert_close(*map(logits, adapted), rtol=0, atol=2e-4)
    with pytest.raises(ValueError, match="nothing was merged: a packed embedding is not rounded again"):
        adapted[1].merge_and_unload()


def test_an_adapter_that_trains_the_output_layer_gets_it_in_float():
    model = quantized("qwen3")
    expected = logits(dqgemm.quantize_model(model, embedding_bits=8))
    adapted = get_peft_model(model, LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    torch.testing.assert_close(logits(adapted), expected, rtol=0, atol=2e-4)
    adapted(input_ids=IDS, labels=IDS).loss.backward()
    assert model.lm_head.modules_to_save["default"].weight.grad.any()
