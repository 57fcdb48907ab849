"""The quantization method as vLLM sees it: which checkpoints it claims, and what runs each layer."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.fused_moe import RoutedExperts
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig, QuantizeMethodBase
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, VocabParallelEmbedding
from vllm.model_executor.models.utils import WeightsMapper
from vllm.transformers_utils.config import get_safetensors_params_metadata
from vllm.transformers_utils.repo_utils import get_hf_file_to_dict

from dqgemm.checkpoints import CheckpointError
from dqgemm.checkpoints.file_names import MODELOPT_SETTINGS, QUANTIZATION_SETTINGS
from dqgemm.checkpoints.formats import choose_reader, pop_section, without_stray_file
from dqgemm.integrations.vllm.experts import DqgemmExpertsMethod
from dqgemm.integrations.vllm.inventory import Inventory
from dqgemm.integrations.vllm.linear import DqgemmLinearMethod
from dqgemm.integrations.vllm.stacks import STACK_KEY
from dqgemm.quant.header import METHOD

# vLLM overwrites a checkpoint's quant_method with the name of its own class for it.
_STORED_METHODS = {
    **dict.fromkeys(("modelopt_mixed", "modelopt_mxfp8"), "modelopt"),
    **{"gpt_oss_mxfp4": "mxfp4", "deepseek_v4_fp8": "fp8"},
}


class DqgemmQuantization(QuantizationConfig):
    inventory: Inventory  # once vLLM has named the model, in maybe_update_config

    def __init__(self, section: dict[str, Any] | None = None) -> None:
        super().__init__()
        self._section = section
        if section and (method := _STORED_METHODS.get(section.get("quant_method", ""))):
            self._section = section | {"quant_method": method}
        self._loading: dict[str, DqgemmExpertsMethod] = {}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DqgemmQuantization":
        return cls(config)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: dict[str, Any], user_quant: str | None, hf_config: Any = None
    ) -> str | None:
        if user_quant != METHOD:
            return None
        for config in (hf_config, getattr(hf_config, "text_config", None)):
            _forget_quantized_cache(getattr(config, "quantization_config", None) or {})
        return METHOD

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

    def get_checkpoint_weight_mapper(self) -> WeightsMapper:
        return WeightsMapper(weights_transforms=[self._sift])  # the inherited one drops g_idx

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        def read(name: str) -> Any:
            return get_hf_file_to_dict(name, model_name, revision)

        path, headers = Path(model_name, "config.json"), get_safetensors_params_metadata(model_name, revision=revision)
        found = {name: content for name in QUANTIZATION_SETTINGS if (content := read(name)) is not None}
        section: object = self._section
        # Where config.json has no quantization_config, vLLM passes ModelOpt's file off as one. It may name no method.
        if MODELOPT_SETTINGS in found and _is_modelopts((self._section or {}).get("quant_method") or "modelopt"):
            section = pop_section(read(path.name) or {})
        names = without_stray_file(list(found), path, section, headers or None)
        reader = choose_reader(path, section, {path.with_name(name): found[name] for name in names})
        self.inventory = Inventory(model_name, getattr(hf_config, "model_type", ""), reader, headers)

    def apply_vllm_mapper(self, hf_to_vllm_mapper: WeightsMapper) -> None:
        self.inventory.add_names(hf_to_vllm_mapper.map_name)

    def get_quant_method(self, layer: nn.Module, prefix: str) -> QuantizeMethodBase | None:
        if not isinstance(layer, LinearBase | RoutedExperts | VocabParallelEmbedding):
            return None
        is_vocabulary = isinstance(layer, VocabParallelEmbedding)
        if not self.inventory.is_quantized(prefix, self.packed_modules_mapping, is_vocabulary):
            return UnquantizedLinearMethod() if isinstance(layer, LinearBase) else None
        if isinstance(layer, RoutedExperts):
            return DqgemmExpertsMethod(layer, prefix, self.inventory, self._loading)
        if is_vocabulary and not isinstance(layer, ParallelLMHead):
            raise CheckpointError(f"{prefix}: quantized embeddings are not supported under vLLM")
        return DqgemmLinearMethod(
            prefix, self.inventory, self.inventory.is_partly_float(prefix, self.packed_modules_mapping)
        )

    def _sift(self, tensors: Iterable[tuple[str, Tensor]]) -> Iterator[tuple[str, Tensor]]:
        """The tensors that the model's own loader should see."""
        for key, tensor in tensors:
            key = self._vllm_name(key)
            if not key.endswith(self.inventory.reader.ignored) and not self._take_stack(key, tensor):
                yield key, tensor

    def _vllm_name(self, key: str) -> str:
        """A prepacked folder has transformers' names. vLLM keeps the original one for the block of Mixtral's kind."""
        owner, found, rest = key.partition(".mlp.")
        if found and self.inventory.is_prepacked and self._loading_experts(f"{owner}.block_sparse_moe.experts"):
            return f"{owner}.block_sparse_moe.{rest}"
        return key

    def _take_stack(self, key: str, tensor: Tensor) -> bool:
        if (stack := STACK_KEY.fullmatch(key)) and (experts := self._loading_experts(stack["layer"])):
            return experts.take_stack(stack["tensor"], tensor)
        return False

    def _loading_experts(self, layer: str) -> DqgemmExpertsMethod | None:
        """vLLM loads a sub-model under names relative to it, so a layer is found by its name's ending."""
        endings = f".{layer}", f".{self.inventory.vllm_names.get(layer, layer)}"
        found = [each for name, each in self._loading.items() if f".{name}".endswith(endings)]
        return found[0] if len(found) == 1 else None


def _is_modelopts(method: object) -> bool:
    return str(method).startswith("modelopt")


def _forget_quantized_cache(section: dict[str, Any]) -> None:
    """ModelOpt's settings would make vLLM choose an FP8 cache, which would then run without its scales."""
    if _is_modelopts(section.get("quant_method")):
        for settings in (section, section.get("quantization", {})):
            settings.pop("kv_cache_quant_algo", None)
            settings.pop("kv_cache_scheme", None)
