"""dqgemm.from_pretrained: any supported checkpoint as a transformers model on our layers."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

import torch

from dqgemm.convert import quantize_model
from dqgemm.convert.samples import Calibration
from dqgemm.convert.selection import LayerBits
from dqgemm.integrations.calibration import read_calibration
from dqgemm.integrations.quantizer import DqgemmConfig, requested_config
from dqgemm.integrations.transformers.source import Source
from dqgemm.quant.layout import SCALE_DTYPES

MOST_FLOAT_SHARE = 0.4
_HUB_OPTIONS = ("token", "cache_dir", "local_files_only", "force_download")
_REFUSED = ("subfolder", "variant", "gguf_file", "state_dict", "config", "quantization_config", "output_loading_info")


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    bits: int | None = None,
    group_size: int | None = None,
    symmetric: bool | None = None,
    weight_type: str | None = None,
    input_bits: int | None = None,
    skip: str | Iterable[str] | None = None,
    layer_bits: LayerBits | None = None,
    embedding_bits: int | None = None,
    calibration: Any = None,
    device: torch.device | str | int | None = None,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    **options: Any,
) -> Any:
    """Load a float, quantized or prepacked model from a folder or the Hugging Face Hub.

    Args:
        bits, group_size, symmetric, weight_type: for a float checkpoint; 4, 128, False and "int" by default. A
            quantized one keeps its own codes and scales, and must agree with the options that are given.
        input_bits: 8 allows a GPU to round the activations to 8 bits, where that is faster. By default 8 if the
            checkpoint declares quantized activations, and otherwise 16.
        skip, layer_bits: for a float checkpoint: patterns, as in `quantize_model`.
        embedding_bits: 8 or 4, to quantize the token embeddings and the output layer of any checkpoint that has them
            in float.
        calibration: for a float checkpoint: a text or JSON Lines file's path, strings, conversations, token ids,
            batches of keyword arguments or "self". The float model is then held in memory until it is quantized: on
            `device` if there is room, and otherwise on the CPU, with one block at a time on `device`.
        device: the CPU by default.
        dtype: of the activations and the unquantized weights. By default the checkpoint's, or bfloat16 for a float32
            checkpoint on a GPU.
        allow_pickle: read pytorch_model.bin, with `weights_only=True`, if there are no safetensors files.
        options: go to transformers' `from_pretrained`, such as `attn_implementation`, `device_map` or a setting of
            the model's config.
    """
    choices = skip, layer_bits, embedding_bits
    config = requested_config(bits, group_size, symmetric, weight_type, *choices, input_bits=input_bits)
    if device is not None and "device_map" in options:
        raise ValueError("pass device or device_map, not both")
    if unsupported := [key for key in options if key in _REFUSED]:
        raise TypeError(f"dqgemm.from_pretrained does not take {unsupported[0]}")
    older_spelling = options.pop("torch_dtype", None)
    dtype = older_spelling if dtype is None else dtype
    hub_options = {key: options.pop(key) for key in _HUB_OPTIONS if key in options}
    source = Source(name_or_folder, trust_remote_code, allow_pickle, revision=revision, **hub_options)
    source.override(options)
    return load_model(source, config, calibration, device, dtype, **options)


def load_model(source: Source, config: DqgemmConfig, calibration: Any, device: Any, dtype: Any, **options: Any) -> Any:
    source.skeleton()  # so that a config that describes no model is named as the cause
    if source.folder.names("adapter_config.json"):
        warnings.warn(
            f"{source.folder.name} also holds an adapter, which is not applied: pass the folder to model.load_adapter",
            stacklevel=3,
        )
    if calibration is not None:
        model = calibrated(source, config, calibration, device, dtype, **options)
        return model if device is None else model.to(device)
    return _load(source, config, device, dtype, **options)


def _load(source: Source, config: DqgemmConfig, device: Any, dtype: Any, **options: Any) -> Any:
    device = None if device is None else torch.device(device)
    config.request = source.checkpoint, device  # not a device_map, which would need accelerate
    model = source.model_class.from_pretrained(
        None,
        config=source.config,
        state_dict=source.checkpoint.tensors,
        quantization_config=config,
        dtype=_activation_dtype(dtype, source.dtype, options.get("device_map", device)),
        # Hub kernels are remote code too.
        **{"generation_config": source.generation_config(), "use_kernels": False, **options},
    )
    model.name_or_path = model.config.name_or_path = source.folder.name
    return model if device is None else model.to(device)  # for the buffers that no checkpoint holds


def calibrated(source: Source, config: DqgemmConfig, calibration: Any, device: Any, dtype: Any, **options: Any) -> Any:
    """The model is left on the CPU if it is too large to be calibrated whole on `device`."""
    samples = _samples(source, calibration)
    dtype = _activation_dtype(dtype, source.dtype, options.get("device_map", device))
    is_whole = device is None or _has_room(torch.device(device), source, dtype)
    model = _load(source, DqgemmConfig(skip="*"), device if is_whole else None, dtype, **options)
    if any(hasattr(module, "_hf_hook") for module in model.modules()):  # quantize_model would leave them all in float
        raise ValueError("calibration needs the float model on one device: pass device instead of this device_map")
    names = "symmetric", "weight_type", "skip", "layer_bits", "embedding_bits"
    choices = {name: getattr(config, name) for name in names}
    choices |= {"input_bits": config.input_bits or 16, "calibration": samples, "device": None if is_whole else device}
    quantize_model(model, config.bits, config.group_size, **choices, progress=True)
    model.config.quantization_config = model.hf_quantizer.quantization_config = config
    return model


def _has_room(device: torch.device, source: Source, dtype: torch.dtype) -> bool:
    """Whether the float model leaves most of a GPU's free memory to the hidden states and the Hessians."""
    size = sum(tensor.numel() for tensor in source.checkpoint.tensors.values()) * dtype.itemsize
    return device.type != "cuda" or size < torch.cuda.mem_get_info(device)[0] * MOST_FLOAT_SHARE


def _samples(source: Source, calibration: Any) -> Calibration:
    if source.checkpoint.is_quantized:
        raise ValueError(f"{source.folder.name} is already quantized: calibration needs a float checkpoint")
    if isinstance(calibration, str) and calibration == "self" and not source.folder.names("tokenizer_config.json"):
        return "self"  # plain text needs no tokenizer
    return read_calibration(calibration, source.tokenizer)


def _activation_dtype(requested: Any, stored: torch.dtype, device_map: Any) -> torch.dtype:
    places = device_map.values() if isinstance(device_map, dict) else ["cpu" if device_map is None else device_map]
    on_gpu = torch.cuda.is_available() and any(str(place) not in ("cpu", "disk") for place in places)
    if requested is None or requested == "auto":
        return torch.bfloat16 if on_gpu and stored == torch.float32 else stored
    dtype = getattr(torch, requested, None) if isinstance(requested, str) else requested
    if dtype not in SCALE_DTYPES or (on_gpu and dtype == torch.float32):
        raise ValueError(f"dtype must be float16 or bfloat16, or float32 on the CPU, not {requested}")
    return dtype
