"""Tiny models, and writers of each format that follow its description and share no code with the readers."""

import json
from typing import NamedTuple

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from transformers.pytorch_utils import Conv1D

import dqgemm

IDS = torch.tensor([[3, 9, 27, 17, 5, 11], [8, 1, 40, 2, 33, 21]])
SIZES = {"vocab_size": 48, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2, "pad_token_id": 0}
GATED = {"intermediate_size": 104, "num_key_value_heads": 1}  # 104 fills neither a group nor a panel
MODELS = {
    "llama": GATED,
    "qwen2": GATED | {"tie_word_embeddings": True},  # it has biases too
    "mixtral": GATED | {"num_local_experts": 3},
    "qwen3_moe": GATED | {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 40},
    "gpt2": {"bos_token_id": 1, "eos_token_id": 2, "n_positions": 64},
    "gpt_neox": {"intermediate_size": 96},
    "falcon": {},
}


def tiny_model(kind="llama", **options):
    config = transformers.AutoConfig.for_model(kind, **(SIZES | MODELS[kind] | options))
    config.architectures = [transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].__name__]
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) / 20
    return model


def float_checkpoint(folder, kind="llama", dtype=torch.float32, **options):
    tiny_model(kind, **options).to(dtype).save_pretrained(folder)
    return folder


class Integers(NamedTuple):
    codes: torch.Tensor
    zeros: torch.Tensor
    scales: torch.Tensor
    g_idx: torch.Tensor
    bits: int

    def weight(self):
        return (self.codes - self.zeros[:, self.g_idx]) * self.scales[:, self.g_idx].float()


def integers(shape, bits=4, group_size=32, symmetric=False, shuffled=False, dtype=torch.float16):
    """Zero points reach both ends of their range, and scales have both signs."""
    rows, columns = shape
    g_idx = torch.arange(columns) // (columns if group_size == -1 else group_size)
    table = (rows, int(g_idx[-1]) + 1)
    zeros = torch.full(table, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, table)
    if not symmetric:
        zeros[::5], zeros[1::7] = 0, 2**bits - 1
    scales = (torch.randn(table) / 2 ** (bits + 2)).to(dtype)
    g_idx = g_idx[torch.randperm(columns)] if shuffled else g_idx
    return Integers(torch.randint(2**bits, shape), zeros, scales, g_idx, bits)


def words(fields, bits, width=32, less=0):
    """Pack each row, lowest bits first. `less` is subtracted from every field, with borrows within a word."""
    count = width // bits
    padded = np.pad(fields.numpy(), ((0, 0), (0, -fields.shape[1] % count))).reshape(len(fields), -1, count)
    sums = ((padded - less) << (bits * np.arange(count))).sum(-1)
    return torch.from_numpy(sums.astype(f"int{width}"))


def gptq(w, version=1, width=32):
    return {
        "qweight": words(w.codes, w.bits, width).T,
        "qzeros": words(w.zeros.T, w.bits, width, less=int(version == 1)),
        "scales": w.scales.T,
        "g_idx": w.g_idx.int(),
    }


def awq(w):
    order = (torch.arange(0, len(w.codes), 8)[:, None] + torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])).flatten()
    return {"qweight": words(w.codes[order].T, 4), "qzeros": words(w.zeros[order].T, 4), "scales": w.scales.T}


def compressed(w):
    parts = {"weight_packed": words(w.codes, w.bits), "weight_scale": w.scales}
    parts["weight_shape"] = torch.tensor(w.codes.shape)
    if (w.zeros != 2 ** (w.bits - 1)).any():
        parts["weight_zero_point"] = words(w.zeros.T, w.bits).T
    if (w.g_idx.diff() < 0).any():
        parts["weight_g_idx"] = w.g_idx.int()
    return parts


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}


def compressed_config(*groups):
    base = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32, "symmetric": False}
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": base | group} for i, group in enumerate(groups or [{}])}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def quantized_checkpoint(
    folder, write=gptq, config=GPTQ, kind="llama", scheme=lambda name: {}, also=(), make=integers, **options
):
    """Quantize each linear layer and expert of the blocks, and those in `also`, unless its `scheme` is None.

    Returns the same model in float32, as transformers itself loads it.
    """
    model = tiny_model(kind, **options)
    twin = folder.with_name(folder.name + "-twin")
    model.save_pretrained(twin)
    floats, stored, modules = load_file(twin / "model.safetensors"), {}, dict(model.named_modules())
    for key, tensor in floats.items():
        name = key.removesuffix(".weight")
        layer = modules.get(name)
        is_wanted = isinstance(layer, nn.Linear | Conv1D) and layer is not model.get_output_embeddings()
        if not (is_wanted or ".experts." in name or name in also) or scheme(name) is None:
            stored[key] = tensor
            continue
        matrix = tensor.T if isinstance(layer, Conv1D) else tensor
        w = make(matrix.shape, **scheme(name))
        matrix.copy_(w.weight())
        stored.update({f"{name}.{part}": value for part, value in write(w).items()})
    save_tensors(twin / "model.safetensors", floats)
    folder.mkdir()
    save_tensors(folder / "model.safetensors", stored)
    write_json(folder / "config.json", read_json(twin / "config.json") | {"quantization_config": config})
    return type(model).from_pretrained(twin)


def save_tensors(path, tensors):
    copies = {key: tensor.clone(memory_format=torch.contiguous_format) for key, tensor in tensors.items()}
    path.unlink(missing_ok=True)
    save_file(copies, path, metadata={"format": "pt"})


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_tensors(folder / "model.safetensors", tensors)


def split_into_shards(folder):
    """Round robin, so that every layer is split between files."""
    tensors = load_file(folder / "model.safetensors")
    places = {key: f"part-{index % 3}.safetensors" for index, key in enumerate(sorted(tensors))}
    for file in set(places.values()):
        save_tensors(folder / file, {key: tensors[key] for key in places if places[key] == file})
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": places})
    (folder / "model.safetensors").unlink()


def read_json(path):
    return json.loads(path.read_text())


def write_json(path, content):
    path.write_text(json.dumps(content, indent=1))


def edit_config(folder, **changes):
    write_json(folder / "config.json", read_json(folder / "config.json") | changes)


def float_state(model):
    """The state dict that the model would have without quantized layers."""
    state = dict(model.named_parameters(remove_duplicate=False))
    for name, layer in model.named_modules():
        if isinstance(layer, dqgemm.QuantLinear | dqgemm.QuantEmbedding):
            state[f"{name}.weight"] = layer.dequantize()
        elif isinstance(layer, dqgemm.QuantExperts):
            state[f"{name}.gate_up_proj"], state[f"{name}.down_proj"] = layer.dequantize()
    return state


def quantized_layers(model):
    kinds = dqgemm.QuantLinear | dqgemm.QuantExperts
    return {name: layer for name, layer in model.named_modules() if isinstance(layer, kinds)}


@torch.no_grad()
def assert_same_logits(model, twin, tolerance=1e-4):
    logits = model(IDS.to(model.device)).logits.float().cpu()
    torch.testing.assert_close(logits, twin(IDS).logits.float(), rtol=tolerance, atol=tolerance)


def assert_same_model(model, twin):
    ours, theirs = float_state(model), float_state(twin)
    assert ours.keys() == theirs.keys()
    for key, expected in theirs.items():
        is_transposed = isinstance(twin.get_submodule(key.rpartition(".")[0]), Conv1D) and expected.dim() == 2
        assert torch.equal(ours[key], expected.T if is_transposed else expected), key
    assert_same_logits(model, twin)
