"""What the rest of vLLM needs of a model: a key for its compiled graph, weights to look at, and ready kernels."""

import shutil

import pytest
import torch

import dqgemm
from dqgemm.runtime import typical_device
from dqgemm.warmup import module_kernels
from tests.checkpoints import row_major_writers as r
from tests.checkpoints import writers as w
from tests.checkpoints.test_row_major import FORMATS
from tests.vllm_plugin.models import DOWN, EXPERTS, QKV, SIZES, assert_serves, checkpoint, prepacked, weights


def test_a_replaced_folder_does_not_get_the_old_one_s_compiled_graph(one_rank, tmp_path):
    keys, served = [], tmp_path / "served"
    for name, shuffled in (("plain", False), ("shuffled", True), ("plain-again", False)):
        config = w.GPTQ | {"desc_act": shuffled}
        scheme = {"shuffled": shuffled}
        twin = checkpoint(tmp_path / name, w.gptq, config, scheme=lambda _, s=scheme: s, num_hidden_layers=1)
        shutil.rmtree(served, ignore_errors=True)
        assert_serves(one_rank, prepacked(tmp_path / name, served.name), twin, compiled=True)
        keys += one_rank.call("cache_key")
    assert keys[0] == keys[2] != keys[1]


def test_input_bits_are_the_folder_s_or_the_user_s(one_rank, tmp_path):
    def load(*flags):
        options = {"flags": ("--quantization", "dqgemm", *flags), "dtype": "float16"}
        (kernels,) = one_rank.call("load_with_mock_gpu", tmp_path / "model", **options)
        is_warm = any("round_inputs" in kernel for kernel in kernels)
        return *one_rank.call("input_bits_of_calls", w.IDS)[0], is_warm, *one_rank.call("cache_key")

    model = dqgemm.quantize_model(w.tiny_model(**SIZES, **EXPERTS, num_hidden_layers=1), input_bits=8)
    model.save_pretrained(tmp_path / "model")
    *stored, stored_key = load()
    *chosen, chosen_key = load("--additional-config", '{"dqgemm_input_bits": 16}')
    assert (stored, chosen) == ([{8}, {8}, True], [{16}, {16}, False])
    assert stored_key != chosen_key
    with pytest.raises(ValueError, match=r"dqgemm_input_bits.*must be 8 or 16"):
        load("--additional-config", '{"dqgemm_input_bits": 4}')


def write_kind(kind, folder):
    if kind == "float":
        return w.float_checkpoint(folder, **SIZES)
    if kind in FORMATS:
        r.checkpoint(folder, FORMATS[kind][0], lambda _: FORMATS[kind][1], **SIZES)
        return folder
    config = w.GPTQ | {"dynamic": {r"+:.*k_proj": {"bits": 8}}}
    checkpoint(folder, w.gptq, config, scheme=lambda name: {"bits": 8 if "k_proj" in name else 4})
    return prepacked(folder)


@pytest.mark.parametrize("kind", ["float", "ct-channel", "ct-int8", "prepacked"])
def test_lora_and_latent_attention_find_the_weight(kind, one_rank, tmp_path):
    one_rank.call("load", write_kind(kind, tmp_path / "model"), dtype="float16")
    for name in (QKV, DOWN):  # the prepacked QKV has three pieces
        ((device, dtype, multiplied, read),), (exact,) = one_rank.call("helpers_view", name), weights(one_rank, name)
        assert (device, dtype) == (torch.device("cpu"), torch.float16)
        assert torch.equal(read, exact.half())
        torch.testing.assert_close(multiplied, exact.half())
    x = torch.randn(3, exact.shape[1]).half()
    ((wrapper, y),) = one_rank.call("with_lora", DOWN, x)
    assert wrapper == "RowParallelLinearWithLoRA"
    torch.testing.assert_close(y, (x.float() @ exact.T).half(), rtol=2e-3, atol=2e-3)


def test_loading_readies_every_kernel_that_the_layers_can_need(one_rank, tmp_path):
    checkpoint(tmp_path / "model", **EXPERTS)
    layers = w.quantized_layers(dqgemm.from_pretrained(tmp_path / "model")).values()
    needed = {each.entry for layer in layers for each in module_kernels(layer, torch.float16, typical_device("sm_90a"))}
    assert len(needed) > 10
    assert one_rank.call("load_with_mock_gpu", tmp_path / "model", dtype="float16") == [needed]
