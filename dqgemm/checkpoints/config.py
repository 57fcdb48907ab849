"""Reading a checkpoint's JSON files, with limits on their size and depth."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dqgemm.checkpoints.errors import blame

MAX_BYTES = 64 << 20  # the index of a large mixture of experts takes tens of megabytes
MAX_DEPTH = 32
_REQUIRED: Any = object()


def read_json(path: Path) -> dict[str, Any]:
    with blame(path):
        if path.stat().st_size > MAX_BYTES:
            raise ValueError(f"it is larger than the limit of {MAX_BYTES >> 20} MiB")
        try:
            content = json.loads(path.read_bytes())  # it takes UTF-8 and UTF-16, with or without a byte-order mark
        except RecursionError:
            raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep") from None
        except ValueError as error:
            raise ValueError(f"it is not valid JSON: {error}") from None
        if not isinstance(content, dict):
            raise ValueError("it must hold a JSON object")
        for _ in sections(content):  # raises if they are nested too deeply
            pass
        return content


def as_utf8(path: Path) -> bytes:
    """A JSON file or a chat template, decoded as `json.loads` does it, in the only encoding that transformers reads."""
    content = path.read_bytes()
    with blame(path):
        return content.decode(json.detect_encoding(content), "surrogateescape").encode("utf-8", "surrogateescape")


def sections(content: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """`content` and every object within it, outermost first."""
    level: list[Any] = [content]
    for _ in range(MAX_DEPTH):
        yield from (item for item in level if isinstance(item, dict))
        children = (child for item in level for child in (item.values() if isinstance(item, dict) else item))
        level = [child for child in children if isinstance(child, (dict, list))]
    if level:
        raise ValueError(f"it is nested more than {MAX_DEPTH} levels deep")


class Settings:
    """A section of a quantization config. Letter case does not matter, and null is the same as absent."""

    def __init__(self, section: object) -> None:
        if not isinstance(section, dict):
            raise ValueError(f"expected a JSON object, not {section!r:.60}")
        self.items = [(key.lower(), value) for key, value in section.items() if value is not None]

    def get(self, spellings: str, kind: type, default: Any = _REQUIRED) -> Any:
        """The value under any of the space-separated `spellings` of a key."""
        found = [(key, value) for key, value in self.items if key in spellings.split()]
        for key, value in found:
            if type(value) is not kind:
                raise ValueError(f"{key} must be of type {kind.__name__}, not {value!r:.60}")
        values = [value.lower() if kind is str else value for _, value in found]
        if any(value != values[0] for value in values):
            raise ValueError(" contradicts ".join(f"{key}={value!r:.60}" for key, value in found))
        if not values and default is _REQUIRED:
            raise ValueError(f"{spellings.split()[0]} is missing")
        return values[0] if values else default

    def choice(self, spellings: str, *supported: str) -> str:
        """One of the `supported` values, the first by default."""
        value = self.get(spellings, str, supported[0])
        if value not in supported:
            raise ValueError(f"{spellings.split()[0]} {value!r:.60} is not supported, only {', '.join(supported)}")
        return value

    def has(self, spellings: str) -> bool:
        """Whether any of these keys has a value other than false or an empty one."""
        return any(key in spellings.split() and value for key, value in self.items)

    def forbid(self, key: str, reason: str) -> None:
        if self.has(key):
            raise ValueError(f"{key} is not supported: {reason}")
