"""Recognizing and replacing transformers' fused experts modules, without importing transformers."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dqgemm.convert.earlier_states import accept_float_state
from dqgemm.gemm.activations import ACTIVATIONS, PLAIN_GATE, Gate, activate, is_gated
from dqgemm.nn.experts import QuantExperts, gate_and_up_rows, stack_prefixes
from dqgemm.quant import PackedWeight, shards, to_device
from dqgemm.quant.header import packed_state


class ExpertsForm(NamedTuple):
    """What a fused experts module computes, and how its parameters are laid out.

    Each of its two stacks of weights is named by a prefix and "proj", and a stack's bias by "proj_bias".
    """

    num_experts: int
    hidden_size: int
    intermediate_size: int
    activation: str
    gate: Gate
    has_bias: bool
    weights_on_input: bool
    is_transposed: bool  # the weights are [experts, in_features, out_features]
    is_interleaved: bool  # gate and up rows alternate

    @property
    def prefixes(self) -> tuple[str, str]:
        return stack_prefixes(self.activation)

    @property
    def options(self) -> dict[str, Any]:
        """Those with which a QuantExperts computes the same."""
        return {"activation": self.activation, "gate": self.gate, "weights_on_input": self.weights_on_input}

    @property
    def is_plain(self) -> bool:
        """Whether these are gated MLPs and nothing more, in the usual layout."""
        extras = self.has_bias, self.weights_on_input, self.is_transposed, self.is_interleaved
        return is_gated(self.activation) and self.gate == PLAIN_GATE and not any(extras)

    def matrix_shape(self, prefix: str) -> tuple[int, int]:
        """out_features and in_features of one expert's projection in this stack."""
        hidden, intermediate = self.hidden_size, self.intermediate_size
        return (hidden, intermediate) if prefix == "down_" else (intermediate, hidden)

    def projections(self, prefix: str) -> dict[str, slice]:
        """The projections that a stack holds, and which of an expert's rows each one has."""
        if prefix != "gate_up_":
            return {f"{prefix}proj": slice(None)}
        gate, up = gate_and_up_rows(self.intermediate_size, self.is_interleaved)
        return {"gate_proj": gate, "up_proj": up}

    def by_rows(self, stack: Tensor) -> Tensor:
        """A view of a stack of weights or biases whose second dimension is out_features."""
        return stack.mT if self.is_transposed and stack.dim() == 3 else stack

    def gate_first(self, prefix: str, stack: Tensor) -> Tensor:
        """A stack of weights or biases as QuantExperts takes it."""
        stack = self.by_rows(stack)
        if not self.is_interleaved:
            return stack
        return torch.cat([stack[:, rows] for rows in self.projections(prefix).values()], dim=1)


def is_fused_experts(module: nn.Module) -> bool:
    """Whether the module holds a stack of experts' weights, in any layout."""
    weight = module._parameters.get("down_proj")
    return weight is not None and weight.dim() == 3


def experts_form(module: Any) -> ExpertsForm | None:
    """None unless `module` is a fused experts module that a QuantExperts can replace."""
    if not is_fused_experts(module) or getattr(module, "_is_expert_parallel", False):
        return None
    is_llama4 = _is_stock(module, "Llama4TextExperts")
    # transformers sets these flags on the experts whose forward is (hidden_states, top_k_index, top_k_weights).
    if not is_llama4 and not hasattr(module, "is_concatenated"):
        return None
    if _has_norm(module) and "post_expert_norm" not in module._modules:
        return None
    has_gate, has_bias = getattr(module, "has_gate", True), getattr(module, "has_bias", False)
    is_transposed, is_interleaved = is_llama4 or module.is_transposed, not (is_llama4 or module.is_concatenated)
    weights = {"gate_up_proj" if has_gate else "up_proj", "down_proj"}
    state = {key for key in module.state_dict() if not (_has_norm(module) and key.startswith("post_expert_norm."))}
    if state != weights | {f"{name}_bias" for name in weights if has_bias}:
        return None

    def apply_gate(y: Tensor) -> Tensor:
        if not has_gate:
            return module.act_fn(y)
        return module.act_fn(y[:, :1]) * y[:, 1:] if is_llama4 else module._apply_gate(y)

    if (found := _matching_activation(apply_gate, has_gate, _gates(module) if has_gate else [PLAIN_GATE])) is None:
        return None
    count, hidden, intermediate = (module.down_proj.mT if is_transposed else module.down_proj).shape
    return ExpertsForm(count, hidden, intermediate, *found, has_bias, is_llama4, is_transposed, is_interleaved)


def gated_activation(function: Callable[[Tensor], Tensor]) -> str | None:
    """Our name for function(gate) * up."""
    found = _matching_activation(lambda y: function(y[:, :1]) * y[:, 1:], True, [PLAIN_GATE])
    return found and found[0]


def quantized_experts(
    module: Any, form: ExpertsForm, scheme: dict[str, Any], calibrated: list[PackedWeight] | None = None
) -> QuantExperts:
    """From matrices in the order of `expert_matrices`, or else by rounding the module's weights."""
    if calibrated is None:
        first, down = (form.gate_first(prefix, getattr(module, f"{prefix}proj").detach()) for prefix in form.prefixes)
        experts = QuantExperts.from_float(first, down, **scheme, **form.options)
    else:
        options: dict[str, Any] = scheme | form.options | {"device": "meta", "dtype": module.down_proj.dtype}
        experts = QuantExperts(*form[:3], **options)
        stacks = calibrated[: -form.num_experts], calibrated[-form.num_experts :]
        for prefix, matrices in zip(form.prefixes, stacks, strict=True):
            state = packed_state(prefix, to_device(shards.stack(matrices), module.down_proj.device))
            experts.load_state_dict(state, strict=False, assign=True)
    if form.has_bias:
        for name, prefix in zip(("gate_up_bias", "down_bias"), form.prefixes, strict=True):
            bias = getattr(module, f"{prefix}proj_bias")
            experts.register_parameter(name, nn.Parameter(form.gate_first(prefix, bias.detach()), bias.requires_grad))
    return experts.train(module.training)


def expert_matrices(experts: QuantExperts) -> list[PackedWeight]:
    """Views of every expert's gate and up in turn, and then of every expert's down."""
    return [
        shards.view_rows(stack, start, start + rows)
        for stack, rows in zip(experts.packed, (experts.intermediate_size, experts.hidden_size), strict=True)
        for start in range(0, stack.format.out_features, shards.padded_rows(rows))
    ]


def can_replace_experts(model: nn.Module, name: str) -> bool:
    form, block = experts_form(model.get_submodule(name)), model.get_submodule(name.rpartition(".")[0])
    if name.rpartition(".")[2] == "base_layer":  # a PEFT adapter wraps them, and adds to their parameters
        return False
    if form and form.weights_on_input:  # `replace_experts` must know what the block computes
        return _is_stock(block, "Llama4TextMoe") and "forward" not in vars(block)
    return form is not None


def replace_experts(model: nn.Module, name: str, experts: Any) -> None:
    source: Any = model.get_submodule(name)
    if (form := experts_form(source)) and (_has_norm(source) or not form.is_plain):
        accept_float_state(model, name)
    model.set_submodule(name, experts)
    if _has_norm(source):
        experts.post_expert_norm = source.post_expert_norm
        experts.forward = partial(normed_forward, experts, type(source)._apply_post_expert_norm, len(source.down_proj))
    if experts.weights_on_input:
        block: Any = model.get_submodule(name.rpartition(".")[0])
        block.forward = partial(llama4_forward, block)


def llama4_forward(block: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
    """transformers runs every token through every expert of Llama 4, most with a weight of zero. This routes them.

    Pickled models refer to this function by its name.
    """
    tokens = hidden_states.flatten(0, -2)
    scores, logits = block.router(tokens)
    weights, index = scores.topk(block.top_k)
    return block.shared_expert(tokens) + block.experts(tokens, index, weights), logits


def normed_forward(
    experts: Any, norm: Callable[..., Tensor], count: int, x: Tensor, top_k_index: Tensor, top_k_weights: Tensor
) -> Tensor:
    """Some families normalize each expert's result before weighting it. So each choice runs as a token of its own.

    Pickled models refer to this function by its name.
    """
    index = top_k_index.clamp(0, count - 1)
    weights = top_k_weights.float() * (index == top_k_index)
    rows, choices = x.flatten(0, -2).repeat_interleave(index.size(-1), dim=0), index.reshape(-1, 1)
    results = type(experts).forward(experts, rows, choices, weights.new_ones(choices.shape))
    results = norm(experts, results, choices[:, 0]).unflatten(0, index.shape)
    return (results * weights[..., None]).sum(-2).to(x.dtype)


def _has_norm(module: nn.Module) -> bool:
    return getattr(module, "has_post_expert_norm", False)


def _is_stock(module: nn.Module, class_name: str) -> bool:
    return type(module).__name__ == class_name and type(module).__module__.startswith("transformers.")


def _gates(module: Any) -> Iterator[Gate]:
    """The ways in which today's families might use the module's limit and slope."""

    def setting(*names: str) -> float | None:
        return next((float(value) for name in names if isinstance(value := vars(module).get(name), int | float)), None)

    if (limit := setting("limit", "swiglu_limit")) is not None:
        yield Gate(input_limit=limit, up_limit=limit)  # DeepSeek-V4
        yield Gate(output_limit=limit, up_limit=limit)  # Step 3.7
        if slope := setting("alpha", "swiglu_alpha"):
            yield Gate(input_limit=limit, up_limit=limit, up_offset=1.0, slope=slope)  # gpt-oss and MiniMax-M3
    yield PLAIN_GATE


def _matching_activation(
    function: Callable[[Tensor], Tensor], has_gate: bool, gates: Iterable[Gate]
) -> tuple[str, Gate] | None:
    """Families write the same function in many ways, so their values are compared with ours."""
    magnitudes = torch.logspace(-2, 5, 71, dtype=torch.float64, device="cpu")  # past any limit
    values = torch.cat([magnitudes, -magnitudes])
    y = torch.cartesian_prod(values, values[::10]) if has_gate else values[:, None]
    theirs = function(y.clone()).double()
    noise = 1e-6 * (1 + y[:, 1:].abs().sum(-1, keepdim=True) + theirs.abs())  # some families compute in float32
    for gate, name in product(gates, ACTIVATIONS):
        if is_gated(name) == has_gate and (gate.slope == 1 or name == "swiglu"):
            ours = activate(y, name, gate)
            if ours.shape == theirs.shape and ((ours - theirs).abs() <= noise).all():
                return name, gate
    return None
