"""The generation loop. It gives transformers' result, but launches each step before it reads the last one's token."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dqgemm.decoder.graphs import capture_lock
from dqgemm.decoder.runner import Prompts, Runner
from dqgemm.decoder.sampler import Rules, Sampler, rules_of
from dqgemm.decoder.settings import Generation
from dqgemm.quant.layout import FLOAT_DTYPES


class Answers:
    """A batch's sequences as they grow, and the scores and logits that the settings ask to keep.

    It takes any settings: transformers' processors and criteria run where the prompts are.
    """

    latest: Tensor  # on the host: each request's last token
    are_finished: Tensor  # on the host

    def __init__(self, prompts: Prompts, generation: Generation) -> None:
        self.generation, config = generation, generation.config
        self.start = self.end = prompts.ids.shape[1]
        room = (0, config.max_new_tokens)
        self.sequences = torch.nn.functional.pad(prompts.ids, room)
        self.counted = torch.nn.functional.pad(_penalized_ids(prompts), room)
        self.finished = prompts.mask.new_zeros(len(prompts.ids))
        stops = config.eos_token_id
        self.pad = None if not stops else stops[0] if config.pad_token_id is None else int(config.pad_token_id)
        keeps = config.return_dict_in_generate
        self.scores: tuple[Tensor, ...] | None = () if keeps and config.output_scores else None
        self.logits: tuple[Tensor, ...] | None = () if keeps and config.output_logits else None

    @contextmanager
    def extending(self, logits: Tensor) -> Iterator[Tensor]:
        """Gives each request's next token, on the logits' device. The host has it after the `with` block."""
        scores = self._processed(logits)
        if self.generation.config.do_sample:
            with capture_lock:
                tokens = scores.float().softmax(-1).multinomial(1)[:, 0]
        else:
            tokens = scores.argmax(-1)
        if self.scores is not None:
            self.scores += (scores.to(torch.float32, copy=scores is logits),)
        self.counted[:, self.end] = tokens
        results = self._append(tokens), self.finished
        self.latest, self.are_finished = (result.to("cpu", non_blocking=True, copy=True) for result in results)
        with _then_waiting(logits.is_cuda):
            yield tokens

    def _append(self, tokens: Tensor) -> Tensor:
        """Returns the tokens as they are shown, with padding for finished requests."""
        shown = tokens.clone() if self.pad is None else tokens.masked_fill(self.finished, self.pad)
        self.sequences[:, self.end] = shown
        self.end += 1
        self.finished |= self.generation.criteria(self.sequences[:, : self.end], self.scores)
        return shown

    def _processed(self, logits: Tensor) -> Tensor:
        from transformers import RepetitionPenaltyLogitsProcessor

        scores = logits.to(torch.float32, copy=True) if self.generation.processors else logits
        for processor in self.generation.processors:
            ids = self.counted if isinstance(processor, RepetitionPenaltyLogitsProcessor) else self.sequences
            scores = processor(ids[:, : self.end], scores)
        return scores


class KernelAnswers(Answers):
    """For the common settings on a GPU. One kernel chooses the tokens, and the host keeps and checks the sequences."""

    def __init__(self, prompts: Prompts, generation: Generation, rules: Rules, vocabulary: int) -> None:
        self.sampler = Sampler(rules, _penalized_ids(prompts), vocabulary)
        super().__init__(Prompts(*(tensor.cpu() for tensor in prompts)), generation)
        self.are_finished = self.finished

    @contextmanager
    def extending(self, logits: Tensor) -> Iterator[Tensor]:
        tokens = self.sampler(logits)
        with _then_waiting(is_cuda=True):
            yield tokens
        self.latest = self._append(self.sampler.on_host())


def generate(runner: Runner, prompts: Prompts, generation: Generation, streamer: Any) -> Answers:
    logits = runner.prefill(prompts)
    answers = _answers(prompts, generation, logits)
    for remaining in reversed(range(generation.config.max_new_tokens)):
        if answers.logits is not None:
            answers.logits += (logits.to(torch.float32, copy=True),)
        with answers.extending(logits) as tokens:
            if remaining and tokens.is_cuda:
                logits = runner.step(tokens)
        if streamer is not None:
            streamer.put(answers.latest)
        if not remaining or answers.are_finished.all():
            break
        if not tokens.is_cuda:  # the CPU cannot work ahead, so an early step would only delay the token
            logits = runner.step(tokens)
    return answers


def _answers(prompts: Prompts, generation: Generation, logits: Tensor) -> Answers:
    """A caller's own criteria may expect the sequences on the model's device. transformers' run anywhere."""
    from transformers import EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria

    config, stock = generation.config, (EosTokenCriteria, MaxLengthCriteria, MaxTimeCriteria, StopStringCriteria)
    is_plain = all(type(criterion) in stock for criterion in generation.criteria) and not config.output_scores
    rules = rules_of(generation.processors, config.do_sample)
    if is_plain and rules and logits.is_cuda and logits.dtype in FLOAT_DTYPES:
        return KernelAnswers(prompts, generation, rules, logits.shape[1])
    return Answers(prompts, generation)


def _penalized_ids(prompts: Prompts) -> Tensor:
    """For the repetition penalty, padding is replaced by a token that counts anyway."""
    return prompts.ids.where(prompts.mask, prompts.ids[:, -1:])


@contextmanager
def _then_waiting(is_cuda: bool) -> Iterator[None]:
    """After the `with` block, waits for what was launched before it, but not for what the block launches."""
    launched = torch.cuda.current_stream().record_event() if is_cuda else None
    try:
        yield
    finally:
        if launched:
            launched.synchronize()
