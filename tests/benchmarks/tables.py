"""Markdown tables and summaries, from the results that `run.py --json` saves."""

import re
import statistics
from collections.abc import Sequence

HEADLINES = (
    ("Plain kernels, with the same naive source in unchecked CUDA C++", "plain", "nvcc"),
    ("Ten more, written after tuning, though five led to fixes", "plain", "nvcc", 1),
    ("The first ten, with the same source in Numba", "plain", "Numba"),
    ("bf16 and f16 matmul", "matmul", "cuBLAS"),
    ("Matmul on dtypes, layouts and shapes drawn at random", "matmul_drawn", "cuBLAS"),
    ("f32 matmul, by default on tensor cores", "matmul_f32", "cuBLAS"),
    ("f32 sum, max and argmax of 2^28", "reduce", "CUB"),
    ("f32 cumsum of 2^28", "scan", "CUB"),
    ("bf16 attention", "attention", "cuDNN"),
)
"""The README's rows: a label, a benchmark, a baseline, and any group of cases but the first."""
HEADLINE_COLUMNS = ("Work", "Against", "Median", "Lowest", "Cases", "Measured on")

CAP = 5
"""A ratio counts for no more than this in a geometric mean."""

START_COLUMNS = {
    "warm": "Warm",
    "bundle": "From a bundle",
    "PyTorch": "PyTorch",
    "cold": "Cold",
    "release": "The release, cold",
}
WARM_SHARE, WARM_SECONDS = 0.05, 0.015
"""A warm start may take this share of the cold one's time, or this long."""
AGAINST_PYTORCH = ("matmul", "attention", "conv2d")
"""The warm starts that must also take at most half of PyTorch's time."""

OPENING = "Only opening the GPU, as each of those does"
"""The case that runs no kernel, and so has no target."""

# A tutorial's steps are not alternatives, so their median means nothing.
_NOT_SUMMARISED = {"example"}


def row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def table(header: Sequence[str], *rows: Sequence[str]) -> str:
    return "\n".join(map(row, (header, ["---"] * len(header), *rows)))


def section(document: dict, name: str) -> str:
    """A benchmark's summaries, its table, its host-bound cases, and where it was measured."""
    benchmark, environment = document["benchmarks"][name], document["environment"]
    parts = _start_parts(benchmark) if "imports" in benchmark else _kernel_parts(benchmark, name)
    skipped = ("GPU", "commit", "source")
    versions = ", ".join(f"{k} {v}" for k, v in environment.items() if k not in skipped)
    parts.append(f"Measured on {_origin(environment)}, with {versions}.")
    return "\n\n".join(filter(None, parts))


def _kernel_parts(benchmark: dict, name: str) -> list[str]:
    results, parts = benchmark["results"], []
    for group in dict.fromkeys(result.get("group", "") for result in results):
        if not (columns := _kernel_results(benchmark, group)):
            continue
        parts.append(f"**{group}**" if group else "")
        if name not in _NOT_SUMMARISED:
            parts.append("\n".join(_summary(benchmark, c) for c in columns.values() if len(c) > 1))
        parts.append(_kernel_table(results, columns))
    if host_bound := [result for result in results if result["host_bound"]]:
        parts += ["Host-bound, and so in no summary:", _host_bound_table(host_bound)]
    if missing := benchmark["cases"] - len({result["case"] for result in results}):
        parts.append(f"**Not measured: {missing} of {benchmark['cases']} cases.**")
    return parts


def _start_parts(benchmark: dict) -> list[str]:
    """The tables of `start_time.py`: each figure is a median, and has its limits beside it."""

    def cell(times: dict[str, float], column: str, limits: Sequence[float] = ()) -> str:
        if column not in times:
            return ""
        if not limits:
            return _milliseconds(times[column])
        missed = ", **missed**" * (times[column] > min(limits))
        return f"{_milliseconds(times[column])} (target {_milliseconds(min(limits))}){missed}"

    def medians(samples: dict[str, list[float]]) -> dict[str, float]:
        return {column: statistics.median(seconds) for column, seconds in samples.items()}

    def half_of(times: dict[str, float], column: str) -> list[float]:
        return [times[column] / 2] if column in times else []

    rows = []
    for case, samples in benchmark["results"].items():
        times = medians(samples)
        warm = [max(WARM_SHARE * times.get("cold", 0), WARM_SECONDS)]
        warm += half_of(times, "PyTorch") if case.startswith(AGAINST_PYTORCH) else []
        limits = {"warm": warm, "cold": half_of(times, "release"), "bundle": [times.get("warm", 0)]}
        limits = {} if case == OPENING else limits
        rows.append([case, *(cell(times, each, limits.get(each, ())) for each in START_COLUMNS)])
    times = medians(benchmark["imports"])
    imports = [cell(times, "Oxide", half_of(times, "release")), cell(times, "release")]
    return [
        table(["First call", *START_COLUMNS.values()], *rows),
        table(["After NumPy", "Oxide", "The release"], ["`import oxide.kernels`", *imports]),
    ]


def _milliseconds(seconds: float) -> str:
    return f"{seconds * 1e3:,.{int(seconds < 0.1)}f} ms"


def headline(document: dict, label: str, name: str, baseline: str, at: int = 0) -> list[str]:
    """The cells of a row of the README. Raises LookupError if there is no kernel figure for it."""
    benchmark = document["benchmarks"][name]
    group = [*dict.fromkeys(result.get("group", "") for result in benchmark["results"])][at]
    ratios = [result["ratio"] for result in _kernel_results(benchmark, group)[baseline]]
    figures = [f"{statistics.median(ratios):.2f}x", f"{min(ratios):.2f}x"]
    if baseline in benchmark.get("mean_targets", {}).get(group, {}):
        figures[0] += f" (geometric mean {_mean(ratios):.2f}x)"
    return [label, baseline, *figures, str(len(ratios)), _origin(document["environment"])]


def _kernel_results(benchmark: dict, group: str) -> dict[str, list[dict]]:
    """For each baseline, the group's results that are not host-bound."""
    columns: dict[str, list[dict]] = {}
    for result in benchmark["results"]:
        if not result["host_bound"] and result.get("group", "") == group:
            columns.setdefault(result["baseline"]["name"], []).append(result)
    return columns


def _summary(benchmark: dict, results: Sequence[dict]) -> str:
    ratios = [result["ratio"] for result in results]
    lowest = min(results, key=lambda result: result["ratio"])
    peer, mean = lowest["baseline"]["name"], ""
    if peer in (targets := benchmark.get("mean_targets", {}).get(lowest.get("group", ""), {})):
        figure = _ratio(_mean(ratios), targets[peer], True)
        mean = f"geometric mean, with each ratio capped at {CAP}x, {figure}; "
    median = _ratio(statistics.median(ratios), benchmark.get("median_targets", {}).get(peer), True)
    lines = [
        f"- Against {peer}, over {len(results)} cases: "
        f"{mean}median {median}; lowest {lowest['ratio']:.3f}x ({lowest['case']})."
    ]
    for label, (pattern, target) in benchmark.get("subsets", {}).items():
        if some := [result["ratio"] for result in results if re.search(pattern, result["case"])]:
            median = _ratio(statistics.median(some), target, True)
            lines.append(f"- The {len(some)} of those in {label}: median {median}.")
    return "\n".join(lines)


def _mean(ratios: Sequence[float]) -> float:
    return statistics.geometric_mean(min(ratio, CAP) for ratio in ratios)


def _kernel_table(results: Sequence[dict], columns: dict[str, list[dict]]) -> str:
    headings, cells = [], {}
    for peer, column in columns.items():
        target, *others = {result["target"] for result in column}
        headings.append(f"Against {peer}" + ("" if others else _target(target)))
        for r in column:
            cells[r["case"], peer] = _ratio(r["ratio"], r["target"], bool(others))
    rates = {r["case"]: _rate(r) for r in results if (r["case"], r["baseline"]["name"]) in cells}
    rows = [
        [case, rate, *(cells.get((case, peer), "") for peer in columns)]
        for case, rate in rates.items()
    ]
    return table(["Work", "Oxide", *headings], *rows)


def _host_bound_table(results: Sequence[dict]) -> str:
    def cells(r: dict) -> list[str]:
        times = [
            f"{r['oxide'][key] * 1e6:.1f} / {r['baseline'][key] * 1e6:.1f}"
            for key in ("seconds", "host_seconds")
        ]
        return [r["case"], r["baseline"]["name"], *times, f"{r['ratio']:.3f}x"]

    header = ["Work", "Against", "GPU us, Oxide / peer", "Host us, Oxide / peer", "GPU's ratio"]
    return table(header, *map(cells, results))


def _origin(environment: dict[str, str]) -> str:
    card = environment["GPU"].removeprefix("NVIDIA ")
    return f"{card}, commit {environment.get('commit', 'unknown')}"


def _rate(result: dict) -> str:
    rate = result["oxide"]["rate"]
    return f"{rate:{',.0f' if rate >= 10 else '.2g'}} {result['unit']}"


def _ratio(ratio: float, target: float | None, with_target: bool) -> str:
    missed = target is not None and ratio < target
    return f"{ratio:.3f}x{_target(target) * with_target}{', **missed**' * missed}"


def _target(target: float | None) -> str:
    return "" if target is None else f" (target {target:.2f}x)"
