"""What `prepack` and `export` share: writing a checkpoint again, in another folder."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping

from dqgemm.checkpoints.carry import carry_over
from dqgemm.checkpoints.errors import listing
from dqgemm.checkpoints.replacing import check_sub_folders
from dqgemm.checkpoints.writer import check_destination, staged
from dqgemm.integrations.transformers.plan import LoadingPlan
from dqgemm.integrations.transformers.source import Source
from dqgemm.integrations.transformers.steps import Recipe

logger = logging.getLogger(__name__)


class Rewrite:
    """Making one checks the source and the destination, and plans the `steps` that fill `model`. It reads no weight."""

    def __init__(self, source: Source, out: Path, recipe: Recipe, force: bool) -> None:
        self._source, self._out, self._force = source, Path(os.path.expanduser(out)), force
        for place in (source.folder.path, source.where.resolve().parent):  # the Hub cache keeps the files elsewhere
            check_destination(self._out, place, force)
        source.generation_config()  # so that a damaged one is named now, and not copied
        self.model = source.skeleton()
        self.plan = plan = LoadingPlan(self.model, source.checkpoint, get_model_conversion_mapping(self.model), recipe)
        self.steps, self.layers = plan.steps, {step.name for step in plan.steps if step.scheme}
        if not self.layers:
            raise ValueError(f"{source.folder.name} has no layers to quantize")
        if plan.unused:
            kind = type(self.model).__name__
            logger.warning("leaving out tensors that %s does not use: %s", kind, listing(plan.unused))

    @contextmanager
    def new_folder(self) -> Iterator[Path]:
        """It has the source's other files, and becomes the destination if the block succeeds."""
        with staged(self._out, self._force) as folder:
            carry_over(self._source.folder, self._source.weight_files, folder)
            check_sub_folders(self._out, folder)
            yield folder

    def settings(self) -> dict[str, Any]:
        """config.json, less the quantization."""
        settings = {**self._source.settings, "dtype": str(self._source.dtype).removeprefix("torch.")}
        settings.pop("torch_dtype", None)
        return settings
