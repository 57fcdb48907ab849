"""dqgemm.export and `dqgemm export`: a quantized model in a format that runs without dqgemm."""

import json
import logging
import os
from collections.abc import Iterator, Sequence
from copy import deepcopy
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import PreTrainedModel

from dqgemm.checkpoints import Folder
from dqgemm.checkpoints.carry import carry_companions
from dqgemm.checkpoints.errors import listing
from dqgemm.checkpoints.formats import WRITERS
from dqgemm.checkpoints.reader import Scheme
from dqgemm.checkpoints.replacing import check_sub_folders
from dqgemm.checkpoints.writer import check_destination, staged, write_json, write_weights
from dqgemm.convert.progress import progress_bar
from dqgemm.integrations.quantizer import DqgemmConfig
from dqgemm.integrations.transformers.exporter import Exporter
from dqgemm.integrations.transformers.pretrained import load_model
from dqgemm.integrations.transformers.rewrite import Rewrite
from dqgemm.integrations.transformers.source import Source
from dqgemm.integrations.transformers.steps import Step
from dqgemm.nn.packed_module import PackedModule
from dqgemm.quant.header import TENSORS, read_header

logger = logging.getLogger(__name__)
CPU = torch.device("cpu")


class Summary(NamedTuple):
    layers: int
    written_bytes: int


def export(
    model: Any, folder: str | os.PathLike[str], format: str = "compressed-tensors", *, force: bool = False
) -> None:
    """Write a quantized transformers model for other libraries, with the same codes, zero points and scales.

    The tokenizer and processor are copied from where the model was loaded. The model does not change.

    Args:
        format: "compressed-tensors" or "gptq". Layers that it cannot hold raise ValueError.
        force: replace the model in `folder`, and keep its other files.
    """
    if not isinstance(model, PreTrainedModel):
        raise TypeError(
            f"model must be a transformers model, but is a {type(model).__name__}: "
            "load a checkpoint with dqgemm.from_pretrained, and merge any adapter first"
        )
    if format not in WRITERS:
        raise ValueError(f"format must be one of {', '.join(WRITERS)}, not {format!r}")
    if absent := [name for name, tensor in model.state_dict().items() if tensor.is_meta]:
        raise ValueError(f"{listing(absent)} are offloaded or not loaded: use `dqgemm export` on the model's folder")
    steps = list(_steps_of(model))
    if not any(step.scheme for step in steps):
        raise ValueError("the model has no quantized layers: pass it through dqgemm.quantize_model first")
    config = deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    config.architectures, config.dtype = [type(model).__name__], model.dtype
    with torch.device("meta"):
        exporter = Exporter(format, model, type(model)._from_config(deepcopy(config)), steps)

    out, origin = Path(os.path.expanduser(folder)), _origin(model)
    check_destination(out, origin.path if origin else None, force)
    with staged(out, force) as new:
        if origin:
            carry_companions(origin, new)
        if model.can_generate():
            model.generation_config.to_json_file(new / "generation_config.json")
        check_sub_folders(out, new)
        _write(new, exporter, steps, json.loads(config.to_json_string()), CPU)


def export_checkpoint(
    source: Source, out: Path, format: str, config: DqgemmConfig, calibration: Any, device: torch.device, force: bool
) -> Summary:
    """Without calibration, one layer is in memory at a time."""
    rewrite = Rewrite(source, out, config.recipe(), force)
    steps = rewrite.steps
    exporter = Exporter(format, rewrite.model, source.skeleton(), steps)
    with rewrite.new_folder() as new:
        if calibration is not None:
            steps = _with_layers_of(load_model(source, config, calibration, device, None), steps)
        return _write(new, exporter, steps, rewrite.settings(), device)


def _write(
    folder: Path, exporter: Exporter, steps: Sequence[Step], settings: dict[str, Any], device: torch.device
) -> Summary:
    tensors = exporter.tensors(progress_bar(steps, desc="Exporting", unit="tensor"), device)
    # Without an index, vLLM would take every safetensors file that was carried over for weights.
    written_bytes = write_weights(folder, tensors, always_index=any(folder.glob("*.safetensors")))
    config = exporter.config(settings)
    if exporter.writer.side_file:
        write_json(folder / exporter.writer.side_file, config["quantization_config"])
    write_json(folder / "config.json", config)  # last, so that an unfinished folder never looks like a model
    exporter.warn_of_readers()
    return Summary(len({step.name for step in steps if step.scheme}), written_bytes)


def _steps_of(model: Any) -> Iterator[Step]:
    """Steps that give a loaded model's own tensors, as those of a `LoadingPlan` give a checkpoint's."""
    state = model.state_dict()
    for target, source in model.all_tied_weights_keys.items():
        if target in state and source in state and state[target].data_ptr() == state[source].data_ptr():
            del state[target]
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, PackedModule):
            for header in [f"{name}.{key}" for key in module._buffers if key.endswith("header")]:
                prefix, format = header.removesuffix("header"), read_header(state[header])
                own = {prefix + key: state.pop(prefix + key) for key in ("header", *TENSORS) if prefix + key in state}
                scheme = Scheme(format.bits, format.group_size, f"{prefix}g_idx" in own, format.weight_type)
                yield Step(name, [], partial(_given, own), scheme)
    yield from (Step(key, [], partial(_given, {key: tensor})) for key, tensor in state.items())


def _with_layers_of(model: Any, steps: list[Step]) -> list[Step]:
    """The float tensors still come from the checkpoint, because loading on a GPU may have rounded them."""
    planned = {step.name for step in steps if step.scheme}
    own = [step for step in _steps_of(model) if step.scheme and step.name in planned]
    replaced = {step.name for step in own}
    return own + [step for step in steps if step.name not in replaced]


def _given(state: dict[str, Tensor], device: torch.device) -> dict[str, Tensor]:
    return state


def _origin(model: Any) -> Folder | None:
    """Where the model was loaded from. Nothing is downloaded."""
    if model.name_or_path:
        try:
            revision = getattr(model.config, "_commit_hash", None)
            return Folder(model.name_or_path, with_code=True, revision=revision, local_files_only=True)
        except OSError:
            pass
    logger.warning("the model's own files were not found, so the export has no tokenizer: add it with save_pretrained")
    return None
