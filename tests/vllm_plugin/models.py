"""Tiny checkpoints that two ranks can share, and the comparison of vLLM's logits with transformers'."""

import torch

import dqgemm
from dqgemm.cli import main
from tests.checkpoints.writers import IDS, quantized_checkpoint

# Half of 208 columns ends inside a group, and the one KV head is replicated.
SIZES = {"hidden_size": 128, "num_attention_heads": 4, "intermediate_size": 208}
EXPERTS = {"kind": "qwen3_moe", "num_experts": 4, "moe_intermediate_size": 192}
QKV, DOWN = "model.layers.0.self_attn.qkv_proj", "model.layers.0.mlp.down_proj"
# Relative L2 distance of a 16-bit run from a float32 one. A misplaced scale or column costs far more than either.
ROUNDING = {"float16": 0.004, "bfloat16": 0.03}


def checkpoint(folder, *args, **options):
    """Write a checkpoint, and return the same model in float32."""
    return quantized_checkpoint(folder, *args, **(SIZES | options))


@torch.no_grad()
def assert_close(logits, twin, dtype="float16", input_ids=IDS):
    exact = torch.cat([twin(ids[None]).logits[0] for ids in input_ids]).float()
    assert logits.shape == exact.shape
    assert (logits - exact).norm() / exact.norm() < ROUNDING[dtype]


def assert_serves(ranks, folder, twin, dtype="float16", **options):
    ranks.call("load", folder, dtype=dtype, **options)
    assert_close(ranks.call("logits", IDS)[0], twin, dtype)


def prepacked(folder, name="packed"):
    assert main(["--traceback", "prepack", str(folder), str(folder.with_name(name))]) == 0
    return folder.with_name(name)


def weights(ranks, name):
    """Each rank's share of a layer, as float32."""

    def values(piece):
        return piece.float() if isinstance(piece, torch.Tensor) else dqgemm.dequantize(piece)

    return [torch.cat([*map(values, pieces)]) for pieces in ranks.call("pieces", name)]
