"""The quantization method as vLLM sees it: which checkpoints it claims, and what runs each layer."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from dqgemm.checkpoints import CheckpointError
from dqgemm.checkpoints.formats import SIDE_FILES, choose_reader
from dqgemm.integrations.vllm.experts import DqgemmExpertsMethod
from dqgemm.integrations.vllm.inventory import Inventory
from dqgemm.integrations.vllm.linear import DqgemmLinearMethod
from dqgemm.quant.header import METHOD


class DqgemmQuantization(QuantizationConfig):
    inventory: Inventory  # once vLLM has named the model, in maybe_update_config

    def __init__(self, section: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._section = section

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DqgemmQuantization":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        return METHOD if user_quant == METHOD else None

    def get_name(self) -> str:
        return METHOD

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.float16, torch.bfloat16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []  # vLLM would insist on exactly one of them

    @staticmethod
    def get_checkpoint_weight_mapper() -> WeightsMapper:
        return WeightsMapper()  # the inherited one drops g_idx

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        found = {Path(model_name, name): get_hf_file_to_dict(name, model_name, revision) for name in SIDE_FILES}
        side_files = {path: content for path, content in found.items() if content is not None}
        reader = choose_reader(Path(model_name, "config.json"), self._section, side_files)
        self.inventory = Inventory(model_name, reader, get_safetensors_params_metadata(model_name, revision=revision))
        self.inventory.check_architecture(getattr(hf_config, "model_type", ""))

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.inventory.add_names(hf_to_vllm_mapper.map_name)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if not isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding):
            return None
        is_vocabulary = isinstance(layer, VocabParallelEmbedding)
        if not self.inventory.is_quantized(prefix, self.packed_modules_mapping, is_vocabulary):
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, RoutedExperts):
            return DqgemmExpertsMethod(layer, prefix, self.inventory)
        if is_vocabulary and not isinstance(layer, ParallelLMHead):
            raise CheckpointError(f"{prefix}: quantized embeddings are not supported under vLLM")
        return DqgemmLinearMethod(prefix, self.inventory)
