"""A tile's `for` loops: unrolled in full, or else fused into one loop (unroll-and-jam)."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from oxide.ir.analysis import OpFacts
from oxide.ir.dialects.control import RANGE_OPERANDS
from oxide.ir.nodes import Constant, Op, Region, Value
from oxide.ir.passes.coarsening.accesses import ASSUMED_TRIP_COUNT, Access, RefusalError, size_of
from oxide.ir.passes.coarsening.extremes import Assumption, holds, speculate_extremes
from oxide.ir.passes.coarsening.lockstep import Lockstep
from oxide.ir.passes.coarsening.masks import Mask
from oxide.ir.passes.coarsening.memory import may_overlap
from oxide.ir.passes.coarsening.numbering import DATA, Lanes
from oxide.ir.passes.coarsening.pipelining import pipeline_loads
from oxide.ir.passes.coarsening.tiles import is_pipelined, unroll_factors
from oxide.ir.types import I64

_MAX_UNROLLED = 3000
"""The most instructions that unrolling one loop in full may give, over all lanes."""
_COUNTER_LIMIT = 2**56
"""Bounds and steps under this cannot wrap in any lane, even one that is masked off."""


class _Window(NamedTuple):
    """Each lane's counter is its first plus one of `trips`, as far as it passes the comparisons."""

    firsts: Lanes
    trips: range
    limits: list[tuple[str, Lanes]]


class LoopingLockstep(Lockstep):
    """`Lockstep`, for a kernel whose loops have the same bounds in each lane, up to a constant."""

    def _iteration(
        self, loop: Op, mask: Mask, counter: Lanes, values: list[Lanes]
    ) -> tuple[Mask | None, list[Lanes]]:
        self._values.update(zip(loop.body.arguments, (counter, *values), strict=True))
        self._loops.append(loop)
        after, results = self._joined(loop, mask)
        self._loops.pop()
        return after, results or values

    def _for(self, loop: Op, facts: OpFacts, mask: Mask) -> Mask | None:
        out = self._out
        starts, stops, steps, *_ = self._operands(loop)
        ends = list(zip(map(out.split, starts), map(out.split, stops), strict=True))
        lengths = [stop - start for (_, start), (_, stop) in ends]
        bases = {(first, last) for (first, _), (last, _) in ends}
        is_bounded = all(
            bounds and max(map(abs, bounds)) < _COUNTER_LIMIT
            for bounds in facts.operands[:RANGE_OPERANDS]
        )
        if len(set(steps)) > 1 or not is_bounded or starts[0].type is not I64:
            raise RefusalError("this loop's bounds may differ between threads", loop)
        accesses = [a for a in self._pattern.accesses.values() if loop in a.loops]
        window = self._window(starts, stops, steps[0])
        if window and not self._is_better_rolled(loop, mask, window, accesses):
            size = len(window.trips) * max(size_of(loop.body), 0.25) * self._count
            if size <= _MAX_UNROLLED:
                return self._unrolled(loop, mask, window)
        # With fewer lanes, a loop of constant length may be unrolled after all.
        is_final = not window
        if len(bases) > 1 or any(out.dependence.get(v[0], 0) & DATA for v in (starts, stops)):
            raise RefusalError("this loop's bounds differ between threads", loop, is_final)
        by = facts.operands[2]
        if not by or not (by.low > 0 or (by.high < 0 and len(set(lengths)) == 1)):
            raise RefusalError("this loop may count either way", loop, is_final=False)
        if not accesses:
            reason = "this loop only computes, so its threads share nothing"
            raise RefusalError(reason, loop, is_final)
        self._rolled(loop, mask, lengths, accesses)
        return mask

    def _is_better_rolled(
        self, loop: Op, mask: Mask, window: _Window, accesses: list[Access]
    ) -> bool:
        """Whether it reads many rows at places that the data give, and so would need too many
        registers if unrolled; and nothing keeps it from being one loop for the tile."""
        ops = list(loop.body.walk())
        own = {None, loop, *ops}
        return (
            len(window.trips) > ASSUMED_TRIP_COUNT
            and self._count > 1
            and any(access.is_shifted for access in accesses)
            and all(access.op.name == "load" for access in accesses)
            and all(op.target in own and op not in self._pattern.local_accesses for op in ops)
            and not any(op.name in ("return", "for") for op in ops)
            and not (window.limits or any(self.masks.dependence(n) & DATA for n in mask))
            and all(isinstance(bound, Constant) for bound in loop.operands[:RANGE_OPERANDS])
        )

    def _window(self, starts: Lanes, stops: Lanes, step: Value) -> _Window | None:
        """The range as one of constant length, if it is, or if `max` and `min` cut it from one."""
        out, (base, by) = self._out, self._out.split(step)
        if base is not None or not by:
            return None
        lows, highs = self._cut_by("max", starts, by), self._cut_by("min", stops, by)
        for (firsts, low), (ends, high) in itertools.product(lows, highs):
            pairs = zip(map(out.split, firsts), map(out.split, ends), strict=True)
            length, *others = {j - i if a is b else None for (a, i), (b, j) in pairs}
            if length is not None and not others:
                limits = [(test, lanes) for test, lanes in (("ge", low), ("lt", high)) if lanes]
                return _Window(firsts, range(0, length, by)[: _MAX_UNROLLED + 1], limits)
        return None

    def _cut_by(self, name: str, bounds: Lanes, step: int) -> list[tuple[Lanes, Lanes]]:
        """The ways to see a loop's bound as an uncut one and its limit, starting with no limit."""
        ops = [op for op in map(self._out.sources.get, bounds) if op and op.name == name]
        if len(ops) < len(bounds) or step != 1:
            return [(bounds, ())]
        left, right = zip(*(op.operands for op in ops), strict=True)
        return [(bounds, ()), (left, right), (right, left)]

    def _unrolled(self, loop: Op, mask: Mask, window: _Window) -> Mask | None:
        """An iteration beyond a lane's limits leaves that lane as it was."""
        out, masks, (firsts, trips, limits) = self._out, self.masks, window
        values = self._operands(loop)[RANGE_OPERANDS:]
        after: Mask | None = mask
        for offset in trips:
            if after is None:
                break
            counter = tuple(out.shifted(first, offset) for first in firsts)
            tests = [self._compared(test, counter, limit) for test, limit in limits]
            runs = self._each(lambda *row: out.conjunction(row), *tests)
            if (inner := masks.narrowed(after, runs)) is not None:
                skipping = masks.narrowed(after, runs, False)
                ended, results = self._iteration(loop, inner, counter, values)
                after = masks.union([end for end in (ended, skipping) if end is not None])
                pairs = zip(results, values, strict=True)
                values = [self._each(out.select, runs, *pair) for pair in pairs]
        self._values.update(zip(loop.results, values, strict=True))
        return after

    def _rolled(self, loop: Op, mask: Mask, lengths: list[int], accesses: list[Access]) -> None:
        """One loop for all lanes, which runs only if some lane is active.

        It follows the lane with the longest range. An unrolled copy runs for as long as every
        lane is in range, and then a remainder loop masks off those that have finished.
        """
        out, masks, memory = self._out, self.masks, self.memory
        if self._count > 1 and any(masks.dependence(n) & DATA for n in mask):
            raise RefusalError("the data decide which threads run this loop", loop)
        written = self._enter_loop(loop, accesses)
        self.has_reading_loop |= not written
        self._needed.append(mask)
        starts, stops, (step, *_), *values = self._operands(loop)
        leader = lengths.index(max(lengths))
        start, stop, spread = starts[leader], stops[leader], max(lengths) - min(lengths)
        shifts = [out.split(value)[1] - out.split(start)[1] for value in starts]
        factors = self._unroll_factors(loop, accesses)
        ahead = 0
        """How many of the main loop's copies load an iteration early."""
        if factors and not written and is_pipelined(loop, accesses, self._tile, factors[0]):
            ahead = factors[0] // 2
            factors = [factors[0], min(factors[-1], ahead)]
        midway: set[Value] = set()
        state = [start, *(value for lanes in values for value in lanes)]

        def iterate(counter: Value, flat: Sequence[Value], copies: int, is_masked: bool) -> Lanes:
            """Returns the next counter, and then the carried values."""
            given = self._grouped(flat)
            self._note_progress(loop, start, counter, flat)
            for copy in range(copies):
                if copy == ahead > 0 and copies == factors[0]:
                    self._early.update(memory.requested())
                    midway.update(value for lanes in given for value in lanes)
                counters = tuple(out.shifted(counter, shift) for shift in shifts)
                if written and not out.split(step)[1]:
                    memory.counters.add(out.split(counter)[0])
                in_range = self._compared("lt", counters, stops) if is_masked else ()
                inner = masks.narrowed(mask, in_range) if is_masked else mask
                results = (
                    given if inner is None else self._iteration(loop, inner, counters, given)[1]
                )
                if is_masked:
                    pairs = zip(results, given, strict=True)
                    results = [self._each(out.select, in_range, *pair) for pair in pairs]
                given, counter = results, out.pure("add", (counter, step), I64)
            self._end_iteration(written)
            return counter, *(value for lanes in given for value in lanes)

        is_needed = masks.has_any(mask)
        guard = out.emit("scope", (), [value.type for value in state], regions=[Region()])
        outside = self._outside, self._rolled_loop
        self._outside, self._rolled_loop = set(self._jumps), loop
        saved, self._spent, self._entered = (self._spent, self._entered), Counter(), mask
        with out.inside(guard.body):
            with out.branch(is_needed, is_taken=False):
                out.emit("exit", state, target=guard)
            for factor in factors:
                # If the early loads are in range too, range analysis removes their clamps.
                span = out.constant(factor - 1 + ahead * (factor == factors[0]))
                reach = out.shifted(out.pure("mul", (step, span), I64), spread)
                bounds = out.pure("sub", (stop, reach), I64), step
                state = self._emit_loop(state, *bounds, factor, False, iterate)
            state = self._emit_loop(state, stop, step, 1, spread > 0, iterate)
            out.emit("exit", state, target=guard)
        speculated: list[set[Assumption]] = [set() for _ in values]
        emitted = [op for op in guard.body.ops if op.name == "for"]
        for op in () if written else emitted:
            for at, needs in enumerate(speculate_extremes(op)[1:]):
                speculated[at // self._count] |= needs
        self.is_pipelined |= pipeline_loads(out, emitted[0], guard.body, self._early, midway)
        self._limit_waste()
        (self._outside, self._rolled_loop), self._start = outside, len(out.region.ops)
        self._spent, self._entered = saved
        out.dependence.update(dict.fromkeys(guard.results, DATA))
        self._note_progress(loop, start, guard.results[0], guard.results[1:])
        results = self._grouped(guard.results[1:])
        self._values.update(zip(loop.results, results, strict=True))
        for first, last, needs in zip(values, results, speculated, strict=True):
            for need in sorted(needs):
                self._require(mask, self._each(partial(holds, out, need), first, last))

    def _enter_loop(self, loop: Op, accesses: Sequence[Access]) -> bool:
        """End the code before a loop that is not unrolled. Returns whether it may write memory."""
        memory = self.memory
        self._checkpoint()
        if written := [access.array for access in accesses if access.op.name != "load"]:
            is_stale = any(may_overlap(a, b) for a in written for b in memory.arrays_read)
            if self._loops or self.resumed or memory.writes or is_stale:
                reason = "this loop writes memory that other code may access"
                raise RefusalError(reason, loop, is_final=False)
            self.resumed = loop
        return bool(written)

    def _end_iteration(self, writes: bool) -> None:
        self._checkpoint()
        if writes:
            self.memory.flush()
            self.memory.counters.clear()

    def _unroll_factors(self, loop: Op, accesses: Sequence[Access]) -> list[int]:
        # All the copies share an invariant load, such as one of a view that was taken outside.
        varying = [a for a in accesses if not a.is_invariant_load] or accesses
        size = size_of(loop.body) - (len(accesses) - len(varying))
        return unroll_factors(loop, varying, self._tile, size)

    def _emit_loop(
        self,
        state: list[Value],
        stop: Value,
        step: Value,
        copies: int,
        is_masked: bool,
        iterate: Callable[[Value, Sequence[Value], int, bool], Lanes],
    ) -> list[Value]:
        """`state` and the result are the counter, and then the carried values."""
        out, types = self._out, [value.type for value in state]
        stride = out.pure("mul", (step, out.constant(copies)), I64)
        body = Region([Value(type) for type in (I64, *types)])
        counter, _, *values = body.arguments
        op = out.emit(
            "for", [state[0], stop, stride, *state], types, regions=[body], unrolled=copies > 1
        )
        for value in (counter, op.results[0]):
            out.multiples[value] = min(out.multiple(state[0]), out.multiple(stride))
            out.dependence[value] = out.dependence.get(state[0], 0)
        out.dependence.update(dict.fromkeys((*values, *op.results[1:]), DATA))
        with out.inside(body):
            self._start = 0
            out.emit("continue", iterate(counter, values, copies, is_masked), target=op)
        return op.results

    def _grouped(self, flat: Sequence[Value]) -> list[Lanes]:
        return [tuple(flat[at : at + self._count]) for at in range(0, len(flat), self._count)]

    def _note_progress(self, loop: Op, start: Value, counter: Value, flat: Sequence[Value]) -> None:
        if loop is self.resumed:
            self._state = [self._out.true, self._out.pure("sub", (counter, start), I64), *flat]
