"""Tiny models of several families, and calls of them at many sizes."""

import torch
from transformers import AutoConfig, AutoModel

import dqgemm
from dqgemm.integrations.transformers.attention import register

SIZES = {"vocab_size": 64, "hidden_size": 256, "intermediate_size": 256, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "max_position_embeddings": 4096, "bos_token_id": 1, "eos_token_id": 2}
GROUPED = {"head_dim": 64, "num_key_value_heads": 2}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 128}
LATENT = {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "q_lora_rank": 128, "kv_lora_rank": 128}
ROUTING = {"n_routed_experts": 4, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1, "num_key_value_heads": 4}
FAMILIES = {
    "llama": GROUPED,
    "gemma2": GROUPED | {"attn_logit_softcapping": 30.0},
    "gpt_oss": GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_5_text": GROUPED | {"layer_types": ["full_attention"] * 2},
    "deepseek_v3": LATENT | EXPERTS | ROUTING,
    "bert": {},
}
CALLS = [(1, 1), (1, 23), (1, 57), (3, 40), (20, 1), (1, 300), (2, 700)]  # requests, and the tokens of each


def tiny(family):
    register()
    config = AutoConfig.for_model(family, **SIZES, **FAMILIES[family])
    model = AutoModel.from_config(config, dtype=torch.bfloat16, attn_implementation="dqgemm")
    return dqgemm.quantize_model(model).eval()


@torch.no_grad()
def call_at_many_sizes(model):
    """Prompts with and without gaps, each followed by a decode step."""
    for requests, tokens in CALLS:
        ids = torch.ones(requests, tokens, dtype=torch.long, device=model.device)
        if tokens == 40:
            model(ids, attention_mask=ids * (torch.arange(tokens, device=model.device) % 7 > 0))
        if cache := getattr(model(ids), "past_key_values", None):
            model(ids[:, :1], past_key_values=cache)


def decode_at_many_sizes(decoder):
    for requests, tokens in CALLS:
        ids = torch.ones(requests, tokens, dtype=torch.long, device=decoder.device)
        decoder.prefill(ids)
        decoder.step(ids[:, 0])
