"""What a model is calibrated on: token ids, batches of keyword arguments, or text that the model writes itself."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dqgemm.convert.own_text import ChatFormat, own_conversations, own_text, text_config

Batch = Tensor | Mapping[str, Any]  # unpadded token ids [samples, length], or the model's keyword arguments
Calibration = Batch | Sequence[Batch] | ChatFormat | Literal["self"]

BATCH_TOKENS = 2048  # of one forward pass
EXPECTED = (
    "calibration must be 'self', token ids (a [samples, length] tensor, or a sequence of 1-D tensors) "
    "or batches of keyword arguments"
)
ADVICE = "dqgemm.integrations.calibration.calibration_tokens reads text and conversations"


def checked_samples(calibration: Any) -> Sequence[Batch]:
    """Token ids as 1-D int64 tensors on the CPU, and batches of keyword arguments as dicts."""
    if isinstance(calibration, str | bytes) or not isinstance(calibration, Iterable):
        raise TypeError(f"{EXPECTED}, not {calibration!r:.80}. {ADVICE}")
    if isinstance(calibration, Tensor) and calibration.dim() != 2:
        raise ValueError(f"{EXPECTED}, but it has shape {list(calibration.shape)}")
    items = enumerate([calibration] if isinstance(calibration, Mapping) else calibration)
    checked = (_keywords(*item) if isinstance(item[1], Mapping) else _token_ids(*item) for item in items)
    if not (samples := [sample for sample in checked if len(sample)]):
        raise ValueError("calibration has no tokens")
    return samples


def calibration_batches(model: nn.Module, calibration: Calibration, columns: int, progress: bool) -> list[Batch]:
    """Batches that `model` can run. `columns` is the input width of its widest layer."""
    context = getattr(text_config(model), "max_position_embeddings", None) or 0
    context = context if context > 1 else sys.maxsize
    samples: Sequence[Batch]
    if isinstance(calibration, ChatFormat):
        _check_ids(model, [torch.tensor(ids) for ids in calibration[:3]])
        samples = own_conversations(_writer(model), _embedding(model), context, columns, calibration, progress)
    elif isinstance(calibration, str) and calibration == "self":
        samples = own_text(_writer(model), _embedding(model), context, columns, progress)
    else:
        samples = checked_samples(calibration)
    texts = [piece for sample in samples if isinstance(sample, Tensor) for piece in sample.split(context)]
    batches: list[Any] = [sample for sample in samples if isinstance(sample, Mapping)]
    ids = [batch[key] for batch in batches for key in ("input_ids", "decoder_input_ids") if key in batch]
    if texts and (needed := getattr(model, "main_input_name", "input_ids")) != "input_ids":
        raise TypeError(f"{type(model).__name__} takes {needed}: calibrate it on batches from its processor")
    if texts or ids:
        _check_ids(model, texts + ids)
    for length, equals in groupby(sorted(texts, key=len), key=len):
        batches += torch.stack(list(equals)).split(max(1, BATCH_TOKENS // length))
    return batches


def _token_ids(index: int, item: Any) -> Tensor:
    sample = torch.tensor(item) if isinstance(item, list) and all(isinstance(i, int) for i in item) else item
    if not isinstance(sample, Tensor):
        raise TypeError(f"{EXPECTED}, but sample {index} is a {type(item).__name__}. {ADVICE}")
    if sample.dim() != 1:
        raise ValueError(f"{EXPECTED}, but sample {index} has shape {list(sample.shape)}")
    if len(sample) and (sample.is_floating_point() or sample.is_complex() or sample.dtype == torch.bool):
        raise TypeError(f"{EXPECTED}, but sample {index} is {sample.dtype}")
    return sample.to("cpu", torch.int64)


def _keywords(index: int, batch: Mapping[str, Any]) -> dict[str, Any]:
    if not any(isinstance(value, Tensor) for value in batch.values()):
        raise TypeError(f"calibration batch {index} has no tensors: make it with return_tensors='pt'. {ADVICE}")
    if "input_ids" in batch and not (isinstance(batch["input_ids"], Tensor) and batch["input_ids"].dim() > 1):
        raise ValueError(f"the input_ids of calibration batch {index} must be a [samples, length] tensor")
    return {key: value for key, value in batch.items() if value is not None}


def _check_ids(model: nn.Module, ids: list[Tensor]) -> None:
    """On a GPU, an id out of range would end the process's use of CUDA."""
    vocabulary = _embedding(model).num_embeddings
    low, high = map(int, torch.cat([each.flatten().cpu() for each in ids]).aminmax())
    if low < 0 or high >= vocabulary:
        raise ValueError(f"calibration has token ids from {low} to {high}, but the model's vocabulary has {vocabulary}")


def _writer(model: nn.Module) -> nn.Module:
    if not hasattr(model, "generate") or getattr(model, "main_input_name", "input_ids") != "input_ids":
        raise TypeError(
            f"calibration='self' needs a model that generates text from text, unlike {type(model).__name__}"
        )
    return model


def _embedding(model: Any) -> nn.Embedding:
    owner = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else model
    for module in owner.modules():
        if isinstance(module, nn.Embedding):
            return module
    raise TypeError(f"calibration has token ids, but {type(model).__name__} has no nn.Embedding")
