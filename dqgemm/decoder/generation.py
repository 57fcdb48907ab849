"""The generation loop. It gives transformers' result, but launches each step before it reads the last one's token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dqgemm.decoder.graphs import capture_lock
from dqgemm.decoder.runner import Prompts, Runner
from dqgemm.decoder.settings import Generation


class Answers:
    """A batch's sequences as they grow, and the scores and logits that the settings ask to keep."""

    def __init__(self, prompts: Prompts, generation: Generation) -> None:
        self.generation, config = generation, generation.config
        self.start = self.end = prompts.ids.shape[1]
        room = (0, config.max_new_tokens)
        self.sequences = torch.nn.functional.pad(prompts.ids, room)
        # For the repetition penalty, padding is replaced by a token that counts anyway.
        self.counted = torch.nn.functional.pad(prompts.ids.where(prompts.mask, prompts.ids[:, -1:]), room)
        self.finished = prompts.mask.new_zeros(len(prompts.ids))
        stops = config.eos_token_id
        self.pad = None if not stops else stops[0] if config.pad_token_id is None else int(config.pad_token_id)
        keeps = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if keeps and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if keeps and config.output_logits else None

    def extend(self, logits: Tensor) -> Tensor:
        """Chooses each request's next token. A finished request's is shown as padding, but returned as it is."""
        scores = self._processed(logits)
        if self.generation.config.do_sample:
            with capture_lock:
                tokens = scores.float().softmax(-1).multinomial(1)[:, 0]
        else:
            tokens = scores.argmax(-1)
        if self.scores is not None:
            self.scores += (scores.to(torch.float32, copy=scores is logits),)
        if self.logits is not None:
            self.logits += (logits.to(torch.float32, copy=True),)
        self.counted[:, self.end] = tokens
        self.sequences[:, self.end] = tokens if self.pad is None else tokens.masked_fill(self.finished, self.pad)
        self.end += 1
        self.finished |= self.generation.criteria(self.sequences[:, : self.end], self.scores)
        return tokens

    def _processed(self, logits: Tensor) -> Tensor:
        from transformers import RepetitionPenaltyLogitsProcessor

        scores = logits.to(torch.float32, copy=True) if self.generation.processors else logits
        for processor in self.generation.processors:
            ids = self.counted if isinstance(processor, RepetitionPenaltyLogitsProcessor) else self.sequences
            scores = processor(ids[:, : self.end], scores)
        return scores


def generate(runner: Runner, prompts: Prompts, generation: Generation, streamer: Any) -> Answers:
    answers, logits = Answers(prompts, generation), runner.prefill(prompts)
    for remaining in reversed(range(generation.config.max_new_tokens)):
        tokens = answers.extend(logits)
        with _fetching(answers.sequences[:, answers.end - 1], answers.finished) as (shown, finished):
            if remaining and tokens.is_cuda:
                logits = runner.step(tokens)
        if streamer is not None:
            streamer.put(shown)
        if not remaining or finished.all():
            break
        if not tokens.is_cuda:  # the CPU cannot work ahead, so an early step would only delay the token
            logits = runner.step(tokens)
    return answers


@contextmanager
def _fetching(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Copies on the host, ready after the `with` block. The wait does not include what the block launches."""
    copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
    copied = torch.cuda.current_stream().record_event() if tensors[0].is_cuda else None
    yield copies
    if copied:
        copied.synchronize()
