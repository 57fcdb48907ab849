"""What a Decoder asks of each way to run a model."""

from typing import NamedTuple, Protocol

from torch import Tensor


class Prompts(NamedTuple):
    """A checked batch, padded on the left."""

    ids: Tensor  # int64 [requests, columns]; the padding is as the caller gave it, so it may hold any number
    mask: Tensor  # bool [requests, columns], true for tokens
    lengths: Tensor  # int64 [requests], on the host


class Runner(Protocol):
    """Holds one batch. The logits [requests, vocabulary] that it returns may be overwritten by its next call."""

    def prefill(self, prompts: Prompts) -> Tensor: ...

    def step(self, tokens: Tensor) -> Tensor: ...
