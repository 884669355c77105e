"""Loops: run at compile time if they emit no IR, and otherwise evaluated to a fixed point.

The first attempt assumes that every variable keeps its value on entry. Each one that the body
changes gets a phi, and the loop is evaluated again from a checkpoint until no template changes.
A number that the loop is likely to change gets its phi at once; see `guesses`.

A loop inside an attempt that will be discarded does not seek its fixed point. It leaves its phis as
hints for the next attempt, and so a nest of loops is evaluated about twice, whatever its depth.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend import recordings
from oxide.codegen.frontend.context import Context, NotConstant, PathEnded, UnrollError
from oxide.codegen.frontend.flow import guesses
from oxide.codegen.frontend.flow.aliases import is_stale
from oxide.codegen.frontend.flow.merge import Merger, PerPath
from oxide.codegen.frontend.flow.templates import (
    Keep,
    Phi,
    Template,
    incoming_values,
    instantiate,
    is_conflict,
    phi_types,
    with_fresh_phis,
)
from oxide.codegen.frontend.kinds import FLOAT, is_python_constant, kind_of, number_kind
from oxide.codegen.frontend.structure import describe, same
from oxide.codegen.frontend.values import Conflict, Scalar, Slot
from oxide.ir.dialects.control import flows

MAX_FOLDED_ITERATIONS = 4096
_MAX_ATTEMPTS = 64
_EARLY_ATTEMPTS = 2
"""Only these may skip an inner loop, since that hides their errors."""
_HEAD, _ENTRY, _END = range(3)
"""The paths to a loop's head: the last attempt's phis, the way in, and the end of an iteration."""

_Position = tuple[Slot | None, int]
"""A snapshot, by the slot that holds it and its number among that slot's."""


def try_folding(cx: Context, run: Callable[[], object]) -> bool:
    """Try to run a loop at compile time, and return whether that succeeded without emitting IR.

    `run` must call `count_iteration` in each iteration.
    """
    if cx.folding_budget is not None:
        run()
        return True
    if cx.location in cx.unfoldable:
        return False
    start, visits = cx.checkpoint(), cx.visits
    cx.folding_budget, cx.visits = MAX_FOLDED_ITERATIONS, visits.copy()
    try:
        run()
    except NotConstant:
        if cx.folding_budget < 0:
            cx.unfoldable.add(cx.location)
        cx.restore(start)
        cx.visits = visits
        return False
    finally:
        cx.folding_budget = None
    return True


def count_iteration(cx: Context) -> None:
    assert cx.folding_budget is not None
    cx.folding_budget -= 1
    if cx.folding_budget < 0:
        raise NotConstant


def counted_loop(cx: Context, bounds: Sequence[ir.Value], body: Callable[[Scalar], object]) -> None:
    """Emit a loop over the `range` with the given start, stop and step."""
    _Loop(cx, bounds, body).emit()


def endless_loop(cx: Context, body: Callable[[], object]) -> None:
    """Emit a loop that only a jump in `body` can leave."""
    _Loop(cx, (), body).emit()
    raise PathEnded


class _LoopMerger(Merger):
    """Merges what a loop carries. The objects of one iteration mean nothing in the next, so a
    snapshot has none as a root. Two that may both be such an object get a new root in common."""

    def __init__(self, cx: Context, since: int) -> None:
        super().__init__(cx, since)
        self.read = self._read
        self._before: dict[Slot, Any] = {}
        self._slot_now: Slot | None = None
        self._count = 0
        self._holders: dict[Hashable, list[_Position]] = defaultdict(list)
        self._common: dict[frozenset[_Position], Slot] = {}

    def templates(
        self, paths: Mapping[Slot, PerPath], before: dict[Slot, Any]
    ) -> dict[Slot, Template]:
        """The template for each slot. `before` has the first value of each that has changed."""
        self._before, known = before, -1
        while known < len(self._common):
            known, found = len(self._common), {}
            self._holders.clear()
            for slot, values in paths.items():
                self._slot_now, self._count = slot, 0
                found[slot] = self.template(values)
            for positions in self._holders.values():
                if positions[1:]:
                    self._common.setdefault(frozenset(positions), Slot(None, self.since - 1))
        self._before = {}
        return found

    def _read(self, path: int, slot: Slot) -> Any:
        return slot.value if path == _END else self._before.get(slot, slot.value)

    def roots(self, sources: Mapping[int, Iterable[Hashable]]) -> frozenset[Hashable]:
        self._count += 1
        position = self._slot_now, self._count
        for root in filter(self._is_new, super().roots({_END: sources.get(_END, ())})):
            self._holders[root].append(position)
        common = (root for positions, root in self._common.items() if position in positions)
        return frozenset([*filterfalse(self._is_new, super().roots(sources)), *common])

    def _is_new(self, root: Hashable) -> bool:
        return isinstance(root, Slot) and root.created >= self.since


class _Loop:
    """One run-time loop. For each loop-carried slot, `entry` has its value before the loop, and
    `head` its value at the start of an iteration."""

    def __init__(
        self, cx: Context, bounds: Sequence[ir.Value], body: Callable[..., object]
    ) -> None:
        if cx.folding_budget is not None:
            raise NotConstant
        self.cx, self.bounds, self.body = cx, bounds, body
        self.site = cx.site()
        self.start = cx.checkpoint()
        self.since = cx.now()
        self.merger = _LoopMerger(cx, self.since)
        self.templates: dict[Slot, Template] = {}
        self.entry: dict[Slot, Any] = {}
        self.head: dict[Slot, Any] = {}
        self.guessed: list[Slot] = []
        """The slots that have a phi before any attempt has shown that they need one."""
        self.idle: dict[ir.Value, ir.Value] = {}
        """The guessed phis that this attempt has left alone, each with its first value."""
        self.is_early = True
        self.is_incomplete = False
        """Whether this attempt has skipped an inner loop, so that its IR and errors are void."""

    def emit(self) -> None:
        cx = self.cx
        self._take_hints()
        self._guess()
        outer, steps = (cx.loop, cx.loop_site, cx.visits), cx.steps
        try:
            for count in range(_MAX_ATTEMPTS):
                cx.loop, cx.loop_site, cx.visits = self, self.site, {}
                self.is_early, self.is_incomplete = count < _EARLY_ATTEMPTS, False
                try:
                    is_settled = self._attempt()
                except CompileError:
                    if not self.is_incomplete and not self.guessed:
                        raise
                    is_settled = False
                    self._retract_guesses()
                if not self.is_incomplete and is_settled:
                    self._leave_hints()
                    return
                cx.restore(self.start)
                cx.steps = steps  # A discarded attempt does not count towards the kernel's size.
                if outer[0] is not None and self._dooms(outer[0]):
                    outer[0].is_incomplete = True
                    self._skip()
                    return
        finally:
            cx.loop, cx.loop_site, cx.visits = outer
        raise UnrollError("the types of this loop's variables never settle", "", cx.location)

    def _dooms(self, outer: "_Loop") -> bool:
        """Whether an early attempt at the enclosing loop lacks a phi that this loop has."""
        lacks = (
            slot.created < outer.since and slot not in outer.templates for slot in self.templates
        )
        return bool(self.bounds) and outer.is_early and (outer.is_incomplete or any(lacks))

    def _skip(self) -> None:
        """Go on after the loop with unknown values, as far as its phis have been found."""
        types = [value.type for value in self._incoming(self.entry)]
        self.head = self._assign(self.cx.new_values(types))
        self._leave_hints()

    def _attempt(self) -> bool:
        cx = self.cx
        initial, self.idle = self._incoming(self.entry), {}
        types = [value.type for value in initial]
        counter = cx.new_values([ir.I64] if self.bounds else [])
        region = ir.Region([*counter, *cx.new_values(types)])
        name, results = ("for", types) if self.bounds else ("loop", [])
        op = cx.emit(name, [*self.bounds, *initial], results, regions=[region])
        with cx.builder.inside(region):
            self.head = self._assign(region.arguments[len(counter) :])
            writes, exits = len(cx.undo_log), cx.count_jumps()
            try:
                self.body(*(Scalar(value, weak=True) for value in counter))
            except PathEnded:
                if self.guessed:
                    self._retract_guesses()
                    return False
            else:
                written = cx.written_since(writes)
                has_exits = cx.count_jumps() != exits
                is_right = not self.guessed or self._review(op, written, has_exits)
                if self._widen(written) or not is_right:
                    return False
                cx.emit("continue", self._incoming({s: s.value for s in self.templates}), target=op)
                self._replace_idle_phis(region)
                self._refuse_narrow_accumulators(op)
        cx.undo(self.start.writes)
        if self.bounds:
            self._assign(op.results)
        return True

    def _incoming(self, values: dict[Slot, Any]) -> list[ir.Value]:
        pairs = self.templates.items()
        return [
            leaf
            for slot, template in pairs
            for leaf in incoming_values(self.cx, template, values[slot])
        ]

    def _assign(self, values: Sequence[ir.Value]) -> dict[Slot, Any]:
        remaining = iter(values)
        filled = {
            slot: instantiate(self.cx, template, remaining)
            for slot, template in self.templates.items()
        }
        for slot, value in filled.items():
            self.cx.write(slot, value)
        return filled

    def _widen(self, written: dict[Slot, Any]) -> bool:
        """Widen the templates to cover what the body left in the slots; say if any changed."""
        before = dict(reversed(self.cx.undo_log[self.start.writes :]))
        carried = {
            slot: value
            for slot, value in written.items()
            if slot.created < self.since and not same(value, self.head.get(slot, before[slot]))
        }
        if self.merger.has_snapshots:  # One that is left alone may have gained an alias.
            carried |= {slot: slot.value for slot in self.templates}
        paths = {
            slot: {_HEAD: self.head.get(slot, before[slot]), _ENTRY: before[slot], _END: value}
            for slot, value in carried.items()
        }
        changed = False
        for slot, template in self.merger.templates(paths, before).items():
            entry, value = before[slot], carried[slot]
            self.entry[slot] = entry
            if slot.key and not slot.key[1] and is_conflict(template) and _resized(entry, value):
                raise UnrollError(
                    "a list changes length in a loop whose passes are not known at compile time",
                    "loop over a constant range, or fill `np.zeros(n, dtype)` with a constant `n`",
                    self.cx.location,
                )
            changed |= template != self.templates.get(slot)
            self.templates[slot] = template
        return changed

    def _guess(self) -> None:
        for slot, later in guesses.guess(self.cx, self.cx.iterating if self.bounds else ()):
            if slot not in self.templates and later is not slot.value:
                template = self.merger.template({0: slot.value, 1: later})
                if not isinstance(template, Keep) and guesses.is_reviewable(template):
                    self.entry[slot], self.templates[slot] = slot.value, template
                    self.guessed.append(slot)

    def _review(self, loop: ir.Op, written: dict[Slot, Any], has_exits: bool) -> bool:
        """Keep the guessed phis that the body has changed, and say whether the attempt can stand.

        It cannot if a guess was of the wrong kind, or a jump has taken an idle phi out of the loop.
        """
        arguments = loop.body.arguments[1:]
        initial = dict(zip(arguments, loop.operands[3:], strict=True))
        remaining = iter(arguments)
        phis = {s: [next(remaining) for _ in phi_types(t)] for s, t in self.templates.items()}
        wrong, carried = [], {}
        for slot in self.guessed:
            entry = self.entry[slot]
            if found := guesses.review(self.templates[slot], entry, self.head[slot], slot.value):
                self.idle |= {phi: initial[phi] for phi in found.idle}
                self.head[slot] = found.head
                self.cx.write(slot, found.end)
                if slot in written:
                    written[slot] = found.end
                if not isinstance(found.template, Keep):
                    carried[slot] = found.template
            else:
                wrong.append(slot)
                written.pop(slot, None)
            del self.templates[slot]
        self.guessed = []
        # In the order of their first writes, as if there had been no guess.
        self.templates |= {slot: carried[slot] for slot in written if slot in carried}
        kept = [phi for slot in self.templates for phi in phis[slot] if phi not in self.idle]
        results = dict(zip(arguments, loop.results, strict=True))
        loop.operands[3:] = [initial[phi] for phi in kept]
        loop.results[:] = [results[phi] for phi in kept]
        loop.body.arguments[1:] = kept
        return not wrong and not (has_exits and self.idle)

    def _replace_idle_phis(self, body: ir.Region) -> None:
        if self.idle:
            recordings.forget(self.cx, self.idle)
            for op in body.walk():
                op.operands[:] = map(self.idle.get, op.operands, op.operands)

    def _retract_guesses(self) -> None:
        for slot in self.guessed:
            del self.templates[slot], self.entry[slot]
        self.guessed = []

    def _take_hints(self) -> None:
        """Start from the templates that this loop reached in the last attempt at an enclosing loop.
        Otherwise the work would double with each level of nesting."""
        linked = []
        for (site, name), (entry, head, old) in self.cx.loop_hints.get(self.site, {}).items():
            slot = (site.value or {}).get(name)
            if slot is None or not (
                is_python_constant(entry) or describe(entry) == describe(slot.value)
            ):
                continue
            # No IR value of the abandoned attempt may survive, so all of them count as new.
            template = Merger(self.cx, since=0).template({0: head, 1: slot.value})
            if not is_conflict(template):
                self.entry[slot], self.templates[slot] = slot.value, template
            else:
                linked.append((slot, old))
        # An object that refers to other objects must keep referring to this attempt's.
        for slot, old in linked:
            template = self.merger.template(
                {0: with_fresh_phis(self.cx, old, slot.value), 1: slot.value}
            )
            if not isinstance(template, Keep):
                self.entry[slot], self.templates[slot] = slot.value, template

    def _leave_hints(self) -> None:
        hints = {
            slot.key: (self.entry[slot], self.head[slot], template)
            for slot, template in self.templates.items()
            if slot.key
        }
        self.cx.loop_hints[self.site] = hints

    def _refuse_narrow_accumulators(self, loop: ir.Op) -> None:
        """Refuse an accumulator that starts as a Python number, and that NumPy's promotion would
        make narrower than 32 bits."""
        for slot, template in self.templates.items():
            entry, kind = self.entry[slot], kind_of(self.entry[slot])
            if not isinstance(template, Phi) or not (is_python_constant(entry) or kind == FLOAT):
                continue
            for _, number in self.head[slot].cases:
                type = number_kind(number).type
                if not isinstance(number, Scalar) or not 1 < type.bits < 32:
                    continue
                if not _accumulates(loop, number.value):
                    continue
                wide = "ox.f32" if type.is_float else "ox.i64"
                raise self.cx.error(
                    f"`{slot.key[1] if slot.key else 'a total'}` starts as a Python number,"
                    f" and NumPy would accumulate it in {type}, which soon overflows",
                    f"start it as `{wide}(0)`, or as `ox.{type}(0)` if that is what you mean",
                )


def _resized(before: Any, after: Any) -> bool:
    if isinstance(after, Conflict):
        return not is_stale(after)
    return type(before) is tuple and len(before) != len(after)


def _accumulates(loop: ir.Op, carried: ir.Value) -> bool:
    """Whether the next value of `carried` is computed from its present one by arithmetic."""
    uses: dict[ir.Value, list[tuple[ir.Value, bool]]] = defaultdict(list)
    for op in loop.body.walk():
        computed = [(a, b) for a in op.operands for b in op.results if op.name != "compare"]
        for source, receiver in flows(op) or computed:
            uses[source].append((receiver, op.name in ("add", "sub", "mul")))
    pending = [(carried, False)]
    seen: set[tuple[ir.Value, bool]] = set()
    while pending:
        value, grown = pending.pop()
        fresh = {(receiver, grown or grows) for receiver, grows in uses[value]} - seen
        seen |= fresh
        pending += fresh
    return (carried, True) in seen
