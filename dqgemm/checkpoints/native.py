"""Our own format: a model's state dict, in safetensors files. docs/checkpoints.md describes it."""

from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.reader import Parts, Reader, Scheme, Shape
from dqgemm.gemm.checks import check_input_bits
from dqgemm.nn.markers import FLOAT_NAMES
from dqgemm.quant import PackedWeight
from dqgemm.quant.header import FORMAT_VERSION, TENSORS, checked_weight, read_header


class NativeReader(Reader):
    markers, others = ("header", "words", "records"), ("exponent", "columns", "g_idx")

    def __init__(self, settings: Settings | None = None) -> None:
        if settings:
            check_version(settings.get("format_version", int))
            self.input_bits = check_input_bits(settings.get("input_bits", int, 16))

    def place(self, key: str) -> tuple[str, str] | None:
        module, dot, last = key.rpartition(".")
        for prefix, float_name in FLOAT_NAMES.items():
            if last.startswith(prefix) and (part := last.removeprefix(prefix)) in self.markers + self.others:
                return module + dot + float_name, part
        return None

    def scheme(self, parts: Parts, shape: Shape) -> Scheme:
        if "header" not in parts:
            raise ValueError("header is missing")
        format = read_header(parts["header"])  # first, because a newer layout may have other tensors
        if missing := [name for name in ("words", "records", "exponent") if name not in parts]:
            raise ValueError(f"{missing[0]} is missing")
        if (stated := (format.out_features, format.in_features)) != shape:
            raise ValueError(f"its header says {list(stated)}, but the model's layer is {list(shape)}")
        return Scheme(format.bits, format.group_size, "columns" in parts or "g_idx" in parts, format.weight_type)

    def read(self, parts: Parts, shape: Shape) -> PackedWeight:
        if self.scheme(parts, shape).act_order and not {"columns", "g_idx"} <= parts.keys():
            raise ValueError("an act-order weight needs both columns and g_idx")
        return checked_weight(read_header(parts["header"]), [parts.get(name) for name in TENSORS])


def check_version(version: object) -> None:
    if version != FORMAT_VERSION:
        advice = ": upgrade dqgemm" if isinstance(version, int) and version > FORMAT_VERSION else ""
        raise ValueError(f"it has format version {version!r}, but this dqgemm reads version {FORMAT_VERSION}{advice}")
