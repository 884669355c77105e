"""Draws each benchmark's ratios as bars: `python plots.py RESULTS.json FOLDER`."""

import json
import math
import sys
from collections import defaultdict
from pathlib import Path

COLOURS = {True: "#2a7f62", False: "#c0392b", None: "#8a8f98"}
"""By whether the target is met."""


def draw(document: dict, folder: Path) -> None:
    """Write `NAME.svg` for each benchmark in what `run.py --json` saves."""
    import matplotlib
    from matplotlib.figure import Figure

    matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "oxide", "font.size": 9})
    groups = defaultdict(list)
    for result in document["results"]:
        groups[result["benchmark"]].append(result)
    for name, group in groups.items():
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
        figure.savefig(folder / f"{name}.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    draw(json.loads(Path(sys.argv[1]).read_text("utf-8")), Path(sys.argv[2]))
