"""Names a benchmark's result file, and draws it as a PNG beside it."""

import argparse
import json
import math
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

_OURS, _OTHERS = "#c8372d", "#9aa0a6"
_TITLES = {"w4a16": "W4A16", "fp8": "block fp8", "mxfp4": "MXFP4", "mxfp8": "MXFP8"}


def add_result_options(
    parser: argparse.ArgumentParser, formats: Sequence[str] = ("w4a16", "fp8")
) -> None:
    """Add `--format` and `--out`."""
    parser.add_argument("--format", choices=formats, default="w4a16")
    parser.add_argument("--out", type=Path, help="the results; a plot goes beside them")


def result_path(benchmark: str, options: argparse.Namespace) -> Path:
    """Return `--out`, or else the format's file in `bench/results`."""
    suffix = "" if options.format == "w4a16" else f"-{options.format}"
    suffix += "-a8" if getattr(options, "activations", None) == "fp8" else ""
    return Path(options.out or f"bench/results/{benchmark}{suffix}.json")


def _layers(figure: Figure, results: dict[str, Any]) -> None:
    axes, rows = figure.subplots(), results["rows"]
    axes.set_prop_cycle(color=["tab:blue", "tab:orange", "tab:green", "tab:purple", "tab:cyan"])
    tokens = [row["tokens"] for row in rows]
    styles: dict[str, dict[str, Any]] = {
        "ckq": {"color": _OURS, "linewidth": 2.5, "marker": "o", "zorder": 3},
        "floor": {"color": "black", "linestyle": ":"},
        "dense": {"color": _OTHERS, "linestyle": "--"},
    }
    for side in dict.fromkeys(side for row in rows for side in row["microseconds"]):
        if not side.startswith("ckq-"):
            times = [row["microseconds"].get(side, math.nan) for row in rows]
            axes.plot(tokens, times, label=side, **styles.get(side, {"marker": "."}))
    unit = "MoE block" if "skewed_rows" in results else "decoder layer"
    axes.set(xscale="log", yscale="log", xlabel="tokens", ylabel=f"µs per {unit} (lower is better)")
    axes.set_xticks(tokens, map(str, tokens))
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter("{x:g}")
    axes.tick_params(axis="x", which="minor", bottom=False)
    axes.grid(alpha=0.2, which="both", axis="y")
    axes.legend(frameon=False)


def _servers(figure: Figure, results: dict[str, Any]) -> None:
    sides, rows = list(results["sides"]), list(results["sides"].values())
    panels = {
        "decode, one stream (ms per token)": [row["decode_ms_per_token"] for row in rows],
        f"TTFT, {results['prompt_tokens']} tokens (ms)": [row["ttft_ms"] for row in rows],
    }
    for streams in rows[0].get("throughput", ()):
        rates = [row["throughput"][streams]["tokens_per_second"] for row in rows]
        panels[f"{streams} streams (tokens per second)"] = rates
    colors = [_OURS if side.startswith("ckq") else _OTHERS for side in sides]
    lines = math.ceil(len(panels) / 2)
    figure.set_figheight(1 + 3 * lines)
    for position, (title, values) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(lines, 2, position, title=title)
        labels = [f"{value:.3g}" if value < 100 else f"{value:.0f}" for value in values]
        axes.bar_label(axes.bar(sides, values, color=colors), labels)
        axes.margins(y=0.1)


def draw(path: Path) -> None:
    """Write the plot of a result file."""
    results = json.loads(path.read_bytes())
    figure = Figure(figsize=(7.5, 4), layout="constrained")
    form = _TITLES[results.get("format", "w4a16")]
    form += " with fp8 activations" if results.get("activations") == "fp8" else ""
    figure.suptitle(f"{results['model']}, {form}, {results['device']}")
    (_layers if "rows" in results else _servers)(figure, results)
    figure.savefig(path.with_suffix(".png"), dpi=110)


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        draw(Path(argument))
