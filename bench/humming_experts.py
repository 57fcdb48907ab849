"""A block of experts on Humming's indexed GEMM, with the steps and the tuning that vLLM gives it on one GPU."""

import json
from collections.abc import Callable, Sequence

from humming.forward import may_process_input
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from torch import Tensor

from bench.peers import humming_form
from bench.routing import SortedRoutes, sort_routes, weighted_sum
from bench.weights import Weight
from dqgemm.gemm.activations import PLAIN_GATE, Gate

INDEXED = json.dumps({"use_batch_invariant": False, "use_f16_accum": False, "gemm_type": "indexed"})


def swiglu_source(gate: Gate) -> str:
    """A C++ expression of the gate's sum a and the up sum b."""
    if gate == PLAIN_GATE:
        return "__fdividef(a, 1.f + __expf(-a)) * b"
    a, b = f"fminf(a, {gate.input_limit}f)", f"fminf(fmaxf(b, -{gate.up_limit}f), {gate.up_limit}f)"
    return f"__fdividef({a}, 1.f + __expf(-{gate.slope}f * {a})) * ({b} + {gate.up_offset}f)"


class ExpertGemm:
    """One projection of all experts, whose weights are stacked along the rows of `weight`."""

    def __init__(self, weight: Weight, bias: Tensor | None, experts: int) -> None:
        config, stacked = humming_form(weight)
        self.layer = HummingLayer(
            shape_n=weight.n // experts,
            shape_k=weight.k,
            weight_config=config,
            num_experts=experts,
            has_bias=bias is not None,
            pad_n_to_multiple=256,
            pad_k_to_multiple=128,
            torch_dtype=weight.dtype,
        ).cuda()
        rows = 1 if config["quant_method"] == "gptq" else 0  # the dimension of the output channels
        tensors = {name: tensor.unflatten(rows, (experts, -1)).movedim(rows, 0) for name, tensor in stacked.items()}
        self.layer.load_from_tensors(tensors if bias is None else tensors | {"bias": bias})
        self.layer.transform()

    def tuning(self, routes: int) -> dict:
        return get_heuristics_config(self.layer.humming_config, shape_m=routes, gemm_type="indexed")

    def __call__(self, x: Tensor, routes: SortedRoutes, top_k: int) -> Tensor:
        """One row for each route; route r reads x[r // top_k]."""
        count = len(x) * top_k
        configs = {"compute_config": INDEXED, "tuning_config": json.dumps(self.tuning(count))}
        return self.layer(x, **routes._asdict(), top_k=top_k, valid_shape_m=count, **configs)


class HummingExperts:
    def __init__(self, weights: Sequence[Weight], biases: Sequence[Tensor | None], experts: int, gate: Gate) -> None:
        self.gate_up, self.down = (ExpertGemm(*pair, experts) for pair in zip(weights, biases, strict=True))
        self.experts, self.swiglu = experts, swiglu_source(gate)

    def sort(self, top_k_index: Tensor) -> list[SortedRoutes]:
        """For each of the two GEMMs. They share one sort if their tiles are equally tall."""
        blocks = [gemm.tuning(top_k_index.numel())["block_shape"][0] for gemm in (self.gate_up, self.down)]
        routes = {block: sort_routes(top_k_index, self.experts, block) for block in set(blocks)}
        return [routes[block] for block in blocks]

    def activate(self, gate_up: Tensor) -> Tensor:
        config, hidden = self.down.layer.humming_config, gate_up.new_empty(len(gate_up), gate_up.size(1) // 2)
        may_process_input(config, gate_up, outputs=hidden, activation_type="binary_split", activation_impl=self.swiglu)
        return hidden

    def __call__(self, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        first, second = self.sort(top_k_index)
        hidden = self.activate(self.gate_up(x, first, top_k_index.size(1)))
        return weighted_sum(self.down(hidden, second, 1), top_k_weights)

    def gemms_alone(self, x: Tensor, top_k_index: Tensor, hidden: Tensor) -> Callable[[], Tensor]:
        """The two GEMMs, given sorted routes and each route's activations. Returns each route's unweighted output."""
        first, second = self.sort(top_k_index)

        def run() -> Tensor:
            self.gate_up(x, first, top_k_index.size(1))
            return self.down(hidden, second, 1)

        return run
