"""Float checkpoints through dqgemm.from_pretrained, and our quantizer within transformers and PEFT."""

import copy
import gc
import pickle
import runpy
import subprocess
import sys
import weakref
from pathlib import Path

import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import dqgemm
from dqgemm.checkpoints import CheckpointError
from dqgemm.cli import main
from dqgemm.integrations.transformers import steps
from tests.checkpoints import writers as w
from tests.checkpoints.writers import IDS, assert_same_logits, assert_same_model, float_checkpoint, quantized_layers
from tests.integrations import mixtures
from tests.layers import assert_same_state, float_twin, from_hub

PYTHIA = "EleutherAI/pythia-14m"
FLOAT16_TOLERANCE = 0.005  # the tiny models' logits are about 0.5, and float16 on the CPU is off by up to 0.002


@pytest.fixture
def folder(tmp_path):
    return float_checkpoint(tmp_path / "float")


def through_transformers(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=dqgemm.DqgemmConfig(), **options)


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "gpt_neox", "mixtral"])
def test_quantizing_while_loading_equals_quantizing_afterwards(tmp_path, kind):
    folder = float_checkpoint(tmp_path / "float", kind, torch.bfloat16)
    twin = dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(folder), 8, 32, symmetric=True)
    config = dqgemm.DqgemmConfig(8, 32, symmetric=True)
    assert_same_model(dqgemm.from_pretrained(folder, bits=8, group_size=32, symmetric=True), twin)
    assert_same_model(model := AutoModelForCausalLM.from_pretrained(folder, quantization_config=config), twin)

    model.save_pretrained(tmp_path / "saved", max_shard_size="30KB")
    twin.save_pretrained(tmp_path / "converted")
    del twin.config.quantization_config
    twin.save_pretrained(tmp_path / "saved-without-config")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "converted"), twin)
    assert_same_model(again := AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), twin)
    assert again.config.quantization_config.bits == 8
    assert_same_model(dqgemm.from_pretrained(tmp_path / "saved"), twin)
    assert_same_model(dqgemm.from_pretrained(tmp_path / "saved-without-config"), twin)


@pytest.mark.parametrize(("weight_type", "bits", "group_size"), [("fp8", 8, 128), ("mxfp4", 4, 32), ("nvfp4", 4, 16)])
def test_a_weight_type_is_saved_and_never_changed(folder, tmp_path, weight_type, bits, group_size):
    twin = dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(folder), weight_type=weight_type)
    config = dqgemm.DqgemmConfig(weight_type=weight_type)
    for model in (twin, AutoModelForCausalLM.from_pretrained(folder, quantization_config=config)):
        model.save_pretrained(tmp_path / "saved")
        assert_same_model(again := AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), twin)
        for described in (again.config.quantization_config, *quantized_layers(again).values()):
            assert (described.weight_type, described.bits, described.group_size) == (weight_type, bits, group_size)
    assert_same_model(dqgemm.from_pretrained(tmp_path / "saved", weight_type=weight_type), twin)
    with pytest.raises(CheckpointError, match=f"weight_type={weight_type}, .*: omit weight_type"):
        dqgemm.from_pretrained(tmp_path / "saved", weight_type="int")


def test_quantized_weights_that_transformers_splits(tmp_path):
    config = transformers.NomicBertConfig(**w.SIZES, intermediate_size=96)
    transformers.NomicBertForMaskedLM(config).save_pretrained(tmp_path)
    floats = load_file(tmp_path / "model.safetensors")
    stored = dict(floats)
    for key in [key for key in floats if key.endswith("Wqkv.weight")]:
        stored |= {key.replace("weight", part): tensor for part, tensor in mixtures.fp8(floats[key]).items()}
    w.save_tensors(tmp_path / "model.safetensors", floats)
    twin = transformers.NomicBertForMaskedLM.from_pretrained(tmp_path)
    w.save_tensors(tmp_path / "model.safetensors", stored)
    w.edit_config(tmp_path, quantization_config=mixtures.FP8)
    assert_same_model(model := dqgemm.from_pretrained(tmp_path), twin)
    assert len(quantized_layers(model)) == 2 * 3


def test_a_large_share_in_float_is_reported_with_its_reasons(tmp_path, caplog):
    """Of about 200,000 parameters, the embedding and the output layer have 64,000 each, and attention 24,576."""
    folder = float_checkpoint(tmp_path / "float", vocab_size=1000, intermediate_size=123)
    w.quantized_checkpoint(tmp_path / "gptq", scheme=lambda name: None if "mlp" in name else {})

    def report(load):
        caplog.clear()
        load()
        return "".join(record.getMessage() for record in caplog.records if record.name.startswith("dqgemm"))

    expected = (
        "64% of the model's parameters stay in float: 32% in embeddings, such as model.embed_tokens; "
        "32% in output layers and routers, such as lm_head"
    )
    assert report(lambda: dqgemm.from_pretrained(folder)) == expected
    assert report(lambda: dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(folder))) == expected
    skipped = report(lambda: dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(folder), skip="self_attn"))
    assert "12% in layers that skip names, such as model.layers.0.self_attn.q_proj" in skipped
    assert "in layers that the checkpoint stores in float" in report(lambda: dqgemm.from_pretrained(tmp_path / "gptq"))
    tied = float_checkpoint(tmp_path / "tied", vocab_size=1000, intermediate_size=123, tie_word_embeddings=True)
    assert report(lambda: dqgemm.from_pretrained(tied)).startswith("47% ")
    assert not report(lambda: dqgemm.from_pretrained(float_checkpoint(tmp_path / "usual")))


def test_weights_that_transformers_splits_or_finds_without_a_prefix(tmp_path):
    bert = transformers.NomicBertForMaskedLM(transformers.NomicBertConfig(**w.SIZES, intermediate_size=96))
    bert.save_pretrained(tmp_path / "fused-qkv")
    gpt2 = w.tiny_model("gpt2")
    w.save_tensors(float_checkpoint(tmp_path / "bare", "gpt2") / "model.safetensors", gpt2.transformer.state_dict())
    for name, twin in (("fused-qkv", bert.eval()), ("bare", gpt2)):
        dqgemm.quantize_model(twin)
        assert main(["prepack", str(tmp_path / name), str(tmp_path / "packed"), "--force"]) == 0
        assert_same_model(dqgemm.from_pretrained(tmp_path / name), twin)
        assert_same_model(dqgemm.from_pretrained(tmp_path / "packed"), twin)


def test_layers_that_overflow_stay_in_float32(tmp_path):
    config = transformers.T5Config(vocab_size=48, d_model=32, d_ff=64, d_kv=16, num_layers=1, num_heads=2)
    transformers.T5ForConditionalGeneration(config).save_pretrained(tmp_path)
    mlp = dqgemm.from_pretrained(tmp_path, dtype="float16").encoder.block[0].layer[1].DenseReluDense
    assert isinstance(mlp.wi, dqgemm.QuantLinear) and type(mlp.wo) is torch.nn.Linear
    assert mlp.wo.weight.dtype == torch.float32


def test_loading_holds_one_float_matrix_at_a_time(tmp_path, monkeypatch):
    folder, quantize, seen = float_checkpoint(tmp_path, "qwen3_moe"), steps.quantize, []

    def watch(matrix, *scheme, **options):
        assert matrix.numel() <= 64 * 64 and not any(reference() is not None for reference in seen)
        seen.append(weakref.ref(matrix))
        return quantize(matrix, *scheme, **options)

    monkeypatch.setattr(steps, "quantize", watch)
    model = dqgemm.from_pretrained(folder)
    assert len(seen) == 2 * (4 + 3 * 3) and len(quantized_layers(model)) == 2 * 5


def test_the_result_is_an_ordinary_model(folder):
    model = dqgemm.from_pretrained(folder, attn_implementation="eager")
    assert type(model) is transformers.LlamaForCausalLM and not model.training and model.name_or_path == str(folder)
    assert model.config._attn_implementation == "eager"
    assert model.generate(IDS, min_new_tokens=3, max_new_tokens=3).shape == (2, 9)
    for clone in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_model(clone, model)
    assert_same_logits(torch.compile(model, fullgraph=True, backend="eager"), model)
    reference = weakref.ref(dqgemm.from_pretrained(folder))
    gc.collect()
    assert reference() is None


def test_a_device_gives_the_cpu_s_weights(folder, device):
    reference = dqgemm.from_pretrained(folder, dtype=torch.float16)
    twin = float_twin(AutoModelForCausalLM.from_pretrained(folder), reference)
    models = [through_transformers(folder, device_map=place, dtype=torch.float16) for place in (device, {"": device})]
    for model in (*models, dqgemm.from_pretrained(folder, device=device, dtype="float16")):
        assert {tensor.device.type for tensor in (*model.parameters(), *model.buffers())} == {device}
        assert_same_state(model.state_dict(), reference.state_dict())
        assert_same_logits(model, twin, FLOAT16_TOLERANCE)
    assert dqgemm.from_pretrained(folder, device=device).dtype == (torch.float32 if device == "cpu" else torch.bfloat16)


@pytest.mark.parametrize("offload_buffers", [False, True])
def test_offloading_to_disk(tmp_path, offload_buffers):
    twin = w.quantized_checkpoint(tmp_path / "gptq", kind="qwen2", scheme=lambda _: {"shuffled": True})
    dqgemm.from_pretrained(tmp_path / "gptq").save_pretrained(tmp_path / "packed")
    places = dict.fromkeys(["model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    options = {"device_map": places | {"model.layers.1": "disk"}, "offload_buffers": offload_buffers}
    for load, name in ((dqgemm.from_pretrained, "gptq"), (AutoModelForCausalLM.from_pretrained, "packed")):
        model = load(tmp_path / name, offload_folder=tmp_path / f"disk-{name}", **options)
        assert model.model.layers[1].mlp.up_proj.words.is_meta == offload_buffers
        assert_same_logits(model, twin)


def test_an_automatic_device_map_counts_packed_sizes(folder):
    size = sum(tensor.nbytes for tensor in w.tiny_model().state_dict().values())
    model = through_transformers(folder, device_map="auto", max_memory={"cpu": size // 2})
    assert_same_model(model, dqgemm.from_pretrained(folder))


def test_only_a_new_head_may_be_missing(folder):
    config = dqgemm.DqgemmConfig(skip=["score", "layers.0"])
    classifier = transformers.AutoModelForSequenceClassification.from_pretrained(folder, quantization_config=config)
    assert len(quantized_layers(classifier)) == 7 and classifier(IDS).logits.isfinite().all()
    w.edit_tensors(folder, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(CheckpointError, match=r"lacks lm_head\.weight"):
        through_transformers(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"bits": 3}, "bits must be"),
        ({"group_size": 48}, "group_size must be"),
        ({"weight_type": "fp4"}, "weight_type must be one of"),
        ({"weight_type": "mxfp4", "bits": 8}, "bits must be 4 for mxfp4"),
        ({"dtype": torch.int8}, "dtype must be"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
    ],
)
def test_bad_options(folder, options, message):
    with pytest.raises(ValueError, match=message):
        dqgemm.from_pretrained(folder, **options)


def test_options_that_transformers_takes(folder):
    options = {"torch_dtype": torch.bfloat16, "use_cache": False, "rms_norm_eps": 0.5}
    model = dqgemm.from_pretrained(folder, **options)
    assert model.dtype == torch.bfloat16 and not model.config.use_cache
    assert_same_model(model, through_transformers(folder, **options))
    with pytest.raises(TypeError, match="does not take output_loading_info"):
        dqgemm.from_pretrained(folder, output_loading_info=True)


def test_generation_settings_in_an_older_config(folder, tmp_path):
    (folder / "generation_config.json").unlink()
    w.edit_config(folder, no_repeat_ngram_size=2, forced_eos_token_id=9)
    assert main(["prepack", str(folder), str(tmp_path / "packed")]) == 0
    expected = through_transformers(folder).generate(IDS, min_new_tokens=8, max_new_tokens=8)
    assert expected[:, -1].tolist() == [9, 9]
    for path in (folder, tmp_path / "packed"):
        assert torch.equal(dqgemm.from_pretrained(path).generate(IDS, min_new_tokens=8, max_new_tokens=8), expected)


def with_tokenizer(folder):
    vocabulary = {word: index for index, word in enumerate(["?", "a", "fox"])}
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    template = "{{ messages[0].content }}"
    transformers.TokenizersBackend(tokenizer_object=words, chat_template=template).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_tokenizer_s_files_may_have_a_byte_order_mark(folder, tmp_path, capsys, encoding):
    for path in with_tokenizer(folder).glob("*.j*"):
        path.write_bytes(path.read_text().encode(encoding))
    assert main(["generate", str(folder), "a fox", "--device=cpu", "--max-new-tokens=1"]) == 0
    assert "1 tokens in" in capsys.readouterr().err
    assert main(["prepack", str(folder), str(tmp_path / "packed")]) == 0
    tokenizer = AutoTokenizer.from_pretrained(tmp_path / "packed")
    assert tokenizer.apply_chat_template([{"role": "user", "content": "a fox"}])["input_ids"] == [1, 2]


def test_text_needs_a_real_tokenizer(tmp_path, capsys, monkeypatch):
    """The one that transformers would make up for Gemma reads every word as unknown."""
    monkeypatch.setitem(w.MODELS, "gemma", w.GATED)
    folder = float_checkpoint(tmp_path, "gemma")
    with pytest.raises(CheckpointError, match=r"there is no tokenizer\.json"):
        dqgemm.from_pretrained(folder, calibration=["a fox"])
    assert main(["generate", str(folder), "a fox", "--device=cpu"]) == 1
    assert "there is no tokenizer.json" in capsys.readouterr().err


def test_an_encoder_decoder_s_tokens_are_counted(tmp_path, capsys):
    sizes = {"vocab_size": 48, "d_model": 32, "d_ff": 64, "d_kv": 16, "num_layers": 1, "num_heads": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, eos_token_id=None)
    transformers.T5ForConditionalGeneration(config).save_pretrained(with_tokenizer(tmp_path))
    assert main(["generate", str(tmp_path), "a fox a fox a fox", "--device=cpu", "--max-new-tokens=2"]) == 0
    assert "Speed: 2 tokens in" in capsys.readouterr().err


def test_a_path_that_is_no_folder(folder):
    with pytest.raises(OSError, match="is not a folder"):
        dqgemm.from_pretrained(folder / "absent")
    with pytest.raises(OSError, match="is a file"):
        dqgemm.from_pretrained(folder / "config.json")
    with pytest.raises(TypeError, match="does not take subfolder"):
        dqgemm.from_pretrained(folder, subfolder="other")


@pytest.mark.parametrize(("kind", "wide"), [("qwen2", "down_proj"), ("mixtral", "experts")])
def test_skip_and_layer_bits_give_one_model_by_every_route(kind, wide, tmp_path):
    folder, out = float_checkpoint(tmp_path / "float", kind), tmp_path / "out"
    options = {"skip": ["lm_head", "0.self_attn"], "layer_bits": {f"1.*.{wide}": 8, "o_proj": 8, "self_attn": 4}}
    twin = dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(folder), **options)
    bits = {name: layer.bits for name, layer in quantized_layers(twin).items()}
    assert {name for name in bits if bits[name] == 8} == {
        f"model.layers.1.{name}" for name in ("self_attn.o_proj", f"mlp.{wide}")
    }
    assert set(bits.values()) == {4, 8} and not any(".0.self_attn" in name for name in bits)

    flags = f"--skip lm_head,0.self_attn --layer-bits 1.*.{wide}=8,o_proj=8 --layer-bits self_attn=4"
    assert main(["prepack", str(folder), str(out), *flags.split()]) == 0
    assert w.read_json(out / "config.json")["quantization_config"].items() >= options.items()
    config = pickle.loads(pickle.dumps(dqgemm.DqgemmConfig(**options)))
    assert_same_model(AutoModelForCausalLM.from_pretrained(folder, quantization_config=config), twin)
    for model in (twin, dqgemm.from_pretrained(folder, **options), dqgemm.from_pretrained(out)):
        model.save_pretrained(tmp_path / "saved")
        assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), twin)
    calibrated = dqgemm.from_pretrained(folder, **options, calibration=IDS)
    assert {name: layer.bits for name, layer in quantized_layers(calibrated).items()} == bits
    for name, value in options.items():
        with pytest.raises(ValueError, match=f"quantized already.*omit {name}"):
            dqgemm.from_pretrained(out, **{name: value})


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"skip": "layer.0"}, ValueError, "match no module"),
        ({"layer_bits": {"lm_head": 8}}, ValueError, r"no layer to be quantized: \['lm_head'\]"),
        ({"layer_bits": {"mlp": 16}}, ValueError, "layer_bits for 'mlp': bits must be 4 or 8"),
        ({"layer_bits": {"mlp": 8}, "weight_type": "nvfp4"}, ValueError, "bits must be 4 for nvfp4"),
        ({"layer_bits": ["mlp"]}, TypeError, "must map patterns to bits"),
    ],
)
def test_bad_patterns_are_refused(options, error, message, folder):
    with pytest.raises(error, match=message):
        dqgemm.from_pretrained(folder, **options)
    with pytest.raises(error, match=message):
        dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(folder), **options)


@pytest.mark.parametrize("value", ["mlp", "mlp=3", "=8", ""])
def test_bad_layer_bits_on_the_command_line(value, capsys):
    with pytest.raises(SystemExit):
        main(["prepack", "source", "out", "--layer-bits", value])
    assert "such as down_proj=8" in capsys.readouterr().err


def test_calibration(folder, tmp_path):
    tokens = torch.randint(48, (4, 32))
    twin = dqgemm.quantize_model(AutoModelForCausalLM.from_pretrained(folder), group_size=32, calibration=tokens)
    dqgemm.from_pretrained(folder, group_size=32, calibration=tokens).save_pretrained(tmp_path / "saved")
    assert_same_model(AutoModelForCausalLM.from_pretrained(tmp_path / "saved"), twin)


def test_calibration_refuses_a_model_on_several_devices(folder, tmp_path):
    places = {"model": "cpu", "lm_head": "disk"}
    with pytest.raises(ValueError, match="on one device"):
        dqgemm.from_pretrained(folder, calibration=IDS, device_map=places, offload_folder=tmp_path / "disk")


def test_a_hub_model_is_calibrated_prepacked_and_run(tmp_path, capsys):
    tokenizer = from_hub(AutoTokenizer, PYTHIA)
    text, out = tmp_path / "text.txt", tmp_path / "packed"
    text.write_text("The quick brown fox jumps over the lazy dog, and then it goes home to sleep.")
    assert main(["prepack", PYTHIA, str(out), "--calibration", str(text)]) == 0
    state = dqgemm.from_pretrained(out).state_dict()
    assert_same_state(state, dqgemm.from_pretrained(PYTHIA, calibration=text).state_dict())
    assert not all(map(torch.equal, state.values(), dqgemm.from_pretrained(PYTHIA).state_dict().values()))
    assert AutoTokenizer.from_pretrained(out)("a fox").input_ids == tokenizer("a fox").input_ids
    assert main(["generate", str(out), "Once upon a", "--device=cpu", "--max-new-tokens=3"]) == 0
    assert "3 tokens in" in capsys.readouterr().err


def test_the_example_runs(capsys):
    from_hub(AutoTokenizer, PYTHIA)
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "prepack_and_load.py"))
    assert "same tokens: True" in capsys.readouterr().out


def test_lora_trains_saves_and_loads(tmp_path, device):
    dtype, tolerance = (torch.float32, 1e-4) if device == "cpu" else (torch.float16, FLOAT16_TOLERANCE)
    folder, ids = float_checkpoint(tmp_path / "float"), IDS.to(device)

    def load():
        return dqgemm.from_pretrained(folder, device=device, dtype=dtype)

    twin = float_twin(AutoModelForCausalLM.from_pretrained(folder), load())
    model = peft.get_peft_model(load(), peft.LoraConfig(target_modules="all-linear")).train()
    assert sum(parameter.requires_grad for parameter in model.parameters()) == 2 * 14
    optimizer, losses = torch.optim.Adam(model.parameters(), lr=0.01), []
    for _ in range(5):
        optimizer.zero_grad()
        (loss := model(ids, labels=ids).loss).backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < 0.8 * losses[0]

    model.save_pretrained(adapter := tmp_path / "adapter")
    twin = peft.PeftModel.from_pretrained(twin, adapter, torch_device="cpu")
    (with_adapter := load()).load_adapter(str(adapter))
    by_adapter_s_name = through_transformers(adapter, device_map=device, dtype=dtype)
    for loaded in (model.eval(), peft.PeftModel.from_pretrained(load(), adapter), with_adapter, by_adapter_s_name):
        assert_same_logits(loaded, twin, tolerance)
    exact = dqgemm.dequantize_model(peft.PeftModel.from_pretrained(load(), adapter)).merge_and_unload()
    assert_same_logits(exact, twin, tolerance)
    with pytest.warns(UserWarning, match="rounded the merged weights again"):
        merged = model.merge_and_unload()
    assert isinstance(merged.model.layers[0].self_attn.q_proj, dqgemm.QuantLinear)
    assert merged(ids, labels=ids).loss < 0.8 * losses[0]


IMPORT_ONLY = """
import sys, dqgemm
assert "transformers" not in sys.modules
from transformers import AutoModelForCausalLM
model = AutoModelForCausalLM.from_pretrained(sys.argv[1], attn_implementation="dqgemm")
assert isinstance(model.model.layers[0].self_attn.q_proj, dqgemm.QuantLinear)
"""


def test_importing_dqgemm_is_enough_and_does_not_import_transformers():
    subprocess.run([sys.executable, "-c", IMPORT_ONLY, Path(__file__).parents[1] / "data" / "version-1"], check=True)
