"""Turning text and conversations into the `calibration` argument of `quantize_model`."""

import json
import os
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from itertools import chain, islice
from pathlib import Path
from typing import Any, TextIO

import torch
from torch import Tensor

from dqgemm.checkpoints import blame
from dqgemm.convert.own_text import ChatFormat
from dqgemm.convert.samples import Calibration, checked_samples
from dqgemm.integrations.conversations import (
    MESSAGE_KEYS,
    chat_format,
    conversation_tokens,
    is_conversation,
    is_message,
)

CHARACTERS_PER_TOKEN = 32  # far more than any text averages; the rest of a long text is not read
JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
TEXT_KEYS = ("text", *MESSAGE_KEYS)
VALUE_START = re.compile(r"[^\s\ufeff]")  # files that were joined have byte-order marks inside

FilePath = str | os.PathLike[str]


def calibration_tokens(source: Any, tokenizer: Any, *, samples: int = 128, length: int = 512) -> Calibration:
    """Token ids from strings, conversations, records with "messages" or "text", or a text or JSON Lines file's path.

    Each is cut into windows of `length` tokens, of which the first `samples` are kept. "self" becomes a request for
    conversations if the tokenizer has a chat template. Token ids and batches of keyword arguments pass through.
    """
    return read_calibration(source, lambda: tokenizer, samples, length)


def read_calibration(
    source: Any, load_tokenizer: Callable[[], Any], samples: int = 128, length: int = 512
) -> Calibration:
    """The tokenizer is loaded only if it is needed."""
    if isinstance(source, ChatFormat):
        return source
    if isinstance(source, str) and source == "self":
        return chat_format(load_tokenizer()) or "self"
    if min(samples, length) < 1:
        raise ValueError(f"calibration needs samples >= 1 and length >= 1, not {samples} and {length}")
    most_characters = samples * length * CHARACTERS_PER_TOKEN
    if isinstance(source, str | os.PathLike):
        records = _file_records(source, most_characters)
    elif _has_text(source) or is_conversation(source):
        records = iter([("calibration", source)])
    elif isinstance(source, Mapping) and any(isinstance(source.get(key), list) for key in TEXT_KEYS):
        rows = (dict(zip(source, row, strict=True)) for row in zip(*source.values(), strict=True))  # of a sliced table
        records = ((f"calibration sample {n}", row) for n, row in enumerate(rows))
    elif isinstance(source, Tensor | Mapping | bytes) or not isinstance(source, Iterable):
        return checked_samples(source)
    else:
        items = iter(source)  # a streamed data set may have no end
        first = list(islice(items, 1))
        if not first or not _is_text(first[0]):
            return checked_samples(chain(first, items))
        records = ((f"calibration sample {n}", _checked_text(item)) for n, item in enumerate(chain(first, items)))

    def windows() -> Iterator[Tensor]:
        for place, record in records:
            if (tokenizer := cached_tokenizer()) is None:
                raise ValueError("calibration text needs the model's tokenizer; without one, pass token ids or 'self'")
            with blame(place):
                tokens = _record_tokens(record, tokenizer, most_characters)
            yield from _windows(tokens, tokenizer.bos_token_id, length)

    cached_tokenizer = cache(load_tokenizer)
    return checked_samples(islice(windows(), samples))


def read_text(path: FilePath, most_characters: int = -1) -> str:
    """The start of a UTF-8 file, without its byte-order mark and with "\\n" for every line ending."""
    with _opened(path) as file:
        text = file.read(most_characters)
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text: it has null bytes")
    if not text.strip():
        raise ValueError(f"{path} has no text")
    return text


@contextmanager
def _opened(path: FilePath) -> Iterator[TextIO]:
    try:
        with open(os.path.expanduser(path), encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text: {error.reason}") from error
    except OSError as error:
        raise type(error)(f"cannot read the text file {path!s:.200}: {error.strerror}") from None


def _file_records(path: FilePath, most_characters: int) -> Iterator[tuple[str, Any]]:
    """Each record, after its place. JSON with other fields than ours is one text, as any other file is."""
    if Path(path).suffix.lower() in JSON_SUFFIXES:
        records = _json_records(path)
        first = list(islice(records, 1))
        if not first or not _has_other_fields(first[0][1]):
            return chain(first, records)
        fields = f"{list(first[0][1])!r:.80}"
        warnings.warn(f'{path} is read as plain text: it has {fields}, and no "messages" or "text"', stacklevel=4)
    return iter([(str(path), read_text(path, most_characters))])


def _has_other_fields(record: object) -> bool:
    return isinstance(record, Mapping) and not is_message(record) and record.keys().isdisjoint(TEXT_KEYS)


def _json_records(path: FilePath) -> Iterator[tuple[str, Any]]:
    """Each record, after its place in the file. A list that is no conversation is a list of records."""
    read_text(path, 4096)  # refuses a file that is empty or binary
    for line, value in _json_values(path):
        if isinstance(value, list) and not is_conversation(value):
            yield from ((f"{path}, record {number}", record) for number, record in enumerate(value, 1))
        else:
            yield f"{path}, line {line}", value


def _json_values(path: FilePath) -> Iterator[tuple[int, Any]]:
    """Each value, after its first line's number. The file is read only as far as it is used, if each has one line."""
    decode = json.JSONDecoder().raw_decode
    with _opened(path) as file:
        for number, text in enumerate(file, 1):
            position = 0
            while found := VALUE_START.search(text, position):
                start = found.start()
                try:
                    value, end = decode(text, start)
                except json.JSONDecodeError as error:
                    if rest := file.read():  # the value may go on in the next lines
                        text += rest
                        continue
                    # A line that was cut short is to blame, though the decoder only fails in the next one.
                    is_indented = text[start:].partition("\n")[0].rstrip().endswith(("[", "{"))
                    number += text.count("\n", position, error.pos if is_indented else start)
                    raise ValueError(f"{path}, line {number}: it is not valid JSON: {error.msg}") from None
                yield number + text.count("\n", position, start), value
                number, position = number + text.count("\n", position, end), end


def _is_text(item: object) -> bool:
    is_record = isinstance(item, Mapping) and not any(isinstance(value, Tensor) for value in item.values())
    return isinstance(item, str) or is_record or _has_text(item) or is_conversation(item)


def _has_text(item: object) -> bool:
    """Whether it is a record with a text or a conversation. Its other fields may be tensors, such as a label."""
    if not isinstance(item, Mapping):
        return False
    return isinstance(item.get("text"), str) or any(is_conversation(item.get(key)) for key in MESSAGE_KEYS)


def _checked_text(item: object) -> object:
    if not _is_text(item):
        raise TypeError(f"calibration must be all text or all token ids, but text is followed by {item!r:.60}")
    return item


def _record_tokens(record: Any, tokenizer: Any, most_characters: int) -> list[int]:
    if isinstance(record, str):
        return tokenizer(record[:most_characters], verbose=False)["input_ids"] if record.strip() else []
    if not isinstance(record, Mapping):
        return conversation_tokens(record, tokenizer)
    if key := next((key for key in MESSAGE_KEYS if record.get(key)), None):
        return conversation_tokens(record[key], tokenizer, record.get("tools"))
    if isinstance(record.get("text"), str):
        return _record_tokens(record["text"], tokenizer, most_characters)
    if record.keys() & TEXT_KEYS and record.get("text") is None:  # an empty row of a data set
        return []
    advice = ": put a conversation's messages in one list" if is_message(record) else ""
    raise ValueError(f'a record needs "messages", or a string as "text", but it has {list(record)!r:.80}{advice}')


def _windows(ids: list[int], bos: int | None, length: int) -> list[Tensor]:
    """Windows of `length` tokens. Each starts with BOS if the whole does."""
    if ids[:2] == [bos, bos]:  # the text had been through a chat template, and the tokenizer added another
        ids = ids[1:]
    tokens, prefix = torch.tensor(ids, dtype=torch.int64), int(ids[:1] == [bos] and length > 1)
    return [torch.cat([tokens[:prefix], window]) for window in tokens[prefix:].split(length - prefix) if len(window)]
