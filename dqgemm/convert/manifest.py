"""Checks what `save` wrote about a module. Its checksum shows that it is undamaged, but not who wrote it."""

from typing import Any

import torch

_SECTIONS = dict.fromkeys(("layers", "state", "other", "extra", "checksums"), dict)
_LAYER_FIELDS = {"kind": str, "outline": dict, "first": str}


def check_manifest(manifest: Any) -> None:
    _check_fields("its manifest", manifest, _SECTIONS)
    for name, stored in (manifest["state"] | manifest["other"]).items():
        if not isinstance(stored, str) or stored not in manifest["checksums"]:
            raise ValueError(f"its manifest has no tensor for {name}")
    earlier = set()
    for name, layer in manifest["layers"].items():
        earlier.add(name)
        entry = f"its manifest's entry for {name or 'the module'}"
        _check_fields(entry, layer, _LAYER_FIELDS)
        if layer["first"] not in earlier:
            raise ValueError(f"{entry} shares {layer['first']!r:.60}, which is no earlier layer")
        if "table" in layer and not (isinstance(layer["table"], str) and layer["table"] in manifest["layers"]):
            raise ValueError(f"{entry} is tied to {layer['table']!r:.60}, which is no quantized layer")


def weight_dtype(layer: dict[str, Any]) -> torch.dtype:
    """The dtype in a packed layer's entry."""
    if not isinstance(dtype := vars(torch).get(str(layer.get("dtype"))), torch.dtype):
        raise ValueError(f"its dtype in the manifest, {layer.get('dtype')!r:.60}, is none of PyTorch's")
    return dtype


def _check_fields(owner: str, content: Any, kinds: dict[str, Any]) -> None:
    for field, kind in kinds.items():
        if not isinstance(content, dict) or not isinstance(content.get(field), kind):
            raise ValueError(f"{owner} lacks a {kind.__name__} named {field}")
