"""Models that run their own forward method. On the CPU, a recording of operators stands in for the CUDA graph."""

import copy
import re
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model, inject_adapter_in_model
from torch import nn
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForSeq2SeqLM,
    GenerationConfig,
)

import dqgemm
from dqgemm import Decoder
from dqgemm.decoder import unfused
from dqgemm.decoder.replayable import NotReplayable, no_transfers
from tests.decoder.models import SIZES, VOCABULARY, float_model, padded, quantized
from tests.decoder.simulated_graphs import SimulatedGraphs

CPU = torch.device("cpu")
PROMPT_TUNING = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
TEXT = SIZES | {"head_dim": 32}
WINDOWED = TEXT | {"sliding_window": 6, "layer_types": ["sliding_attention", "full_attention"]}
LATENT = {"kv_lora_rank": 32, "q_lora_rank": 32, "qk_rope_head_dim": 64, "qk_nope_head_dim": 128, "v_head_dim": 128}
# Each token takes every expert, so that rounding cannot reroute one.
ROUTED = {"n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 64, "n_group": 1, "topk_group": 1}
HYBRID = TEXT | {"layer_types": ["linear_attention", "full_attention"], "linear_num_value_heads": 4}
HYBRID |= {"linear_num_key_heads": 2, "linear_key_head_dim": 32, "linear_value_head_dim": 32}
FAMILIES = {
    "gemma2": WINDOWED,
    "gemma4_text": WINDOWED | {"global_head_dim": 32, "vocab_size_per_layer_input": VOCABULARY},
    "olmo3": WINDOWED,
    "deepseek_v3": TEXT | LATENT | ROUTED | {"head_dim": 64, "num_key_value_heads": 4, "first_k_dense_replace": 1},
    "glm4_moe": TEXT | ROUTED,
    "phi": TEXT,
    "gpt2": {name: value for name, value in SIZES.items() if name != "head_dim"},
    "qwen3_5_text": HYBRID,
    "qwen3_5": {
        "text_config": HYBRID,
        "vision_config": {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 1, "patch_size": 2},
    },
}


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def simulated(monkeypatch):
    """Makes a Decoder on the CPU that runs as one on a GPU would."""
    monkeypatch.setattr(unfused, "StepGraphs", SimulatedGraphs)

    def make(model, max_batch=3, max_length=32):
        decoder = Decoder(model, max_batch, max_length)
        assert unfused.why_eager(model, CPU) is None
        decoder._runner = unfused.GraphRunner(model, CPU, max_length)
        return decoder

    return make


def family_model(name, dtype=torch.float32, **options):
    auto = AutoModelForImageTextToText if "text_config" in FAMILIES[name] else AutoModelForCausalLM
    config = AutoConfig.for_model(name, **copy.deepcopy(FAMILIES[name]))
    return dqgemm.quantize_model(auto.from_config(config, dtype=dtype, **options).eval())


def assert_generates_like(model, decoder, lengths=(11, 2, 7)):
    prompts, mask = padded(lengths)
    arguments = {"attention_mask": mask, "max_new_tokens": 9, "return_dict_in_generate": True, "output_logits": True}
    got, expected = decoder.generate(prompts, **arguments), model.generate(input_ids=prompts, **arguments)
    assert torch.equal(got.sequences, expected.sequences)
    torch.testing.assert_close(got.logits, expected.logits, rtol=0, atol=2e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_gives_transformers_tokens_eagerly_and_in_a_graph(name, simulated):
    model = family_model(name)
    eager, graphed = Decoder(model, 3, 32), simulated(model)
    assert not eager.is_fused and type(model).__name__ in eager.path
    assert_generates_like(model, eager)
    assert_generates_like(model, graphed)
    graphs = graphed._runner.graphs
    assert_generates_like(model, graphed, (1, 4, 4))
    assert graphed._runner.graphs is graphs and list(graphs.captured) == [3]
    assert_generates_like(model, graphed, (5,))


@pytest.mark.parametrize("name", ["gemma2", "deepseek_v3"])
def test_our_attention_in_a_graph(name, simulated):
    model = family_model(name, attn_implementation="dqgemm")
    assert_generates_like(model, simulated(model))


def assert_a_cuda_graph_gives_the_logits(model):
    """Against each request by itself, with no padding and no cache, in float32 on the CPU."""
    lengths, tokens = [11, 2, 7], torch.randint(VOCABULARY, (3, 24))
    (prompts, mask), wide = padded(lengths), copy.deepcopy(model).float()
    whole = [torch.cat([prompt[-n:], rest]) for prompt, rest, n in zip(prompts, tokens, lengths, strict=True)]
    exact = torch.cat([wide(input_ids=ids[None]).logits[:, -25:] for ids in whole])

    def logits(decoder):
        return torch.stack([decoder.prefill(prompts, mask), *map(decoder.step, tokens.T)], 1).float().cpu()

    graphed, eager = (Decoder(model.cuda(), 3, 40) for _ in range(2))
    eager._runner = unfused.EagerRunner(model, eager.device)
    got, noise = logits(graphed), logits(eager) - exact
    assert not graphed.is_fused and list(graphed._runner.graphs.captured) == [3]
    assert (got - exact).abs().max() <= 2 * noise.abs().max()
    assert ((got - exact).norm(dim=-1) / exact.norm(dim=-1)).max() < 0.03  # the eager model runs on our kernels too
    assert torch.equal(logits(graphed), got)


@pytest.mark.gpu
@pytest.mark.parametrize("attention", ["sdpa", "dqgemm"])
@pytest.mark.parametrize("name", FAMILIES)
def test_a_cuda_graph_is_as_exact_as_the_eager_model(name, attention):
    assert_a_cuda_graph_gives_the_logits(family_model(name, torch.float16, attn_implementation=attention))


@pytest.mark.gpu
@pytest.mark.parametrize(
    "make",
    [
        lambda: with_lora("mistral", dtype=torch.float16),
        lambda: with_lora("gpt-oss", dtype=torch.float16),
        lambda: dqgemm.quantize_model(float_model("gemma3", dtype=torch.float16), skip=["layers.1"]),
        lambda: dqgemm.quantize_model(family_model("gemma4_text", torch.float16), embedding_bits=8),
    ],
    ids=["lora", "gpt-oss with lora", "float layers", "packed embeddings"],
)
def test_a_cuda_graph_of_a_changed_model(make):
    assert_a_cuda_graph_gives_the_logits(make())


def with_lora(*args, **options):
    config = LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    return get_peft_model(quantized(*args, **options), config).eval()


def test_a_graph_follows_an_adapter_that_is_switched_off(simulated):
    model = with_lora()
    decoder = simulated(model)
    assert_generates_like(model, decoder)
    with model.disable_adapter():
        assert_generates_like(model, decoder)


def test_a_generation_config_may_be_given_to_the_peft_model():
    model = with_lora()
    model.generation_config = GenerationConfig(suppress_tokens=list(range(VOCABULARY - 1)))
    assert Decoder(model, 1, 8).generate(padded([2])[0], 3)[0, 2:].tolist() == 3 * [VOCABULARY - 1]


def test_refuses_a_model_whose_cache_is_off_for_training():
    model = float_model()
    model.gradient_checkpointing_enable()
    decoder = Decoder(model, 3, 32)
    assert_generates_like(model, decoder)
    model.train()
    with pytest.raises(ValueError, match=r"gradient checkpointing.*model\.eval"):
        decoder.generate(padded([2])[0], 3)


class Growing(nn.Module):
    """Some models make a table anew for a prompt that is longer than any before."""

    table = torch.ones(8)

    def forward(self, x):
        if x.shape[1] > len(self.table):
            self.table = torch.ones(x.shape[1])
        return x / self.table.sum()


def test_a_graph_follows_a_table_that_a_prompt_replaces(simulated):
    model = changed("model.norm", lambda _: Growing())
    decoder = simulated(model)
    assert_generates_like(model, decoder, (3, 2))
    assert_generates_like(model, decoder, (11, 2))


def changed(name, change, family="llama"):
    model = quantized(family)
    model.set_submodule(name, change(model.get_submodule(name)))
    return model


def with_a_patched_mlp():
    model = quantized()
    model.model.layers[0].mlp.forward = torch.zeros_like
    return model


DYNAMIC_ROTARY = {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (float_model, "q_proj, which is a torch.nn.modules.linear.Linear"),
        (lambda: changed("model.layers.1.mlp.down_proj", lambda _: nn.Linear(192, 128)), "layers.1.mlp.down_proj"),
        (lambda: changed("model.norm", nn.Sequential), "model.norm"),
        (lambda: changed("model.embed_tokens", lambda _: nn.Embedding(VOCABULARY, 128), "gemma3"), "embed_tokens"),
        (lambda: inject_adapter_in_model(LoraConfig(), quantized()), "q_proj, which is a peft"),
        (with_a_patched_mlp, "replaced forward method of model.layers.0.mlp"),
        (lambda: quantized(hidden_act="relu"), "act_fn"),
        (lambda: quantized(hidden_act="prelu"), "act_fn"),
        (lambda: quantized(sliding_window=8), "sliding_window"),
        (lambda: quantized(head_dim=24), "head_dim=24"),
        (lambda: quantized(hidden_size=132), "hidden_size=132"),
        (lambda: quantized("gemma3", final_logit_softcapping=3.0), "final_logit_softcapping=3.0"),
        (lambda: quantized("phi3", partial_rotary_factor=0.375), "rotary embedding of 24 features"),
        (lambda: quantized(**DYNAMIC_ROTARY), "dynamic rotary scaling past 1024"),
    ],
)
def test_says_what_the_fused_step_lacks_and_still_generates(make, named):
    model = make()
    decoder = Decoder(model, 3, 1025)
    assert not decoder.is_fused and named in decoder.path
    assert_generates_like(model, decoder)
    with pytest.raises(NotImplementedError, match=f"kv_bits .*{re.escape(named)}"):
        Decoder(model, 1, 1025, kv_bits=8)


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: quantized().model, "LlamaModel"),
        (lambda: AutoModelForSeq2SeqLM.from_config(AutoConfig.for_model("t5", d_model=8, num_layers=1)), "T5For"),
        (lambda: get_peft_model(quantized(), PROMPT_TUNING), "prompt"),
    ],
)
def test_refuses_what_is_no_plain_causal_model(make, named):
    with pytest.raises(NotImplementedError, match=named):
        Decoder(make(), 1, 8)


class Counting(nn.Module):
    calls = 0

    def forward(self, x):
        self.calls += 1
        return x / self.calls


def with_a_hidden_count():
    """The state is in a closure, where only the replayed logits give it away."""
    model, calls = quantized(), []

    def shifted(module, inputs, output):
        calls[:] = [*calls, None] if output.shape[1] == 1 else []
        return output + len(calls)

    model.model.norm.register_forward_hook(shifted)
    return model


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: quantized(**DYNAMIC_ROTARY), "moves values between the host and the device"),
        (lambda: changed("model.norm", lambda _: Counting()), "keeps state on the host, in Counting.calls"),
        (lambda: changed("model.layers.1", lambda layer: layer.to("meta")), r"several devices \(cpu, meta\)"),
        (with_a_hidden_count, "other logits"),
    ],
)
def test_a_step_that_no_graph_can_repeat_is_found(make, reason, simulated):
    assert re.search(reason, unfused.why_eager(make(), CPU))


@pytest.mark.gpu
def test_a_model_that_cannot_be_captured_generates_and_says_why():
    model, prompts = quantized("llama", "cuda", torch.float16, **DYNAMIC_ROTARY), padded([4], "cuda")[0]
    with pytest.warns(UserWarning, match="no CUDA graph, which is slow: the model moves values"):
        decoder = Decoder(model, 1, 1025)
    assert torch.equal(decoder.generate(prompts, 5), model.generate(prompts, max_new_tokens=5))


@pytest.mark.parametrize(
    ("code", "is_refused"),
    [
        *((code, True) for code in ("x.sum().item()", "x.tolist()", "x.nonzero()", "x[x > 1]", "x[[0, 1]]")),
        *((code, True) for code in ("x[x > 1] = x[2:]", "x.repeat_interleave(x)", "x.to('meta')", "x.unique()")),
        *((code, False) for code in ("x[x > 1] = 0", "x[x]", "x.repeat_interleave(x, output_size=6)", "x.float()")),
    ],
)
def test_transfers_are_stopped(code, is_refused, device):
    x = torch.arange(4, device=device)
    with pytest.raises(NotReplayable) if is_refused else nullcontext(), no_transfers(x.device):
        exec(code, {"x": x})


@pytest.mark.gpu
def test_a_number_that_is_copied_to_the_gpu_is_stopped():
    x = torch.arange(4, device="cuda")
    with pytest.raises(NotReplayable), no_transfers(x.device):
        x.new_tensor(3)
