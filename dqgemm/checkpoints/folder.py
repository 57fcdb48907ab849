"""The files of a model, on disk or on the Hugging Face Hub."""

import json
import os
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from dqgemm.checkpoints.config import read_json
from dqgemm.checkpoints.errors import CheckpointError, LfsPointer, blame, listing
from dqgemm.checkpoints.file_names import CHAT_TEMPLATES, COMPANIONS, MODULE_LIST, QUANTIZATION_SETTINGS

# In order of preference. Older tools named the file after the scheme, as in gptq_model-4bit-128g.safetensors.
_SAFETENSORS = (
    ("model.safetensors", "model.safetensors.index.json"),
    ("*.safetensors.index.json",),
    ("*.safetensors",),
)
_PICKLES = (("pytorch_model.bin", "pytorch_model.bin.index.json"),)


class Folder:
    """Hands out only files that lie within it. A Hub model's weights are downloaded when they are asked for."""

    def __init__(self, name: str | os.PathLike[str], with_code: bool = False, **hub_options: Any) -> None:
        self.name = os.path.expanduser(name)
        self.path = Path(self.name)
        self.companions = (*COMPANIONS, "*.py") if with_code else COMPANIONS
        self._is_local, self._hub_options = self.path.is_dir(), hub_options
        if self.path.is_file():
            raise NotADirectoryError(f"{name} is a file: name the model's folder")
        self.download("config.json", *QUANTIZATION_SETTINGS, *self.companions, ignore=["*/*"])

    def file(self, name: object) -> Path:
        """A file that is ready to be read. Opening it here names a lack of permission, which safetensors does not."""
        path = self.locate(name)
        if is_lfs_pointer(path):
            raise LfsPointer(path)
        return path

    def locate(self, name: object) -> Path:
        if not isinstance(name, str) or not name.isprintable() or os.path.isabs(name) or ".." in Path(name).parts:
            raise CheckpointError(f"{self.name}: {name!r:.200} is not the name of a file inside the folder")
        path = self.path / name
        if os.path.exists(path) and not self.holds(path):
            raise CheckpointError(f"{path} links to {path.resolve()}, outside the folder: copy it in")
        if os.path.isfile(path):
            return path
        for folder in (path.parent, path):
            if os.path.isdir(folder) and not os.access(folder, os.R_OK | os.X_OK):
                raise PermissionError(f"{folder} cannot be read: permission denied")
        if os.path.islink(path):
            raise CheckpointError(f"{self.name}: {name} is missing: it links to {path.readlink()}, which is no file")
        raise CheckpointError(f"{self.name}: {name:.200} is missing")

    def holds(self, path: Path) -> bool:
        home = self.path.resolve()
        if home.parent.name == "snapshots" and home.parents[1].name.startswith("models--"):
            home = home.parents[2]  # the Hub cache links a snapshot's files to its blobs
        return path.resolve().is_relative_to(home)

    def names(self, *patterns: str) -> list[str]:
        """Of the files at the top of the folder that match, in the patterns' order."""
        names = sorted(path.name for path in self.path.iterdir() if not os.path.isdir(path) and path.name[0] != ".")
        return list(dict.fromkeys(name for pattern in patterns for name in names if fnmatchcase(name, pattern)))

    def find(self, *patterns: str) -> list[Path]:
        return [self.file(name) for name in self.names(*patterns)]

    def sub_folders(self) -> list[str]:
        """Those that are part of the model, if they exist: its chat templates, and sentence-transformers' stages."""
        folders = [CHAT_TEMPLATES]
        for path in self.find(MODULE_LIST):
            with blame(path, KeyError, RecursionError):
                folders += [Path(module["path"]).as_posix() for module in json.loads(path.read_bytes())]
        return [folder for folder in folders if folder != "."]

    def weight_files(self, allow_pickle: bool) -> list[Path]:
        for patterns in _SAFETENSORS + (_PICKLES if allow_pickle else ()):
            self.download(*patterns, ignore=["*/*"])
            found = self.find(*patterns)
            if len(found) > len(patterns):
                raise CheckpointError(f"{self.name}: which is the model, of {listing(path.name for path in found)}?")
            if found:
                return self._shards(found[0]) if found[0].suffix == ".json" else found[:1]
        advice = "" if allow_pickle else "; pytorch_model.bin is a pickle, and needs allow_pickle=True (--allow-pickle)"
        raise CheckpointError(f"{self.name}: there are no weights in safetensors files{advice}")

    def _shards(self, index: Path) -> list[Path]:
        places = read_json(index).get("weight_map")
        if not isinstance(places, dict) or not places or not all(isinstance(name, str) for name in places.values()):
            raise CheckpointError(f"{index}: weight_map must give each tensor's file name")
        names = sorted(set(places.values()))
        self.download(*names)
        return [self.file(name) for name in names]

    def download(self, *patterns: str, ignore: Sequence[str] = ()) -> None:
        if self._is_local:
            return
        from huggingface_hub import snapshot_download

        try:
            snapshot = snapshot_download(
                self.name, allow_patterns=list(patterns), ignore_patterns=list(ignore) or None, **self._hub_options
            )
        except (OSError, ValueError) as error:
            raise OSError(f"{self.name} is not a folder, and cannot be fetched from the Hub: {error}") from error
        self.path = Path(snapshot)
        self._hub_options["revision"] = self.path.name  # a commit, so that every file is of one version


def is_lfs_pointer(path: Path) -> bool:
    """A clone that was made without git-lfs has a few lines of text in place of each large file."""
    start = b"version https://git-lfs"
    with path.open("rb") as file:
        return file.read(len(start)) == start
