"""Draws bench.gemm's JSON as speed-up and roofline plots, or bench.attention's as bar charts."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator, StrMethodFormatter

from bench.report import OURS, Row, speed_ups, summed
from dqgemm.quant.formats import codec_class

# Label, colour and marker. The colours are Okabe and Ito's, which colour-blind readers can tell apart.
STYLES = {
    OURS: ("dqgemm", "#D55E00", "o"),
    "marlin": ("Marlin", "#0072B2", "s"),
    "machete": ("Machete", "#009E73", "^"),
    "humming": ("Humming", "#CC79A7", "D"),
    "cutlass-e4m3": ("CUTLASS, e4m3 activations", "#000000", "+"),
    "humming-e4m3": ("Humming, e4m3 activations", "#CC79A7", "*"),
    "tinygemm": ("tinygemm", "#E69F00", "v"),
    "cutlass": ("dequantize, then CUTLASS", "#56B4E9", "x"),
    "cublas": ("cuBLAS, unquantized", "#555555", "."),
}
ATTENTION_STYLES = {
    "fa2": ("FlashAttention-2", "#555555"),
    "cudnn": ("cuDNN", "#009E73"),
    "fa3": ("FlashAttention-3", "#0072B2"),
    "flashmla": ("FlashMLA", "#CC79A7"),
    OURS: STYLES[OURS][:2],
}
ATTENTION_TITLES = {"prefill": "Prefill attention", "decode": "Decode attention", "mla": "Latent decode attention"}

Plot = tuple[str, str, Callable[[Axes], None]]  # a file name's ending, a title, and what to draw


def describe(results: dict[str, Any], model: str) -> str:
    settings = results["settings"]
    weight_type = settings.get("weight_type", "int")
    name = f"int{settings['bits']}" if weight_type == "int" else weight_type
    size = codec_class(weight_type).fixed_group_size or settings["group"]
    group = "per channel" if size == -1 else f"group {size}"
    modes = [mode for mode in ("asymmetric", "act_order", "batch_invariant", "spaced") if settings[mode]]
    weights = ", ".join([name, group, settings["dtype"], *modes]).replace("_", "-")
    return f"One {model} block's linear layers on {results['device']}\n{weights}"


def draw_line(axes: Axes, contender: str, xs: Sequence[float], ys: Sequence[float]) -> None:
    label, colour, marker = STYLES[contender]
    width, order = (2.5, 3) if contender == OURS else (1.2, 2)
    if xs:
        axes.plot(xs, ys, label=label, color=colour, marker=marker, markersize=5, linewidth=width, zorder=order)


def draw_speed_up(axes: Axes, rows: list[Row], results: dict[str, Any]) -> None:
    baseline = "cublas" if summed(rows, "cublas") else None
    for contender in STYLES:
        ratios = speed_ups(rows, contender, baseline)
        draw_line(axes, contender, list(ratios), list(ratios.values()))
    axes.set_xscale("log", base=2)
    axes.set_xticks(sorted({row["tokens"] for row in rows}))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.set(xlabel="tokens", ylabel=f"speed-up over {'cuBLAS' if baseline else 'the fastest peer'}", ylim=(0, None))


def draw_roofline(axes: Axes, rows: list[Row], results: dict[str, Any]) -> None:
    """Every contender is placed at the quantized problem's intensity, whatever it moves itself."""
    flop, intensity = {}, {}
    for tokens in {row["tokens"] for row in rows}:
        block = [row for row in rows if row["tokens"] == tokens]
        flop[tokens] = sum(2 * tokens * row["n"] * row["k"] for row in block)
        intensity[tokens] = flop[tokens] / sum(row["bytes"] for row in block)
    for contender in STYLES:
        times = summed(rows, contender)
        draw_line(axes, contender, [intensity[m] for m in times], [flop[m] / us / 1e6 for m, us in times.items()])

    bandwidth, peak = results["roof"]["tb_per_s"], results["roof"]["tflop_per_s"]
    corners = sorted([min(intensity.values()) / 1.5, peak / bandwidth, max(intensity.values()) * 1.5])
    label = f"measured roof: {bandwidth:.2f} TB/s, {peak:.0f} TFLOP/s"
    axes.plot(corners, [min(peak, bandwidth * x) for x in corners], "k--", linewidth=1, label=label)
    axes.set(xscale="log", yscale="log", xlabel="FLOP per byte of the quantized problem", ylabel="TFLOP/s")


def gemm_plots(results: dict[str, Any]) -> Iterator[Plot]:
    def draw(curves: Callable[..., None], rows: list[Row], axes: Axes) -> None:
        curves(axes, rows, results)
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(StrMethodFormatter("{x:g}"))
        axes.grid(alpha=0.25)

    for model in dict.fromkeys(row["model"] for row in results["rows"]):
        rows = [row for row in results["rows"] if row["model"] == model]
        for kind, curves in (("speed-up", draw_speed_up), ("roofline", draw_roofline)):
            yield f"{model}-{kind}", describe(results, model), partial(draw, curves, rows)


def draw_rates(rows: list[Row], axes: Axes) -> None:
    contenders = [name for name in ATTENTION_STYLES if any(name in row["us"] for row in rows)]
    for place, name in enumerate(contenders):
        label, colour = ATTENTION_STYLES[name]
        width = 0.8 / len(contenders)
        rates = [row["work"] / row["us"][name] / 1e6 if name in row["us"] else 0 for row in rows]
        axes.bar(
            [x - 0.4 + place * width for x in range(len(rows))], rates, width, align="edge", label=label, color=colour
        )
    labels = [
        "\n".join(f"{value:,}" if isinstance(value, int) else value for value in row["case"].values()) for row in rows
    ]
    axes.set_xticks(range(len(rows)), labels, fontsize=7)
    axes.set(xlabel=", ".join(rows[0]["case"]), ylabel=rows[0]["unit"], axisbelow=True, xmargin=0.01, ymargin=0.15)
    axes.grid(axis="y", alpha=0.25)


def attention_plots(results: dict[str, Any]) -> Iterator[Plot]:
    for suite, title in ATTENTION_TITLES.items():
        if rows := [row for row in results["rows"] if row["suite"] == suite]:
            yield suite, f"{title} on {results['device']}, {results['settings']['dtype']}", partial(draw_rates, rows)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.plot", description=__doc__)
    parser.add_argument("json", nargs="?", type=Path, default=Path("build/bench/gemm.json"))
    parser.add_argument("--output", type=Path, help="a folder; by default, the JSON's")
    args = parser.parse_args(argv)
    try:
        results = json.loads(args.json.read_text())
    except (OSError, ValueError) as error:
        sys.exit(f"cannot read {args.json}, which `python -m bench.gemm` writes: {error}")
    if "roof" not in results and "suites" not in results.get("settings", ()):
        sys.exit(f"{args.json} was not written by bench.gemm or bench.attention")
    folder = args.output or args.json.parent
    folder.mkdir(parents=True, exist_ok=True)

    for name, title, draw in (gemm_plots if "roof" in results else attention_plots)(results):
        figure = Figure(figsize=(7.5, 4.5), dpi=150, layout="constrained")
        axes = figure.subplots()
        draw(axes)
        axes.set_title(title, fontsize=11)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, fontsize=9, ncols=1 if "roof" in results else 4)
        path = folder / f"{args.json.stem}-{name}.png"
        figure.savefig(path)
        print(f"wrote {path}")


if __name__ == "__main__":
    main()
