"""Prints findings, for a person or as JSON."""

import json
import sys
from collections import Counter
from collections.abc import Iterable

from oxide.runtime.doctor.findings import Finding
from oxide.runtime.doctor.terminal import is_styled

_COLOURS = {"ok": 32, "note": 36, "warning": 33, "error": 31}
_STATUS_WIDTH = 9
_CHECK_WIDTH = 18
_NEXT_LINE = "\n" + " " * (_STATUS_WIDTH + _CHECK_WIDTH + 1)


def report(findings: Iterable[Finding], *, as_json: bool) -> int:
    """Print the findings, and return the exit status: 1 if any is an error."""
    found = []
    for finding in findings:
        found.append(finding)
        if not as_json:
            # At once, so that a driver that hangs or ends the process leaves the lines before it.
            print(_line(finding), flush=True)
    counts = Counter(finding.status for finding in found)
    if as_json:
        checks = [finding._asdict() for finding in found]
        print(json.dumps({"ok": not counts["error"], "checks": checks}, indent=2))
    else:
        print(f"\n{_count(counts['error'], 'error')}, {_count(counts['warning'], 'warning')}")
    return 1 if counts["error"] else 0


def _line(finding: Finding) -> str:
    status = finding.status.ljust(_STATUS_WIDTH)
    if is_styled(sys.stdout):
        status = f"\x1b[{_COLOURS[finding.status]}m{status}\x1b[0m"
    lines = finding.detail.splitlines() + ([f"remedy: {finding.remedy}"] if finding.remedy else [])
    return f"{status}{finding.check:<{_CHECK_WIDTH}} {_NEXT_LINE.join(lines)}"


def _count(number: int, noun: str) -> str:
    return f"{number or 'no'} {noun}{'s' * (number != 1)}"
