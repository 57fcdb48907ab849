"""Measures the time and memory that prepacking and loading take, on synthetic bfloat16 Llama checkpoints.

Memory is the peak of anonymous memory above that of `import dqgemm`. Mapped files are left out, since the kernel takes
their pages back whenever it needs them. It needs Linux, and disk space for 1.3 times the checkpoint.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from transformers import LlamaConfig, LlamaForCausalLM

from bench.report import count
from dqgemm.checkpoints.writer import write_weights

POLL_SECONDS = 0.005
# Runs in a new process. Importing transformers counts towards memory, but not towards time.
JOB = """
import json, os, sys, dqgemm
status = open("/proc/self/status").read()
from dqgemm.cli import main
from transformers import LlamaForCausalLM
import dqgemm.integrations.transformers.prepack
before = os.times()
{statement}
user, system, _, _, wall = (end - start for start, end in zip(before, os.times()))
print(json.dumps([status, wall, user, system]))
"""
PREPACK = "assert main(['prepack', sys.argv[1], sys.argv[2]]) == 0"
LOAD, LOAD_PREPACKED = "dqgemm.from_pretrained(sys.argv[1])", "dqgemm.from_pretrained(sys.argv[2])"


def parse(argv: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m bench.prepack", description=__doc__)
    parser.add_argument("--layers", nargs="+", type=count, default=[1, 10], help="default: 1 10")
    parser.add_argument("--hidden", type=count, default=4096, help="a multiple of 128 (default: Llama-3-8B's)")
    parser.add_argument("--vocabulary", type=count, default=1024, help="small by default, to time only the layers")
    parser.add_argument("--scratch", type=Path, help="where to put the checkpoints for a while")
    return parser.parse_args(argv)


def write_checkpoint(folder: Path, layers: int, hidden: int, vocabulary: int) -> int:
    heads = hidden // 128
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=hidden * 7 // 2,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        num_key_value_heads=max(1, heads // 4),
        dtype="bfloat16",
    )
    config.save_pretrained(folder)
    with torch.device("meta"):
        state = LlamaForCausalLM(config).state_dict()
    noise = torch.randn(max(tensor.numel() for tensor in state.values()), dtype=torch.bfloat16) / 50
    return write_weights(folder, ((name, noise[: like.numel()].view(like.shape)) for name, like in state.items()))


def anonymous_bytes(status: str) -> int:
    match = re.search(r"RssAnon:\s*(\d+) kB", status)
    return int(match[1]) * 1024 if match else 0  # a process that has ended has none


def measure(statement: str, *folders: Path) -> tuple[float, float, float, int]:
    """Seconds by the clock, in user code and in the kernel; and bytes."""
    command = [sys.executable, "-c", JOB.format(statement=statement), *map(str, folders)]
    with tempfile.TemporaryFile("w+") as log:
        job, peak = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True), 0
        while job.poll() is None:
            peak = max(peak, anonymous_bytes(Path(f"/proc/{job.pid}/status").read_text()))
            time.sleep(POLL_SECONDS)
        if job.returncode:
            log.seek(0)
            sys.exit(log.read())
    status, wall, user, system = json.loads(job.communicate()[0].splitlines()[-1])
    return wall, user, system, peak - anonymous_bytes(status)


def main(argv: Sequence[str] | None = None) -> None:
    args = parse(argv)
    for layers in args.layers:
        with tempfile.TemporaryDirectory(dir=args.scratch) as scratch:
            source, out = Path(scratch, "float"), Path(scratch, "packed")
            size = write_checkpoint(source, layers, args.hidden, args.vocabulary)
            print(f"{layers} layers, {size / 1e9:.2f} GB, {torch.get_num_threads()} threads")
            for name, statement in (("prepack", PREPACK), ("load float", LOAD), ("load prepacked", LOAD_PREPACKED)):
                wall, user, system, peak = measure(statement, source, out)
                print(
                    f"  {name:14} {wall:6.1f} s (user {user:.1f}, system {system:.1f})  {peak / 1e9:.2f} GB", flush=True
                )


if __name__ == "__main__":
    main()
