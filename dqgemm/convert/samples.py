"""What a model is calibrated on: token ids, batches of keyword arguments, or text that the model writes itself."""

import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from inspect import signature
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
        _check_ids(
            torch.tensor(calibration.opening + calibration.before_answer + calibration.after_answer),
            token_embedding(model),
        )
        samples = own_conversations(_writer(model), token_embedding(model), context, columns, calibration, progress)
    elif isinstance(calibration, str) and calibration == "self":
        samples = own_text(_writer(model), token_embedding(model), context, columns, progress)
    else:
        samples = checked_samples(calibration)
    texts = [piece for sample in samples if isinstance(sample, Tensor) for piece in sample.split(context)]
    batches: list[Any] = [sample for sample in samples if isinstance(sample, Mapping)]
    if texts:
        if (needed := _main_input(model)) != "input_ids":
            raise TypeError(f"{type(model).__name__} takes {needed}: calibrate it on batches from its processor")
        _check_ids(torch.cat(texts), token_embedding(model))
    for length, equals in groupby(sorted(texts, key=len), key=len):
        batches += torch.stack(list(equals)).split(max(1, BATCH_TOKENS // length))
    return batches


@contextmanager
def checking_ids(model: nn.Module) -> Iterator[None]:
    """Check each embedding's ids as it is called.

    Only the model knows which table a batch's ids are for: a decoder may have its own, and image tokens may have none.
    """

    def check(owner: str, table: nn.Embedding, args: tuple[Any, ...]) -> None:
        if args and isinstance(args[0], Tensor) and args[0].numel():
            _check_ids(args[0], table, owner)

    vocabularies = set(map(_input_embeddings, model.modules()))
    with ExitStack() as hooks:
        for name, table in model.named_modules():
            # Other subclasses, such as BART's positions, take something else than their own row numbers.
            if isinstance(table, nn.Embedding) and (table in vocabularies or type(table) is nn.Embedding):
                hooks.enter_context(table.register_forward_pre_hook(partial(check, name)))
        yield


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


def _check_ids(ids: Tensor, table: nn.Embedding, owner: str = "the model") -> None:
    """On a GPU, an id out of range would end the process's use of CUDA."""
    (low, high), size = map(int, ids.aminmax()), table.num_embeddings
    if low < 0 or high >= size:
        raise ValueError(f"calibration has ids from {low} to {high}, but {owner}'s vocabulary has {size}")


def _main_input(model: nn.Module) -> str:
    takes_ids = next(iter(signature(model.forward).parameters), None) == "input_ids"
    return "input_ids" if takes_ids else getattr(model, "main_input_name", "input_ids")


def _writer(model: nn.Module) -> nn.Module:
    if not hasattr(model, "generate") or _main_input(model) != "input_ids":
        raise TypeError(
            f"calibration='self' needs a model that generates text from text, unlike {type(model).__name__}"
        )
    return model


def _input_embeddings(model: Any) -> nn.Module | None:
    with suppress(AttributeError, NotImplementedError):
        return model.get_input_embeddings()
    return None


def token_embedding(model: nn.Module) -> nn.Embedding:
    for module in (_input_embeddings(model) or model).modules():
        if isinstance(module, nn.Embedding):
            return module
    raise TypeError(f"calibration has token ids, but {type(model).__name__} has no nn.Embedding")
