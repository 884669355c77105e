"""Puts what `run.py --json` saved into the manual: `python publish.py RESULTS.json`.

Each benchmark's table replaces the one after `<!-- NAME -->` in docs/performance.md, and its plot
is redrawn if that page shows one.
"""

import json
import re
import sys
from pathlib import Path

import plots
import tables

PAGE = Path(__file__).parents[2] / "docs/performance.md"


def publish(document: dict) -> None:
    text = PAGE.read_text("utf-8")
    for name in dict.fromkeys(result["benchmark"] for result in document["results"]):
        place = re.search(rf"^<!-- {name} -->\n\n((?:\|.*\n)*)", text, re.M)
        if place is None:
            sys.exit(f"{PAGE} has no <!-- {name} --> and blank line, to mark the table's place")
        text = f"{text[: place.start(1)]}{tables.summary(document, name)}\n{text[place.end(1) :]}"
    PAGE.write_text(text, "utf-8")
    shown = [r for r in document["results"] if f"(plots/{r['benchmark']}.svg)" in text]
    plots.draw(document | {"results": shown}, PAGE.parent / "plots")
    print("Check the page's prose and the README's headlines. This run was on:")
    print(", ".join(f"{name} {value}" for name, value in document["environment"].items()))


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    publish(json.loads(Path(sys.argv[1]).read_text("utf-8")))
