"""Normalises rows of any length in two passes: over a copy in shared memory, or over the row."""

from collections.abc import Iterator, Sequence
from typing import Any

import oxide.lang as ox
from oxide.kernels.collective.block import Team
from oxide.kernels.dispatch.indexing import Unraveller
from oxide.kernels.norms.batches import Batch, Output, Runs, require_rows
from oxide.kernels.norms.monoids import Formula, Run, alone
from oxide.kernels.norms.rescaling import rescale_if

_MOST_TURNS = 1023
"""More runs than shared memory has room for, for each thread of a block."""


class Share:
    """A thread's elements of one row. With `slots`, it copies its runs to some of its own."""

    def __init__(self, row: Any, runs: Runs, team: Any, loads: int, slots: Any) -> None:
        self.row, self.runs, self.team, self.loads, self.slots = row, runs, team, loads, slots

    def _slot(self, number: int) -> int:
        """Where that run is copied. The limits change nothing, but keep the index narrow."""
        slot = (self.team.turn(number) & _MOST_TURNS) * ox.block.size + ox.block.rank
        return Runs(min(len(self.slots), ox.target.max_shared_bytes), self.runs.width).start(slot)

    def start_copy(self) -> None:
        for number in range(self.team.member, self.runs.size, self.team.size):
            start = self.runs.start(number)
            ox.cp_async.load_vector(
                self.slots, self._slot(number), self.row, start, self.runs.width
            )
        ox.cp_async.commit()

    def batches(self, real: Any) -> Iterator[tuple[Batch, Sequence[Run]]]:
        """Its whole runs, with their elements as `real`."""
        gap = self.team.size
        for first in range(self.team.member, self.runs.size, self.loads * gap):
            batch = self.runs.batch(first, gap, self.loads)
            if self.slots is None:
                yield batch, batch.load(self.row, real)
            else:
                numbers = [
                    first + n * gap if batch.present[n] else first for n in range(self.loads)
                ]
                copied = Batch([self._slot(n) for n in numbers], batch.present, batch.width)
                yield batch, copied.load(self.slots, real)

    def edges(self, real: Any) -> Iterator[tuple[Batch, Sequence[Run]]]:
        """Likewise, its single elements before and after the row's whole runs."""
        body = self.runs.size * self.runs.width
        for n in range(self.team.member, self.runs.length - body, self.team.size):
            batch = Batch([n if n < self.runs.head else n + body], [True], 1)
            yield batch, batch.load(self.row, real)


def in_passes(
    formula: Formula,
    x: ox.Array,
    weight: Any,
    bias: Any,
    out: ox.Mut,
    rows: Unraveller,
    team: Team,
    misalignment: Any,
    width: ox.Const[int],
    loads: ox.Const[int],
    staged: ox.Const[bool],
    spares_l1: ox.Const[bool],
) -> None:
    """Rows lie along the last axis. A thread takes `loads` runs of `width` at a time.

    `misalignment` is `None` if rows are whole runs. Otherwise it is how many bytes `x` starts after
    a vector does, and the elements outside a row's whole vectors are taken singly. With
    `spares_l1`, the results do not push the weights out of that cache.
    """
    require_rows(x, (out, weight, bias), width)
    slots = ox.dynamic_shared(x.dtype) if staged else None
    assert slots is None or len(slots) >= width
    ox.grid.wait_for_previous()
    # Threads beyond the last row only attend the merge.
    exists, is_ragged = team.row < rows.size, misalignment is not None
    at = rows.indices(team.row if exists else 0)
    head = _head(x, at, int(misalignment), width) if is_ragged else None
    share = Share(x[(*at, ...)], Runs(x.shape[-1], width, head), team, loads, slots)
    if staged and exists:
        share.start_copy()
    team.announce()

    part = formula.nothing()
    if exists:
        if is_ragged:
            for batch, runs in share.edges(formula.real):
                part = formula.merge([part, formula.summarise(runs, batch.present)], alone)
        if staged:
            ox.cp_async.wait()
        for batch, runs in share.batches(formula.real):
            part = formula.merge([part, formula.summarise(runs, batch.present)], alone)
    whole = team.merge(formula, part)

    is_unreliable = formula.may_rescale and not formula.is_reliable(whole)
    if exists and not is_unreliable:
        row = ox.cache_hint(out[(*at, ...)], "no_allocate") if spares_l1 else out[(*at, ...)]
        output, scale = Output(row, weight, bias), formula.scaler(whole, whole)
        for batch, runs in share.batches(formula.real):
            output.write(batch, runs, scale)
        if is_ragged:
            for batch, runs in share.edges(formula.real):
                output.write(batch, runs, scale)
    if formula.may_rescale:
        rescale_if(is_unreliable, formula, x, Output(out, weight, bias), rows, team)


def _head(x: Any, at: tuple[int, ...], misalignment: int, width: int) -> int:
    """How many elements of the row `at` come before its first whole vector."""
    offset = misalignment + sum(at[axis] * x.strides[axis] for axis in range(len(at)))
    return int(-(offset // x.itemsize) & width - 1)
