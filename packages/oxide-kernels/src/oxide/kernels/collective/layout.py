"""Sees arrays of any strides, and any of their axes to reduce, as rows with the fewest axes."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import FastUnravel, FastUnravel32, Shape, coalesced_shape

Views = tuple[rt.ArrayView, ...]


class Rows(NamedTuple):
    """Any arrays and reduced axes, seen as rows with as few axes as their strides allow.

    The inputs have the `kept` axes and then the `reduced` ones: at least one of each.
    """

    inputs: Views
    results: Views
    kept: Shape
    reduced: Shape

    @property
    def number(self) -> int:
        return math.prod(self.kept)

    @property
    def length(self) -> int:
        return math.prod(self.reduced)

    @property
    def positions(self) -> FastUnravel | FastUnravel32:
        """Each load from a row of several axes takes a division, which is cheaper in 32 bits."""
        is_narrow = len(self.reduced) > 1 and self.length < 2**31
        return (FastUnravel32 if is_narrow else FastUnravel).of(self.reduced)

    @property
    def itemsize(self) -> int:
        """That of the widest input."""
        return max(x.dtype.itemsize for x in self.inputs)

    @property
    def run_along_memory(self) -> bool:
        """Whether an element is nearer to the next in its row than to the next row."""
        strides = self.inputs[0].strides
        along, across = abs(strides[-1]), abs(strides[len(self.kept) - 1])
        return self.number == 1 or (self.length > 1 and (along <= across or not across))


def rows_of(
    inputs: Sequence[rt.ArrayView],
    axes: Shape,
    results: Sequence[rt.ArrayView] = (),
    any_order: bool = False,
) -> Rows:
    """The rows over `axes`, whose elements are in C order unless `any_order` will do."""
    shape, strides = inputs[0].shape, inputs[0].strides
    others = [n for n in range(len(shape)) if n not in axes]

    def outermost_first(axis: int) -> float:
        return -abs(strides[axis]) or -math.inf

    kept = sorted(others, key=outermost_first)
    reduced = sorted(axes, key=outermost_first if any_order else None)
    steps = [-1 if s < 0 and (any_order or n in others) else 1 for n, s in enumerate(strides)]

    def forwards(x: rt.ArrayView, its_axes: Sequence[int]) -> rt.ArrayView:
        return x[(*(slice(None, None, steps[n]) for n in its_axes), ...)]

    inputs = [forwards(x.transpose(kept + reduced), kept + reduced) for x in inputs]
    results = [x.reshape([shape[n] for n in others]) for x in results]
    results = [forwards(x.transpose([others.index(n) for n in kept]), kept) for x in results]
    outer = coalesced_shape([*inputs, *results], range(len(kept))) or (1,)
    inner = coalesced_shape(inputs, range(len(kept), len(shape))) if inputs[0].size else (0,)
    inner = inner or (1,)
    return Rows(
        tuple(x.reshape(outer + inner) for x in inputs),
        tuple(x.reshape(outer) for x in results),
        outer,
        inner,
    )
