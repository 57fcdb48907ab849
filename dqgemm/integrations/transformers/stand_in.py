"""A model that needs the same kernels as a checkpoint, made without loading most of its weights."""

from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping

from dqgemm.integrations.quantizer import DqgemmConfig
from dqgemm.integrations.transformers.plan import LoadingPlan
from dqgemm.integrations.transformers.source import Source


def stand_in(source: Source, config: DqgemmConfig, dtype: torch.dtype) -> Any:
    """On the CPU, and of no use for computing: its float tensors are never written.

    A weight's exact format shows only when it is read. So the first quantized layer of each name, shape and scheme is
    loaded, and stands for all the others.
    """
    model = source.skeleton()
    plan = LoadingPlan(model, source.checkpoint, get_model_conversion_mapping(model), config.recipe())
    first_of_kind: dict[object, str] = {}
    loaded_steps = []
    for step in (step for step in plan.steps if step.scheme):
        kind = step.name.rpartition(".")[2], step.scheme, repr(model.get_submodule(step.name))
        first = first_of_kind.setdefault(kind, step.name)
        if first == step.name:
            loaded_steps.append(step)
        else:
            model.set_submodule(step.name, model.get_submodule(first))
    model.to(dtype).to_empty(device="cpu")
    for step in loaded_steps:
        state = {name.removeprefix(f"{step.name}."): tensor for name, tensor in step.run(torch.device("cpu")).items()}
        model.get_submodule(step.name).load_state_dict(state, strict=False, assign=True)
    return model
