"""A Decoder against transformers' own arithmetic on the same weights."""

import copy
import gc

import pytest
import torch
from safetensors.torch import load_file, save_model
from transformers import Gemma3Config, Gemma3ForConditionalGeneration

import dqgemm
from dqgemm import Decoder, QuantLinear
from tests.decoder.models import GEMMA3, MODELS, SIZES, VOCABULARY, float_model, padded, quantized, twin
from tests.layers import BF16, assert_same_state, snapshot

LENGTHS, STEPS = [150, 1, 64, 37], 64


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


class Run:
    """A ragged batch, and the tokens that follow it."""

    def __init__(self, device="cpu", steps=STEPS, lengths=LENGTHS):
        self.lengths = lengths
        self.prompts, self.mask = padded(self.lengths, device)
        self.tokens = torch.randint(VOCABULARY, (len(self.lengths), steps), device=device)

    def through(self, decoder):
        first = decoder.prefill(self.prompts, self.mask)
        return torch.stack([first, *map(decoder.step, self.tokens.T)], 1).float()

    def alone(self, model):
        """Each request by itself, with no padding and no cache."""
        whole = [
            torch.cat(rows)[-n - len(rows[1]) :]
            for *rows, n in zip(self.prompts, self.tokens, self.lengths, strict=True)
        ]
        return torch.cat(
            [model(ids[None]).logits[:, n - 1 :] for ids, n in zip(whole, self.lengths, strict=True)]
        ).float()


def assert_exact(model, steps=STEPS, **options):
    run = Run(steps=steps)
    decoder = Decoder(model, 5, max(LENGTHS) + steps, **options)
    assert decoder.is_fused
    torch.testing.assert_close(run.through(decoder), run.alone(twin(model, torch.float32)), rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", MODELS)
def test_float32_logits_match(name):
    assert_exact(quantized(name), prefill_tokens=100)


@pytest.mark.parametrize("name", MODELS)
def test_16_bit_logits_are_as_near_as_transformers_own(name, backend):
    dtype = torch.float16 if "unmergeable" in name or "unnormalized" in name else BF16
    assert_as_near_as_transformers(quantized(name, backend, dtype), Run(backend))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_lone_request(name):
    """It has kernels of its own, for layers of whole steps."""
    model = quantized(name, "cuda", BF16, intermediate_size=256, moe_intermediate_size=128)
    assert_as_near_as_transformers(model, Run("cuda", lengths=[37]))


def assert_as_near_as_transformers(model, run):
    decoder = Decoder(model, 5, 256, prefill_tokens=200)
    got, exact = run.through(decoder), run.alone(twin(model, torch.float32))
    error, noise = ((logits - exact).abs().amax(-1).flatten() for logits in (got, run.alone(twin(model, model.dtype))))
    assert error.median() <= 1.25 * noise.median()
    assert error.max() <= 2 * noise.max()
    assert torch.equal(run.through(decoder), got)


@pytest.mark.parametrize("weight_type", ["fp8", "mxfp4", "nvfp4"])
def test_float_weight_types(weight_type, device):
    """q, k and v are merged into one GEMM, and keep their own scales however far apart those are."""
    model, run = float_model("qwen3-moe", device, torch.float16), Run(device, steps=2)
    for layer in model.model.layers:
        layer.self_attn.k_proj.weight.mul_(16)  # the norm of the keys undoes it
    dqgemm.quantize_model(model, weight_type=weight_type)
    got, exact = run.through(Decoder(model, 4, 200)), run.alone(twin(model, torch.float32))
    assert (got - exact).norm() < 0.005 * exact.norm()


@pytest.mark.parametrize(("bits", "least", "most"), [(8, 0, 0.04), (4, 0.06, 0.4)])
def test_quantized_cache(bits, least, most, device):
    model, run = quantized("qwen3", device, BF16, head_dim=128), Run(device, steps=8)
    got, exact = run.through(Decoder(model, 4, 200, kv_bits=bits)), run.alone(twin(model, torch.float32))
    assert least < (got - exact).norm() / exact.norm() < most


@pytest.mark.parametrize("prefill_tokens", [1, 7, 10_000])
def test_chunks_of_any_size(prefill_tokens):
    assert_exact(quantized("mistral"), steps=2, prefill_tokens=prefill_tokens)


def test_dynamic_rotary_scaling_forgets_a_longer_sequence():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 1e4}
    model = quantized(rope_parameters=rope, max_position_embeddings=max(LENGTHS) + 2)
    model(padded([600])[0])
    run = Run(steps=2)
    got = run.through(Decoder(model, 4, model.config.max_position_embeddings))
    torch.testing.assert_close(got, run.alone(twin(model, torch.float32)), rtol=0, atol=2e-4)


def multimodal_gemma_3():
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = Gemma3Config(text_config=SIZES | GEMMA3, vision_config=vision | {"image_size": 32}, mm_tokens_per_image=1)
    return Gemma3ForConditionalGeneration(config).eval()


@pytest.mark.parametrize("embedding_bits", [None, 8, 4])
@pytest.mark.parametrize("make", [multimodal_gemma_3, float_model], ids=["tied and scaled", "untied"])
def test_embeddings_and_output_layers(make, embedding_bits, device):
    model, run = dqgemm.quantize_model(make().to(device, torch.float16), embedding_bits=embedding_bits), Run(device, 3)
    decoder, wide = Decoder(model, 4, 200), copy.deepcopy(model).cpu().float()
    got, exact = run.through(decoder), run.alone(lambda ids: wide(ids.cpu()))
    assert decoder.is_fused and (got.cpu() - exact).norm() < 0.005 * exact.norm()


def test_the_text_side_of_gemma_3_is_fused():
    model, run = dqgemm.quantize_model(multimodal_gemma_3()), Run(steps=4)
    decoder = Decoder(model, 4, 200)
    assert decoder.is_fused
    torch.testing.assert_close(run.through(decoder), run.alone(model), rtol=0, atol=2e-4)
    inputs = {"input_ids": run.prompts, "attention_mask": run.mask, "token_type_ids": 0 * run.mask}
    assert torch.equal(decoder.generate(**inputs, max_new_tokens=4), model.generate(**inputs, max_new_tokens=4))
    with pytest.raises(NotImplementedError, match="token_type_ids"):
        decoder.generate(**inputs | {"token_type_ids": run.mask})


def test_a_quantized_output_layer():
    model = quantized()
    model.lm_head = QuantLinear.from_float(model.lm_head, bits=8)
    assert_exact(model, steps=2)


def test_layers_of_different_formats():
    model = float_model()
    for parent, name in ((model.model.layers[0].self_attn, "v_proj"), (model.model.layers[1].mlp, "up_proj")):
        setattr(parent, name, QuantLinear.from_float(getattr(parent, name), bits=8, group_size=32))
    assert_exact(dqgemm.quantize_model(model), steps=2)


@pytest.mark.parametrize("shared_order", [True, False])
def test_act_order(shared_order):
    model = quantized()
    attention, order = model.model.layers[0].self_attn, torch.randperm(128) // 32
    for name in ("q_proj", "k_proj", "v_proj"):
        layer = getattr(attention, name)
        weight = dqgemm.quantize(layer.dequantize(), group_size=32)
        g_idx = (order if shared_order else order.roll(len(name) + ord(name[0]))).int()
        parts = (weight.codes, weight.scales, weight.zeros)
        setattr(
            attention, name, QuantLinear.from_quantized(*parts, bits=4, group_size=32, g_idx=g_idx, bias=layer.bias)
        )
    assert_exact(model, steps=2)


def test_padding_may_be_anywhere_and_hold_anything():
    decoder, ids = Decoder(quantized(), 3, 8), torch.tensor([[-1, -1, 5, 6, 7], [5, 6, 7, 999, 999], [5, 0, 6, 0, 7]])
    logits = decoder.prefill(ids, (ids > 0) & (ids < 10))
    torch.testing.assert_close(logits, decoder.prefill(torch.tensor([[5, 6, 7]])).expand(3, -1))


def test_batches_of_changing_size_leave_nothing_behind(device):
    model = quantized("qwen2", device, BF16)
    decoder = Decoder(model, 3, 128)
    for lengths in ([100, 3, 70], [9], [2, 2], [30, 1, 5], [60]):
        prompts, mask = padded(lengths, device)
        used, fresh = (each.generate(prompts, 5, attention_mask=mask) for each in (decoder, Decoder(model, 3, 128)))
        assert torch.equal(used, fresh)


def packed_bytes_alive():
    gc.collect()
    tensors = (found for found in gc.get_objects() if type(found) is torch.Tensor and found.dim() == 5)
    storages = (tensor.untyped_storage() for tensor in tensors if tensor.dtype == torch.int32)
    blocks = (range(storage.data_ptr(), storage.data_ptr() + storage.nbytes(), 2048) for storage in storages)
    return 2048 * len(set().union(*blocks))


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_weights_are_shared_and_the_model_stays_usable(name, device):
    model, (prompts, _) = quantized(name, device, BF16), padded([9], device)
    state, logits = snapshot(model), model(prompts).logits
    before = packed_bytes_alive()
    decoders = [Decoder(model, 1, 16) for _ in range(2)]
    assert packed_bytes_alive() == before
    assert torch.equal(*(decoder.generate(prompts, 4) for decoder in decoders))
    assert_same_state(model.state_dict(), state)
    assert torch.equal(model(prompts).logits, logits)
    assert torch.equal(copy.deepcopy(model)(prompts).logits, logits)


def test_a_loaded_model_is_saved_whole_afterwards(tmp_path):
    float_model().save_pretrained(tmp_path / "float")
    model = dqgemm.from_pretrained(tmp_path / "float")
    state = snapshot(model)
    logits = Decoder(model, 1, 8).prefill(torch.tensor([[1, 2]]))
    torch.testing.assert_close(logits, model(torch.tensor([[1, 2]])).logits[:, -1])
    save_model(model, tmp_path / "state.safetensors")
    assert_same_state(load_file(tmp_path / "state.safetensors"), state)
    model.save_pretrained(tmp_path / "packed")
    assert_same_state(dqgemm.from_pretrained(tmp_path / "packed").state_dict(), state)


def test_inference_mode_and_autocast_change_nothing(device):
    (prompts, _), model = padded([5], device), quantized("llama", device, BF16)
    with torch.inference_mode(), torch.autocast(device, torch.float16):
        decoder = Decoder(model, 1, 16)
        inside = decoder.generate(prompts, 4)
    assert torch.equal(decoder.generate(prompts, 4), inside)
    with torch.enable_grad():
        model(prompts).logits.sum().backward()
    assert model.model.layers[0].self_attn.k_proj.bias.grad.any()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
def test_a_step_launches_only_our_kernels(name):
    model = quantized(name, "cuda", BF16)
    model.lm_head = QuantLinear.from_float(model.lm_head)
    decoder = Decoder(model, 2, 512)
    decoder.generate(padded([4, 4])[0], 3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        decoder._runner.graphs.captured[2].replay()
        torch.cuda.synchronize()
    names = [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]
    assert len(names) >= 5 * len(model.model.layers) and all("dq::" in name for name in names), names
