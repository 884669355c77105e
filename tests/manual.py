"""Reads the pages of the manual and the READMEs."""

import re
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).parent.parent
PAGES = sorted(
    path.relative_to(ROOT).as_posix()
    for pattern in ("README.md", "packages/*/README.md", "docs/**/*.md")
    for path in ROOT.glob(pattern)
)

_SAMPLE = re.compile(
    r"^(?:<!-- needs: (?P<needs>.*) -->\n\n)?"
    r"```python\n(?P<code>(?:.*\n)*?)```\n"
    r"(?:\n```text\n(?P<report>(?:.*\n)*?)```\n)?",
    re.M,
)


@dataclass(frozen=True)
class Sample:
    code: str
    needs: list[str]
    """From a comment such as `<!-- needs: wgmma -->` above: `gpu`, `nvcc` or hardware features."""
    report: str
    """A `text` block right below: the exception, the warning or all the output."""


def read(page):
    return (ROOT / page).read_text("utf-8")


def samples(page):
    return [
        Sample(found["code"], (found["needs"] or "").split(), found["report"] or "")
        for found in _SAMPLE.finditer(read(page))
    ]
