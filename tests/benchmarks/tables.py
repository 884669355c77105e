"""Markdown tables, from the results that `run.py --json` saves."""

from collections.abc import Sequence


def table(header: Sequence[str], *rows: Sequence[str]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


def summary(document: dict, benchmark: str) -> str:
    """A row for each case and a column for each baseline, and then any geometric means."""
    results = [result for result in document["results"] if result["benchmark"] == benchmark]
    columns: dict[str, dict[str, dict]] = {}
    for result in results:
        columns.setdefault(result["baseline"]["name"], {})[result["case"]] = result
    targets = {name: {r["target"] for r in column.values()} for name, column in columns.items()}

    def heading(name: str) -> str:
        target, *others = targets[name]
        return f"Against {name}" + ("" if others or target is None else f" (target {target:.2f}x)")

    def cell(name: str, case: str) -> str:
        result = columns[name].get(case)
        return "" if result is None else _ratio(result, len(targets[name]) > 1)

    rates = {r["case"]: f"{_rounded(r['oxide']['rate'])} {r['unit']}" for r in results}
    rows = [[case, rate, *(cell(name, case) for name in columns)] for case, rate in rates.items()]
    means = {m["baseline"]: m for m in document["geometric_means"] if m["benchmark"] == benchmark}
    if means:
        rows.append(["Geometric mean", "", *(_mean(means[name]) for name in columns)])
    return table(["Work", "Oxide", *map(heading, columns)], *rows)


def _rounded(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 10 else f"{rate:.2g}"


def _ratio(result: dict, with_target: bool) -> str:
    has_target = with_target and result["target"] is not None
    target = f" (target {result['target']:.2f}x)" if has_target else ""
    return f"{result['ratio']:.3f}x{target}" + ", **missed**" * (result["met"] is False)


def _mean(mean: dict) -> str:
    measured, cases = mean["measured"], mean["cases"]
    return _ratio(mean, True) + (f", over {measured} of {cases} cases" if measured < cases else "")
