"""Tiny models of many families, each with a batch of keyword arguments for it."""

import pytest
import torch
import transformers
from torch import nn

from tests.checkpoints.writers import SIZES
from tests.integrations import mixtures

TEXT = SIZES | {"intermediate_size": 96, "num_key_value_heads": 1, "head_dim": 32}
EXPERTS = {"moe_intermediate_size": 32, "num_experts_per_tok": 2}
VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
VISION |= {"image_size": 16, "patch_size": 4}
IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1, "vocab_size": 48}
WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 2), ("ffn_dim", 96))
}
WHISPER |= {"d_model": 64, "num_mel_bins": 8, "max_source_positions": 16, "max_target_positions": 16}
QWEN = {"layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2, "linear_num_value_heads": 2}
QWEN |= {"linear_key_head_dim": 16, "linear_value_head_dim": 16, "shared_expert_intermediate_size": 32}
DEEPSEEK = {"first_k_dense_replace": 1, "n_routed_experts": 4, "n_group": 1, "topk_group": 1, "num_key_value_heads": 2}
DEEPSEEK |= {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 32, "qk_nope_head_dim": 16, "v_head_dim": 16}
GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "num_kv_shared_layers": 2}
GEMMA4 |= {"vocab_size_per_layer_input": 48, "hidden_size_per_layer_input": 16, "global_head_dim": 32}
FAMILIES = {
    "qwen3.5": ("Qwen3_5MoeForCausalLM", TEXT | EXPERTS | QWEN | {"num_experts": 4}),
    "deepseek-v3": ("DeepseekV3ForCausalLM", TEXT | EXPERTS | DEEPSEEK),
    "gemma-4": ("Gemma4ForCausalLM", TEXT | GEMMA4),
    "gemma-3-vision": (
        "Gemma3ForConditionalGeneration",
        {"text_config": TEXT, "vision_config": VISION | {"vision_use_head": False}}
        | {"mm_tokens_per_image": 4, "image_token_index": 47},
    ),
    "vit": ("ViTForImageClassification", VISION),
    "whisper": ("WhisperForConditionalGeneration", IDS | WHISPER | {"begin_suppress_tokens": None}),
    "t5": (
        "T5ForConditionalGeneration",
        IDS | {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 2, "num_heads": 2},
    ),
}


class Sharing(nn.Module):
    """Each block starts with a layer that is also a block of its own."""

    def __init__(self):
        super().__init__()
        self.shared = nn.ModuleList([nn.Linear(32, 32)])
        self.blocks = nn.Sequential(*(nn.Sequential(self.shared[0], nn.Linear(32, 32)) for _ in range(2)))

    def forward(self, x):
        return self.blocks(x)


def tiny_family(family, samples=8, **changes):
    ids, images = torch.randint(3, 47, (samples, 16)), torch.randn(samples, 3, 16, 16)
    if family in mixtures.FAMILIES | mixtures.OTHERS:
        return mixtures.tiny_mixture(family), {"input_ids": ids}
    name, settings = FAMILIES[family]
    if not hasattr(transformers, name):
        pytest.skip(f"this transformers has no {name}")
    model_class = getattr(transformers, name)
    model = model_class(model_class.config_class(**settings | changes)).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    batches = {
        "vit": {"pixel_values": images},
        "whisper": {"input_features": torch.randn(samples, 8, 32), "decoder_input_ids": ids},
        "t5": {"input_ids": ids, "labels": ids.flip(0)},
        "gemma-3-vision": {"input_ids": ids.index_fill(1, torch.arange(1, 5), 47), "pixel_values": images},
    }
    return model, batches.get(family, {"input_ids": ids})
