"""Calibrating the layers of one block, in the order in which they run, towards what the float model computes."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dqgemm.convert.blocks import HOST, Call
from dqgemm.convert.expert_fitting import Routes, fitted_matrices, routes_of
from dqgemm.convert.fused_experts import experts_form, is_fused_experts
from dqgemm.nn.linear import float_weight
from dqgemm.quant import PackedWeight, QuantizedWeight, dequantize, prepack, to_device
from dqgemm.quant.feedback import quantize_with_feedback

MOST_STAGES = 12  # each one runs the block again, so a block with more is fitted in a single pass

Seen = dict["Layer", list[list[Tensor]]]  # the arguments of each call of each layer


class Layer(NamedTuple):
    name: str  # in the model
    prefix: str  # of its parameters' names in the block
    module: Any


class _SeenEnough(Exception):
    """Ends a block's run early."""


class BlockFitter:
    """Neither the block nor its weights change: the quantized values stand in for them while it runs."""

    def __init__(self, block: nn.Module, calls: list[Call], layers: list[Layer], schemes: dict[str, Any]) -> None:
        self.block, self.calls, self.layers, self.schemes = block, calls, layers, schemes
        self.weights: dict[str, Tensor] = {}  # the values of the layers that are done
        self.packed: defaultdict[str, list[PackedWeight]] = defaultdict(list)
        self.counts: dict[Layer, int] = {}  # how often one call of the block calls each layer

    def fit(self) -> dict[str, list[PackedWeight]]:
        """The matrices of each layer that got inputs, on the host. The next block's calls get their hidden states."""
        stages = self._stages()
        # Experts that are separate layers may get other tokens than in the float model, so their inputs do not pair up.
        is_routed = any("experts" in layer.prefix.split(".")[:-2] for layer in self.layers)
        unseen = [[layer] for layer in self.layers if layer not in self.counts]
        together, in_turn = (stages + unseen, []) if is_routed or len(stages) > MOST_STAGES else (unseen, stages)
        if linears := [stage for stage in together if not is_fused_experts(stage[0].module)]:
            self._fit_to_own_inputs(linears)
        for stage in [stage for stage in together if stage not in linears] + in_turn:
            if is_fused_experts(stage[0].module):
                self._fit_experts(stage[0])
            elif stage is stages[-1] and len(stage) == 1 and self._adds_to_output(stage[0]):
                self._fit_to_block_output(stage[0])
            else:
                self._fit_to_float_outputs(stage)
        for call in self.calls:
            call.advance(self.block, self.weights)
        return self.packed

    def _stages(self) -> list[list[Layer]]:
        """The layers that the first call reaches, in order. Those with the same input, as q, k and v, share a stage."""
        stages: list[list[Layer]] = []
        seen, _ = self._watch(self.calls[0], self.calls[0].exact, {}, self.layers, to_the_end=True)
        for layer, inputs in seen.items():
            self.counts[layer] = len(inputs)
            if stages and _are_equal(inputs, seen[stages[-1][0]]):
                stages[-1].append(layer)
            else:
                stages.append([layer])
        return stages

    def _fit_to_own_inputs(self, stages: list[list[Layer]]) -> None:
        sums = {stage[0]: _Sums() for stage in stages}
        for call in self.calls:
            for layer, inputs in self._watch(call, call.drifted, self.weights, list(sums))[0].items():
                sums[layer].add(_rows(call, inputs))
        for stage in stages:
            for layer in stage:
                self._quantize(layer, sums[stage[0]], None)

    def _fit_to_float_outputs(self, stage: list[Layer]) -> None:
        """Each layer should give from its drifted inputs what it gives in the float model."""
        sums, first = _Sums(), stage[0]
        for call in self.calls:
            if inputs := self._watch(call, call.drifted, self.weights, [first])[0].get(first):
                exact = self._watch(call, call.exact, {}, [first])[0].get(first, [])
                pairs = zip(exact if len(exact) == len(inputs) else inputs, inputs, strict=True)
                x, aims = _rows(call, inputs), _rows(call, [[call.paired(*a, *b)] for a, b in pairs])
                sums.add(x, aims - x)
        for layer in stage:
            weight = float_weight(layer.module).float()
            self._quantize(layer, sums, None if sums.errors is None else weight @ sums.errors)

    def _fit_to_block_output(self, layer: Layer) -> None:
        """The last layer also makes up for the errors that the residual connection carries past the others."""
        sums = _Sums()
        for call in self.calls:
            seen, output = self._watch(call, call.drifted, self.weights, [layer], to_the_end=True)
            if layer in seen:
                x, exact = _rows(call, seen[layer]), call.exact_output(self.block).to(output.device)
                errors = call.rows(call.paired(exact, output).float() - output)
                sums.add(x, errors if len(errors) == len(x) else None)
        self._quantize(layer, sums, sums.errors)

    def _adds_to_output(self, layer: Layer) -> bool:
        """Whether what is added to the layer's output reaches the block's unchanged, with no norm or factor between."""
        call = self.calls[0]
        seen, output = self._watch(call, call.exact, {}, [layer], to_the_end=True)
        (x,), features = seen[layer][0], len(float_weight(layer.module))
        if not isinstance(output, Tensor) or output.shape[-1] != features or self.counts[layer] > 1:
            return False
        if output.shape[:-1].numel() != x.shape[:-1].numel():
            return False
        with layer.module.register_forward_hook(lambda _, args, y: y - output.reshape(y.shape)):
            rest = call.run(self.block, call.exact, {})
        return bool(rest.float().norm() < 0.02 * output.float().norm())  # room for bfloat16's rounding

    def _fit_experts(self, layer: Layer) -> None:
        form = experts_form(layer.module)
        assert form is not None
        parts = [
            routes_of(form, call, arguments)
            for call in self.calls
            for arguments in self._watch(call, call.drifted, self.weights, [layer])[0].get(layer, ())
        ]
        if not parts:
            return
        routes = Routes(*map(torch.cat, zip(*parts, strict=True)))
        stacks = {prefix: torch.empty_like(getattr(layer.module, f"{prefix}proj")) for prefix in form.prefixes}
        packed: dict[str, list[PackedWeight]] = {prefix: [] for prefix in form.prefixes}
        with _naming(layer):
            for prefix, expert, rows, weight in fitted_matrices(layer.module, form, routes, self.schemes[layer.name]):
                form.by_rows(stacks[prefix])[expert, rows] = dequantize(weight)
                packed[prefix].append(_on_host(weight))
        for prefix in form.prefixes:
            self.weights[f"{layer.prefix}{prefix}proj"] = stacks[prefix]
            self.packed[layer.name] += packed[prefix]

    def _quantize(self, layer: Layer, sums: "_Sums", shortfall: Tensor | None) -> None:
        if sums.hessian is None or not sums.tokens:
            return
        weight, scheme = float_weight(layer.module), self.schemes[layer.name]
        with _naming(layer):
            quantized = quantize_with_feedback(weight, sums.hessian, sums.tokens, **scheme, shortfall=shortfall)
        values = dequantize(quantized).to(weight.dtype)
        self.weights[f"{layer.prefix}weight"] = values if isinstance(layer.module, nn.Linear) else values.T
        self.packed[layer.name].append(_on_host(quantized))

    def _watch(
        self, call: Call, hidden: Any, weights: dict[str, Tensor], layers: list[Layer], to_the_end: bool = False
    ) -> tuple[Seen, Any]:
        """What the layers are called with, and the block's output if it runs to the end."""
        seen: Seen = {}

        def note(layer: Layer, _: nn.Module, args: tuple[Tensor, ...], kwargs: dict[str, Tensor]) -> None:
            arguments = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
            seen.setdefault(layer, []).append([x.clone() for x in arguments])  # the block may change them in place
            if not to_the_end and all(len(seen.get(each, ())) == self.counts.get(each) for each in layers):
                raise _SeenEnough

        with ExitStack() as hooks, suppress(_SeenEnough):
            for layer in layers:
                hooks.enter_context(layer.module.register_forward_pre_hook(partial(note, layer), with_kwargs=True))
            return seen, call.run(self.block, hidden, weights)
        return seen, None


class _Sums:
    """Over a layer's inputs X: X^T X, and E^T X for some errors E of the same tokens."""

    hessian: Tensor | None = None
    errors: Tensor | None = None
    tokens = 0

    def add(self, x: Tensor, errors: Tensor | None = None) -> None:
        self.hessian = x.T @ x if self.hessian is None else self.hessian.addmm_(x.T, x)
        if errors is not None:
            self.errors = errors.T @ x if self.errors is None else self.errors.addmm_(errors.T, x)
        self.tokens += len(x)


def _rows(call: Call, inputs: list[list[Tensor]]) -> Tensor:
    return torch.cat([call.rows(x) for (x,) in inputs]).float()


def _are_equal(a: list[list[Tensor]], b: list[list[Tensor]]) -> bool:
    """Only linear layers can have equal inputs: experts also take their routes, or get a copy of the tokens each."""
    return len(a) == len(b) and all(len(x) == len(y) == 1 and torch.equal(*x, *y) for x, y in zip(a, b, strict=True))


def _on_host(weight: QuantizedWeight) -> PackedWeight:
    return to_device(prepack(weight), HOST)


@contextmanager
def _naming(layer: Layer) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise ValueError(f"cannot calibrate {layer.name}: {error}; the model was not changed") from error
