"""Draws a benchmark's ratios as bars."""

import math
from pathlib import Path

COLOURS = {True: "#2a7f62", False: "#c0392b", None: "#8a8f98"}
"""By whether the target is met."""


def draw(document: dict, name: str, path: Path) -> None:
    """Write an SVG of one benchmark in what `run.py --json` saves, less its host-bound cases."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "oxide", "font.size": 9})
    group = [r for r in document["benchmarks"][name]["results"] if not r["host_bound"]]
    results = [result for result in group if result["target"] is not None] or group
    figure = Figure(figsize=(9, 0.9 + 0.22 * len(results)), layout="constrained")
    axes, rows = figure.subplots(), range(len(results))
    colours = [COLOURS[result["met"]] for result in results]
    axes.barh(rows, [result["ratio"] for result in results], color=colours)
    for row, result in enumerate(results):
        label = f"{result['ratio']:.2f}x {result['baseline']['name']}"
        end = max(result["ratio"], result["target"] or 0)
        axes.annotate(label, (end, row), (4, 0), textcoords="offset points", va="center")
    targets = [result["target"] or math.nan for result in results]
    axes.scatter(targets, rows, marker="|", color="black", zorder=3)
    axes.set_yticks(rows, [result["case"].replace("`", "") for result in results])
    axes.set_ylim(len(results) - 0.4, -0.6)
    axes.margins(x=0.3)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(
        f"Oxide's relative speed on an {document['environment']['GPU']}; | is the target"
    )
    figure.savefig(path, metadata={"Date": None, "Creator": None})
