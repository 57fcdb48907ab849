"""What every layer needs once its weights are packed, before vLLM runs it."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from torch import nn
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

from dqgemm.integrations.vllm.weight_view import Piece
from dqgemm.quant import PackedWeight
from dqgemm.runtime import compiles_ahead
from dqgemm.warmup import warm_up

logger = init_logger("vllm.dqgemm")  # vLLM prints only the loggers under its own name


class Installer:
    """Of one layer. It is made with the layer, since only then is vLLM's current config that of the layer's model."""

    def __init__(self, name: str, kind: str) -> None:
        self._name, self._kind = name, kind
        self._hf_config = get_current_vllm_config().model_config.hf_config

    def install(self, layer: Any, module: nn.Module, weights: Sequence[Piece]) -> None:
        layer.dqgemm = module
        self._add_to_cache_key(weights)
        for format, words, *_ in (each for each in weights if isinstance(each, PackedWeight)):
            name = f"int{format.bits}" if format.weight_type == "int" else format.weight_type
            logger.info_once("Using dqgemm's %s kernels for %s %s", words.device.type.upper(), name, self._kind)
        if compiles_ahead():  # vLLM's own warm-up tries only some numbers of tokens
            warm_up(module, dtype=layer.params_dtype)

    def _add_to_cache_key(self, weights: Sequence[Piece]) -> None:
        """The formats are constants of the compiled graph, which vLLM caches by a hash of the model's config."""
        earlier = getattr(self._hf_config, "dqgemm_formats", "")
        formats = [
            (each.format, each.g_idx is not None) if isinstance(each, PackedWeight) else each.shape for each in weights
        ]
        self._hf_config.dqgemm_formats = sha256(repr((earlier, self._name, formats)).encode()).hexdigest()
