"""Chooses tokens in one kernel, for the settings that most models use. csrc/kernels/decoder/sample.cuh explains how."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dqgemm import _C
from dqgemm.decoder.graphs import capture_lock
from dqgemm.runtime import Kernel, Struct, addresses, bind_kernel, ceil_div, current_stream, device_facts, plan_cache
from dqgemm.runtime.clusters import cluster_size
from dqgemm.runtime.names import FLOAT_TYPES

THREADS = 1024
BLOCK_TOKENS = 10 * THREADS  # what a block loads at once


class Sampling(Struct, pointers=("logits", "delays", "scores", "is_seen", "tokens", "host_tokens")):
    type: int
    vocabulary: int
    blocks: int
    top_k: int
    penalty: float
    inverse_penalty: float
    inverse_temperature: float
    top_p: float
    min_p: float


SAMPLE = Kernel("decoder/sample.cuh", "dq::sample", Sampling)


class Rules(NamedTuple):
    """The settings after `do_sample` apply in this order, and do nothing at their defaults."""

    do_sample: bool
    penalty: float = 1.0
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0


def rules_of(processors: Iterable[Any], do_sample: bool) -> Rules | None:
    """What these processors of transformers' do, or None if the kernel cannot stand in for them."""
    import transformers

    fields = {
        transformers.RepetitionPenaltyLogitsProcessor: "penalty",
        transformers.TemperatureLogitsWarper: "temperature",
        transformers.TopKLogitsWarper: "top_k",
        transformers.TopPLogitsWarper: "top_p",
        transformers.MinPLogitsWarper: "min_p",
    }
    usual = {"filter_value": -math.inf, "min_tokens_to_keep": 1, "prompt_ignore_length": None}
    later_kinds, settings = iter(fields), {}
    for processor in processors:
        if type(processor) not in later_kinds:  # the search uses up the kinds that it passes
            return None
        for name, default in usual.items():
            if isinstance(value := getattr(processor, name, default), Tensor) or value != default:
                return None
        settings[fields[type(processor)]] = getattr(processor, fields[type(processor)])
    return Rules(do_sample, **settings)


class Sampler:
    """For one batch on a GPU. It takes from torch's generator what torch.multinomial would, and draws the same tokens.

    Args:
        prompts: [requests, columns] ids that the penalty applies to, besides those that it chooses.
    """

    def __init__(self, rules: Rules, prompts: Tensor, vocabulary: int) -> None:
        self.rules, requests = rules, len(prompts)
        self.delays = self.scores = self.is_seen = None
        if rules.do_sample:
            self.delays, self.scores = (prompts.new_empty(requests, vocabulary, dtype=torch.float32) for _ in range(2))
        if rules.penalty != 1:  # an embedding may have more tokens than the output layer, and a spare column takes them
            seen = prompts.new_zeros(requests, vocabulary + 1, dtype=torch.uint8)
            self.is_seen = seen.scatter_(1, prompts.clamp(max=vocabulary), 1)[:, :-1].contiguous()
        self.tokens = prompts.new_empty(requests, dtype=torch.int64)
        # The kernel writes to the host's memory itself. A copy would hold up the next step.
        self.host_tokens = torch.empty(requests, dtype=torch.int64, device="cpu", pin_memory=True)

    def __call__(self, logits: Tensor) -> Tensor:
        """Each request's next token, in a tensor that the next call overwrites."""
        if self.delays is not None:
            with capture_lock:
                self.delays.exponential_()
        index, tensors = logits.get_device(), (logits.contiguous(), self.delays, self.scores, self.is_seen)
        pointers = addresses(*tensors, self.tokens, self.host_tokens)
        _bind_sampler(self.rules, logits.dtype, *logits.shape, index)(current_stream(index), *pointers)
        return self.tokens

    def on_host(self) -> Tensor:
        """The same tokens, once the caller has waited for the kernel."""
        if -1 in (tokens := self.host_tokens.tolist()):
            raise RuntimeError(f"cannot sample for request {tokens.index(-1)}: its scores are NaN or infinite")
        return self.host_tokens


@plan_cache
def _bind_sampler(rules: Rules, dtype: torch.dtype, requests: int, vocabulary: int, index: int) -> _C.Launch:
    blocks = cluster_size(device_facts(index), requests, most=ceil_div(vocabulary, BLOCK_TOKENS))
    arguments = Sampling(
        type=FLOAT_TYPES[dtype],
        vocabulary=vocabulary,
        blocks=blocks,
        top_k=rules.top_k if rules.top_k < vocabulary else 0,
        penalty=rules.penalty,
        inverse_penalty=1 / rules.penalty,
        inverse_temperature=1 / rules.temperature,
        top_p=rules.top_p,
        min_p=rules.min_p,
    )
    return bind_kernel(SAMPLE, index, (requests * blocks, 1), THREADS, arguments, cluster=blocks)
