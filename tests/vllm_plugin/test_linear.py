from functools import partial

import pytest
import torch

import dqgemm
from tests.checkpoints import writers
from tests.checkpoints.writers import AWQ, GPTQ, IDS, awq, compressed, compressed_config, gptq
from tests.vllm_plugin.models import DOWN, QKV, SIZES, assert_close, assert_serves, checkpoint, prepacked, weights

FORMATS = {
    "gptq-v1": (gptq, GPTQ, {}),
    "gptq-v2-int8": (partial(gptq, version=2), GPTQ | {"bits": 8, "format": "gptq_v2"}, {"bits": 8}),
    "gptq-act-order": (gptq, GPTQ | {"desc_act": True}, {"shuffled": True}),
    "gptq-per-channel": (gptq, GPTQ | {"group_size": -1, "sym": True}, {"group_size": -1, "symmetric": True}),
    "awq": (awq, AWQ, {}),
    "ct-act-order": (compressed, compressed_config({"actorder": "group"}), {"shuffled": True}),
    "ct-per-channel": (compressed, compressed_config({"strategy": "channel"}), {"group_size": -1}),
}


def formatted(folder, format, **options):
    write, config, scheme = FORMATS[format]
    return checkpoint(folder, write, config, scheme=lambda name: scheme, **options)


@pytest.mark.parametrize("format", FORMATS)
def test_formats(format, ranks, tmp_path):
    twin = formatted(tmp_path / "model", format)
    assert_serves(ranks, tmp_path / "model", twin)
    assert torch.equal(torch.cat(weights(ranks, DOWN), dim=1), twin.get_submodule(DOWN).weight)
    assert all(len(layers) == 8 for layers in ranks.call("layers"))


# The first two run on vLLM's Transformers backend, and the others on its own model classes and loading code.
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {"num_key_value_heads": 2}),  # biases and a tied head
        ("phi3", {"num_key_value_heads": 2, "eos_token_id": 2}),  # stored merged
        ("qwen3", {"num_key_value_heads": 1, "head_dim": 32}),
        ("falcon", {"multi_query": False}),  # stored with the heads' q, k and v interleaved
    ],
)
def test_architectures(kind, options, ranks, tmp_path, monkeypatch):
    monkeypatch.setitem(writers.MODELS, kind, options)
    twin = formatted(tmp_path / "model", "gptq-act-order", kind=kind)
    assert_serves(ranks, tmp_path / "model", twin)


def test_bfloat16_activations_leave_float16_scales_alone(ranks, tmp_path):
    twin = checkpoint(tmp_path / "model")
    assert_serves(ranks, tmp_path / "model", twin, "bfloat16")
    attention = twin.model.layers[0].self_attn
    for queries, shard in zip(attention.q_proj.weight.chunk(ranks.count), weights(ranks, QKV), strict=True):
        assert torch.equal(shard, torch.cat([queries, attention.k_proj.weight, attention.v_proj.weight]))


@pytest.mark.parametrize(("width", "needs_gather"), [(192, False), (104, True), (64, False)])
def test_a_shard_may_split_a_group(width, needs_gather, two_ranks, tmp_path):
    config, scheme = GPTQ | {"group_size": 128}, lambda name: {"group_size": 128}
    twin = checkpoint(tmp_path / "model", gptq, config, scheme=scheme, intermediate_size=2 * width)
    assert_serves(two_ranks, tmp_path / "model", twin)
    assert torch.equal(torch.cat(weights(two_ranks, DOWN), dim=1), twin.get_submodule(DOWN).weight)
    assert [piece.g_idx is not None for (piece,) in two_ranks.call("pieces", DOWN)] == [False, needs_gather]


def test_merged_matrices_with_one_column_order_become_one_gemm(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(torch, "randperm", lambda count: torch.arange(count).flip(0))
    twin = formatted(tmp_path / "model", "gptq-act-order")
    assert_serves(ranks, tmp_path / "model", twin)
    assert all(piece.g_idx is not None for (piece,) in ranks.call("pieces", QKV))


def test_dynamic_rules_change_widths_and_skip_layers(ranks, tmp_path):
    config = GPTQ | {"dynamic": {r"+:.*k_proj": {"bits": 8}, r"-:.*1\.mlp": {}}}

    def scheme(name):
        return None if "1.mlp" in name else {"bits": 8 if "k_proj" in name else 4}

    twin = checkpoint(tmp_path / "model", gptq, config, "qwen2", scheme)
    assert_serves(ranks, tmp_path / "model", twin)
    assert [piece.format.bits for piece in ranks.call("pieces", QKV)[0]] == [4, 8, 4]
    assert len(ranks.call("layers")[0]) == 6


def test_only_some_layers_have_zero_points_and_files_split_each_layer(ranks, tmp_path):
    config = compressed_config({"symmetric": True}, {"symmetric": False})
    twin = checkpoint(tmp_path / "model", compressed, config, scheme=lambda name: {"symmetric": "k_proj" not in name})
    writers.split_into_shards(tmp_path / "model")
    assert_serves(ranks, tmp_path / "model", twin)


@pytest.mark.parametrize("tied", [False, True])
def test_quantized_head(tied, ranks, tmp_path):
    """vLLM pads its 48 rows to 64."""
    twin = checkpoint(tmp_path / "model", gptq, GPTQ | {"lm_head": True}, also=["lm_head"])
    writers.edit_config(tmp_path / "model", tie_word_embeddings=tied)
    assert_serves(ranks, tmp_path / "model", twin)
    assert torch.equal(torch.cat(weights(ranks, "lm_head")), torch.cat([twin.lm_head.weight, torch.zeros(16, 128)]))


def test_settings_in_a_side_file(one_rank, tmp_path):
    twin = checkpoint(tmp_path / "model", partial(gptq, version=2), None)
    writers.write_json(tmp_path / "model/quantize_config.json", {"bits": 4, "group_size": 32, "format": "gptq_v2"})
    assert_serves(one_rank, tmp_path / "model", twin)


def test_a_float_checkpoint_is_quantized_as_from_pretrained_does(ranks, tmp_path):
    folder = writers.float_checkpoint(tmp_path, dtype=torch.float16, **SIZES)
    twin = dqgemm.from_pretrained(folder, dtype=torch.float32)
    assert_serves(ranks, folder, twin)
    assert torch.equal(torch.cat(weights(ranks, DOWN), dim=1), twin.get_submodule(DOWN).dequantize())
    assert len(ranks.call("layers")[0]) == 8


@pytest.mark.parametrize("format", ["awq", "gptq-act-order"])
def test_a_prepacked_folder_needs_no_flag(format, ranks, tmp_path):
    twin = formatted(tmp_path / "model", format)
    assert_serves(ranks, prepacked(tmp_path / "model"), twin, flags=())


@pytest.mark.parametrize(("kind", "count"), [("qwen2", 1), ("qwen3", 2)])
def test_vllm_compiles_it_as_one_graph_for_any_length(kind, count, started, tmp_path, monkeypatch):
    ranks = started(count)
    monkeypatch.setitem(writers.MODELS, kind, {"num_key_value_heads": 1, "head_dim": 32})
    twin = formatted(tmp_path / "model", "gptq-act-order", kind=kind, num_hidden_layers=1)
    before = ranks.call("graphs_compiled")
    ranks.call("load", tmp_path / "model", dtype="float16", compiled=True)
    input_ids = [IDS[0], IDS[1, :3], IDS[1, :1]]
    assert_close(ranks.call("logits", input_ids)[0], twin, input_ids=input_ids)
    assert ranks.call("graphs_compiled") == [graphs + 1 for graphs in before]


def test_a_layer_holds_its_packed_share_and_nothing_else(ranks, tmp_path):
    checkpoint(tmp_path / "model", intermediate_size=256)
    ranks.call("load", tmp_path / "model", dtype="float16")
    for layers in ranks.call("layers"):
        held = {name: tensor.nbytes for name, tensor in layers[DOWN].items() if tensor.numel()}
        assert held.keys() == {f"dqgemm.0.{name}" for name in ("header", "words", "records", "exponent")}
        assert held["dqgemm.0.words"] == 128 * 256 // 2 // ranks.count
