"""Sees through a stencil's boundary condition: a clamp, a wrap or a reflection of a subscript.

Away from the array's edges, such a subscript is the thread's column plus a constant, so adjacent
lanes load adjacent elements. This finds that constant, and what "away from the edges" has to mean.
"""

from typing import NamedTuple

from oxide.ir.dialects.core import MIRRORED
from oxide.ir.nodes import Value
from oxide.ir.passes.coarsening.numbering import Numbering
from oxide.ir.types import I64

_MAX_DEPTH = 8
_NEAR = 64
"""The farthest from an edge that a boundary condition is taken to start."""


class Interior(NamedTuple):
    """A subscript is `base + steps`, if `0 <= base + n < length` for each `n` of `reach`."""

    base: Value
    steps: int
    length: Value
    reach: frozenset[int]


def interior_of(out: Numbering, subscript: Value, base: Value, length: Value) -> Interior | None:
    """`base` is that of the lanes' columns, which are under `length`."""
    evaluation = _Evaluation(out, base, length)
    steps = evaluation.steps(subscript, _MAX_DEPTH)
    if steps is None or not evaluation.reach:
        return None
    return Interior(base, steps, length, frozenset(evaluation.reach))


class _Evaluation:
    """Decides each comparison as for a column in the middle, and notes when that is right."""

    def __init__(self, out: Numbering, base: Value, length: Value) -> None:
        self._out, self._base, self._length = out, base, length
        self.reach: set[int] = set()

    def steps(self, value: Value, depth: int) -> int | None:
        """The constant by which `value` exceeds the base, or `None`."""
        root, offset = self._out.split(value)
        if root is self._base:
            return offset
        op = self._out.sources.get(root) if root and depth else None
        if op is None:
            return None
        found = None
        if op.name == "select":
            holds = self._holds(op.operands[0], depth - 1)
            found = None if holds is None else self.steps(op.operands[2 - holds], depth - 1)
        elif op.name == "max" and self._is_negated(*op.operands):  # This is `abs`.
            found = self.steps(op.operands[0], depth - 1)
            self.reach.add(found or 0)
        elif op.name in ("min", "max"):
            is_less = self._compared("lt", op.operands[0], op.operands[1], depth - 1)
            is_second = is_less == (op.name == "max")
            found = None if is_less is None else self.steps(op.operands[is_second], depth - 1)
        elif op.name == "mod" and op.operands[1] is self._length:
            found = self._remainder(op.operands[0], depth - 1)
        return None if found is None else found + offset

    def _is_negated(self, value: Value, other: Value) -> bool:
        (root, offset), (its_root, its_offset) = self._out.split(value), self._out.split(other)
        op = self._out.sources.get(its_root) if its_root else None
        is_negation = op and op.name == "sub" and op.operands == [self._out.constant(0), root]
        return bool(is_negation) and its_offset == -offset

    def _remainder(self, value: Value, depth: int) -> int | None:
        """Of `c + k`, or of `c + k + length` as C programmers write it."""
        root, offset = self._out.split(value)
        op = self._out.sources.get(root) if root else None
        is_raised = op and op.name == "add" and {*op.operands} == {self._base, self._length}
        if (steps := offset if is_raised else self.steps(value, depth)) is not None:
            self.reach.add(steps)
        return steps

    def _holds(self, condition: Value, depth: int) -> bool | None:
        op = self._out.sources.get(condition) if depth else None
        if op and op.name == "compare" and op.operands[0].type is I64:
            left, right = op.operands
            return self._compared(op.attributes["predicate"], left, right, depth - 1)
        if op is None or op.name not in ("and", "or"):
            return None
        first, second = (self._holds(operand, depth - 1) for operand in op.operands)
        if first is None or second is None:
            return None
        return first and second if op.name == "and" else first or second

    def _compared(self, predicate: str, left: Value, right: Value, depth: int) -> bool | None:
        """Of a subscript and a place near one end of the axis, in either order."""
        length, beyond = self._out.split(self._length)
        for order, index, end in (predicate, left, right), (MIRRORED[predicate], right, left):
            root, offset = self._out.split(end)
            is_start = root is None and abs(offset) <= _NEAR
            is_end = root is length and abs(offset - beyond) <= _NEAR and not is_start
            if (is_start or is_end) and (steps := self.steps(index, depth)) is not None:
                # The subscript is to lie strictly between the two ends.
                self.reach.add(steps - offset - 1 if is_start else steps - (offset - beyond))
                return order in (("gt", "ge", "ne") if is_start else ("lt", "le", "ne"))
        return None
