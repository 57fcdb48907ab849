"""The token ids that a model is calibrated on: the caller's, or text that the model writes itself."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby
from typing import Any, Literal

import torch
from torch import Tensor, nn

from dqgemm.convert.progress import progress_bar

Calibration = Tensor | Sequence[Tensor] | Literal["self"]

BATCH_TOKENS = 2048  # of one forward pass
OWN_LENGTH, OWN_BATCH, OWN_MOST_BATCHES = 512, 32, 4
TOKENS_PER_COLUMN = 8  # a Hessian needs several times more tokens than it has columns


def token_samples(tokens: Any) -> list[Tensor]:
    """Checked token ids, as 1-D int64 tensors on the CPU."""
    expected = "calibration must be 'self' or token ids: a [samples, length] tensor, or a sequence of 1-D tensors"
    if isinstance(tokens, str | bytes) or not isinstance(tokens, Iterable):
        raise TypeError(
            f"{expected}, not {tokens!r:.80}. dqgemm.integrations.calibration.calibration_tokens reads text"
        )
    if isinstance(tokens, Tensor) and tokens.dim() != 2:
        raise ValueError(f"{expected}, but it has shape {list(tokens.shape)}")
    samples = []
    for index, item in enumerate(tokens):
        sample = torch.tensor(item) if isinstance(item, list) and all(isinstance(i, int) for i in item) else item
        if not isinstance(sample, Tensor):
            raise TypeError(f"{expected}, but sample {index} is a {type(item).__name__}")
        if sample.dim() != 1:
            raise ValueError(f"{expected}, but sample {index} has shape {list(sample.shape)}")
        if not len(sample):
            continue
        if sample.is_floating_point() or sample.is_complex() or sample.dtype == torch.bool:
            raise TypeError(f"{expected}, but sample {index} is {sample.dtype}")
        samples.append(sample.to("cpu", torch.int64))
    if not samples:
        raise ValueError("calibration has no tokens")
    return samples


def calibration_batches(model: nn.Module, calibration: Calibration, columns: int, progress: bool) -> list[Tensor]:
    """Unpadded [samples, length] batches that `model` can run. `columns` is the input width of its widest layer."""
    embedding = _embedding(model)
    context = getattr(_text_config(model), "max_position_embeddings", None) or 0
    if isinstance(calibration, str) and calibration == "self":
        samples = _own_text(model, min(OWN_LENGTH, context) if context > 1 else OWN_LENGTH, columns, progress)
    else:
        samples = token_samples(calibration)
    # On a GPU, an id or a position out of range would end the process's use of CUDA.
    low, high = map(int, torch.cat(samples).aminmax())
    if low < 0 or high >= embedding.num_embeddings:
        raise ValueError(
            f"calibration has token ids from {low} to {high}, but the model's vocabulary has {embedding.num_embeddings}"
        )
    if context > 1:
        samples = [piece for sample in samples for piece in sample.split(context)]
    return [
        batch.to(embedding.weight.device)
        for length, equals in groupby(sorted(samples, key=len), key=len)
        for batch in torch.stack(list(equals)).split(max(1, BATCH_TOKENS // length))
    ]


def _embedding(model: Any) -> nn.Embedding:
    owner = model.get_input_embeddings() if hasattr(model, "get_input_embeddings") else model
    for module in owner.modules():
        if isinstance(module, nn.Embedding):
            return module
    raise TypeError(f"calibration needs a model that takes token ids, but {type(model).__name__} has no nn.Embedding")


def _text_config(model: Any) -> Any:
    config: Any = getattr(model, "config", None)
    return config.get_text_config() if hasattr(config, "get_text_config") else config


@contextmanager
def _plain_generation(model: Any) -> Iterator[None]:
    """Clear the model's penalties, stop rules and search, which transformers would merge into any config we passed."""
    config = model.generation_config  # changed in place, because a wrapper such as PEFT's shares it
    special = ("bos_token_id", "eos_token_id", "decoder_start_token_id")
    own, config.__dict__ = vars(config), vars(type(config)(**{name: getattr(config, name) for name in special}))
    try:
        yield
    finally:
        config.__dict__ = own


def _own_text(model: Any, length: int, columns: int, progress: bool) -> list[Tensor]:
    """Text sampled from the model, with a private random generator so that it is the same every time."""
    if not hasattr(model, "generate"):
        raise TypeError(f"calibration='self' needs a model that generates text, unlike {type(model).__name__}")
    embedding = _embedding(model)
    vocabulary, device = embedding.num_embeddings, embedding.weight.device
    batches = min(-(-TOKENS_PER_COLUMN * columns // (OWN_BATCH * length)), OWN_MOST_BATCHES)
    generator = torch.Generator().manual_seed(0)
    starts = torch.randint(vocabulary, (batches, OWN_BATCH, 1), generator=generator, device="cpu")
    bos = getattr(_text_config(model), "bos_token_id", None)
    if isinstance(bos, int) and 0 <= bos < vocabulary:
        starts.fill_(bos)

    def draw(_: Tensor, logits: Tensor) -> Tensor:
        """Sample a token and mask all others. transformers' own sampling would use the global generator."""
        bar.update(len(logits))
        cumulative = logits[:, :vocabulary].softmax(-1).cumsum(-1)
        uniform = torch.rand(len(logits), 1, generator=generator, device="cpu").to(cumulative)
        chosen = torch.searchsorted(cumulative, uniform * cumulative[:, -1:]).clamp_(max=cumulative.shape[1] - 1)
        return torch.full_like(logits, -torch.inf).scatter_(1, chosen, 0.0)

    options = {
        "min_new_tokens": length - 1,  # no sample ends early
        "max_new_tokens": length - 1,
        "pad_token_id": 0,
        "use_cache": True,
        "disable_compile": True,
    }
    samples: list[Tensor] = []
    bar = progress_bar(total=starts.numel() * (length - 1), desc="Writing text", unit="token", show=progress)
    with bar, _plain_generation(model):
        for start in starts.to(device):
            text = model.generate(start, attention_mask=torch.ones_like(start), logits_processor=[draw], **options)
            # The first position has activations like no other, and users' inputs may or may not start with BOS.
            samples += [*text[::2].cpu(), *text[1::2, 1:].cpu()]
    return samples
