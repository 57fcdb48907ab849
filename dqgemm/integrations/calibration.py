"""Turning text into the `calibration` argument of `quantize_model`."""

import os
from collections.abc import Iterable
from itertools import chain, islice
from typing import Any

import torch
from torch import Tensor

from dqgemm.convert.samples import Calibration, token_samples

CHARACTERS_PER_TOKEN = 32  # far more than any text averages; the rest of a long text is not read


def calibration_tokens(source: Any, tokenizer: Any, *, samples: int = 128, length: int = 512) -> Calibration:
    """Token ids from a UTF-8 text file's path or from strings. Token ids and "self" pass through.

    Text is cut into windows of `length` tokens, of which the first `samples` are kept.
    """
    if isinstance(source, str) and source == "self":
        return "self"
    if min(samples, length) < 1:
        raise ValueError(f"calibration needs samples >= 1 and length >= 1, not {samples} and {length}")
    most_characters = samples * length * CHARACTERS_PER_TOKEN
    if isinstance(source, str | os.PathLike):
        source = [read_text(source, most_characters)]
    if isinstance(source, Tensor | bytes) or not isinstance(source, Iterable):
        return token_samples(source)
    items = iter(source)  # a streamed data set may have no end, so only what is needed is taken from it
    first = list(islice(items, 1))
    if not first or not isinstance(first[0], str):
        return token_samples(chain(first, items))
    if tokenizer is None:
        raise ValueError("calibration text needs the model's tokenizer; without one, pass token ids or 'self'")
    texts = (_checked_text(text)[:most_characters] for text in chain(first, items))
    windows = (window for text in texts if text.strip() for window in _windows(text, tokenizer, length))
    return token_samples(islice(windows, samples))


def read_text(path: str | os.PathLike[str], most_characters: int = -1) -> str:
    """The start of a UTF-8 file, without its byte-order mark and with "\\n" for every line ending."""
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            text = file.read(most_characters)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error.reason}") from error
    except OSError as error:
        raise type(error)(f"cannot read the text file {path!s:.200}: {error.strerror}") from None
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it has null bytes")
    if not text.strip():
        raise ValueError(f"{path} has no text")
    return text


def _checked_text(item: object) -> str:
    if not isinstance(item, str):
        raise TypeError(f"calibration must be all text or all token ids, but text is followed by {item!r:.60}")
    return item


def _windows(text: str, tokenizer: Any, length: int) -> list[Tensor]:
    """The text's tokens, in windows of `length`. Each starts with BOS if the tokenizer starts a text with it."""
    tokens = torch.tensor(tokenizer(text, verbose=False)["input_ids"], dtype=torch.int64)
    prefix = int(tokens[:1].tolist() == [tokenizer.bos_token_id])
    return [torch.cat([tokens[:prefix], window]) for window in tokens[prefix:].split(length - prefix)]
