"""Running one kernel both ways, and reading its report."""

import inspect
import re

import pytest

import oxide.runtime as rt


def report_of(launch, *args):
    with rt.check(), pytest.raises(rt.RaceError) as caught:
        launch(*args)
    return str(caught.value)


def both_ways(launch, make_arrays, *, good=True, bad=False):
    """The kernel's last argument says whether it synchronises. Gives the report for `bad`."""
    with rt.check():
        launch(*make_arrays(), good)
    return report_of(launch, *make_arrays(), bad)


def marks(kernel, report):
    """The `# mark` comments of the kernel's lines that a report names, in alphabetical order."""
    lines, first = inspect.getsourcelines(kernel.__wrapped__)
    numbers = [int(n) - first for n in re.findall(r"^    at .*:(\d+) in ", report, re.M)]
    return sorted(lines[number].partition("  # ")[2].strip() for number in numbers)


def threads(report):
    """The `x` of the block and of the thread for each access in a report."""
    found = re.findall(r"block \((\d+), \d+, \d+\), thread \((\d+), \d+, \d+\)", report)
    return sorted((int(block), int(thread)) for block, thread in found)
