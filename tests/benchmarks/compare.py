"""Compare two files of `run.py --json`, such as those of two source trees, case by case.

A card's rate drifts between runs. The last column allows for that, by the first baseline's change.
"""

import argparse
import json
import statistics
from pathlib import Path

import tables

COLUMNS = ("Work", "Before, us", "After, us", "Change in time", "Relative to the baseline")


def compare(before: dict, after: dict) -> str:
    old, new = _by_case(before), _by_case(after)
    rows, changes = {}, []
    for (case, baseline), result in new.items():
        if case not in rows and (earlier := old.get((case, baseline))):
            times = earlier["oxide"]["seconds"], result["oxide"]["seconds"]
            changes.append((times[1] / times[0] - 1, earlier["ratio"] / result["ratio"] - 1))
            rows[case] = [case, *(f"{t * 1e6:.1f}" for t in times), *map(_percent, changes[-1])]
    summaries = [
        [label, "", "", *(_percent(summary(column)) for column in zip(*changes, strict=True))]
        for label, summary in (("Median", statistics.median), ("Worst", max))
    ]
    return tables.table(COLUMNS, *rows.values(), *summaries)


def _by_case(document: dict) -> dict[tuple[str, str], dict]:
    results = [r for benchmark in document["benchmarks"].values() for r in benchmark["results"]]
    return {(result["case"], result["baseline"]["name"]): result for result in results}


def _percent(change: float) -> str:
    return f"{change:+.1%}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs=2, type=Path, metavar="FILE")
    documents = [json.loads(path.read_text("utf-8")) for path in parser.parse_args().files]
    for label, document in zip(("Before", "After"), documents, strict=True):
        print(f"{label}: {document['environment']['source']}, on {document['environment']['GPU']}")
    print(f"\n{compare(*documents)}")
