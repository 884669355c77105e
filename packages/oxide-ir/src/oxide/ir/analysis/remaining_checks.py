"""Which checks a kernel still makes after the passes, and how often."""

from collections.abc import Iterator
from enum import IntEnum

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.nodes import Kernel, Op, Region

_REPEATING = ("for", "loop", "recursion")


class Placement(IntEnum):
    """Where a check stands, from the cheapest place to the dearest."""

    HOISTED = 0
    """Only in the checked copy of a loop, which runs when a test outside the loop fails."""
    OUTSIDE_LOOPS = 1
    IN_LOOP = 2


def remaining_checks(kernel: Kernel) -> dict[Op, Placement]:
    """The operations that can raise. Of the copies of one check in the source, the dearest."""
    dearest: dict[object, tuple[Op, Placement]] = {}
    for op, placement in _placed(kernel.body, Placement.OUTSIDE_LOOPS):
        facts = (op.attributes.get(name) for name in ("axis", "exception", "message"))
        origin = (op.location, op.name, *facts) if op.location else op
        if origin not in dearest or placement > dearest[origin][1]:
            dearest[origin] = op, placement
    return dict(dearest.values())


def _placed(region: Region, placement: Placement) -> Iterator[tuple[Op, Placement]]:
    for op in region.ops:
        if DEFINITIONS[op.name].faults:
            yield op, placement
        inner = placement
        if op.attributes.get("fallback"):
            inner = Placement.HOISTED
        elif op.name in _REPEATING and placement is not Placement.HOISTED:
            inner = Placement.IN_LOOP
        for nested in op.regions:
            yield from _placed(nested, inner)
