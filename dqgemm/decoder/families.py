"""The model families that have a fused step, each described by how its block differs from Llama's."""

from collections.abc import Callable
from typing import Any, NamedTuple

from dqgemm.experts.router import Router


class Family(NamedTuple):
    """Strings are the names of attributes in transformers' modules."""

    body: str = "model"
    scales_embedding: bool = False

    # A block's norms: before and after its attention, and before and after its MLP.
    norms: tuple[str, str | None, str, str | None] = ("input_layernorm", None, "post_attention_layernorm", None)
    epsilon: str = "variance_epsilon"
    gain_offset: int = 0  # what a norm adds to its weight

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    has_qk_norm: bool = False
    has_sinks: bool = False
    window: Callable[[Any], int | None] = lambda attention: None
    rotary_by_layer_type: bool = False
    repeats_angles: bool = True  # the rotary module's tables hold each angle twice

    gate_up: tuple[str, ...] = ("gate_proj", "up_proj")
    activation: str = "act_fn"
    routing: Callable[[Any], Router] | None = None  # of an MLP with experts


def _of_layer(attention: Any) -> int | None:
    return attention.sliding_window


def _of_model(attention: Any) -> int | None:
    return attention.config.sliding_window


_QWEN3 = Family(has_qk_norm=True, window=_of_layer)
_GEMMA3 = _QWEN3._replace(
    scales_embedding=True,
    norms=("input_layernorm", "post_attention_layernorm", "pre_feedforward_layernorm", "post_feedforward_layernorm"),
    epsilon="eps",
    gain_offset=1,
    rotary_by_layer_type=True,
)

FAMILIES = {
    "LlamaForCausalLM": Family(),
    "MistralForCausalLM": Family(window=_of_model),
    "MixtralForCausalLM": Family(window=_of_model, routing=lambda mlp: Router(mlp.gate.weight, mlp.gate.top_k, True)),
    "Qwen2ForCausalLM": Family(window=_of_layer),
    "Qwen3ForCausalLM": _QWEN3,
    "Qwen3MoeForCausalLM": _QWEN3._replace(
        routing=lambda mlp: Router(mlp.gate.weight, mlp.gate.top_k, mlp.gate.norm_topk_prob)
    ),
    "Gemma3ForCausalLM": _GEMMA3,
    "Gemma3ForConditionalGeneration": _GEMMA3._replace(body="model.language_model"),
    "GptOssForCausalLM": Family(
        has_sinks=True,
        window=_of_layer,
        repeats_angles=False,
        routing=lambda mlp: Router(mlp.router.weight, mlp.router.top_k, True, mlp.router.bias),
    ),
    "Phi3ForCausalLM": Family(
        qkv=("qkv_proj",), window=_of_model, gate_up=("gate_up_proj",), activation="activation_fn"
    ),
}
