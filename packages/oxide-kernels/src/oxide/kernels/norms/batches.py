"""In kernels: the runs of a row that a thread takes at once, and how it reads and writes them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import oxide.lang as ox
from oxide.kernels.norms.monoids import Run


class Runs(NamedTuple):
    """The whole runs of `width` in a row of `length`."""

    length: int
    width: int
    head: Any = None
    """The elements before the first run, if there may be some."""

    @property
    def size(self) -> int:
        return (self.length - int(self.head or 0)) // self.width

    def start(self, number: int) -> int:
        """The bounds change nothing, but spare a check for each element."""
        start = min(max(number, 0), self.length // self.width - 1) * self.width
        if self.head is None:
            return start
        return max(min(start + int(self.head), self.length - self.width), 0)

    def batch(self, first: int, gap: int, count: int) -> "Batch":
        """`count` runs that are `gap` apart, from one that exists."""
        present = [n == 0 or first + n * gap < self.size for n in range(count)]
        starts = [self.start(first + n * gap if present[n] else first) for n in range(count)]
        return Batch(starts, present, self.width)


class Batch(NamedTuple):
    """Runs that a thread takes at once."""

    starts: Sequence[int]
    """A run that is not present starts where the first does, so that no load needs a branch."""
    present: Sequence[bool]
    width: int

    def part(self, first: int, count: int) -> "Batch":
        return Batch(self.starts[first:][:count], self.present[first:][:count], self.width)

    def load(self, row: Any, real: Any) -> tuple[Run, ...]:
        """The runs, converted to `real`."""
        runs = [_load_run(row, start, self.width) for start in self.starts]
        return tuple(tuple(real(number) for number in run) for run in runs)


def require_rows(x: Any, others: Sequence[Any], width: int) -> None:
    """What the host has seen to, said once so that no access has to check it."""
    assert x.shape[-1] >= width
    for array in ox.unroll(others):
        assert array is None or array.shape[-1] == x.shape[-1]


def _load_run(row: Any, start: int, width: int) -> Run:
    if width == 1:
        return (row[start],)
    if row.dtype not in (ox.f16, ox.bf16):
        return ox.load_vector(row, start, width)
    # Pairs stay packed until they are used, and so take half the registers.
    pairs = (ox.f16x2 if row.dtype == ox.f16 else ox.bf16x2).load_vector(row, start, width)
    return [number for pair in pairs for number in pair.to_f32()]


class Output(NamedTuple):
    """A row of the result, and what its elements are multiplied by and added to, or `None`."""

    row: Any
    weight: Any
    bias: Any

    def write(self, batch: Batch, runs: Sequence[Run], scale: Callable[[Any], Any]) -> None:
        """All loads come first, since none can be moved ahead of a store that might change it."""
        real = type(runs[0][0])
        weights = None if self.weight is None else batch.load(self.weight, real)
        biases = None if self.bias is None else batch.load(self.bias, real)
        for n in ox.unroll(range(len(runs))):
            results = [scale(x) for x in runs[n]]
            if weights is not None and biases is not None:
                results = [*map(ox.fma, results, weights[n], biases[n])]
            elif weights is not None:
                results = [y * weight for y, weight in zip(results, weights[n], strict=True)]
            elif biases is not None:
                results = [y + bias for y, bias in zip(results, biases[n], strict=True)]
            if batch.present[n]:
                _store_run(self.row, batch.starts[n], results)


def _store_run(row: Any, start: int, run: Run) -> None:
    if len(run) == 1:
        row[start] = row.dtype.type(run[0])
    elif row.dtype not in (ox.f16, ox.bf16):
        ox.store_vector(row, start, run)
    else:
        pair: Any = ox.f16x2 if row.dtype == ox.f16 else ox.bf16x2
        pair.store_vector(row, start, [pair(*run[at : at + 2]) for at in range(0, len(run), 2)])
