"""Chooses each next token as transformers does, from the same settings."""

from typing import Any

import torch
from torch import Tensor

from dqgemm.decoder.graphs import capture_lock

# Each setting's value where neither the caller nor the model gives one.
DEFAULTS = {
    "eos_token_id": None,
    "pad_token_id": None,
    "repetition_penalty": 1.0,
    "temperature": 1.0,
    "top_k": 50,
    "top_p": 1.0,
    "min_p": None,
}
# Settings that would change transformers' result, and the values with which they do nothing.
UNIMPLEMENTED = {
    **dict.fromkeys(("num_beams", "num_return_sequences", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias", "stop_strings")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "exponential_decay_length_penalty", "max_time")),
    **dict.fromkeys(("watermarking_config", "top_h")),
    **{"typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0, "penalty_alpha": 0, "return_dict_in_generate": False},
}


def _setting(name: str, config: Any, given: dict[str, Any]) -> Any:
    """The caller's value, or else that of the model's generation config. Passing None turns a setting off."""
    stored = getattr(config, name, None)
    return given.get(name, DEFAULTS.get(name) if stored is None else stored)


def check_settings(config: Any, given: dict[str, Any]) -> None:
    if unknown := sorted(given.keys() - DEFAULTS.keys() - UNIMPLEMENTED.keys()):
        raise NotImplementedError(f"Decoder.generate does not implement {', '.join(unknown)}")
    for name, neutral in UNIMPLEMENTED.items():
        if (value := _setting(name, config, given)) not in (None, neutral, []):
            origin = "" if name in given else f", from the model's generation config: pass {name}=None"
            raise NotImplementedError(f"Decoder.generate does not implement {name}={value}{origin}")


class Sampler:
    def __init__(self, config: Any, do_sample: bool, given: dict[str, Any], vocabulary: int, device: torch.device):
        import transformers

        check_settings(config, given)
        stops, pad, penalty, temperature, top_k, top_p, min_p = (_setting(name, config, given) for name in DEFAULTS)
        self.do_sample, self.processors = do_sample, transformers.LogitsProcessorList()
        if penalty not in (None, 1):
            self.processors.append(transformers.RepetitionPenaltyLogitsProcessor(float(penalty)))
        if do_sample and temperature not in (None, 1):
            self.processors.append(transformers.TemperatureLogitsWarper(float(temperature)))
        if do_sample and top_k not in (None, 0):
            self.processors.append(transformers.TopKLogitsWarper(top_k))
        if do_sample and top_p not in (None, 1):
            self.processors.append(transformers.TopPLogitsWarper(top_p))
        if do_sample and min_p is not None:
            self.processors.append(transformers.MinPLogitsWarper(min_p))

        stops = torch.as_tensor([] if stops is None else stops, dtype=torch.int64, device="cpu").flatten()
        stop_ids: list[int] = stops.tolist()
        self.is_stop = torch.isin(torch.arange(vocabulary, device="cpu"), stops).to(device)
        self.pad = int(pad) if pad is not None else stop_ids[0] if stop_ids else 0
        self.marks_padding = pad is not None and self.pad not in stop_ids

    def __call__(self, sequences: Tensor, logits: Tensor) -> Tensor:
        scores = self.processors(sequences, logits.float()) if self.processors else logits
        if not self.do_sample:
            return scores.argmax(-1)
        with capture_lock:
            return scores.float().softmax(-1).multinomial(1)[:, 0]
