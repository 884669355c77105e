"""Benchmark results as Markdown and as JSON, with the hardware and versions behind them."""

import dataclasses
import importlib.metadata
import json
import platform
import subprocess
from collections.abc import Sequence

import torch

import cub
import nvcc
import tables
from harness import Comparison, Mean, Measurement

LIBRARIES = (
    "nvidia-cublas",
    "nvidia-cublas-cu12",
    "llvmlite",
    "cuda-bindings",
    "cuda-core",
    "numba-cuda",
)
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
        **nvcc.versions(),
        **cub.versions(),
    }
    for library in LIBRARIES:
        for distribution in importlib.metadata.distributions(name=library):
            found.setdefault(library, distribution.version)
    return found


def to_markdown(
    comparisons: Sequence[Comparison], means: dict[str, list[Mean]], setup: dict[str, str]
) -> str:
    """A table of the comparisons, one for each benchmark that has means, then the setup."""
    document = json.loads(to_json(comparisons, means, setup))
    summaries = [tables.summary(document, name) for name, group in means.items() if group]
    versions = ", ".join(f"{name} {value}" for name, value in setup.items())
    return "\n\n".join(
        [tables.table(COLUMNS, *map(_row, comparisons)), LEGEND, *summaries, f"{versions}."]
    )


def to_json(
    comparisons: Sequence[Comparison], means: dict[str, list[Mean]], setup: dict[str, str]
) -> str:
    """The same results, with every sample."""
    results = [{**dataclasses.asdict(c), "ratio": c.ratio, "met": c.met} for c in comparisons]
    averages = [
        {
            "benchmark": name,
            "baseline": mean.baseline,
            "cases": mean.cases,
            "measured": len(mean.comparisons),
            "ratio": mean.ratio,
            "target": mean.target,
            "met": mean.met,
        }
        for name, group in means.items()
        for mean in group
    ]
    document = {"environment": setup, "results": results, "geometric_means": averages}
    return json.dumps(document, indent=2) + "\n"


def _verdict(result: Comparison) -> str:
    return {True: "met", False: "**missed**", None: ""}[result.met]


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
        "" if c.target is None else f"{c.target:.2f}x",
        _verdict(c),
        f"{ours.spread:.1%} / {theirs.spread:.1%}",
        f"{ours.host_seconds * 1e6:.1f} / {theirs.host_seconds * 1e6:.1f}",
    ]


def _driver_version() -> str:
    query = ["nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"]
    try:
        return subprocess.check_output(query, text=True).partition("\n")[0].strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
