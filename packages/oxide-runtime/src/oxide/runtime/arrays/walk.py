"""The fewest loops, over the widest units, that copy one strided array to another."""

import math
from functools import lru_cache
from typing import NamedTuple

from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.arrays.layout import Layout, Shape


class Walk(NamedTuple):
    """Nested loops, outermost first, with their steps in bytes."""

    unit: int
    """The bytes moved at a time: a power of two that divides every address."""
    lengths: Shape
    steps: Shape
    source_steps: Shape

    @property
    def is_contiguous(self) -> bool:
        """Whether it moves one run of bytes."""
        return self.steps == self.source_steps == (self.unit,)

    @property
    def nbytes(self) -> int:
        """The bytes that it moves."""
        return self.unit * math.prod(self.lengths)


def walk_between(address: int, layout: Layout, source: int, source_layout: Layout) -> Walk:
    """Plan the copy between two arrays of one shape and item size, which are not empty."""
    return _walk(layout, source_layout, math.gcd(address, source, VECTOR_BYTES))


@lru_cache(maxsize=1024)
def _walk(layout: Layout, source: Layout, alignment: int) -> Walk:
    axes = zip(layout.shape, layout.strides, source.strides, strict=True)
    loops = [(layout.dtype.itemsize, 1, 1)]
    for length, step, source_step in sorted(axes, key=lambda axis: abs(axis[1])):
        inner, inner_step, inner_source_step = loops[-1]
        if (step, source_step) == (inner * inner_step, inner * inner_source_step):
            loops[-1] = (inner * length, inner_step, inner_source_step)
        elif length > 1:
            loops.append((length, step, source_step))
    run = loops[0][0]
    unit = math.gcd(alignment, run, *(step for loop in loops[1:] for step in loop[1:]))
    loops[:1] = [(run // unit, unit, unit)] if run > unit or len(loops) == 1 else []
    lengths, steps, source_steps = zip(*reversed(loops), strict=True)
    return Walk(unit, lengths, steps, source_steps)
