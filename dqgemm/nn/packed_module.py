"""What the quantized layers share: packed weights kept as ordinary buffers."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from dqgemm.gemm.checks import check_input_bits
from dqgemm.nn.markers import FLOAT_NAMES, is_marker
from dqgemm.quant import PackedWeight, WeightFormat
from dqgemm.quant.header import TENSORS, checked_weight, read_header, write_header
from dqgemm.quant.storage import ALIGNMENT, allocate


class _Slot(NamedTuple):
    """One packed weight of a module. It holds no weights itself, so that offloading the buffers frees them."""

    format: WeightFormat
    header: Tensor  # the header buffer when it was last known to say `format`
    keys: tuple[str, ...]  # the buffers' names: the header, then PackedWeight's tensors


class PackedModule(nn.Module):
    """Keeps each weight in buffers named `prefix` + header, words, records, exponent, columns and g_idx."""

    _takes_act_order = True
    _weight_dtype = torch.bfloat16  # the dtype that a float layer's weight would have, after any casts of the module
    _input_bits = 16

    def __init__(self) -> None:
        nn.Module.__init__(self)  # not nn.Linear's, which would allocate a float weight
        self._slots: dict[str, _Slot] = {}

    @property
    def bits(self) -> int:
        return self._format.bits

    @property
    def group_size(self) -> int:
        return self._format.group_size

    @property
    def weight_type(self) -> str:
        return self._format.weight_type

    @property
    def input_bits(self) -> int:
        """8 allows a GPU to round the activations to 8 bits, which it does only where that is faster."""
        return self._input_bits

    @input_bits.setter
    def input_bits(self, input_bits: int) -> None:
        self._input_bits = check_input_bits(input_bits)

    @property
    def _format(self) -> WeightFormat:
        """That of the first weight."""
        return next(iter(self._slots.values())).format

    def _scheme_repr(self) -> str:
        kind = f"bits={self.bits}" if self.weight_type == "int" else f"weight_type={self.weight_type}"
        return f"{kind}, group_size={self.group_size}" + (", input_bits=8" if self.input_bits == 8 else "")

    def _set_packed(self, prefix: str, packed: PackedWeight) -> None:
        header = write_header(packed.format, packed.words.device)
        keys = tuple(prefix + name for name in ("header", *TENSORS))
        for key, tensor in zip(keys, (header, *packed[1:]), strict=True):
            self.register_buffer(key, tensor)
        # A new dict, because shallow copies of a module share the old one.
        self._slots = {**self._slots, prefix: _Slot(packed.format, header, keys)}

    def _get_packed(self, prefix: str) -> PackedWeight:
        """Read from the buffers at every call: offloading and functional_call swap them without telling us."""
        format, known_header, (header, words, records, exponent, columns, g_idx) = self._slots[prefix]
        buffers: dict[str, Any] = self._buffers
        is_tracing = is_dynamo_compiling()
        if not is_tracing and buffers[header] is not known_header:
            self._accept_swapped_buffers(prefix, buffers[header])
        fields = (format, buffers[words], buffers[records], buffers[exponent], buffers[columns], buffers[g_idx])
        if is_tracing:
            return PackedWeight(*fields)
        return tuple.__new__(PackedWeight, fields)  # skips the named tuple's Python constructor

    def _accept_swapped_buffers(self, prefix: str, header: Tensor) -> None:
        """Shapes alone cannot tell float16 scales from bfloat16 ones."""
        if not _is_readable(header):
            return
        slot = self._slots[prefix]
        if (format := read_header(header)) != slot.format:
            raise RuntimeError(
                f"the buffers of a layer of {slot.format} were swapped for those of {format}: "
                "only load_state_dict can change a layer's format"
            )
        for key in slot.keys[1:]:  # offloading to disk maps them from a file, at any offset
            if (tensor := self._buffers[key]) is not None and _is_readable(tensor) and tensor.data_ptr() % ALIGNMENT:
                self._buffers[key] = tensor.clone()
        self._slots = {**self._slots, prefix: slot._replace(header=header)}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        def move_only(tensor: Tensor) -> Tensor:
            """Packed data follows a module between devices, but takes no new dtype or memory format."""
            if tensor.is_floating_point():
                return fn(tensor)
            flat = tensor.flatten()
            moved = fn(flat)
            if moved.dtype != tensor.dtype:  # Module.type casts integers too
                return tensor.to(moved.device)
            return tensor if moved is flat else moved.view(tensor.shape)

        for prefix in self._slots:
            words = self._get_packed(prefix).words  # checks a swapped header before it is rewritten below
        self._weight_dtype = fn(words.new_empty(0, dtype=self._weight_dtype)).dtype
        super()._apply(move_only, recurse)
        for prefix, slot in self._slots.items():
            header = self.get_buffer(slot.keys[0])
            if header is not slot.header:  # to_empty leaves it unwritten
                header = self._buffers[slot.keys[0]] = write_header(slot.format, header.device)
                self._slots = {**self._slots, prefix: slot._replace(header=header)}
        return self

    def _load_from_state_dict(
        self, state_dict: dict[str, Any], prefix: str, local_metadata: dict[str, Any], *args: Any, **kwargs: Any
    ) -> None:
        assign = local_metadata.get("assign_to_params_buffers", False)
        try:
            saved = {name: _read_state(state_dict, prefix, slot) for name, slot in self._slots.items()}
            if not self._takes_act_order:
                refuse_act_order(packed for packed in saved.values() if packed is not None)
            for name, parameter in self.named_parameters(recurse=False):
                if (shape := state_dict.get(prefix + name, parameter).shape) != parameter.shape:
                    raise ValueError(f"its {name} has shape {[*shape]}, but the layer's has {[*parameter.shape]}")
        except (TypeError, ValueError) as error:
            layer = prefix[:-1] or type(self).__name__
            raise RuntimeError(f"cannot load the state of {layer}: {error}") from error

        for name, packed in saved.items():
            if packed is None:
                continue
            if is_marker(state_dict.get(marker := prefix + FLOAT_NAMES[name])):
                del state_dict[marker]
            own, keys = self._slots[name].format, self._slots[name].keys
            act_order = packed.g_idx is not None
            state_dict.update({prefix + k: t for k, t in zip(keys[1:], packed[1:], strict=True) if t is not None})
            if assign:
                self._set_packed(name, packed)
                state_dict[prefix + keys[0]] = self._slots[name].header
            elif packed.format != own or act_order != (self._buffers[keys[-1]] is not None):
                self._set_packed(name, allocate(packed.format, act_order, self.get_buffer(keys[1]).device))
        super()._load_from_state_dict(state_dict, prefix, local_metadata, *args, **kwargs)


def bias_parameter(bias: Tensor) -> nn.Parameter:
    """A Parameter is shared, because it may be tied or known to an optimizer. Another tensor is copied and frozen."""
    return bias if isinstance(bias, nn.Parameter) else nn.Parameter(bias.detach().clone(), requires_grad=False)


def refuse_act_order(stacks: Iterable[PackedWeight]) -> None:
    for stack in stacks:
        if stack.columns is not None or stack.g_idx is not None:
            raise ValueError("embeddings and stacked experts cannot have act-order (columns and g_idx)")


def _is_readable(tensor: Tensor) -> bool:
    is_real = type(tensor) is Tensor and not tensor.is_meta and not torch.compiler.is_compiling()
    if not is_real or torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active():
        return False
    return not (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def _read_state(state_dict: dict[str, Any], prefix: str, slot: _Slot) -> PackedWeight | None:
    """The checked weight that a state dict holds for this slot, if it holds any part of one."""
    entries: list[Any] = [state_dict.get(prefix + key) for key in slot.keys]
    if all(entry is None for entry in entries):
        return None
    header, *tensors = entries
    # The version comes first: a newer layout may have other tensors.
    format = slot.format if header is None or header.is_meta else read_header(header)
    required = slot.keys if any(entry is not None for entry in entries[4:]) else slot.keys[:4]
    if missing := [key for key, entry in zip(required, entries, strict=False) if entry is None]:
        raise ValueError(f"it lacks {', '.join(missing)}, and a packed weight loads whole or not at all")
    # An act-order weight's groups are given by its g_idx, and may be of a size that no constructor takes.
    grouping = ["group_size"] if tensors[-1] is None else []
    for field in ("out_features", "in_features", "weight_type", "bits", *grouping):
        if (theirs := getattr(format, field)) != (ours := getattr(slot.format, field)):
            raise ValueError(f"it has {field}={theirs}, but the layer has {field}={ours}")
    return checked_weight(format, tensors)
