"""One safetensors file with a manifest: written wholly or not at all, and checked as it is read."""

import json
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dqgemm.convert.files import copy_access, sync

VERSION = "1"


def write(path: Path, tensors: dict[str, Tensor], manifest: dict[str, Any]) -> None:
    """The new file is complete and on the disk before it takes the place of an old one."""
    path = path.resolve()
    if path.exists() and not path.is_file():
        raise FileExistsError(f"{path} is not a file: give the name of one, such as model.safetensors")
    tensors = _standing_alone(tensors)
    text = json.dumps(manifest | {"checksums": {name: _checksum(tensor) for name, tensor in tensors.items()}})
    metadata = {"format": "pt", "dqgemm": VERSION, "manifest": text, "checksum": str(zlib.crc32(text.encode()))}
    path.parent.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(prefix=".dqgemm-partial-", dir=path.parent) as folder:
        new, ordinary = Path(folder, "new"), Path(folder, "ordinary")
        try:
            save_file(tensors, new, metadata)
        except SafetensorError as error:
            raise OSError(f"cannot write {path}: {error}") from error
        ordinary.touch()  # safetensors makes its files private, whatever the umask says
        copy_access(path if path.exists() else ordinary, new)
        sync(new)
        new.replace(path)
    sync(path.parent)


class Reader:
    def __init__(self, file: Any) -> None:
        metadata = file.metadata() or {}
        if "dqgemm" not in metadata:
            raise ValueError("dqgemm.save did not write it. For a model's folder, use dqgemm.from_pretrained")
        if metadata["dqgemm"] != VERSION:
            raise ValueError(f"it has version {metadata['dqgemm']}, but this dqgemm reads {VERSION}: upgrade dqgemm")
        text = metadata.get("manifest", "")
        if str(zlib.crc32(text.encode())) != metadata.get("checksum"):
            raise ValueError("it is damaged: its manifest does not match its checksum")
        self._file, self.manifest = file, json.loads(text)

    def tensor(self, name: str, device: torch.device) -> Tensor:
        """A copy, since a mapped tensor may be misaligned and would change if the file were overwritten."""
        tensor = self._file.get_tensor(name)
        if _checksum(tensor) != self.manifest["checksums"][name]:
            raise ValueError(f"it is damaged: {name} does not match its checksum")
        return tensor.to(device, copy=True)


@contextmanager
def reading(path: Path) -> Iterator[Reader]:
    if path.is_dir():
        raise IsADirectoryError(f"{path} is a folder. For a model's folder, use dqgemm.from_pretrained")
    try:
        with safe_open(path, "pt") as file:
            yield Reader(file)
    except SafetensorError as error:
        raise ValueError(f"it is damaged, or is no safetensors file ({error})") from error


def _standing_alone(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """On the CPU and contiguous. Views of a larger tensor are copied, because safetensors refuses some of them."""
    on_cpu = {name: tensor.detach().cpu().resolve_conj().resolve_neg().contiguous() for name, tensor in tensors.items()}
    seen: set[int] = set()
    for name, tensor in on_cpu.items():
        storage = tensor.untyped_storage()
        if storage.nbytes() != tensor.nbytes or storage.data_ptr() in seen:
            on_cpu[name] = tensor.clone()
        seen.add(storage.data_ptr())
    return on_cpu


def _checksum(tensor: Tensor) -> int:
    kind = zlib.crc32(f"{tensor.dtype}{[*tensor.shape]}".encode())
    return zlib.crc32(tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data, kind)
