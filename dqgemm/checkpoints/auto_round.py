"""auto-round's own export: GPTQ's or AWQ's tensors, under settings of its own."""

from dqgemm.checkpoints.awq import AwqReader
from dqgemm.checkpoints.config import Settings
from dqgemm.checkpoints.gptq import GptqReader
from dqgemm.checkpoints.reader import Reader

# The layout that each packing format stands for. The first is auto-round's default.
_LAYOUTS = {
    "auto_round:auto_gptq": "gptq",
    "auto_round:gptq": "gptq",
    "auto_round:gptqmodel": "gptq_v2",
    "auto_round": "gptq_v2",
    "auto_round:auto_awq": "awq",
    "auto_round:awq": "awq",
}
_FLOAT_BITS = 16  # a layer with this many bits, or more, is not quantized


def auto_round_reader(settings: Settings) -> Reader:
    """A layer's tensors tell which scheme it has, so the names and patterns that the settings list are not needed."""
    for key in ("rotation_config", "hadamard_config"):
        settings.forbid(key, "it needs transforms at run time")
    # Early versions named the packing format `backend`. Later ones keep that key for a choice of kernels.
    is_early = not settings.get("packing_format", str, "") and settings.get("backend", str, "auto") != "auto"
    layout = _LAYOUTS[settings.choice("backend" if is_early else "packing_format", *_LAYOUTS)]

    base = {"bits": settings.get("bits", int), "group_size": settings.get("group_size", int)}
    overrides = [*settings.get("extra_config", dict, {}).values(), *settings.get("dynamic", dict, {}).values()]
    schemes = []
    for rule in (settings, *map(Settings, overrides)):
        scheme = {key: rule.get(key, int, value) for key, value in base.items()}
        if scheme["bits"] < _FLOAT_BITS:
            rule.choice("data_type", "int", "int_sym", "int_asym")
            schemes.append(scheme)
    if not schemes:
        raise ValueError(f"bits is {base['bits']}, so no layer is quantized")
    if layout == "awq":
        return AwqReader(*map(Settings, schemes))
    dynamic = {str(number): scheme for number, scheme in enumerate(schemes)}
    return GptqReader(Settings({**schemes[0], "checkpoint_format": layout, "dynamic": dynamic}))
