"""Runs any causal language model through its own forward method: in a CUDA graph if it can be, or else eagerly."""

from typing import Any

import torch
from torch import Tensor

from dqgemm.decoder.graphs import StepGraphs
from dqgemm.decoder.replayable import NotReplayable, ScalarsOnDevice, host_state, no_transfers
from dqgemm.decoder.runner import Prompts
from dqgemm.decoder.settings import UNIMPLEMENTED, prepare

# With these, no setting of the model's generation config stands in the way of running it.
_PLAIN = UNIMPLEMENTED | {"num_return_sequences": 1, "do_sample": False, "stop_strings": None, "max_new_tokens": 1}
REHEARSAL_ERROR = 0.1  # of the logits' norm: far above rounding, and far below a wrong mask or position


def language_model(model: Any) -> Any:
    """The transformers model that `model` is, or that PEFT has wrapped in it."""
    if hasattr(type(model), "get_base_model"):
        config = model.active_peft_config
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise NotImplementedError("Decoder does not implement adapters that add to the prompt or depend on it")
        model = model.get_base_model()
    if not hasattr(model, "prepare_inputs_for_generation") or model.config.is_encoder_decoder:
        raise NotImplementedError(f"Decoder does not implement {type(model).__name__}, only causal language models")
    return model


class EagerRunner:
    """Calls the model as transformers' generate does, on the model's own kind of cache."""

    sequences: Tensor
    arguments: dict[str, Any]  # for the model's next call

    def __init__(self, model: Any, device: torch.device) -> None:
        self.forward, self.model, self.device = model, language_model(model), device

    def prefill(self, prompts: Prompts) -> Tensor:
        self._begin(prompts)
        return self._advance(is_first_iteration=True)

    def step(self, tokens: Tensor) -> Tensor:
        self.sequences = torch.cat([self.sequences, tokens[:, None]], 1)
        return self._advance(next_sequence_length=1)

    def _begin(self, prompts: Prompts) -> None:
        if self.model.training and any(getattr(part, "gradient_checkpointing", False) for part in self.model.modules()):
            raise ValueError("gradient checkpointing can turn a training model's cache off: call model.eval()")
        longest, vocabulary = int(prompts.lengths.max()), self.model.get_input_embeddings().weight.shape[0]
        ids, self.mask = prompts.ids[:, -longest:], prompts.mask[:, -longest:]
        self.sequences = ids.masked_fill((ids < 0) | (ids >= vocabulary), 0)
        self.arguments = prepare(self.model, self.sequences, self.mask, _PLAIN).model_arguments

    def _advance(self, **options: Any) -> Tensor:
        outputs = self._call(self.sequences, self.arguments, **options)
        self.arguments = self.model._update_model_kwargs_for_generation(outputs, self.arguments)
        return outputs.logits[:, -1].to(self.device)

    def _call(self, ids: Tensor, arguments: dict[str, Any], **options: Any) -> Any:
        return self.forward(**self.model.prepare_inputs_for_generation(ids, **options, **arguments), return_dict=True)


class GraphRunner(EagerRunner):
    """Keeps the cache and a step's inputs at fixed addresses. It has a graph for one batch size at a time."""

    def __init__(self, model: Any, device: torch.device, max_length: int) -> None:
        super().__init__(model, device)
        self.max_length, self.requests = max_length, 0
        self.cache: Any = None
        self.inputs: dict[str, Tensor] = {}  # a step's mask and positions
        self.graphs: StepGraphs | None = None
        self.captured_for: object = None

    def prefill(self, prompts: Prompts) -> Tensor:
        from transformers import Cache

        self._begin(prompts)
        cache_name = next((name for name, value in self.arguments.items() if isinstance(value, Cache)), None)
        if cache_name is None:
            raise NotReplayable("keeps a cache of its own kind")
        if len(self.sequences) != self.requests:
            self.graphs, self.inputs = None, {}
            self.cache, self.requests = _static_cache(self.model.config, self.max_length), len(self.sequences)
        self.cache.reset()
        self.arguments[cache_name] = self.cache
        logits = self._advance(is_first_iteration=True)

        self._set_input("attention_mask", torch.nn.functional.pad(self.mask.long(), (0, self._room()), value=1))
        if (positions := self.arguments.get("position_ids")) is not None:
            self._set_input("position_ids", positions[..., -1:])
        # A graph would not follow an adapter that was switched off, say, or a table that this prompt has made grow.
        state = host_state(self.forward.modules())
        if self.graphs is None or state != self.captured_for:
            self.tokens, self.logits = torch.zeros_like(self.sequences[:, :1]), torch.empty_like(logits)
            self.graphs, self.captured_for = StepGraphs(self.device), state
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        assert self.graphs
        self.tokens.copy_(tokens[:, None])
        self.graphs.run(self._run_step, len(tokens))
        return self.logits

    def _room(self) -> int:
        return self.max_length - self.mask.shape[1]

    def _set_input(self, name: str, value: Tensor) -> None:
        self.inputs[name] = self.inputs[name].copy_(value) if name in self.inputs else value.clone()

    def _run_step(self, requests: int) -> None:
        with ScalarsOnDevice():
            outputs = self._call(self.tokens, self.arguments | self.inputs, next_sequence_length=1)
        self.logits.copy_(outputs.logits[:, -1])
        if "position_ids" in self.inputs:
            self.inputs["position_ids"] += 1

    def checked_step(self, tokens: Tensor) -> None:
        """A step outside the graph, which raises NotReplayable if the graph could not stand in for it."""
        holders = [*self.forward.modules(), self.cache, *self.cache.layers]
        before = host_state(holders)
        self.tokens.copy_(tokens[:, None])
        with no_transfers(self.device):
            self._run_step(len(tokens))
        for key, parts in host_state(holders).items():
            if parts != before.get(key):
                raise NotReplayable(f"keeps state on the host, in {key[1]}.{key[2]}")


def why_eager(model: Any, device: torch.device) -> str | None:
    """What keeps the model's step out of a graph, if anything. A few tokens are run both ways to find out."""
    places = {tensor.device for tensor in (*model.parameters(), *model.buffers())}
    if places != {device}:
        return f"runs on several devices ({', '.join(sorted(map(str, places)))})"
    ids = torch.arange(5, 17, device=device).view(2, 6)
    prompts = Prompts(ids, ids > 7, torch.tensor([3, 6], device="cpu"))
    eager, graphed = EagerRunner(model, device), GraphRunner(model, device, max_length=2 * ids.shape[1])
    eager.prefill(prompts)
    expected = [eager.step(tokens) for tokens in ids.T][3:]
    try:
        graphed.prefill(prompts)
        graphed.checked_step(ids[:, 0])
        # The first of these runs eagerly and the second replays a fresh capture, so only later ones show stale state.
        replayed = [graphed.step(tokens).clone() for tokens in ids.T[1:]][2:]
    except NotReplayable as reason:
        return str(reason)
    except Exception as error:  # the eager run has passed, so whatever this is comes from the cache or the graph
        return f"fails on a static cache, with {error!r:.200}"
    logits, exact = torch.cat(replayed).float(), torch.cat(expected).float()
    errors = (logits - exact).norm(dim=-1) / exact.norm(dim=-1)
    return None if errors.median() < REHEARSAL_ERROR else "gives other logits on a static cache"


def _static_cache(config: Any, length: int) -> Any:
    """transformers' layers for sliding windows count on the host. Whole ones do not, and the mask keeps the window."""
    from transformers import cache_utils as caches

    cache = caches.StaticCache(config, length)
    for index, layer in enumerate(cache.layers):
        if type(layer) is caches.StaticSlidingWindowLayer:
            cache.layers[index] = caches.StaticLayer(length)
    return cache
