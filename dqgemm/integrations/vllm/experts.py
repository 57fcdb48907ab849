"""vLLM's mixture-of-experts layers, on the grouped GEMM. vLLM routes the tokens and sums over the ranks."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from dqgemm.checkpoints import blame
from dqgemm.checkpoints.errors import MissingWeights
from dqgemm.checkpoints.reader import Parts
from dqgemm.experts.mixture import Mixture
from dqgemm.integrations.vllm.activations import activation_of, is_interleaved
from dqgemm.integrations.vllm.inbox import Inbox, placeholder
from dqgemm.integrations.vllm.install import Installer
from dqgemm.integrations.vllm.inventory import Inventory
from dqgemm.integrations.vllm.shards import pack_columns, share_of
from dqgemm.integrations.vllm.stacks import Matrix, Stacks
from dqgemm.nn.experts import QuantExperts, stack_prefixes
from dqgemm.nn.packed_module import bias_parameter
from dqgemm.quant import PackedWeight, QuantizedWeight, prepack, shards

T = TypeVar("T")


class RankExperts(QuantExperts):
    """Its two weights may differ in group size, as they do once a shard splits a group, and it may have one bias."""

    def __init__(self, mixture: Mixture, dtype: torch.dtype) -> None:
        super().__init__(
            mixture.num_experts,
            mixture.hidden_size,
            mixture.intermediate_size,
            activation=mixture.activation,
            gate=mixture.gate,
            weights_on_input=mixture.weights_on_input,
            device="meta",
            dtype=dtype,
        )
        for prefix, stack in zip(stack_prefixes(mixture.activation), (mixture.gate_up, mixture.down), strict=True):
            self._set_packed(prefix, stack)
        self.gate_up_bias, self.down_bias = (None if bias is None else bias_parameter(bias) for bias in mixture.biases)


class DqgemmExpertsMethod(FusedMoEMethodBase):
    """It is in `loading`, under its name, until its weights are complete."""

    def __init__(self, layer: Any, name: str, inventory: Inventory, loading: dict[str, "DqgemmExpertsMethod"]) -> None:
        super().__init__(layer.moe_config)
        with blame(name):
            if self.moe.is_lora_enabled:
                raise ValueError("dqgemm does not support experts with LoRA under vLLM")
            self._activation = activation_of(layer)
        self._layer, self._name, self._loading = layer, name, loading
        loading[name] = self
        place = layer.expert_map_manager.map_global_to_local
        self._experts = sorted((each for each in range(self.moe.num_experts) if place(each) >= 0), key=place)
        self._share = share_of(self.moe.intermediate_size, self.moe.tp_rank, self.moe.tp_size)
        self._projections = {"w1": "gate", "w3": "up"} if self.moe.is_act_and_mul else {"w1": "up"}
        self._inbox = Inbox(name, inventory, self._deliver)
        self._installer = Installer(name, "experts", inventory.reader.input_bits)
        self._stacks = Stacks(layer, inventory, self._inbox, self._experts)
        self._matrices: dict[Matrix, PackedWeight] = {}
        self._biases: dict[Matrix, Tensor] = {}

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        for prefix in ("w13_", "w2_"):
            self._inbox.add_parameters(layer, prefix, self._load)
            if self.moe.has_bias:
                layer.register_parameter(f"{prefix}bias", placeholder(layer.params_dtype, partial(self._load, "bias")))

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None  # it describes weights to vLLM's own kernels

    def take_stack(self, name: str, tensor: Tensor) -> bool:
        """Load a tensor that holds all the experts, such as gate_up_proj_blocks, unless it is left to vLLM."""
        if not (place := self._stacks.place(name)):
            return False
        stack, part = place
        if part != "bias":
            self._inbox.put(stack, part, tensor)
            return True
        with blame(self._name):
            for matrix, bias in self._stacks.biases(stack, tensor):
                self._keep_bias(matrix, bias)
        return True

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "dqgemm"):  # a layer that two models share
            return
        self._loading.pop(self._name, None)
        self._inbox.close()
        projections = list(self._projections.values()), ["down"]
        with blame(self._name):
            gate_up, down = (shards.stack(self._pop(self._matrices, names, "projection")) for names in projections)
            if down.g_idx is not None:
                raise ValueError(f"{self.moe.tp_size} ranks would split its groups: use --enable-expert-parallel")
            gate_up_bias, down_bias = map(self._stacked_bias, projections)
        down_bias = None if self.moe.tp_rank else down_bias  # the ranks' results are summed
        mixture = Mixture(gate_up, down, *self._activation, gate_up_bias, down_bias, layer.apply_router_weight_on_input)
        self._installer.install(layer, RankExperts(mixture, layer.params_dtype), [gate_up, down])

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **named: Any
    ) -> Tensor:
        """The remaining arguments are the shared experts, which vLLM runs itself."""
        if layer.expert_map is not None:  # it gives -1 for another rank's expert, which then contributes nothing
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return layer.dqgemm(x, topk_ids, topk_weights)

    def _load(
        self,
        part: str,
        param: Tensor,
        loaded_weight: Tensor,
        weight_name: str,
        shard_id: str,
        expert_id: int,
        return_success: bool = False,
    ) -> bool:
        self._inbox.check_open()
        with blame(self._name):
            if is_interleaved(self._layer):  # vLLM's halves of such a matrix are not its gate and its up
                raise ValueError("under vLLM, experts with alternating gate and up rows must be stored stacked")
            if expert_id not in self._experts:
                return False
            matrix = expert_id, self._projections.get(shard_id, "down")
            if part == "bias":
                self._keep_bias(matrix, loaded_weight)
                return True
        self._inbox.put(matrix, part, loaded_weight)
        return True

    def _deliver(self, key: Matrix | str, parts: Parts) -> None:
        if isinstance(key, str):
            for matrix, weight in self._stacks.matrices(key, parts):
                self._keep(matrix, weight)
        else:
            self._keep(key, self._inbox.decode(parts, self._stacks.shape(key[1])))

    def _keep(self, matrix: Matrix, weight: QuantizedWeight) -> None:
        if weight.g_idx is not None:
            raise ValueError("under vLLM, experts cannot have act-order, or a group size that is no multiple of 32")
        if matrix[1] == "down":
            self._matrices[matrix] = pack_columns(weight, self._share.start, self._share.stop)
        else:
            self._matrices[matrix] = prepack(weight.rows(self._share))

    def _keep_bias(self, matrix: Matrix, bias: Tensor) -> None:
        if bias.shape != (expected := self._stacks.shape(matrix[1])[:1]):
            raise ValueError(f"expert {matrix[0]}'s {matrix[1]} bias has shape {[*bias.shape]}, not {[*expected]}")
        share = bias if matrix[1] == "down" else bias[self._share]
        self._biases[matrix] = share.to(self._inbox.device, self._layer.params_dtype, copy=True)

    def _stacked_bias(self, projections: Sequence[str]) -> Tensor | None:
        if not self.moe.has_bias:
            return None
        return torch.cat(self._pop(self._biases, projections, "bias")).view(len(self._experts), -1)

    def _pop(self, loaded: dict[Matrix, T], projections: Sequence[str], kind: str) -> list[T]:
        """Those of this rank's experts, in the order of a stack."""
        matrices = [(expert, name) for expert in self._experts for name in projections]
        if missing := [matrix for matrix in matrices if matrix not in loaded]:
            raise MissingWeights(f"expert {expert}'s {name} {kind}" for expert, name in missing)
        return [loaded.pop(matrix) for matrix in matrices]
