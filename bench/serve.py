"""Times vLLM's engine on a Llama-3-8B with random int4 weights: on its own kernels, and on dqgemm's."""

import argparse
import multiprocessing
import os
import random
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from transformers import LlamaConfig, LlamaForCausalLM

from bench import report
from bench.decoder import LLAMA3_8B
from bench.report import Row, count
from bench.timing import take_turns
from bench.weights import Weight

CONTENDERS: dict[str, dict[str, Any]] = {
    "vllm": {},
    "dqgemm": {"quantization": "dqgemm"},
    "dqgemm-8-bit": {"quantization": "dqgemm", "additional_config": {"dqgemm_input_bits": 8}},
}
PROMPT_TOKENS, STEPS, ROUNDS, GROUP = 512, 128, 3, 128
SYMMETRIC_ZEROS = 0x77777777  # GPTQ stores each zero point less one
ENGINE = {
    "max_model_len": 1024,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    # The engines share the GPU, so each has a cache of a fixed size.
    "gpu_memory_utilization": 0.2,
    "kv_cache_memory_bytes": 6 << 30,
}

_engine: Any = None  # each contender has a process of its own


def write_model(folder: Path, sizes: dict[str, int], device: str = "cuda") -> None:
    """A GPTQ checkpoint."""
    config = LlamaConfig(**sizes, architectures=["LlamaForCausalLM"], dtype="bfloat16")
    with torch.device("meta"):
        skeleton = LlamaForCausalLM(config)
    tensors = {}
    for name, parameter in skeleton.named_parameters():
        if name.endswith("_proj.weight"):
            (n, k), layer = parameter.shape, name.removesuffix(".weight")
            words, scales = Weight(n, k, 4, GROUP, torch.bfloat16, device).gptq
            tensors[f"{layer}.qweight"], tensors[f"{layer}.scales"] = words.cpu(), scales.cpu()
            tensors[f"{layer}.qzeros"] = torch.full((k // GROUP, n // 8), SYMMETRIC_ZEROS, dtype=torch.int32)
            tensors[f"{layer}.g_idx"] = torch.arange(k, dtype=torch.int32) // GROUP
        else:
            tensors[name] = torch.randn(parameter.shape, dtype=torch.bfloat16, device=device).cpu()
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    config.quantization_config = {
        "quant_method": "gptq",
        "bits": 4,
        "group_size": GROUP,
        "sym": True,
        "desc_act": False,
    }
    config.save_pretrained(folder)


def start_engine(folder: Path, options: dict[str, Any]) -> None:
    global _engine
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # so that the engine ends with this process
    os.environ["VLLM_CACHE_ROOT"] = tempfile.mkdtemp(dir=folder)
    from vllm import LLM

    _engine = LLM(str(folder), **ENGINE, **options)


def stop_engines() -> None:
    """An engine's process can take long to end by itself."""
    for process in multiprocessing.active_children():
        process.kill()


def time_generate(batch: int, new_tokens: int) -> float:
    """Seconds."""
    from vllm import SamplingParams

    vocabulary = range(LLAMA3_8B["vocab_size"])
    prompts = [{"prompt_token_ids": random.choices(vocabulary, k=PROMPT_TOKENS)} for _ in range(batch)]
    sampling = SamplingParams(temperature=0, max_tokens=new_tokens, ignore_eos=True, detokenize=False)
    start = time.perf_counter()
    _engine.generate(prompts, sampling, use_tqdm=False)
    return time.perf_counter() - start


def race(engines: dict[str, ProcessPoolExecutor], batch: int, new_tokens: int) -> dict[str, float]:
    def ask(engine: ProcessPoolExecutor) -> float:
        return engine.submit(time_generate, batch, new_tokens).result()

    return take_turns({name: partial(ask, engine) for name, engine in engines.items()}, ROUNDS)


def measure(folder: Path, args: argparse.Namespace) -> Iterator[Row]:
    """Prefill is the time until every prompt has its first token, and decode the further time for STEPS more."""
    with ExitStack() as stack:
        spawn, size = multiprocessing.get_context("spawn"), {"max_num_seqs": max(args.batches)}
        engines = {name: stack.enter_context(ProcessPoolExecutor(1, spawn)) for name in args.only}
        stack.callback(stop_engines)
        for started in [
            engine.submit(start_engine, folder, CONTENDERS[name] | size) for name, engine in engines.items()
        ]:
            started.result()
        for batch in args.batches:
            first, whole = race(engines, batch, 1), race(engines, batch, 1 + STEPS)
            prefill = {name: batch * PROMPT_TOKENS / first[name] for name in engines}
            decode = {name: batch * STEPS / (whole[name] - first[name]) for name in engines}
            yield {"batch": batch, "prefill": prefill, "decode": decode}


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.serve", description=__doc__)
    parser.add_argument("--batches", nargs="+", type=count, default=[1, 16, 64])
    parser.add_argument(
        "--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="the contenders to time"
    )
    parser.add_argument("--json", type=Path, default=Path("build/bench/serve.json"), help="default: %(default)s")
    return parser.parse_args(argv)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    report.require_gpu()
    torch.manual_seed(0)
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        write_model(Path(folder), LLAMA3_8B)
        torch.cuda.empty_cache()
        for row in measure(Path(folder), args):
            for phase in ("prefill", "decode"):
                report.print_times(f"batch={row['batch']} {phase}, tokens/s:", row[phase])
            rows.append(row)
            report.save(args.json, torch.cuda.get_device_name(), vars(args), rows=rows)
    print(f"wrote {args.json}")


if __name__ == "__main__":
    main()
