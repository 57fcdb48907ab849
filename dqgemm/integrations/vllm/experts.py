"""vLLM's mixture-of-experts layers, on the grouped GEMM. vLLM routes the tokens and sums over the ranks."""

from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from dqgemm.checkpoints import CheckpointError, blame
from dqgemm.checkpoints.errors import MissingWeights
from dqgemm.checkpoints.reader import Shape
from dqgemm.experts.mixture import Mixture
from dqgemm.experts.operators import run_experts
from dqgemm.integrations.vllm.inbox import Inbox, announce
from dqgemm.integrations.vllm.inventory import Inventory
from dqgemm.integrations.vllm.shards import SMALLEST_GROUP, pack_columns, take_rows
from dqgemm.nn.packed_module import PackedModule
from dqgemm.quant import PackedWeight, QuantizedWeight, prepack, shards

Matrix = tuple[int, str]  # an expert's number in the checkpoint, and its projection

_ACTIVATIONS = {"silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu_tanh"}
_PROJECTIONS = {"w1": "gate", "w3": "up", "w2": "down"}


class StackedExperts(PackedModule):
    """Unlike a QuantExperts', its two weights may differ in group size, as they do once a shard splits a group."""

    def __init__(self, gate_up: PackedWeight, down: PackedWeight, activation: str) -> None:
        super().__init__()
        self.activation = activation
        self._set_packed("gate_up_", gate_up)
        self._set_packed("down_", down)

    def forward(self, x: Tensor, index: Tensor, weights: Tensor) -> Tensor:
        mixture = Mixture(self._get_packed("gate_up_"), self._get_packed("down_"), self.activation)
        return run_experts(x, mixture, index, weights)


class DqgemmExpertsMethod(FusedMoEMethodBase):
    def __init__(self, layer: Any, name: str, inventory: Inventory) -> None:
        super().__init__(layer.moe_config)
        swiglu_options = (layer.swiglu_limit, layer.swiglu_alpha, layer.swiglu_beta)
        for feature, is_used in {
            f"the activation {layer.activation.value}": layer.activation.value not in _ACTIVATIONS,
            "a clamped or scaled activation": any(option is not None for option in swiglu_options),
            "biases": self.moe.has_bias,
            "routing weights on their input": layer.apply_router_weight_on_input,
            "LoRA": self.moe.is_lora_enabled,
        }.items():
            if is_used:
                raise CheckpointError(f"{name}: dqgemm does not support experts with {feature} under vLLM")
        self._layer, self._name = layer, name
        self._inbox = Inbox(name, inventory, self._stored_shape, self._keep)
        self._matrices: dict[Matrix, PackedWeight] = {}

    def create_weights(self, layer: Any, *sizes: Any, **options: Any) -> None:
        for prefix in ("w13_", "w2_"):
            self._inbox.add_parameters(layer, prefix, self._load)

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None  # it describes weights to vLLM's own kernels

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "dqgemm"):  # a layer that two models share
            return
        self._inbox.close()
        experts = sorted((each for each in range(self.moe.num_experts) if self._place(each) >= 0), key=self._place)
        gate_up, down = ([(each, name) for each in experts for name in names] for names in (("gate", "up"), ("down",)))
        with blame(self._name):
            if missing := [matrix for matrix in gate_up + down if matrix not in self._matrices]:
                raise MissingWeights(f"expert {expert}'s {name} projection" for expert, name in missing)
            stacks = [shards.stack([self._matrices.pop(matrix) for matrix in stack]) for stack in (gate_up, down)]
        layer.dqgemm = StackedExperts(stacks[0], stacks[1], _ACTIVATIONS[layer.activation.value])
        announce("experts", stacks[0])

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, *shared: Any, **named: Any
    ) -> Tensor:
        """The remaining arguments are the shared experts, which vLLM runs itself."""
        if layer.expert_map is not None:  # it gives -1 for another rank's expert, which then contributes nothing
            topk_ids = torch.where(topk_ids < 0, -1, layer.expert_map[topk_ids])
        return layer.dqgemm(x, topk_ids, topk_weights)

    def _place(self, expert: int) -> int:
        return self._layer.expert_map_manager.map_global_to_local(expert)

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
        if is_ours := self._place(expert_id) >= 0:
            self._inbox.put((expert_id, _PROJECTIONS[shard_id]), part, loaded_weight)
        return is_ours

    def _stored_shape(self, matrix: Matrix) -> Shape:
        hidden, intermediate = self.moe.hidden_dim, self.moe.intermediate_size
        return (hidden, intermediate) if matrix[1] == "down" else (intermediate, hidden)

    def _keep(self, matrix: Matrix, weight: QuantizedWeight) -> None:
        rank, width, size = self.moe.tp_rank, self.moe.intermediate_size_per_partition, self.moe.intermediate_size
        if weight.g_idx is not None:
            raise ValueError("under vLLM, experts cannot have act-order, or a group size that is no multiple of 32")
        if matrix[1] != "down":
            self._matrices[matrix] = prepack(take_rows(weight, torch.arange(rank * width, (rank + 1) * width)))
        elif width == size or weight.group_size == -1 or width % SMALLEST_GROUP == 0:
            self._matrices[matrix] = pack_columns(weight, rank, width)
        else:
            counts = [1, *(count for count in range(2, size) if size % (count * SMALLEST_GROUP) == 0)]
            raise ValueError(
                f"{self.moe.tp_size} ranks would cut the experts' {size} columns at {width}, which is no multiple of "
                f"{SMALLEST_GROUP}: use a tensor-parallel size in {counts}, or --enable-expert-parallel"
            )
