"""Writing any supported checkpoint in our own format, one layer at a time."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dqgemm.checkpoints.writer import write_json, write_weights
from dqgemm.convert.fused_experts import expert_matrices
from dqgemm.convert.progress import progress_bar
from dqgemm.integrations.quantizer import DqgemmConfig
from dqgemm.integrations.transformers.pretrained import calibrated
from dqgemm.integrations.transformers.rewrite import Rewrite
from dqgemm.integrations.transformers.source import Source
from dqgemm.nn import QuantExperts, QuantLinear
from dqgemm.quant import PackedWeight, dequantize, to_device
from dqgemm.quant.blocks import row_blocks
from dqgemm.quant.shards import view_rows

CPU = torch.device("cpu")


class Summary(NamedTuple):
    source_bytes: int
    packed_bytes: int
    layers: int
    errors: dict[str, float]  # for each layer that was float: the norm of its weight's change, over the weight's norm


def prepack_checkpoint(
    source: Source,
    out: Path,
    config: DqgemmConfig,
    calibration: Any = None,
    device: torch.device = CPU,
    force: bool = False,
) -> Summary:
    meter = _ErrorMeter()
    recipe = replace(config.recipe(), observe=meter.add)
    rewrite = Rewrite(source, out, recipe, force)
    if source.checkpoint.is_quantized:
        config = DqgemmConfig.as_stored(rewrite.plan)

    def tensors() -> Iterator[tuple[str, Tensor]]:
        sizes = [sum(source.checkpoint.tensors[key].nbytes for key in step.keys) for step in rewrite.steps]
        with progress_bar(desc="Prepacking", total=sum(sizes), unit="B", unit_scale=True) as bar:
            for step, size in zip(rewrite.steps, sizes, strict=True):
                yield from ((name, tensor.cpu()) for name, tensor in step.run(device).items())
                bar.update(size)

    with rewrite.new_folder() as folder:
        if calibration is not None:
            recipe.calibrated = _packed_weights(calibrated(source, config, calibration, device, None))
        packed_bytes = write_weights(folder, tensors())
        quantization = config.to_dict() | {"input_bits": rewrite.plan.input_bits}
        # The config is written last, so that an unfinished folder never looks like a model.
        write_json(folder / "config.json", {**rewrite.settings(), "quantization_config": quantization})
    source_bytes = sum(tensor.nbytes for tensor in source.checkpoint.tensors.values())
    return Summary(source_bytes, packed_bytes, len(rewrite.layers), meter.errors())


def _packed_weights(model: torch.nn.Module) -> dict[str, list[PackedWeight]]:
    return {
        name: [layer.packed] if isinstance(layer, QuantLinear) else expert_matrices(layer)
        for name, layer in model.named_modules()
        if isinstance(layer, QuantLinear | QuantExperts)
    }


class _ErrorMeter:
    def __init__(self) -> None:
        self._changes: defaultdict[str, float] = defaultdict(float)  # sums of squares
        self._weights: defaultdict[str, float] = defaultdict(float)

    def add(self, layer: str, matrix: Tensor, packed: PackedWeight) -> None:
        packed = to_device(packed, matrix.device)
        for rows in row_blocks(matrix.shape[0], matrix.shape[1], matrix.device):
            block = view_rows(packed, rows.start, rows.stop)
            exact = matrix[rows].float()
            self._changes[layer] += float(dequantize(block).sub_(exact).square_().sum())
            self._weights[layer] += float(exact.square().sum())

    def errors(self) -> dict[str, float]:
        return {layer: (change / (self._weights[layer] or 1)) ** 0.5 for layer, change in self._changes.items()}
