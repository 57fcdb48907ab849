"""Layers that use a QuantEmbedding's weight, and hold none themselves. So it is stored, moved and saved once."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.nn.embedding import QuantEmbedding
from dqgemm.nn.linear import QuantLinear
from dqgemm.nn.packed_module import PackedModule
from dqgemm.quant import PackedWeight, WeightFormat


class Tied(PackedModule):
    source: QuantEmbedding

    def __init__(self, source: QuantEmbedding) -> None:
        PackedModule.__init__(self)
        vars(self)["source"] = source  # as a child module, its buffers would be in a state dict twice

    @property
    def _weight_dtype(self) -> torch.dtype:  # type: ignore[override]
        return self.source._weight_dtype

    @property
    def _format(self) -> WeightFormat:
        return self.source._format

    def forward(self, input: Tensor) -> Tensor:
        """It runs where the table is. A device_map takes it for a layer of no size, and may put it anywhere."""
        home = self._get_packed("").words.device
        if home.type == "meta" and not input.is_meta:
            raise RuntimeError("this layer is tied to an embedding that is offloaded: keep the embedding in memory")
        return super().forward(input.to(home)).to(input.device)

    def _get_packed(self, prefix: str) -> PackedWeight:
        return self.source._get_packed(prefix)

    def _set_packed(self, prefix: str, packed: PackedWeight) -> None:
        raise ValueError("its weight is tied to an embedding, which would change with it")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        return nn.Module._apply(self, fn, recurse)


class TiedLinear(Tied, QuantLinear):
    def __init__(self, source: QuantEmbedding, like: nn.Linear) -> None:
        super().__init__(source)
        self.out_features, self.in_features = source.num_embeddings, source.embedding_dim
        self.register_parameter("bias", like.bias)


class TiedEmbedding(Tied, QuantEmbedding):
    def __init__(self, source: QuantEmbedding, like: nn.Embedding) -> None:
        super().__init__(source)
        self.num_embeddings, self.embedding_dim = source.num_embeddings, source.embedding_dim
        self.padding_idx = like.padding_idx
        self.take_scale_of(like)


def tied_to(source: QuantEmbedding, like: Any) -> Tied:
    """What takes the place of `like`, a float linear layer or embedding that shared the source's float weight."""
    return (TiedEmbedding if isinstance(like, nn.Embedding) else TiedLinear)(source, like).train(like.training)
