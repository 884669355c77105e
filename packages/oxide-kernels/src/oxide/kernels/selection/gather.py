"""The kernel of `take`."""

from typing import NamedTuple

import oxide.lang as ox
from oxide.kernels.collective.tiles import Number
from oxide.kernels.dispatch.indexing import FastUnravel, unravel
from oxide.kernels.dispatch.plan import hand_tuned

THREADS = 256


class GatherShape(NamedTuple):
    """Each thread moves `loads` vectors of `width` elements along the last axis."""

    axis: int | None
    """Of the source. With `None`, an index counts all its elements in C order."""
    loads: int
    width: int


@hand_tuned(block=THREADS)
def gather(
    x: ox.Array,
    indices: ox.Array,
    out: ox.Mut,
    vectors: FastUnravel,
    shape: ox.Const[GatherShape],
) -> None:
    """`vectors` has the shape of `out`, but counts vectors along its last axis.

    A thread loads all its indices, then all its vectors, and only then stores any.
    """
    axis, width = shape.axis, shape.width
    before = axis or 0
    after = before + indices.ndim
    first = ox.block_idx.x * shape.loads * THREADS + ox.block.rank
    numbers = [first + n * THREADS for n in range(shape.loads)]
    targets = [vectors.indices(min(n, vectors.size - 1))[: out.ndim] for n in numbers]
    found = [indices[at[before:after]] for at in targets]
    if axis is None:
        sources = [unravel(_checked(index, x.size), x.shape) for index in found]
    else:
        pairs = zip(targets, found, strict=True)
        sources = [(*at[:axis], _checked(i, x.shape[axis]), *at[after:]) for at, i in pairs]
    if width == 1:
        loaded = [x[at] for at in sources]
    else:
        loaded = [ox.load_vector(x[(*at[:-1], ...)], at[-1] * width, width) for at in sources]
    for number, at, value in ox.unroll(zip(numbers, targets, loaded, strict=True)):
        if number < vectors.size and width == 1:
            out[at] = value
        elif number < vectors.size and width > 1:
            ox.store_vector(out[(*at[:-1], ...)], at[-1] * width, value)


def _checked(index: Number, length: int) -> int:
    """The index from the axis's start, where a negative one counts from its end."""
    at = ox.i64(index)
    if type(index) is not ox.u64 and at < 0:
        at += length
    if ox.u64(at) >= ox.u64(length):
        raise IndexError(f"index {index} is out of bounds for an axis of length {length}")
    return int(at)
