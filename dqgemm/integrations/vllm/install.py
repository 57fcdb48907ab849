"""What every layer needs once its weights are packed, before vLLM runs it."""

from collections.abc import Sequence
from hashlib import sha256
from typing import Any

from torch import nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger

from dqgemm.checkpoints import blame
from dqgemm.gemm.checks import check_input_bits
from dqgemm.integrations.vllm.weight_view import Piece
from dqgemm.nn import QuantExperts, QuantLinear
from dqgemm.quant import PackedWeight
from dqgemm.runtime import compiles_ahead
from dqgemm.warmup import warm_up

logger = init_logger("vllm.dqgemm")  # vLLM prints only the loggers under its own name
INPUT_BITS_KEY = "dqgemm_input_bits"  # in --additional-config


class Installer:
    """Of one layer. It is made with the layer, since only then is vLLM's current config that of the layer's model."""

    def __init__(self, name: str, kind: str, declared_input_bits: int) -> None:
        self._name, self._kind = name, kind
        self._hf_config = get_current_vllm_config().model_config.hf_config
        self._input_bits = _chosen_input_bits(declared_input_bits)

    def install(self, layer: Any, module: nn.Module, weights: Sequence[Piece]) -> None:
        layer.dqgemm = module
        for part in module.modules():
            if isinstance(part, QuantLinear | QuantExperts):
                part.input_bits = self._input_bits
        if self._input_bits == 8:
            logger.info_once("dqgemm may round activations to 8 bits, where that is faster")
        self._add_to_cache_key(weights)
        for format, words, *_ in (each for each in weights if isinstance(each, PackedWeight)):
            name = f"int{format.bits}" if format.weight_type == "int" else format.weight_type
            logger.info_once("Using dqgemm's %s kernels for %s %s", words.device.type.upper(), name, self._kind)
        if compiles_ahead():  # vLLM's own warm-up tries only some numbers of tokens
            warm_up(module, dtype=layer.params_dtype)

    def _add_to_cache_key(self, weights: Sequence[Piece]) -> None:
        """These are constants of the compiled graph, which vLLM caches by a hash of the model's config."""
        earlier = getattr(self._hf_config, "dqgemm_formats", "")
        formats = [
            (each.format, each.g_idx is not None) if isinstance(each, PackedWeight) else each.shape for each in weights
        ]
        constants = earlier, self._name, formats, self._input_bits
        self._hf_config.dqgemm_formats = sha256(repr(constants).encode()).hexdigest()


def _chosen_input_bits(declared: int) -> int:
    extra = get_current_vllm_config().additional_config
    with blame(f"{INPUT_BITS_KEY} in --additional-config"):
        chosen = check_input_bits(extra.get(INPUT_BITS_KEY, declared) if isinstance(extra, dict) else declared)
    return 16 if envs.VLLM_BATCH_INVARIANT else chosen
