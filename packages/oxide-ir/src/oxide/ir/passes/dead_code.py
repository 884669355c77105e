"""Removes what cannot affect a kernel's outcome, values carried round loops included."""

from collections import defaultdict
from collections.abc import Sequence

from oxide.ir.analysis.reachability import reachable
from oxide.ir.dialects import DEFINITIONS
from oxide.ir.dialects.control import RANGE_OPERANDS, carried, flows, initial
from oxide.ir.nodes import Kernel, Op, Region, Value


def remove_dead_code(kernel: Kernel) -> None:
    """Drop unused operations that have no effect, and unused results of scopes and loops."""
    _sweep(kernel.body, _live_values(kernel))


def _is_optional(op: Op) -> bool:
    definition = DEFINITIONS[op.name]
    return definition.pure or definition.removable


def _live_values(kernel: Kernel) -> set[Value]:
    needs: dict[Value, list[Value]] = defaultdict(list)
    roots: list[Value] = []
    for op in kernel.body.walk():
        if _is_optional(op):
            for result in op.results:
                needs[result] = op.operands
        elif op.name in ("exit", "continue", "loop", "for"):
            for source, receiver in flows(op):
                needs[receiver].append(source)
            if op.name == "for":
                roots += op.operands[:RANGE_OPERANDS]
        else:
            roots += op.operands
    return reachable(roots, needs)


def _sweep(region: Region, live: set[Value]) -> None:
    def kept(values: Sequence[Value], receivers: Sequence[Value]) -> list[Value]:
        return [
            value for value, receiver in zip(values, receivers, strict=False) if receiver in live
        ]

    region.ops = [op for op in region.ops if not _is_optional(op) or live.intersection(op.results)]
    for op in region.ops:
        # Jumps go first: they are matched against their target's values before those shrink.
        for nested in op.regions:
            _sweep(nested, live)
        if op.name in ("exit", "continue"):
            op.operands = [source for source, receiver in flows(op) if receiver in live]
        elif op.name == "scope":
            op.results = kept(op.results, op.results)
        elif op.name in ("loop", "for"):
            receivers, counted = carried(op), op.name == "for"
            op.operands[RANGE_OPERANDS * counted :] = kept(initial(op), receivers)
            op.results = kept(op.results, receivers)
            op.body.arguments[counted:] = kept(receivers, receivers)
