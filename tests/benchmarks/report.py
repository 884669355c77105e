"""Benchmark results as Markdown and as JSON, with the hardware and versions behind them."""

import dataclasses
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Sequence

import torch

import cub
from harness import Comparison, Measurement

LIBRARIES = ("nvidia-cublas", "nvidia-cublas-cu12", "llvmlite", "cuda-bindings", "cuda-core")
COLUMNS = (
    "Work",
    "Baseline",
    "Oxide's rate",
    "Baseline's rate",
    "Ratio",
    "Target",
    "Result",
    "Spread",
    "Host us per call",
)
LEGEND = (
    "Rates are medians, and the spread is the interquartile range over the median. "
    "The last two columns give Oxide / baseline."
)


def environment() -> dict[str, str]:
    """The GPU, and the version of everything that the figures depend on."""
    found = {
        "GPU": torch.cuda.get_device_name(),
        "driver": _driver_version(),
        "Python": platform.python_version(),
        "PyTorch": str(torch.__version__),
        **cub.versions(),
    }
    for library in LIBRARIES:
        for distribution in importlib.metadata.distributions(name=library):
            found.setdefault(library, distribution.version)
    return found


def to_markdown(comparisons: Sequence[Comparison], setup: dict[str, str]) -> str:
    """A table with a row for each comparison, then the setup."""
    rows = [COLUMNS, ["---"] * len(COLUMNS), *map(_row, comparisons)]
    table = "\n".join(f"| {' | '.join(row)} |" for row in rows)
    versions = ", ".join(f"{name} {value}" for name, value in setup.items())
    return f"{table}\n\n{LEGEND}\n\n{versions}."


def to_json(comparisons: Sequence[Comparison], setup: dict[str, str]) -> str:
    """The same results, with every sample."""
    results = [{**dataclasses.asdict(c), "ratio": c.ratio, "met": c.met} for c in comparisons]
    return json.dumps({"environment": setup, "results": results}, indent=2) + "\n"


def _row(c: Comparison) -> list[str]:
    def rate(m: Measurement) -> str:
        return f"{m.rate:,.0f} {c.unit}"

    ours, theirs = c.oxide.timing, c.baseline.timing
    return [
        c.case,
        c.baseline.name,
        rate(c.oxide),
        rate(c.baseline),
        f"{c.ratio:.3f}x",
        f"{c.target:.2f}x",
        "met" if c.met else "**missed**",
        f"{ours.spread:.1%} / {theirs.spread:.1%}",
        f"{ours.host_seconds * 1e6:.1f} / {theirs.host_seconds * 1e6:.1f}",
    ]


def _driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).partition("\n")[0].strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
