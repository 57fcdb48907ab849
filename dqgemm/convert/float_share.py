"""Telling the user when much of a quantized model is still in float, and why."""

import logging
from collections import Counter, defaultdict

from torch import nn

from dqgemm.convert.model_classes import packed_parameter_count

logger = logging.getLogger(__name__)

NOTEWORTHY_SHARE = 0.25  # at 4 bits, the float parameters then take more memory than all the packed ones
LEAST_LISTED_SHARE = 0.01


def report_float_share(model: nn.Module, reasons: dict[str, str]) -> None:
    """`reasons` says, by name, why linear layers and experts were left. The model may be on the meta device."""
    tied = getattr(model, "all_tied_weights_keys", None) or ()  # before loading, these are still separate tensors
    sizes: defaultdict[str, Counter[str]] = defaultdict(Counter)  # for each reason, the sizes of what it covers
    for key, parameter in model.named_parameters():
        if not (parameter.is_meta and key in tied):
            name = key.rpartition(".")[0]
            if isinstance(model.get_submodule(name), nn.Embedding):
                sizes["embeddings"][name] += parameter.numel()
            elif name in reasons:
                sizes[reasons[name]][name] += parameter.numel()
            else:
                sizes["tensors that are no linear layer's weight"][key] += parameter.numel()
    packed, left = packed_parameter_count(model), sum(modules.total() for modules in sizes.values())
    if not packed or left < NOTEWORTHY_SHARE * (total := packed + left):
        return
    parts = [
        f"{modules.total() / total:.0%} in {reason}, such as {modules.most_common(1)[0][0]}"
        for reason, modules in sorted(sizes.items(), key=lambda item: -item[1].total())
        if modules.total() >= LEAST_LISTED_SHARE * total
    ]
    logger.warning("%.0f%% of the model's parameters stay in float: %s", 100 * left / total, "; ".join(parts))
