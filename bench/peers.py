"""Other people's GEMMs. Each function makes a layer with its own copy of the weight, or raises if it cannot."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.weights import Weight, pack_words
from dqgemm.quant.formats import Mxfp4

Linear = Callable[[Tensor], Tensor]

VLLM_LIBRARY = "_C_stable_libtorch.abi3.so"
VLLM_TYPE_ID = {4: 1125899907892224, 8: 1125899923621888}  # its ScalarTypes uint4b8 and uint8b128


def find_vllm_library(name: str = VLLM_LIBRARY) -> Path:
    """Without importing vLLM, which is slow and needs far more than these kernels do."""
    spec = find_spec("vllm")
    for folder in (spec and spec.submodule_search_locations) or ():
        if (library := Path(folder, name)).is_file():
            return library
    raise ModuleNotFoundError(f"no vllm/{name} on the import path: pip install vllm")


@cache
def load_vllm(name: str = VLLM_LIBRARY) -> None:
    torch.ops.load_library(str(find_vllm_library(name)))


def cublas(w: Weight) -> Linear:
    dense = w.dense.clone()
    return lambda x: F.linear(x, dense)


def tinygemm(w: Weight) -> Linear:
    if w.bits != 4 or w.dtype != torch.bfloat16:
        raise NotImplementedError("int4 with bfloat16 only")
    _, scales = w.gptq
    packed = torch._convert_weight_to_int4pack(w.codes[:, ::2] << 4 | w.codes[:, 1::2], 8)
    scales_and_offsets = torch.stack([scales, torch.zeros_like(scales)], -1)
    return lambda x: torch._weight_int4pack_mm(x, packed, w.group_width, scales_and_offsets)


def marlin_layout(w: Weight) -> tuple[Tensor, Tensor]:
    """Marlin's words and scales. vLLM's own repacking kernel ships as PTX, which older drivers refuse."""
    _, scales = w.gptq
    tiles = w.codes.T.reshape(w.k // 16, 2, 4, 2, w.n // 64, 4, 2, 8)
    in_word = (3, 6, 1) if w.bits == 4 else (6, 3, 1)
    words = pack_words(tiles.permute(0, 4, 7, 2, 5, *in_word).reshape(w.k // 16, -1), w.bits)
    split = (8, 8) if w.group_width < w.k else (4, 4, 2)
    return words, scales.view(-1, *split).transpose(1, 2).reshape(-1, w.n)


def marlin(w: Weight) -> Linear:
    load_vllm()
    words, scales = marlin_layout(w)
    locks = torch.zeros(1024, dtype=torch.int32, device=w.device)
    return lambda x: torch.ops._C.marlin_gemm(
        x, None, words, None, scales, None, None, locks, VLLM_TYPE_ID[w.bits], len(x), w.n, w.k, False, True, False
    )


def machete(w: Weight) -> Linear:
    load_vllm()
    words, scales = w.gptq
    kind, scales = VLLM_TYPE_ID[w.bits], scales.clone()
    packed = torch.ops._C.machete_prepack_B(words.T.contiguous().T, w.dtype, kind, w.dtype)
    return lambda x: torch.ops._C.machete_mm(x, packed, kind, None, scales, None, w.group_width, None, None, None)


def humming(w: Weight, input_config: dict[str, object] | None = None) -> Linear:
    from humming.layer import HummingLayer

    config, tensors = humming_form(w)
    layer = HummingLayer(
        shape_n=w.n, shape_k=w.k, weight_config=config, input_config=input_config, torch_dtype=w.dtype
    ).cuda()
    if tensors:
        layer.load_from_tensors(tensors)
    else:
        layer.load_from_unquantized(w.dense)
    layer.transform()
    return layer


def humming_form(w: Weight) -> tuple[dict[str, object], dict[str, Tensor]]:
    """Humming's config for the weight, and its tensors. There are none if Humming has to quantize it again."""
    words = pack_words(w.codes, w.bits)
    if w.weight_type == "mxfp4":
        return {"quant_method": "mxfp4"}, {
            "weight": words.view(torch.uint8),
            "weight_scale": Mxfp4.scale_bytes(w.scales),
        }
    if w.plain.global_scales is not None:
        scales = {"weight_scale": w.scales.to(torch.float8_e4m3fn), "weight_scale_2": w.plain.global_scales[:1].float()}
        return {"quant_method": "modelopt", "quant_algo": "nvfp4"}, {"weight": words.view(torch.uint8), **scales}
    if w.weight_type == "fp8":
        return {"dtype": "float8e4m3", "group_size": max(w.group_size, 0)}, {"weight": words, "weight_scale": w.scales}
    if w.group_width == w.k:
        return {"dtype": f"int{w.bits}"}, {}
    config = {"quant_method": "gptq", "bits": w.bits, "group_size": w.group_width, "sym": True}
    return config, dict(zip(("qweight", "scales"), w.gptq, strict=True))


PEERS = {peer.__name__: peer for peer in (cublas, tinygemm, marlin, machete, humming)}
