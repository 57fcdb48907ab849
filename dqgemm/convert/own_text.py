"""Calibration text that a model writes itself, with a private random generator so that it is the same every time."""

from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dqgemm.convert.progress import progress_bar

TEXT_BATCH, TEXT_LENGTH = 32, 512
CHAT_BATCH, CHAT_LENGTH = 64, 256  # many short conversations cover more topics than a few long ones
MOST_BATCHES = 4
TOKENS_PER_COLUMN = 8  # a Hessian needs several times more tokens than it has columns
LONGEST_QUESTION = 80


class ChatFormat(NamedTuple):
    """The tokens that a chat template puts around messages. As `calibration`, it asks for the model's own chats."""

    opening: list[int]  # up to the user's first word
    before_answer: list[int]
    after_answer: list[int]  # up to the user's next word
    question_ends: frozenset[int]
    answer_ends: frozenset[int]


class _Conversation:
    """Lets the model write both sides, and puts in the template's tokens wherever it ends a turn.

    That a chat model asks good questions when it is given only the start of a user's turn is from Magpie (Xu et al.).
    """

    def __init__(self, format: ChatFormat) -> None:
        self.format, self.is_asking, self.written = format, True, 0
        self.pending: deque[int] = deque()

    def next_token(self, drawn: int) -> int:
        if self.pending:
            return self.pending.popleft()
        ends = self.format.question_ends if self.is_asking else self.format.answer_ends
        if drawn not in ends and not (self.is_asking and self.written == LONGEST_QUESTION):
            self.written += 1
            return drawn
        self.pending += self.format.before_answer if self.is_asking else self.format.after_answer
        self.is_asking, self.written = not self.is_asking, 0
        return self.pending.popleft()


def own_text(model: Any, embedding: Any, context: int, columns: int, progress: bool) -> list[Tensor]:
    """`columns` is the input width of the model's widest layer."""
    generator = torch.Generator().manual_seed(0)
    shape = _batch_count(columns, min(TEXT_LENGTH, context) * TEXT_BATCH), TEXT_BATCH, 1
    starts = torch.randint(embedding.num_embeddings, shape, generator=generator, device="cpu")
    bos = getattr(text_config(model), "bos_token_id", None)
    if isinstance(bos, int) and 0 <= bos < embedding.num_embeddings:
        starts.fill_(bos)
    texts = _continued(model, embedding, starts, min(TEXT_LENGTH, context) - 1, None, generator, progress)
    # The first position has activations like no other, and users' inputs may or may not start with BOS.
    return [text[index % 2 :] for index, text in enumerate(texts)]


def own_conversations(
    model: Any, embedding: Any, context: int, columns: int, format: ChatFormat, progress: bool
) -> list[Tensor]:
    new_tokens = min(CHAT_LENGTH, context - len(format.opening))
    if new_tokens < 1:
        raise ValueError(f"the chat template's {len(format.opening)} opening tokens fill the model's context")
    starts = torch.tensor(format.opening, device="cpu").repeat(
        _batch_count(columns, new_tokens * CHAT_BATCH), CHAT_BATCH, 1
    )
    return _continued(model, embedding, starts, new_tokens, format, torch.Generator().manual_seed(0), progress)


def text_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


@contextmanager
def _plain_generation(model: Any, keep: Sequence[str]) -> Iterator[None]:
    """Clear the model's penalties, stop rules and search, which transformers would merge into any config we passed."""
    config = model.generation_config  # changed in place, because a wrapper such as PEFT's shares it
    own, config.__dict__ = vars(config), vars(type(config)(**{name: getattr(config, name) for name in keep}))
    try:
        yield
    finally:
        config.__dict__ = own


def _batch_count(columns: int, batch_tokens: int) -> int:
    return min(-(-TOKENS_PER_COLUMN * columns // batch_tokens), MOST_BATCHES)


def _continued(
    model: Any,
    embedding: Any,
    starts: Tensor,
    new_tokens: int,
    format: ChatFormat | None,
    generator: torch.Generator,
    progress: bool,
) -> list[Tensor]:
    """Samples of the model's own distribution, after each of `starts` [batches, samples, tokens]. None ends early."""

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Sample a token and mask all others. transformers' own sampling would use the global generator."""
        bar.update(len(logits))
        cumulative = logits[:, : embedding.num_embeddings].softmax(-1).cumsum(-1)
        uniform = torch.rand(len(logits), 1, generator=generator, device="cpu").to(cumulative)
        chosen = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp_(max=cumulative.shape[1] - 1)
        if chats:
            drawn = chosen.flatten().tolist()
            chosen = chosen.new_tensor([[chat.next_token(token)] for chat, token in zip(chats, drawn, strict=True)])
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    options = {"max_new_tokens": new_tokens, "pad_token_id": 0, "use_cache": True, "disable_compile": True}
    keep = ["bos_token_id", "decoder_start_token_id"]
    if format is None:  # plain text never has the end-of-text token, whereas a chat needs it to end a turn
        options["min_new_tokens"], keep = new_tokens, [*keep, "eos_token_id"]
    samples: list[Tensor] = []
    bar = progress_bar(total=starts[..., 0].numel() * new_tokens, desc="Writing text", unit="token", show=progress)
    with bar, _plain_generation(model, keep):
        for start in starts.to(embedding.weight.device):
            chats = [_Conversation(format) for _ in start] if format else []
            text = model.generate(start, attention_mask=torch.ones_like(start), logits_processor=[draw], **options)
            samples += text.cpu()
    return samples
