"""Goes between numbers and codes, given the scales. A thread takes a few runs of the last axis."""

from typing import Any, NamedTuple

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import Divisor, Unraveller
from oxide.kernels.quantizing import vectors
from oxide.kernels.quantizing.formats import Format
from oxide.kernels.quantizing.scaling import quotients
from oxide.kernels.quantizing.tuning import THREADS


class Cut(NamedTuple):
    """A kernel's constants."""

    run: int
    loads: int
    is_ragged: bool
    """A row is not whole runs."""
    straddles: bool
    """A run may lie in more than one block."""


class Place(NamedTuple):
    """Where a run is. One that does not exist stands at the last, and is read but not written."""

    exists: bool
    row: tuple[int, ...]
    start: int


@ox.kernel(block=THREADS, negative_indices=False, fma=False)
def encode_runs(
    x: ox.Array,
    scales: ox.Array,
    values: ox.Mut,
    runs: Unraveller,
    block: Divisor | None,
    format: ox.Const[Format],
    cut: ox.Const[Cut],
) -> None:
    """`scales` has the axes of `x`, but for the last if there is no `block`; or it has none."""
    ox.grid.wait_for_previous()
    places = _places(runs, cut)
    loaded = [vectors.load(x[(*p.row, ...)], p.start, cut.run, cut.is_ragged) for p in places]
    divisors = [_scales_at(place, scales, block, cut) for place in places]
    for load in ox.unroll(range(cut.loads)):
        place, elements, by = places[load], loaded[load], divisors[load]
        if cut.straddles:
            divided = tuple(quotients([e], s)[0] for e, s in zip(elements, by, strict=True))
        else:
            divided = quotients(elements, by[0])
        if place.exists:
            start = place.start // format.per_byte
            vectors.store(values[(*place.row, ...)], start, format.encode(divided), cut.is_ragged)


@ox.kernel(block=THREADS, negative_indices=False, fma=False)
def decode_runs(
    x: ox.Mut,
    scales: ox.Array,
    values: ox.Array,
    runs: Unraveller,
    block: Divisor | None,
    format: ox.Const[Format],
    cut: ox.Const[Cut],
) -> None:
    """The reverse of `encode_runs`."""
    ox.grid.wait_for_previous()
    places, per_byte = _places(runs, cut), format.per_byte
    loaded = [
        vectors.load(values[(*p.row, ...)], p.start // per_byte, cut.run // per_byte, cut.is_ragged)
        for p in places
    ]
    factors = [_scales_at(place, scales, block, cut) for place in places]
    for load in ox.unroll(range(cut.loads)):
        place, codes = places[load], format.decode(loaded[load])
        numbers = [x.dtype.type(c * s) for c, s in zip(codes, factors[load], strict=True)]
        if place.exists:
            vectors.store(x[(*place.row, ...)], place.start, numbers, cut.is_ragged)


def _places(runs: Unraveller, cut: Cut) -> list[Place]:
    places = []
    for load in ox.unroll(range(cut.loads)):
        number = (ox.block_idx.x * cut.loads + load) * THREADS + ox.block.rank
        at = runs.indices(min(number, max(runs.size - 1, 0)))
        places.append(Place(number < runs.size, at[:-1], at[-1] * cut.run))
    return places


def _scales_at(place: Place, scales: Any, block: Divisor | None, cut: Cut) -> tuple[Any, ...]:
    """One for each element of the run."""
    if block is None:
        return (scales[place.row if scales.ndim else ()],) * cut.run
    row = scales[(*place.row, ...)]
    if not cut.straddles:
        return (row[block.divide(place.start)[0]],) * cut.run
    return tuple(row[min(block.divide(place.start + k)[0], len(row) - 1)] for k in range(cut.run))
