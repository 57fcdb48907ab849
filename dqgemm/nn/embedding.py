"""QuantEmbedding: nn.Embedding with a packed weight, which an output layer can multiply by as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from dqgemm.gemm import cuda
from dqgemm.gemm.operators import dequantize_op
from dqgemm.nn.packed_module import PackedModule, refuse_act_order
from dqgemm.nn.weight_view import WeightView
from dqgemm.quant import PackedWeight, check_packed, dequantize, empty_packed, prepack, quantize
from dqgemm.quant.header import flatten_weight
from dqgemm.quant.layout import HALF_DTYPES
from dqgemm.quant.lookup import ID_DTYPES, dequantize_rows
from dqgemm.runtime.tracing import needs_operator

GROUP_SIZES = {8: 128, 4: 32}  # by bits: the default, and what `embedding_bits` gives


class QuantEmbedding(PackedModule, nn.Embedding):
    """The rows of a packed integer weight, times `embed_scale`, in the dtype that a float weight would have.

    The constructor makes a table of zeros, to load a state dict into.
    """

    embed_scale: float | None = None
    rounds_scale = False  # Gemma rounds its scale to the weight's dtype before it multiplies
    max_norm, norm_type, scale_grad_by_freq, sparse = None, 2.0, False, False  # PEFT reads these
    _takes_act_order = False
    _is_hf_initialized = True  # transformers must not try to initialize it

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        *,
        bits: int = 8,
        group_size: int | None = None,
        symmetric: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.num_embeddings, self.embedding_dim, self.padding_idx = num_embeddings, embedding_dim, padding_idx
        self._weight_dtype = dtype = dtype or torch.get_default_dtype()
        group_size = GROUP_SIZES.get(bits, 128) if group_size is None else group_size
        self._set_packed("", empty_packed(num_embeddings, embedding_dim, bits, group_size, symmetric, dtype, device))

    @classmethod
    def from_float(
        cls, embedding: nn.Embedding, bits: int = 8, group_size: int | None = None, symmetric: bool = False
    ) -> "QuantEmbedding":
        """Quantize an nn.Embedding, or one of transformers' scaled ones, which stays as it is."""
        if not is_plain_embedding(embedding):
            raise TypeError(f"expected an nn.Embedding that only looks rows up, but got a {type(embedding).__name__}")
        if embedding.weight.is_meta:
            raise ValueError("the weight is on the meta device, so it has no values: load the layer first")
        group_size = GROUP_SIZES.get(bits, 128) if group_size is None else group_size
        return cls.like(embedding, prepack(quantize(embedding.weight.detach(), bits, group_size, symmetric)))

    @classmethod
    def like(cls, embedding: nn.Embedding, packed: PackedWeight | None = None) -> "QuantEmbedding":
        """One that does with `packed` what `embedding` does with its own weight. Without it, on the meta device."""
        rows, columns = embedding.weight.shape
        layer = cls(rows, columns, embedding.padding_idx, device="meta", dtype=embedding.weight.dtype)
        layer.take_scale_of(embedding)
        if packed is not None:
            check_packed(packed)
            layer._set_packed("", packed)
        return layer.train(embedding.training)

    def take_scale_of(self, embedding: Any) -> None:
        if _is_scaled(embedding):
            self.rounds_scale = hasattr(embedding, "scalar_embed_scale")
            self.embed_scale = embedding.scalar_embed_scale if self.rounds_scale else embedding.embed_scale

    def _set_packed(self, prefix: str, packed: PackedWeight) -> None:
        refuse_act_order([packed])
        if packed.format.weight_type != "int":
            raise ValueError(f"an embedding must have integer weights, not {packed.format.weight_type}")
        super()._set_packed(prefix, packed)

    @property
    def packed(self) -> PackedWeight:
        return self._get_packed("")

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """A read-only stand-in for nn.Embedding's weight, which takes no memory until its values are used."""
        if torch.compiler.is_compiling():
            return dequantize_op(*flatten_weight(self.packed), self._weight_dtype)
        return _TableView(self.packed, self._weight_dtype)

    def dequantize(self) -> Tensor:
        """The weight as float32 [num_embeddings, embedding_dim], without `embed_scale`."""
        return dequantize(self.packed)

    def forward(self, input: Tensor) -> Tensor:
        rows = _look_up(self.packed, input, self._weight_dtype)
        if self.embed_scale is None:
            return rows
        return rows * (rows.new_full((), self.embed_scale) if self.rounds_scale else self.embed_scale)

    def extra_repr(self) -> str:
        return f"{self.num_embeddings}, {self.embedding_dim}, {self._scheme_repr()}"


def _look_up(packed: PackedWeight, ids: Tensor, dtype: torch.dtype) -> Tensor:
    """One kernel where that can be. PyTorch's operators give the same bits, and a tracer can follow them."""
    is_on_gpu = ids.is_cuda and ids.device == packed.words.device
    if is_on_gpu and dtype in HALF_DTYPES and ids.dtype in ID_DTYPES and not needs_operator(ids, packed.words):
        return cuda.dequantize_pieces(packed, dtype, ids, 1).squeeze(-2)
    return dequantize_rows(packed, ids).to(dtype)


class _TableView(WeightView):
    """Gemma 4 reads one row of its embedding's weight in every step, which must not dequantize the others."""

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func is Tensor.__getitem__ and isinstance(table := args[0], cls):
            row, *columns = args[1] if isinstance(args[1], tuple) and args[1] else (args[1],)
            if type(row) is int and 0 <= row < len(table):
                index = table.packed.words.new_full((), row)
                return _look_up(table.packed, index, table.dtype)[tuple(columns)]
        return super().__torch_function__(func, types, args, kwargs)


def is_plain_embedding(module: nn.Module) -> bool:
    """Whether the module is a float embedding that looks rows up, and at most multiplies them by a number."""
    if not isinstance(module, nn.Embedding) or isinstance(module, QuantEmbedding) or module.max_norm is not None:
        return False
    is_plain = _is_scaled(module) or type(module).forward is nn.Embedding.forward
    return is_plain and module.state_dict().keys() == {"weight"}


def _is_scaled(module: nn.Module) -> bool:
    kind = type(module)
    return kind.__name__.endswith("ScaledWordEmbedding") and kind.__module__.startswith("transformers.")
