"""vLLM's linear layers and output head, on QuantLinear."""

from functools import partial
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.linear import LinearMethodBase, QKVParallelLinear
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from dqgemm.checkpoints import CheckpointError
from dqgemm.checkpoints.reader import Parts, Shape
from dqgemm.gemm.linear import linear
from dqgemm.integrations.vllm.inbox import Inbox, placeholder
from dqgemm.integrations.vllm.install import Installer
from dqgemm.integrations.vllm.inventory import Inventory
from dqgemm.integrations.vllm.shards import pack_columns, take_rows
from dqgemm.integrations.vllm.weight_view import Piece, shape_of, weight_view
from dqgemm.nn import QuantLinear
from dqgemm.quant import PackedWeight, join

# The parts of a merged layer that a matrix fills: "q", "k" or "v"; one or several positions; or None for all.
ShardId = str | int | tuple[int, ...] | None


class DqgemmLinearMethod(LinearMethodBase):
    """Gives its layer a `dqgemm` list of QuantLinear: just one, unless the merged matrices differ in format.

    One that the checkpoint left in float is an nn.Linear there.
    """

    def __init__(self, name: str, inventory: Inventory, is_partly_float: bool) -> None:
        self._name, self._is_partly_float = name, is_partly_float
        self._inbox = Inbox(name, inventory, self._keep)
        self._installer = Installer(name, "linear layers", inventory.reader.input_bits)
        self._pieces: dict[int, Piece] = {}  # by their first row in this rank's output
        self._batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def create_weights(
        self,
        layer: Any,
        input_size_per_partition: int,
        output_partition_sizes: list[int],
        input_size: int,
        output_size: int,
        params_dtype: torch.dtype,
        **extra_weight_attrs: Any,
    ) -> None:
        self._layer, self._vllm_loader = layer, extra_weight_attrs["weight_loader"]
        self._rows, self._columns = sum(output_partition_sizes), input_size_per_partition
        self._inbox.add_parameters(layer, "", self._load)
        if self._is_partly_float and not hasattr(layer, "weight"):
            layer.register_parameter("weight", placeholder(params_dtype, partial(self._load, "weight"), output_dim=0))

    def tie_weights(self, layer: nn.Module, embed_tokens: nn.Module) -> nn.Module:
        return layer  # the checkpoint has a quantized head of its own

    def process_weights_after_loading(self, layer: Any) -> None:
        if hasattr(layer, "dqgemm"):  # a layer that two models share
            return
        self._inbox.close()
        starts = sorted(self._pieces)
        pieces = [self._pieces.pop(start) for start in starts]
        if [*starts, self._rows] != [*accumulate((shape_of(piece)[0] for piece in pieces), initial=0)]:
            raise CheckpointError(f"{self._name}: the checkpoint lacks {'some of ' * bool(pieces)}its weights")
        pieces = _joined(pieces)
        self._installer.install(layer, nn.ModuleList(map(_module, pieces)), pieces)
        layer._parameters.pop("weight", None)  # empty, and of the checkpoint's dtype
        layer.weight = weight_view(pieces, layer.params_dtype)
        layer.weight.weight_loader = partial(self._load, "weight")  # which refuses to load again

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        pieces = layer.dqgemm
        if len(pieces) == 1:
            return self._multiply(x, pieces[0], bias)
        results, start = [], 0
        for piece in pieces:
            own_bias = None if bias is None else bias[start : start + piece.out_features]
            if isinstance(piece, QuantLinear):
                results.append(self._multiply(x, piece, own_bias))
            else:
                results.append(F.linear(x, piece.weight, own_bias))
            start += piece.out_features
        return torch.cat(results, dim=-1)

    def _multiply(self, x: Tensor, piece: QuantLinear, bias: Tensor | None) -> Tensor:
        return linear(x, piece.packed, bias, batch_invariant=self._batch_invariant, input_bits=piece.input_bits)

    def _load(self, part: str, param: Tensor, loaded_weight: Tensor, loaded_shard_id: ShardId = None) -> None:
        if self._is_partly_float and part == "weight" and loaded_weight.dtype.itemsize > 1:
            self._inbox.check_open()
            self._keep_float(loaded_shard_id, loaded_weight)
        else:
            self._inbox.put(loaded_shard_id, part, loaded_weight)

    def _stored_shape(self, shard: ShardId) -> Shape:
        layer = self._layer
        heights: dict[Any, int]
        if isinstance(layer, ParallelLMHead):
            return layer.org_vocab_size, layer.embedding_dim
        if isinstance(layer, QKVParallelLinear):  # its output_sizes count a replicated head once for each rank
            queries, keys = layer.total_num_heads, layer.total_num_kv_heads
            heights = {"q": queries * layer.head_size, "k": keys * layer.head_size, "v": keys * layer.v_head_size}
        else:
            heights = dict(enumerate(getattr(layer, "output_sizes", [layer.output_size])))
        shards = heights if shard is None else shard if isinstance(shard, tuple) else [shard]
        if any(each not in heights for each in shards):
            raise ValueError(f"dqgemm does not support {type(layer).__name__}")
        return sum(heights[each] for each in shards), layer.input_size

    def _keep(self, shard: ShardId, parts: Parts) -> None:
        weight = self._inbox.decode(parts, self._stored_shape(shard))
        rows, start = self._own_rows(shard, len(weight.codes))
        first = 0 if self._columns == weight.codes.shape[1] else self._layer.tp_rank * self._columns
        self._pieces[start] = pack_columns(take_rows(weight, rows), first, first + self._columns)

    def _keep_float(self, shard: ShardId, weight: Tensor) -> None:
        """Merged layers are never cut by columns."""
        if weight.shape != (shape := self._stored_shape(shard)):
            raise CheckpointError(f"{self._name}, shard {shard}: weight has shape {[*weight.shape]}, not {[*shape]}")
        rows, start = self._own_rows(shard, len(weight))
        self._pieces[start] = weight[rows].to(self._inbox.device, self._layer.params_dtype)

    def _own_rows(self, shard: ShardId, height: int) -> tuple[Tensor, int]:
        """This rank's rows of the matrix, and where in its output they start. vLLM's loader shards their numbers."""
        numbers = nn.Parameter(torch.zeros(self._rows, dtype=torch.int64, device="cpu"), requires_grad=False)
        vars(numbers).update(output_dim=0)
        self._vllm_loader(numbers, torch.arange(1, height + 1, device="cpu"), *([] if shard is None else [shard]))
        if isinstance(self._layer, ParallelLMHead):  # whose other rows are padding, not those of another matrix
            return numbers - 1, 0
        (places,) = torch.where(numbers > 0)
        return numbers[places] - 1, int(places[0])


def _joined(pieces: list[Piece]) -> list[Piece]:
    packed = [piece for piece in pieces if isinstance(piece, PackedWeight)]
    try:
        return [join(packed)] if len(packed) == len(pieces) > 1 else pieces
    except ValueError:  # their types, bits, group sizes or column orders differ
        return pieces


def _module(piece: Piece) -> nn.Linear:
    if isinstance(piece, PackedWeight):
        return QuantLinear.from_packed(piece)
    module = nn.Linear(piece.shape[1], piece.shape[0], bias=False, device="meta")
    module.weight = nn.Parameter(piece, requires_grad=False)
    return module
