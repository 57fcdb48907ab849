"""Decoder: checks a user's calls, and chooses the fastest way to run the model."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dqgemm.attention.checks import check_count, check_shape
from dqgemm.decoder.fused import FusedRunner
from dqgemm.decoder.generation import generate
from dqgemm.decoder.runner import Prompts, Runner
from dqgemm.decoder.sampler import SAMPLE
from dqgemm.decoder.settings import DEFAULT_NEW_TOKENS, checked_settings, prepare, setting
from dqgemm.decoder.support import why_unfused
from dqgemm.decoder.unfused import EagerRunner, GraphRunner, language_model, why_eager
from dqgemm.runtime import compiles_ahead, device_facts, load_all
from dqgemm.warmup import module_kernels, warm_up

# A multimodal model's processor marks the tokens of images in these, so for text they hold only zeros.
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Decoder:
    """Generates text from a causal language model, whose weights it shares.

    It holds one batch at a time. After moving the model or changing its layers, make a new Decoder. On a GPU,
    building one compiles every kernel that it can need, unless DQGEMM_COMPILE_AHEAD is 0. Prompts follow each layer's
    `input_bits`, and steps always keep 16 bits.

    Args:
        max_batch, max_length: the most requests, and the most tokens in each. The KV cache has room for them.
        kv_bits: 8 or 4 for a quantized cache, which only the fused step has.
        prefill_tokens: the fused step reads a prompt in chunks of about so many tokens, over all requests.

    Attributes:
        is_fused: whether a step is a chain of our kernels. Otherwise it is the model's own forward method.
        path: how a step runs and why, in words.
    """

    def __init__(
        self, model: Any, max_batch: int, max_length: int, *, kv_bits: int | None = None, prefill_tokens: int = 4096
    ) -> None:
        self.max_batch = check_count("max_batch", max_batch, least=1)
        self.max_length = check_count("max_length", max_length, least=1)
        self.prefill_tokens = check_count("prefill_tokens", prefill_tokens, least=1)
        if kv_bits not in (None, 4, 8):
            raise ValueError(f"kv_bits must be None, 8 or 4, not {kv_bits!r}")
        self.model, self._language_model = model, language_model(model)
        embedding = self._language_model.get_input_embeddings().weight
        self.device = torch.device("cpu") if embedding.is_meta else embedding.device  # on meta, it is offloaded
        self._vocabulary, self._requests, self._longest = embedding.shape[0], 0, 0
        lacking = why_unfused(self._language_model, self.max_length)
        if lacking and kv_bits:
            raise NotImplementedError(f"kv_bits needs the fused step, which does not implement {lacking}")
        self.is_fused = lacking is None
        with self._running():
            self._runner: Runner
            if lacking is None:
                sizes = self.max_batch, self.max_length, kv_bits and int(kv_bits), self.prefill_tokens
                self._runner = FusedRunner(self._language_model, self.device, *sizes)
                self.path = "the fused step" + (", in a CUDA graph" if self.device.type == "cuda" else "")
            else:
                self._runner = EagerRunner(model, self.device)
                self.path = f"the model's own forward, since the fused step does not implement {lacking}"
            if compiles_ahead():
                self._warm_up(progress=True)
            if lacking and self.device.type == "cuda":
                self._use_a_graph_if_possible()

    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Starts a new batch, and returns the logits [requests, vocabulary] after each prompt's last token."""
        prompts = self._prompts(input_ids, attention_mask)
        self._check_room(longest := int(prompts.lengths.max()), 0)
        self._requests = 0
        with self._running():
            logits = self._runner.prefill(prompts).clone()
        self._requests, self._longest = len(logits), longest
        return logits

    def step(self, tokens: Tensor) -> Tensor:
        """Gives each request one more token, and returns the logits after it."""
        if not self._requests:
            raise RuntimeError("there is no batch to continue: call prefill first")
        check_shape("tokens", tokens, (self._requests,))
        self._check_ids("tokens", tokens)
        self._check_room(self._longest, 1)
        self._longest += 1
        with self._running():
            return self._runner.step(tokens.to(self.device)).clone()

    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int | None = None,
        do_sample: bool | None = None,
        *,
        attention_mask: Tensor | None = None,
        streamer: Any = None,
        **settings: Any,
    ) -> Any:
        """The prompts followed by their continuations, as transformers' `generate` returns them.

        `settings` are transformers' too, and default to the model's generation config. Only the length and the mode
        do not: unless the call or its `generation_config` says otherwise, it makes 64 tokens, greedily.
        """
        from transformers.generation import GenerateDecoderOnlyOutput

        if self.model is not self._language_model and "generation_config" in vars(self.model):
            self._language_model.generation_config = self.model.generation_config  # as PEFT's own generate does
        named = {"max_new_tokens": max_new_tokens, "do_sample": do_sample}
        settings = self._checked(settings | {name: value for name, value in named.items() if value is not None})
        check_shape("input_ids", input_ids, ("requests", "tokens"))
        mask = self._mask_from_padding(input_ids, settings) if attention_mask is None else attention_mask
        check_shape("attention_mask", mask, input_ids.shape)
        copies = setting("num_return_sequences", self._language_model, settings)
        copies = 1 if copies in (None, 1) else check_count("num_return_sequences", copies, least=1)
        input_ids, mask = (rows.repeat_interleave(copies, 0) for rows in (input_ids, mask))
        prompts, new_tokens = self._prompts(input_ids, mask), _new_tokens(settings, input_ids.shape[1])
        self._check_room(int(prompts.lengths.max()), new_tokens)
        settings |= {"max_new_tokens": new_tokens, "num_return_sequences": 1}
        generation = prepare(self._language_model, prompts.ids, prompts.mask, settings)

        self._requests = 0  # the cache may end a step ahead of the result
        if streamer is not None:
            streamer.put(input_ids.cpu())
        try:
            with self._running():
                answers = generate(self._runner, prompts, generation, streamer)
        finally:
            if streamer is not None:
                streamer.end()
        new_ids = answers.sequences[:, answers.start : answers.end]
        sequences = torch.cat([ids.to(prompts.ids) for ids in (input_ids, new_ids)], 1)
        if generation.config.return_dict_in_generate:
            return GenerateDecoderOnlyOutput(sequences=sequences, scores=answers.scores, logits=answers.logits)
        return sequences

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A pickle from release 0.1 has other parts. They are built anew, and take over its batch."""
        if "_network" not in state:
            vars(self).update(state)
            return
        caches = [attention.cache for _, attention, _, _ in state["_network"].blocks]
        options = {"kv_bits": getattr(caches[0][0], "bits", None), "prefill_tokens": state["prefill_tokens"]}
        Decoder.__init__(self, state["model"], state["max_batch"], state["max_length"], **options)
        if isinstance(self._runner, FusedRunner):
            self._requests, self._longest = state["_requests"], state["_longest"]
            self._runner.resume(caches, state["_lengths"], self._requests)

    def _use_a_graph_if_possible(self) -> None:
        if reason := why_eager(self.model, self.device):
            self.path = f"the model's own forward with no CUDA graph, which is slow: the model {reason}"
            warnings.warn(f"Decoder runs {self.path}", stacklevel=3)
        else:
            self._runner = GraphRunner(self.model, self.device, self.max_length)
            self.path = self.path.replace("forward", "forward in a CUDA graph", 1)

    def _warm_up(self, progress: bool) -> None:
        if not isinstance(self._runner, FusedRunner):
            warm_up(self.model, progress=progress)
        if self.device.type == "cuda":
            device, kernels = device_facts(self.device.index), [SAMPLE]
            if isinstance(self._runner, FusedRunner):
                network, embedding = self._runner.network, self._language_model.get_input_embeddings()
                kernels += network.kernels(device) + module_kernels(embedding, network.dtype, device)
            load_all(kernels, self.device.index, progress)

    @contextmanager
    def _running(self) -> Iterator[None]:
        gpu = self.device if self.device.type == "cuda" else -1
        with (
            torch.inference_mode(False),  # or a later call outside it could not change the tensors made here
            torch.no_grad(),
            torch.autocast(self.device.type, enabled=False),
            torch.cuda.device(gpu),
        ):
            yield

    def _checked(self, settings: dict[str, Any]) -> dict[str, Any]:
        config = self._language_model.config
        for name in _TOKEN_TYPES:
            if name in settings and config.get_text_config() is not config and not settings[name].any():
                del settings[name]
        return checked_settings(self._language_model, settings)

    def _mask_from_padding(self, input_ids: Tensor, settings: dict[str, Any]) -> Tensor:
        """The pad token marks padding, unless it also ends a text."""
        pad, stops = setting("pad_token_id", self._language_model, settings), settings["eos_token_id"] or ()
        return torch.ones_like(input_ids) if pad is None or int(pad) in stops else input_ids != int(pad)

    def _prompts(self, input_ids: Tensor, mask: Tensor | None) -> Prompts:
        """Moves the tokens that the mask keeps to the right of each row."""
        check_shape("input_ids", input_ids, ("requests", "tokens"))
        mask = torch.ones_like(input_ids) if mask is None else mask
        check_shape("attention_mask", mask, input_ids.shape)
        if not 1 <= len(mask) <= self.max_batch:
            raise ValueError(f"input_ids has {len(mask)} requests, but must have 1 to max_batch={self.max_batch}")
        mask, order = (mask.to(self.device) != 0).sort(dim=1, stable=True)
        ids, lengths = input_ids.to(self.device).gather(1, order), mask.sum(1).cpu()
        if not lengths.all():
            raise ValueError(f"the prompt of request {int(lengths.argmin())} is empty")
        self._check_ids("input_ids", ids[mask])
        return Prompts(ids.long(), mask, lengths)

    def _check_ids(self, name: str, ids: Tensor) -> None:
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, but is {ids.dtype}")
        if (outside := ids[(ids < 0) | (ids >= self._vocabulary)]).numel():
            raise ValueError(f"{name} holds {int(outside[0])}, but the vocabulary has {self._vocabulary} tokens")

    def _check_room(self, tokens: int, new_tokens: int) -> None:
        if tokens + new_tokens > self.max_length:
            raise ValueError(f"{tokens} tokens and {new_tokens} new ones exceed max_length={self.max_length}")


def _new_tokens(settings: dict[str, Any], columns: int) -> int:
    if settings.get("max_new_tokens") is not None:
        return check_count("max_new_tokens", settings["max_new_tokens"], least=1)
    if settings.get("max_length") is not None:
        return check_count("max_length", settings["max_length"], least=columns + 1) - columns
    return DEFAULT_NEW_TOKENS
