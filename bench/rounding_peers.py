"""Other people's GEMMs that first round the activations to e4m3, with a scale for each token."""

from typing import NamedTuple

import torch
from torch import Tensor

from bench.peers import Linear, humming, load_vllm
from bench.weights import Weight

E4M3, E4M3_MAX = torch.float8_e4m3fn, 448
CODES_TO_SIGNED = 0x88888888 - 2**32  # flipping these bits subtracts the zero point from a word's eight codes


class Peer(NamedTuple):
    linear: Linear
    dense: Tensor  # the weight that it really multiplies by

    def __call__(self, x: Tensor) -> Tensor:
        return self.linear(x)


def round_tokens(x: Tensor) -> tuple[Tensor, Tensor]:
    codes, scales = torch.empty_like(x, dtype=E4M3), x.new_empty(len(x), 1, dtype=torch.float32)
    torch.ops._C.dynamic_per_token_scaled_fp8_quant(codes, x, scales, None)
    return codes, scales


def vllm_cutlass(w: Weight) -> Peer:
    load_vllm()
    if (w.weight_type, w.group_size) == ("fp8", -1):
        return _w8a8(w)
    if (w.weight_type, w.bits, w.group_size, w.dtype) == ("int", 4, 128, torch.bfloat16):
        return _w4a8(w)
    raise NotImplementedError("FP8 per channel, or int4 in groups of 128 with bfloat16, only")


def _w8a8(w: Weight) -> Peer:
    values, scales = w.codes.view(E4M3).clone(), w.scales.float()

    def linear(x: Tensor) -> Tensor:
        (codes, token_scales), out = round_tokens(x), x.new_empty(len(x), w.n)
        torch.ops._C.cutlass_scaled_mm(out, codes, values.T, token_scales, scales, None)
        return out

    return Peer(linear, w.dense)


def _w4a8(w: Weight) -> Peer:
    """It looks each code up in a table of its group, and so rounds code times scale to e4m3."""
    ops, (words, scales) = torch.ops._C, w.gptq
    channel_scales = scales.float().abs().amax(0) * 8 / E4M3_MAX
    group_scales = (scales / channel_scales).to(E4M3)
    packed = ops.cutlass_encode_and_reorder_int4b((words ^ CODES_TO_SIGNED).T.contiguous().T)
    torch.cuda.synchronize()  # that ran on the default stream
    tables = ops.cutlass_pack_scale_fp8(group_scales)

    def linear(x: Tensor) -> Tensor:
        codes, token_scales = round_tokens(x)
        return ops.cutlass_w4a8_mm(codes, packed, tables, 128, channel_scales, token_scales, None, None)

    rounded = ((w.codes.view(w.n, -1, 128) - 8.0) * group_scales.float().T[..., None]).to(E4M3)
    return Peer(linear, (rounded.float().flatten(1) * channel_scales[:, None]).to(w.dtype))


def humming_e4m3(w: Weight) -> Peer:
    return Peer(humming(w, {"dtype": "float8e4m3", "group_size": 0}), w.dense)


ROUNDING_PEERS = {"cutlass-e4m3": vllm_cutlass, "humming-e4m3": humming_e4m3}
