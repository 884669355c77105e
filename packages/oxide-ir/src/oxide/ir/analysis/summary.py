"""Whole-kernel summaries: launch requirements, cooperation, spin-waits, and remaining checks."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import IntEnum

from oxide.ir.dialects import DEFINITIONS
from oxide.ir.nodes import Kernel, Op, Region, Value


@dataclass(frozen=True)
class Requirements:
    """What a kernel requires of its launch: the strictest of its `gpu.require` operations."""

    index_dims: int
    """The grid and the block must have extent 1 in every axis from this one on."""
    every_thread: bool
    """A thread that fails a check must keep running, or others would deadlock waiting for it."""
    cooperative: bool
    """All blocks must be resident at once."""
    early_start: bool = False
    """Programmatic dependent launch: the kernel may start before the stream's previous one ends,
    since it waits for that itself."""
    grid_barrier: bool = False
    """The launch must provide the counters that `gpu.grid_barrier` uses."""


def requirements(kernel: Kernel) -> Requirements:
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


BLOCK_OPERATIONS = ("gpu.shared", "gpu.barrier", "gpu.is_convergent")
"""The operations of shared memory and the block's barrier."""


def first_cooperation(kernel: Kernel, ignored: Collection[str] = ()) -> Op | None:
    """The first operation that needs a real thread, or could tell that threads have been merged.

    A kernel with none is *plain*: its threads never wait for each other, or learn of each other's
    progress. A kernel is plain on the CPU device if it is on a GPU. Dead code counts.
    """
    ops = list(kernel.body.walk())
    used = {value for op in ops for value in op.operands}
    return next((op for op in ops if op.name not in ignored and _cooperates(op, used)), None)


def _cooperates(op: Op, used: set[Value]) -> bool:
    if op.name == "gpu.atomic":
        return op.attributes["order"] != "relaxed" or not used.isdisjoint(op.results)
    if op.name == "gpu.require":
        return bool(op.attributes["what"] != "index_dims")
    if op.name == "target.asm":
        return bool(op.attributes["effects"])
    # Only the operations of the `core` dialect have no prefix.
    return "." in op.name and op.name not in ("gpu.position", "gpu.prefetch")


def polling_loops(kernel: Kernel) -> set[Op]:
    """The loops that may be spin-waits: `while` loops that read memory atomically, or sleep."""
    return {op for op in kernel.body.walk() if op.name == "loop" and _polls(op)}


def _polls(loop: Op) -> bool:
    return any(
        op.name == "gpu.sleep" or (op.name == "gpu.atomic" and op.results)
        for op in loop.body.walk()
    )


_REPEATING = ("for", "loop", "recursion")


class Placement(IntEnum):
    """Where a check is, from the cheapest place to the most expensive."""

    HOISTED = 0
    """Only in the checked fallback of a versioned loop, which runs if the loop's guard fails."""
    OUTSIDE_LOOPS = 1
    IN_LOOP = 2


def remaining_checks(kernel: Kernel) -> dict[Op, Placement]:
    """The operations that can raise, with placements: the costliest copy of each source check."""
    worst: dict[object, tuple[Op, Placement]] = {}
    for op, placement in _placed(kernel.body, Placement.OUTSIDE_LOOPS):
        facts = (op.attributes.get(name) for name in ("axis", "exception", "message"))
        origin = (op.location, op.name, *facts) if op.location else op
        if origin not in worst or placement > worst[origin][1]:
            worst[origin] = op, placement
    return dict(worst.values())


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
