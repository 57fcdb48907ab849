"""How a model is called on a calibration batch, and which of the batch's tokens are padding."""

from collections.abc import Collection
from inspect import signature
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dqgemm.convert.own_text import text_config
from dqgemm.convert.residence import moved
from dqgemm.convert.samples import Batch, token_embedding

OWN_ANSWER_LENGTH = 128


class ModelInputs(NamedTuple):
    args: tuple[Tensor, ...]
    kwargs: dict[str, Any]
    device: torch.device  # they go there only for a call

    def passed_to(self, function: Any, **options: Any) -> Any:
        return function(*moved(self.args, self.device), **moved(self.kwargs, self.device), **options)

    def masks(self) -> list[Tensor]:
        """Which tokens are no padding, for the encoder and the decoder if they have any."""
        masks = [self.kwargs.get(key) for key in ("attention_mask", "decoder_attention_mask")]
        padded = [mask for mask in masks if isinstance(mask, Tensor) and mask.dim() == 2 and not mask.all()]
        return [mask.to(self.device) != 0 for mask in padded]


def model_inputs(model: Any, batch: Batch, layers: Collection[nn.Module], device: torch.device | None) -> ModelInputs:
    """For `device`, or else the model's, and in its dtype. `layers` are those that must see every token."""
    like = next(parameter for parameter in model.parameters() if parameter.is_floating_point())
    args, kwargs = ((batch,), {}) if isinstance(batch, Tensor) else ((), dict(batch))
    for key, value in kwargs.items():
        if isinstance(value, Tensor) and value.is_floating_point():
            kwargs[key] = value.to(like.dtype)
    inputs = ModelInputs(args, kwargs, device or (token_embedding(model).weight if args else like).device)
    if not is_of_transformers(model):
        return inputs

    parameters = signature(model.forward).parameters
    if not getattr(getattr(model, "config", None), "is_encoder_decoder", False):
        kwargs.pop("labels", None)  # a loss would need all the logits
    elif model.can_generate() and not kwargs.keys() & {"decoder_input_ids", "decoder_inputs_embeds", "labels"}:
        kwargs |= _own_answers(model, inputs)
    if "use_cache" in parameters or hasattr(text_config(model), "use_cache"):
        kwargs["use_cache"] = False  # a cache would grow with every repeated call
    if "logits_to_keep" in parameters and "labels" not in kwargs and _head(model).isdisjoint(layers):
        kwargs["logits_to_keep"] = 1
    return inputs


def is_of_transformers(model: nn.Module) -> bool:
    return hasattr(model, "get_output_embeddings")


def _head(model: Any) -> set[nn.Module]:
    """The modules that `logits_to_keep` hides tokens from. BERT's head has a layer before the output layer."""
    return set(model.modules()) - set(getattr(model, "base_model", model).modules()) | {model.get_output_embeddings()}


def _own_answers(model: Any, inputs: ModelInputs) -> dict[str, Tensor]:
    """The decoder's inputs, for a batch that has only the encoder's: the model's greedy translation or transcript."""
    config = text_config(model)
    context = getattr(config, "max_position_embeddings", None) or getattr(config, "max_target_positions", 0)
    length = min(OWN_ANSWER_LENGTH, context // 2 or OWN_ANSWER_LENGTH)  # Whisper's prompt needs room too
    options = {"do_sample": False, "num_beams": 1, "return_dict_in_generate": True, "disable_compile": True}
    ids = inputs.passed_to(model.generate, max_new_tokens=length, **options)["sequences"]
    padding = model.generation_config.pad_token_id
    is_real = torch.ones_like(ids) if padding is None else (ids != padding).long()
    is_real[:, 0] = 1  # T5 starts with its padding token
    return {"decoder_input_ids": ids, "decoder_attention_mask": is_real}
