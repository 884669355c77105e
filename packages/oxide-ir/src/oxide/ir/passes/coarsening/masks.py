"""Execution masks: which lanes of a tile are running the code that is being if-converted."""

from collections.abc import Iterable, Sequence
from functools import reduce

from oxide.ir.nodes import Region, Value
from oxide.ir.passes.coarsening.numbering import BOUNDS, DATA, Lanes, Numbering
from oxide.ir.types import BOOL, I64

Mask = frozenset[int]
"""A conjunction of conditions, each known by a number `n`. `~n` is its negation."""


def shared(masks: Iterable[Mask]) -> Mask:
    """The conditions that all of `masks` have."""
    return reduce(frozenset.intersection, masks)


class Masks:
    """Numbers the conditions, and emits the predicates of masks for one lane or for the tile."""

    def __init__(self, out: Numbering, count: int) -> None:
        self._out, self._count = out, count
        self._conditions: list[Lanes] = []
        self._numbers: dict[Lanes, int] = {}

    def narrowed(self, mask: Mask, lanes: Lanes, truth: bool = True) -> Mask | None:
        """`mask`, less the lanes whose condition is not `truth`. `None` if that leaves none."""
        out = self._out
        if set(lanes) in ({out.true}, {out.false}):
            return mask if (lanes[0] is out.true) == truth else None
        if lanes not in self._numbers:
            opposite = self._numbers.get(tuple(map(out.negation, lanes)))
            self._numbers[lanes] = len(self._conditions) if opposite is None else ~opposite
            self._conditions.append(lanes)
        number = self._numbers[lanes] if truth else ~self._numbers[lanes]
        return None if ~number in mask else mask | {number}

    def union(self, masks: Sequence[Mask]) -> Mask | None:
        """The lanes that are in any of `masks`."""
        masks = simplified(masks)
        if len(masks) < 2:
            return masks[0] if masks else None
        common = shared(masks)
        rests = zip(*(self.lanes(mask - common) for mask in masks), strict=True)
        return self.narrowed(common, tuple(map(self._out.disjunction, rests)))

    def lanes(self, mask: Mask) -> Lanes:
        """For each lane, whether it is in `mask`."""
        if not mask:
            return (self._out.true,) * self._count
        columns = map(self._condition, sorted(mask))
        return tuple(map(self._out.conjunction, zip(*columns, strict=True)))

    def terms(self, mask: Mask) -> list[Value]:
        """The values that decide `mask`. Nothing is emitted."""
        return [value for n in mask for value in self._conditions[max(n, ~n)]]

    def has_all(self, mask: Mask) -> Value:
        """True only if every lane is in `mask`. It may be false if an index is about to wrap."""
        return self._out.conjunction(self.every(self._condition(n)) for n in sorted(mask))

    def has_any(self, mask: Mask) -> Value:
        """Whether some lane is in `mask`. Most tiles have all, and so test no single lane."""
        out = self._out
        if self._count <= 2 or not mask:
            return out.disjunction(self.lanes(mask))
        is_whole = self.has_all(mask)
        scope = out.emit("scope", (), [BOOL], regions=[Region()])
        with out.inside(scope.body):
            with out.branch(is_whole, is_taken=False):
                out.emit("exit", [out.disjunction(self.lanes(mask))], target=scope)
            out.emit("exit", [out.true], target=scope)
        return scope.result

    def may_have_any(self, mask: Mask) -> Value:
        """True if any lane is in `mask`, and perhaps otherwise."""
        return self._out.conjunction(self._some(self._condition(n)) for n in sorted(mask))

    def dependence(self, condition: int) -> int:
        """What a condition depends on, in `BOUNDS` and `DATA` bits."""
        lanes = self._conditions[max(condition, ~condition)]
        return reduce(int.__or__, (self._out.dependence.get(value, 0) for value in lanes))

    def is_boundary(self, condition: int) -> bool:
        """Whether it is like `i < n`, which most tiles pass or fail as a whole."""
        return self.dependence(condition) == BOUNDS

    def limits(self, mask: Mask, index: Value) -> list[Value]:
        """Each `n` for which `index < n` is a term of the first lane's conjunction."""
        terms, found = [self._condition(number)[0] for number in sorted(mask)], []
        for op in map(self._out.sources.get, terms):
            if op and op.name == "and":
                terms += op.operands
            elif op and op.attributes.get("predicate") == "lt" and op.operands[0] is index:
                found.append(op.operands[1])
        return found

    def is_scattered(self, condition: int) -> bool:
        """Whether it is like `x[i] > 0`, on which neighbouring lanes may well disagree."""
        lanes = self._conditions[max(condition, ~condition)]
        return bool(self.dependence(condition) & DATA) and len(set(lanes)) > 1

    def every(self, lanes: Lanes) -> Value:
        """True only if all of `lanes` are."""
        out = self._out
        if halves := self._halves(lanes):
            return out.conjunction(map(self.every, halves))
        if corners := self._corners(lanes):
            return out.conjunction(corners)
        return out.conjunction(lanes)

    def _some(self, lanes: Lanes) -> Value:
        out = self._out
        if halves := self._halves(lanes):
            return out.conjunction(map(self._some, halves))
        if corners := self._corners(lanes):
            return out.disjunction((*corners[:2], out.negation(corners[2])))
        return out.disjunction(lanes)

    def _condition(self, number: int) -> Lanes:
        lanes = self._conditions[max(number, ~number)]
        return lanes if number >= 0 else tuple(map(self._out.negation, lanes))

    def _halves(self, lanes: Lanes) -> list[Lanes]:
        """The two sides, if each lane's value is an `and`."""
        ops = [op for op in map(self._out.sources.get, lanes) if op and op.name == "and"]
        return list(zip(*(op.operands for op in ops), strict=True)) * (len(ops) == len(lanes))

    def _corners(self, lanes: Lanes) -> tuple[Value, Value, Value] | None:
        """If the lanes order `base + constant` against one bound: the comparisons with the least
        and the greatest constant, and whether the sum does not wrap between those."""
        out, distinct = self._out, dict.fromkeys(lanes)
        ops = [op for op in map(out.sources.get, distinct) if op and op.name == "compare"]
        predicates = {op.attributes["predicate"] for op in ops}
        if len(ops) < max(len(distinct), 3) or len(predicates) > 1 or predicates & {"eq", "ne"}:
            return None
        for side in (0, 1):
            kinds = {(out.split(op.operands[side])[0], op.operands[1 - side]) for op in ops}
            if len(kinds) == 1 and ops[0].operands[side].type is I64:
                ops.sort(key=lambda op: out.split(op.operands[side])[1])
                rises = out.compare("le", ops[0].operands[side], ops[-1].operands[side])
                return ops[0].result, ops[-1].result, rises
        return None


def simplified(masks: Sequence[Mask]) -> list[Mask]:
    """A disjunction of masks, with `a and c or a and not c` as `a`, and `a or a and c` as `a`."""
    kept: list[Mask] = []
    for mask in reversed(masks):
        while other := next((k for k in kept if _are_siblings(k, mask)), None):
            kept.remove(other)
            mask &= other
        if not any(other <= mask for other in kept):
            kept = [*(other for other in kept if not mask <= other), mask]
    return kept


def _are_siblings(first: Mask, second: Mask) -> bool:
    return len(first - second) == 1 and {~n for n in first - second} == second - first
