"""Decoder: chunked prefill, a decode step in one CUDA graph, and the generation loop."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dqgemm.attention.checks import check_count, check_shape
from dqgemm.decoder.graphs import StepGraphs
from dqgemm.decoder.network import PAGE_SIZE, Batch, Network
from dqgemm.decoder.sampling import Sampler
from dqgemm.decoder.support import check_model
from dqgemm.runtime import ceil_div, compiles_ahead, device_facts, load_all

_building = threading.Lock()  # building a Decoder moves its model's tensors, and two threads may share a model


class Decoder:
    """Generates from a quantized Llama, Mistral, Qwen2, Qwen3 or Qwen3-MoE model, whose weights it shares.

    It holds one batch at a time. After moving the model or changing its weights, make a new Decoder. On a GPU,
    building one compiles every kernel that it can need, unless DQGEMM_COMPILE_AHEAD is 0.

    Args:
        max_batch, max_length: the KV cache is allocated at once, for so many requests of so many tokens.
        kv_bits: 8 or 4 for a quantized cache.
        prefill_tokens: a prompt is read in chunks of about so many tokens, over all requests.
    """

    def __init__(
        self, model: Any, max_batch: int, max_length: int, *, kv_bits: int | None = None, prefill_tokens: int = 4096
    ) -> None:
        self.max_batch = max_batch = check_count("max_batch", max_batch, least=1)
        self.max_length = max_length = check_count("max_length", max_length, least=1)
        self.prefill_tokens = check_count("prefill_tokens", prefill_tokens, least=1)
        if kv_bits not in (None, 4, 8):
            raise ValueError(f"kv_bits must be None, 8 or 4, not {kv_bits!r}")
        check_model(model, max_length)
        self.model, self.device = model, model.device
        with _building, torch.inference_mode(False), self._running():
            pages = max_batch * ceil_div(max_length, PAGE_SIZE)
            self._network = network = Network(model, max_length, pages, kv_bits and int(kv_bits))
            # The graphs read and write these tensors, so they are only ever changed in place.
            self._pages = torch.arange(pages, dtype=torch.int32, device=self.device).view(max_batch, -1)
            self._lengths = self._pages.new_zeros(max_batch)
            self._embedded = network.embedding.new_zeros(max_batch, network.embedding.shape[1])
            self._logits = network.embedding.new_zeros(max_batch, network.vocabulary)
        self._graphs = StepGraphs(self.device) if self.device.type == "cuda" else None
        self._requests = self._longest = 0
        if compiles_ahead():
            self._warm_up(progress=True)

    def prefill(self, input_ids: Tensor, attention_mask: Tensor | None = None) -> Tensor:
        """Starts a new batch, and returns the logits [requests, vocabulary] after each prompt's last token."""
        with self._running():
            return self._prefill(*self._prompts(input_ids, attention_mask, new_tokens=0)).clone()

    def step(self, tokens: Tensor) -> Tensor:
        """Gives each request one more token, and returns the logits after it."""
        if not self._requests:
            raise RuntimeError("there is no batch to continue: call prefill first")
        self._check_ids("tokens", tokens, (self._requests,))
        self._check_room(self._longest, 1)
        with self._running():
            return self._step(tokens.to(self.device)).clone()

    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int = 64,
        do_sample: bool = False,
        *,
        attention_mask: Tensor | None = None,
        streamer: Any = None,
        **settings: Any,
    ) -> Tensor:
        """The prompts followed by their continuations, as transformers' `generate` returns them.

        `settings` may be temperature, top_k, top_p, min_p, repetition_penalty, eos_token_id and pad_token_id. They
        default to the model's generation config.
        """
        max_new_tokens = check_count("max_new_tokens", max_new_tokens, least=1)
        sampler = Sampler(self.model.generation_config, do_sample, settings, self._network.vocabulary, self.device)
        if attention_mask is None and sampler.marks_padding and isinstance(input_ids, Tensor):
            attention_mask = input_ids != sampler.pad
        prompts, lengths = self._prompts(input_ids, attention_mask, max_new_tokens)
        start, answers = input_ids.shape[1], []
        sequences = torch.nn.functional.pad(prompts.long(), (0, max_new_tokens))
        finished = torch.zeros(len(sequences), dtype=torch.bool, device=self.device)
        if streamer is not None:
            streamer.put(input_ids.cpu())
        try:
            with self._running():
                logits = self._prefill(prompts, lengths)
                for end in range(start + 1, sequences.shape[1] + 1):
                    tokens = sequences[:, end - 1] = sampler(sequences[:, : end - 1], logits)
                    answers.append(tokens.masked_fill(finished, sampler.pad))
                    finished |= sampler.is_stop[tokens]
                    with self._fetching(answers[-1], finished) as (chosen, done):
                        if end < sequences.shape[1]:
                            logits = self._step(tokens)
                    if streamer is not None:
                        streamer.put(chosen)
                    if done.all():
                        break
        finally:
            self._requests = 0  # the cache may be a step ahead of the result
            if streamer is not None:
                streamer.end()
        return torch.cat([input_ids.to(sequences), torch.stack(answers, 1)], 1)

    def _warm_up(self, progress: bool) -> None:
        if self.device.type == "cuda":
            load_all(self._network.kernels(device_facts(self.device.index)), self.device.index, progress)

    def _prefill(self, prompts: Tensor, lengths: Tensor) -> Tensor:
        """Prompts are padded on the right, so padding is cached only where later tokens will overwrite it."""
        network, requests, longest, start = self._network, len(prompts), int(lengths.max()), 0
        self._requests = 0
        last = torch.empty_like(self._embedded[:requests])
        while start < longest:
            (rows,) = torch.where(lengths > start)
            width = min(ceil_div(self.prefill_tokens, len(rows)), longest - start)
            ends = (lengths[rows] - start).clamp(max=width) - 1 + width * torch.arange(len(rows), device="cpu")
            rows, ends = (indices.to(self.device, non_blocking=True) for indices in (rows, ends))
            embedded = network.embedding[prompts[rows, start : start + width].flatten()]
            batch = Batch(self._lengths.new_full(rows.shape, start), self._pages[rows])
            last[rows] = network.hidden_states(embedded, batch)[ends]
            start += width
        network.head(last, out=self._logits[:requests])
        self._lengths[:requests].copy_(lengths, non_blocking=True)
        self._requests, self._longest = requests, longest
        return self._logits[:requests]

    def _step(self, tokens: Tensor) -> Tensor:
        requests = self._requests
        torch.index_select(self._network.embedding, 0, tokens, out=self._embedded[:requests])
        if self._graphs:
            self._graphs.run(self._run_step, requests)
        else:
            self._run_step(requests)
        self._lengths += 1
        self._longest += 1
        return self._logits[:requests]

    def _run_step(self, requests: int) -> None:
        batch = Batch(self._lengths[:requests], self._pages[:requests])
        self._network.head(self._network.hidden_states(self._embedded[:requests], batch), out=self._logits[:requests])

    @contextmanager
    def _running(self) -> Iterator[None]:
        gpu = self.device if self.device.type == "cuda" else -1
        with torch.no_grad(), torch.autocast(self.device.type, enabled=False), torch.cuda.device(gpu):
            yield

    @contextmanager
    def _fetching(self, *tensors: Tensor) -> Iterator[list[Tensor]]:
        """Copies on the host, ready after the `with` block. The wait does not include what the block launches."""
        copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        copied = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        yield copies
        if copied:
            copied.synchronize()

    def _prompts(self, input_ids: Tensor, mask: Tensor | None, new_tokens: int) -> tuple[Tensor, Tensor]:
        """The tokens that the mask keeps, moved to the left of each row, and their counts on the host.

        The rest of a row repeats its first token, which adds nothing new for a repetition penalty to count.
        """
        check_shape("input_ids", input_ids, ("requests", "tokens"))
        mask = torch.ones_like(input_ids) if mask is None else mask
        check_shape("attention_mask", mask, input_ids.shape)
        padding, order = (mask.to(self.device) == 0).sort(dim=1, stable=True)
        prompts = input_ids.to(self.device).gather(1, torch.where(padding, order[:, :1], order))
        lengths = (~padding).sum(1).cpu()
        if not 1 <= len(prompts) <= self.max_batch:
            raise ValueError(f"input_ids has {len(prompts)} requests, but must have 1 to max_batch={self.max_batch}")
        if not lengths.all():
            raise ValueError(f"the prompt of request {int(lengths.argmin())} is empty")
        self._check_ids("input_ids", prompts, prompts.shape)
        self._check_room(int(lengths.max()), new_tokens)
        return prompts, lengths

    def _check_ids(self, name: str, ids: Tensor, shape: tuple[int, ...]) -> None:
        check_shape(name, ids, shape)
        if ids.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"{name} must be int32 or int64, but is {ids.dtype}")
        count = len(self._network.embedding)
        if (outside := ids[(ids < 0) | (ids >= count)]).numel():
            raise ValueError(f"{name} holds {int(outside[0])}, but the vocabulary has {count} tokens")

    def _check_room(self, tokens: int, new_tokens: int) -> None:
        if tokens + new_tokens > self.max_length:
            raise ValueError(f"{tokens} tokens and {new_tokens} new ones exceed max_length={self.max_length}")
