"""Put what `run.py --json` saved into docs/performance.md, its plots and the README's headlines.

Only the chosen benchmarks change. Each has its place between `<!-- NAME -->` and `<!-- /NAME -->`.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

import plots
import tables

ROOT = Path(__file__).parents[2]


def publish(document: dict, names: Sequence[str], root: Path = ROOT) -> None:
    """Raises ValueError, and changes nothing, if a benchmark has no figures or no place."""
    page, readme = root / "docs/performance.md", root / "README.md"
    text, front = page.read_text("utf-8"), readme.read_text("utf-8")
    for name in names:
        if name not in complete(document):
            raise ValueError(f"the run did not finish {name}, or has no figure for it")
        start, end = _place(text, name)
        text = f"{text[:start]}\n{tables.section(document, name)}\n\n{text[end:]}"

    start, end = _place(front, "headlines")
    old = {cells[0]: cells for cells in map(_cells, front[start:end].strip().splitlines())}
    rows = []
    for label, name, baseline, *group in tables.HEADLINES:
        if name not in names:
            rows += [old[label]] if label in old else []
            continue
        try:
            rows.append(tables.headline(document, label, name, baseline, *group))
        except LookupError:
            print(f"The README loses a row: {name} has no kernel figure against {baseline}.")
    front = f"{front[:start]}\n{tables.table(tables.HEADLINE_COLUMNS, *rows)}\n\n{front[end:]}"

    for name in names:
        if f"(plots/{name}.svg)" in text:
            plots.draw(document, name, page.parent / f"plots/{name}.svg")
    page.write_text(text, "utf-8")
    readme.write_text(front, "utf-8")


def complete(document: dict) -> list[str]:
    """The benchmarks of which every case was tried, and some were measured."""
    return [name for name, b in document["benchmarks"].items() if b["finished"] and b["results"]]


def _place(text: str, name: str) -> tuple[int, int]:
    found = re.search(rf"^<!-- {name} -->\n(.*?)^<!-- /{name} -->$", text, re.M | re.S)
    if found is None:
        raise ValueError(f"there is no <!-- {name} --> and <!-- /{name} --> to mark the place")
    return found.span(1)


def _cells(line: str) -> list[str]:
    return [cell.strip() for cell in line.strip("|").split("|")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("benchmarks", nargs="*", help="default: all that the run finished")
    parser.add_argument("--commit", help="the one that was measured, if the run could not tell")
    arguments = parser.parse_intermixed_args()
    document = json.loads(arguments.file.read_text("utf-8"))
    if arguments.commit:
        document["environment"]["commit"] = arguments.commit
    if "commit" not in document["environment"]:
        parser.error("the run was outside a git checkout, so name its commit with --commit")
    names = arguments.benchmarks or complete(document)
    try:
        publish(document, names)
    except ValueError as error:
        parser.error(str(error))
    print(f"Published: {', '.join(names)}. Check that the page's prose still holds.")
    for name in names:
        for failure in document["benchmarks"][name]["failures"]:
            print(f"Failed in {name}: {failure}")


if __name__ == "__main__":
    main()
