"""The kernels of softmax and the norms: one pass over registers, or two passes over memory.

Rows lie along the last axis. A `Group` of threads shares each, in a striped arrangement: the thread
of rank `r` has the vectors `r`, `r + size`, and so on. `heuristics.py` makes these functions into
kernels, since the sizes of the CTA and the cluster depend on the row.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import oxide.lang as ox
from oxide.kernels.collective.block import Group, RowGroup
from oxide.kernels.collective.exponents import exponent_of, two_to_the
from oxide.kernels.collective.monoid import Fragment, Total
from oxide.kernels.collective.tiles import Number, Tile, Vector
from oxide.kernels.dispatch.indexing import FastUnravel
from oxide.kernels.norms.monoids import Norm, RowStatistics, Scaler

_MOST_STAGED = 1023
"""More vectors than shared memory has room for, for each thread of a CTA."""


class RowVectors(NamedTuple):
    """The whole vectors of `width` in a row of `length`."""

    length: int
    width: int
    head: int | None = None
    """The elements before the first aligned vector, if there may be some."""

    @property
    def size(self) -> int:
        return (self.length - int(self.head or 0)) // self.width

    def start(self, number: int) -> int:
        """The clamps change no value, but remove a bounds check from each access."""
        start = min(max(number, 0), self.length // self.width - 1) * self.width
        if self.head is None:
            return start
        return max(min(start + int(self.head), self.length - self.width), 0)

    def tile(self, first: int, stride: int, loads: int) -> Tile:
        """`loads` vectors that are `stride` apart, from one that exists."""
        valid = [n == 0 or first + n * stride < self.size for n in range(loads)]
        starts = [self.start(first + n * stride if valid[n] else first) for n in range(loads)]
        return Tile(starts, valid, self.width)


class Epilogue(NamedTuple):
    """Scales a row's elements, applies the weight and the bias, and stores the results."""

    row: ox.Mut
    weight: ox.Array | None
    bias: ox.Array | None

    def store(self, tile: Tile, vectors: Sequence[Vector], scaler: Scaler) -> None:
        # All loads come first, since none can be moved ahead of a store that might alias it.
        real = type(vectors[0][0])
        weights = None if self.weight is None else tile.load(self.weight, real)
        biases = None if self.bias is None else tile.load(self.bias, real)
        for n in ox.unroll(range(len(vectors))):
            results = [scaler(x) for x in vectors[n]]
            if weights is not None and biases is not None:
                results = [*map(ox.fma, results, weights[n], biases[n])]
            elif weights is not None:
                results = [y * weight for y, weight in zip(results, weights[n], strict=True)]
            elif biases is not None:
                results = [y + bias for y, bias in zip(results, biases[n], strict=True)]
            tile.store(self.row, n, results)


def one_pass_norm(
    monoid: RowStatistics,
    x: ox.Array,
    weight: ox.Array | None,
    bias: ox.Array | None,
    out: ox.Mut,
    rows: FastUnravel,
    group: Group,
    width: ox.Const[int],
    loads: ox.Const[int],
    stores: ox.Const[int],
) -> None:
    """Normalises rows that fit in their threads' registers, and are whole vectors of `width`.

    Each thread loads up to `loads` vectors and folds them. The group all-reduces the partials: by
    shuffles in a warp, then through shared memory, which is distributed if the group is a cluster.
    Each thread then scales what it holds, and stores `stores` vectors at a time.
    """
    _assume_shapes(x, (out, weight, bias), width)
    ox.grid.wait_for_previous()
    at, vectors = (*rows.indices(group.row), ...), RowVectors(x.shape[-1], width)
    has_work = group.row < rows.size and group.rank < vectors.size
    tile = vectors.tile(group.rank, group.size, loads)
    held = tile.load(x[at], monoid.real) if has_work else ((monoid.real(0),) * width,) * loads
    group.arrive()

    partial = monoid.fold(Fragment([held], tile.valid))
    total = group.all_reduce(monoid, partial if has_work else monoid.identity)

    is_unreliable = isinstance(monoid, Norm) and not monoid.is_reliable(total)
    if has_work and not is_unreliable:
        epilogue, scaler = Epilogue(out[at], weight, bias), monoid.scaler(partial, total)
        for n in ox.unroll(range(0, loads, stores)):
            epilogue.store(tile.part(n, stores), held[n : n + stores], scaler)
    if isinstance(monoid, Norm):
        _rescale_if(is_unreliable, monoid, x, Epilogue(out, weight, bias), rows, group)


class RowReader:
    """Reads a thread's elements of one row: from the row, or from its own slots of `staged`."""

    def __init__(
        self, row: ox.Array, vectors: RowVectors, group: Group, loads: int, staged: ox.Mut | None
    ) -> None:
        self.row, self.vectors, self.group, self.loads = row, vectors, group, loads
        self.staged = staged

    def _slot(self, staged: ox.Mut, number: int) -> int:
        """Where that vector is staged. The limits change no value, but keep the index narrow."""
        assert isinstance(self.group, RowGroup)
        slot = (self.group.divide(number) & _MOST_STAGED) * ox.block.size + ox.block.rank
        length = min(len(staged), ox.target.max_shared_bytes)
        return RowVectors(length, self.vectors.width).start(slot)

    def start_copies(self, staged: ox.Mut) -> None:
        for number in range(self.group.rank, self.vectors.size, self.group.size):
            start, slot = self.vectors.start(number), self._slot(staged, number)
            ox.cp_async.load_vector(staged, slot, self.row, start, self.vectors.width)
        ox.cp_async.commit()

    def tiles(self, real: type) -> Iterator[tuple[Tile, Sequence[Vector]]]:
        """Its whole vectors, with their elements converted to `real`."""
        stride = self.group.size
        for first in range(self.group.rank, self.vectors.size, self.loads * stride):
            tile = self.vectors.tile(first, stride, self.loads)
            if self.staged is None:
                yield tile, tile.load(self.row, real)
            else:
                numbers = [first + n * stride if ok else first for n, ok in enumerate(tile.valid)]
                slots = [self._slot(self.staged, number) for number in numbers]
                yield tile, Tile(slots, tile.valid, tile.width).load(self.staged, real)

    def edges(self, real: type) -> Iterator[tuple[Tile, Sequence[Vector]]]:
        """Likewise, its single elements before and after the row's whole vectors."""
        if (head := self.vectors.head) is not None:
            body = self.vectors.size * self.vectors.width
            for n in range(self.group.rank, self.vectors.length - body, self.group.size):
                tile = Tile([n if n < head else n + body], [True], 1)
                yield tile, tile.load(self.row, real)


def two_pass_norm(
    monoid: RowStatistics,
    x: ox.Array,
    weight: ox.Array | None,
    bias: ox.Array | None,
    out: ox.Mut,
    rows: FastUnravel,
    group: Group,
    misalignment: ox.u8 | None,
    width: ox.Const[int],
    loads: ox.Const[int],
    is_staged: ox.Const[bool],
    bypasses_l1: ox.Const[bool],
) -> None:
    """Normalises rows of any length and alignment, `loads` vectors of `width` at a time.

    Each thread folds its vectors, the group all-reduces as in `one_pass_norm`, and each thread
    reads its vectors again to scale and store them. If the row `is_staged`, the thread first copies
    them all to shared memory with `cp.async`, and both passes read that. It reads only what it
    copied, so no barrier is needed.

    `misalignment` is `None` if rows are whole aligned vectors. Otherwise it is the address of `x`
    modulo 16, and the elements outside a row's aligned vectors are taken singly. With
    `bypasses_l1`, the stores do not evict the weights from that cache.
    """
    _assume_shapes(x, (out, weight, bias), width)
    staged = ox.dynamic_shared(x.dtype) if is_staged else None
    assert staged is None or len(staged) >= width
    ox.grid.wait_for_previous()
    # Threads beyond the last row only take part in the all-reduce.
    exists = group.row < rows.size
    at = rows.indices(group.row if exists else 0)
    head = None if misalignment is None else _head(x, at, int(misalignment), width)
    reader = RowReader(x[(*at, ...)], RowVectors(x.shape[-1], width, head), group, loads, staged)
    if staged is not None and exists:
        reader.start_copies(staged)
    group.arrive()

    partial = monoid.identity
    if exists:
        for tile, vectors in reader.edges(monoid.real):
            partial = monoid.combine(partial, monoid.fold(Fragment([vectors], tile.valid)))
        if is_staged:
            ox.cp_async.wait()
        for tile, vectors in reader.tiles(monoid.real):
            partial = monoid.combine(partial, monoid.fold(Fragment([vectors], tile.valid)))
    total = group.all_reduce(monoid, partial)

    is_unreliable = isinstance(monoid, Norm) and not monoid.is_reliable(total)
    if isinstance(monoid, Norm):
        _rescale_if(is_unreliable, monoid, x, Epilogue(out, weight, bias), rows, group)
    if exists and not is_unreliable:
        row = ox.cache_hint(out[(*at, ...)], "no_allocate") if bypasses_l1 else out[(*at, ...)]
        epilogue, scaler = Epilogue(row, weight, bias), monoid.scaler(total, total)
        for tile, vectors in reader.tiles(monoid.real):
            epilogue.store(tile, vectors, scaler)
        for tile, vectors in reader.edges(monoid.real):
            epilogue.store(tile, vectors, scaler)


def _assume_shapes(x: ox.Array, others: Sequence[ox.Array | None], width: int) -> None:
    """Asserts once what the host has ensured, so that no access has to check it."""
    assert x.shape[-1] >= width
    for array in ox.unroll(others):
        assert array is None or array.shape[-1] == x.shape[-1]


def _head(x: ox.Array, at: tuple[int, ...], misalignment: int, width: int) -> int:
    """How many elements of the row `at` come before its first aligned vector."""
    offset = misalignment + sum(at[axis] * x.strides[axis] for axis in range(len(at)))
    return int(-(offset // x.itemsize) & width - 1)


def _rescale_if(
    is_unreliable: bool,
    norm: Norm,
    x: ox.Array,
    epilogue: Epilogue,
    rows: FastUnravel,
    group: Group,
) -> None:
    """The fallback for a row whose squares overflow or underflow, or whose mean dwarfs its spread.

    The row is read again, scaled by a power of two and moved to its mean, neither of which changes
    its result. Every thread calls this, with an `epilogue` for all the rows. It holds one element
    at a time, and comes where a kernel has the fewest live values, so it costs no registers.
    """
    # A cluster's first CTA works alone: cluster barriers in a branch would slow every remote store.
    is_wanted = is_unreliable and group.row < rows.size and ox.cluster.block_rank == 0
    local, real = group.in_cta(), norm.real
    if not local.any(is_wanted):
        return
    at = (*rows.indices(group.row if is_wanted else 0), ...)
    row, epilogue = x[at], Epilogue(epilogue.row[at], *epilogue[1:])

    def elements() -> Iterator[tuple[int, Number]]:
        # The ranks are reversed, since to start at `rank` would keep that in a register.
        for n in range(~local.rank & local.size - 1, len(row) if is_wanted else 0, local.size):
            position = RowVectors(len(row), 1).start(n)
            yield position, real(row[position])

    peak = real(0)
    for _, number in elements():
        peak = np.fmax(peak, abs(number))
    (peak,) = local.all_reduce(Total(np.fmax, np.dtype(real), (real(0),)), (peak,))
    # Neither the squares nor `eps` can then overflow, and the greater is far from underflow.
    scale = two_to_the(-max(exponent_of(peak), exponent_of(norm.eps) >> 1), real)
    norm = norm.scaled(scale)

    pivot, total = real(0), norm.identity
    for _ in range(norm.fallback_passes):
        pivot += norm.mean(total)
        partial = norm.identity
        for _, number in elements():
            partial = norm.combine(partial, norm.lift((ox.fma(number, scale, -pivot),)))
        total = local.all_reduce(norm, partial)

    scaler = norm.scaler(total, total)
    for n, number in elements():
        epilogue.store(Tile([n], [True], 1), [[ox.fma(number, scale, -pivot)]], scaler)
