"""The vLLM plugin: `vllm serve MODEL --quantization dqgemm`. docs/vllm.md describes it."""


def register() -> None:
    """The entry point, which vLLM calls in each of its processes."""
    from vllm.model_executor.layers.quantization import register_quantization_config

    from dqgemm.integrations.vllm.config import DqgemmQuantization
    from dqgemm.quant.header import METHOD

    register_quantization_config(METHOD)(DqgemmQuantization)
