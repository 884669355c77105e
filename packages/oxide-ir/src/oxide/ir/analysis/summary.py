"""What a kernel needs of its launch and of its own threads."""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.nodes import Kernel, Op, Region


@dataclass(frozen=True)
class Requirements:
    """The strictest of the kernel's `gpu.require` operations."""

    index_dims: int
    """The launch must be 1 wide beyond this many axes."""
    every_thread: bool
    """Others would wait for ever for a thread that ended early, so a fault may not end one."""
    cooperative: bool
    """All blocks must be resident at once."""
    early_start: bool = False
    """The kernel itself waits for the stream's previous one, so it may start before that ends."""
    grid_barrier: bool = False
    """The launch must provide the words of `gpu.grid_barrier`."""


def requirements(kernel: Kernel) -> Requirements:
    """Collect the kernel's requirements."""
    stated = [op.attributes for op in kernel.body.walk() if op.name == "gpu.require"]

    def values(what: str) -> list[int]:
        return [requirement["value"] for requirement in stated if requirement["what"] == what]

    return Requirements(
        index_dims=min(values("index_dims"), default=3),
        every_thread=any(values("every_thread")),
        cooperative=any(values("cooperative")),
        early_start=any(values("early_start")),
        grid_barrier=any(values("grid_barrier")),
    )


def polling_loops(kernel: Kernel) -> set[Op]:
    """The uncounted loops that read memory atomically, or sleep."""
    return {op for op in kernel.body.walk() if op.name == "loop" and _polls(op)}


def _polls(loop: Op) -> bool:
    return any(
        op.name == "gpu.sleep" or (op.name == "gpu.atomic" and op.results)
        for op in loop.body.walk()
    )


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
