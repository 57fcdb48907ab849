"""Tiny random models of each family, with every feature that a Decoder has to honour."""

import copy

import torch
from transformers import AutoConfig, AutoModelForCausalLM

import dqgemm
from tests.checkpoints.writers import float_state

VOCABULARY = 300
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 1024,
    "initializer_range": 0.1,
    "bos_token_id": None,
    "eos_token_id": None,
    "pad_token_id": None,
}
SCALED = {"rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 256}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SCALED}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 72, "num_hidden_layers": 3}
GEMMA3 = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 20, "query_pre_attn_scalar": 100}
MODELS = {
    "llama": ("llama", {"rope_parameters": LLAMA3, "attention_bias": True, "mlp_bias": True}),
    "llama-unmergeable": ("llama", {"num_key_value_heads": 1, "head_dim": 32, "intermediate_size": 200}),
    "mistral": ("mistral", {"sliding_window": 20, "hidden_act": "gelu_pytorch_tanh"}),
    "qwen2": ("qwen2", {"use_sliding_window": True, "sliding_window": 33, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"rope_parameters": {"rope_type": "yarn", **SCALED}, "tie_word_embeddings": True}),
    "qwen3-moe": ("qwen3_moe", {**EXPERTS, "norm_topk_prob": True, "mlp_only_layers": [1]}),
    "qwen3-moe-unnormalized": ("qwen3_moe", EXPERTS),
    "mixtral": ("mixtral", {"num_local_experts": 6, "sliding_window": 20}),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 6, "num_experts_per_tok": 2, "sliding_window": 20}),
    "gemma3": ("gemma3_text", GEMMA3),
    "phi3": ("phi3", {"sliding_window": 33, "intermediate_size": 200, "partial_rotary_factor": 0.75}),
}


@torch.no_grad()
def float_model(name="llama", device="cpu", dtype=torch.float32, **changes):
    family, features = MODELS[name]
    config = AutoConfig.for_model(family, **copy.deepcopy(SIZES | features | changes))
    model = AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    for parameter in model.parameters():
        if parameter.dim() == 1:  # gains start as ones and biases as zeros, which would hide them
            parameter.add_(0.2 * torch.randn_like(parameter))
    if family in ("qwen3_moe", "mixtral", "gpt_oss"):
        separate_the_experts(model.model, len(model.model.layers[0].mlp.experts.down_proj))
    return model.to(device)


def separate_the_experts(body, count):
    """Routers read only the first features, which lie far apart and never change, so rounding reroutes no token."""
    body.embed_tokens.weight[:, :count] = torch.rand(VOCABULARY, count).argsort() / 4
    for layer in body.layers:
        layer.post_attention_layernorm.weight[:count] = 1
        layer.self_attn.o_proj.weight[:count] = 0
        if body.config.model_type == "gpt_oss":
            layer.mlp.router.weight.copy_(torch.eye(count, body.config.hidden_size)[torch.randperm(count)])
            layer.mlp.router.bias.copy_(20.0 * (torch.arange(count) == 1))  # so every token takes this expert
            layer.self_attn.o_proj.bias[:count] = 0
            layer.mlp.experts.down_proj[..., :count] = layer.mlp.experts.down_proj_bias[:, :count] = 0
        elif hasattr(layer.mlp, "experts"):
            layer.mlp.gate.weight.copy_(torch.eye(count, body.config.hidden_size)[torch.randperm(count)])
            layer.mlp.experts.down_proj[:, :count] = 0
        else:
            layer.mlp.down_proj.weight[:count] = 0


def quantized(*args, **options):
    return dqgemm.quantize_model(float_model(*args, **options))


def twin(model, dtype):
    """The same weights as floats, in transformers' own layers."""
    config = copy.deepcopy(model.config)
    plain = AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="eager").eval()
    state = float_state(model)
    plain.load_state_dict(dict(map(as_gpt_oss_stores, state.items())) if config.model_type == "gpt_oss" else state)
    return plain.to(model.device)


def as_gpt_oss_stores(entry):
    """Its experts' weights are transposed, and their gate and up rows alternate."""
    name, tensor = entry
    if ".experts." not in name:
        return entry
    if "gate_up" in name:
        tensor = tensor.unflatten(1, (2, -1)).transpose(1, 2).flatten(1, 2)
    return name.replace("_bias", "_proj_bias"), tensor.mT if tensor.dim() == 3 else tensor


def padded(lengths, device="cpu"):
    """Random prompts, padded on the left, and their mask."""
    mask = torch.arange(max(lengths)).flip(0) < torch.tensor(lengths)[:, None]
    return torch.randint(1, VOCABULARY, mask.shape).mul(mask).to(device), mask.long().to(device)
