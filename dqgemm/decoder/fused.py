"""Runs a Network: prompts in chunks, and each decode step as one CUDA graph."""

import threading
from typing import Any

import torch
from torch import Tensor

from dqgemm.decoder.attention import PAGE_SIZE, Attention, Batch
from dqgemm.decoder.graphs import StepGraphs
from dqgemm.decoder.network import Network
from dqgemm.decoder.runner import Prompts
from dqgemm.runtime import ceil_div

_building = threading.Lock()  # building a Network moves its model's tensors, and two threads may share a model


class FusedRunner:
    def __init__(
        self, model: Any, device: torch.device, max_batch: int, max_length: int, kv_bits: int | None, chunk_tokens: int
    ) -> None:
        self.device, self.chunk_tokens, self.requests = device, chunk_tokens, 0
        pages = max_batch * ceil_div(max_length, PAGE_SIZE)
        with _building:
            self.network = network = Network(model, max_length, pages, kv_bits)
        # The graphs read and write these tensors, so they are only ever changed in place.
        self.pages = torch.arange(pages, dtype=torch.int32, device=device).view(max_batch, -1)
        self.lengths = self.pages.new_zeros(max_batch)
        self.embedded = self.pages.new_zeros(max_batch, network.hidden_size, dtype=network.dtype)
        self.logits = self.embedded.new_zeros(max_batch, network.vocabulary)
        self.graphs = StepGraphs(device) if device.type == "cuda" else None

    def prefill(self, prompts: Prompts) -> Tensor:
        network, lengths, start = self.network, prompts.lengths, 0
        requests, longest, ids = len(lengths), int(lengths.max()), _padded_on_the_right(prompts)
        last = torch.empty_like(self.embedded[:requests])
        while start < longest:
            (rows,) = torch.where(lengths > start)
            width = min(ceil_div(self.chunk_tokens, len(rows)), longest - start)
            ends = (lengths[rows] - start).clamp(max=width) - 1 + width * torch.arange(len(rows), device="cpu")
            rows, ends = (indices.to(self.device, non_blocking=True) for indices in (rows, ends))
            embedded = network.embed(ids[rows, start : start + width].flatten())
            batch = Batch(self.lengths.new_full(rows.shape, start), self.pages[rows], input_bits=8)
            last[rows] = network.hidden_states(embedded, batch)[ends]
            start += width
        network.head(last, out=self.logits[:requests])
        self.lengths[:requests].copy_(lengths, non_blocking=True)
        self.requests = requests
        return self.logits[:requests]

    def step(self, tokens: Tensor) -> Tensor:
        self.network.embed(tokens, out=self.embedded[: self.requests])
        if self.graphs:
            self.graphs.run(self._run_step, self.requests)
        else:
            self._run_step(self.requests)
        self.lengths += 1
        return self.logits[: self.requests]

    def resume(self, caches: list[Any], lengths: Tensor, requests: int) -> None:
        """Takes over a batch before the first step of its own. `caches` has each block's keys and values."""
        attentions = (branch.work for branch in self.network.branches if isinstance(branch.work, Attention))
        for attention, cache in zip(attentions, caches, strict=True):
            attention.cache = cache
        self.lengths, self.requests = lengths, requests

    def _run_step(self, requests: int) -> None:
        batch = Batch(self.lengths[:requests], self.pages[:requests])
        self.network.head(self.network.hidden_states(self.embedded[:requests], batch), out=self.logits[:requests])


def _padded_on_the_right(prompts: Prompts) -> Tensor:
    """So padding is cached only where later tokens will overwrite it. It repeats each prompt's last token."""
    columns = prompts.ids.shape[1]
    places = torch.arange(columns, device=prompts.ids.device) + (~prompts.mask).sum(1, keepdim=True)
    return prompts.ids.gather(1, places.clamp(max=columns - 1))
