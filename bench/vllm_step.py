"""A Llama-3-8B decode step made of vLLM's kernels and one peer's GEMM, without a scheduler or a sampler."""

import torch
import torch.nn.functional as F
from torch import Tensor

from bench.attention_peers import fa3_decode
from bench.peers import PEERS, Linear, load_vllm
from bench.shapes import MODELS
from bench.timing import Call, Entry, attempt, build_copies, race
from bench.weights import Weight

DTYPE, EPSILON = torch.bfloat16, 1e-5
GAIN = 0.25  # with a larger one, rounding errors grow through the random layers
LAYERS, HEADS, KV_HEADS, HEAD_SIZE, VOCABULARY, PAGE = 32, 32, 8, 128, 128256, 16
DISTINCT_BLOCKS = 4  # the layers take turns with these weights, which are several times L2's size
GEMMS = ("marlin", "machete", "humming")


class VllmStep:
    def __init__(self) -> None:
        load_vllm()
        weights = [Weight(layer.n, layer.k, 4, 128, DTYPE) for layer in MODELS["llama3-8b"]]
        self.blocks = {
            name: build_copies(name, lambda name=name: [PEERS[name](weight) for weight in weights], DISTINCT_BLOCKS)
            for name in GEMMS
        }
        self.table = torch.randn(VOCABULARY, HEADS * HEAD_SIZE, dtype=DTYPE, device="cuda")

    def microseconds(self, batch: int, context: int) -> dict[str, float]:
        """For each GEMM. Its graph is checked against its eager run."""
        pages = batch * -(-context // PAGE)
        caches = torch.randn(LAYERS, 2, pages, PAGE, KV_HEADS, HEAD_SIZE, dtype=DTYPE, device="cuda")
        page_table = torch.randperm(pages, dtype=torch.int32, device="cuda").view(batch, -1)
        steps = {
            name: self._step(blocks, caches, page_table, context) for name, blocks in self.blocks.items() if blocks
        }
        logits = {name: attempt(name, step) for name, step in steps.items()}
        return race({name: Entry([steps[name]] * 2, right) for name, right in logits.items() if right is not None})

    def _step(self, blocks: list[list[Linear]], caches: Tensor, page_table: Tensor, context: int) -> Call:
        ops, batch = torch.ops._C, len(page_table)
        tokens = torch.randint(VOCABULARY, (batch,), device="cuda")
        positions = torch.full_like(tokens, context - 1)
        slots = page_table[:, -1].long() * PAGE + (context - 1) % PAGE
        lengths, like_queries = positions.int() + 1, caches.new_empty(batch, 1, HEADS, HEAD_SIZE)
        attend = fa3_decode(like_queries, caches[0, 0], lengths, page_table)
        angles = torch.rand(context, HEAD_SIZE // 2, device="cuda") * 6
        rotary = torch.cat([angles.cos(), angles.sin()], 1).to(DTYPE)
        gain, one = torch.full_like(self.table[0], GAIN), torch.ones((), device="cuda")

        def step() -> Tensor:
            x = self.table[tokens]
            residual = torch.zeros_like(x)
            for layer, (keys, values) in enumerate(caches):
                qkv, output, gate_up, down = blocks[layer % len(blocks)]
                ops.fused_add_rms_norm(x, residual, gain, EPSILON)
                q, k, v = qkv(x).split([heads * HEAD_SIZE for heads in (HEADS, KV_HEADS, KV_HEADS)], 1)
                ops.rotary_embedding(positions, q, k, HEAD_SIZE, rotary, True)
                q, k, v = (part.view(batch, -1, HEAD_SIZE) for part in (q, k, v))
                torch.ops._C_cache_ops.reshape_and_cache_flash(k, v, keys, values, slots, "auto", one, one)
                x = output(attend(keys, values, q[:, None]).view(batch, -1))
                ops.fused_add_rms_norm(x, residual, gain, EPSILON)
                both = gate_up(x)
                hidden = x.new_empty(batch, both.shape[1] // 2)
                ops.silu_and_mul(hidden, both)
                x = down(hidden)
            ops.fused_add_rms_norm(x, residual, gain, EPSILON)
            return F.linear(x, self.table)

        return step
