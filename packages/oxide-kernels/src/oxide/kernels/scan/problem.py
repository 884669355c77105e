"""A scan's arrays, seen as rows along their last axis, and what their layout allows."""

import math
from collections.abc import Callable
from typing import NamedTuple

import oxide.runtime as rt
from oxide.kernels.collective.monoid import Monoid
from oxide.kernels.dispatch.indexing import coalesced_shape
from oxide.kernels.dispatch.operands import flattened

NARROW_BYTES = 128
"""Shorter rows go through shared memory, so that a warp's accesses still coalesce."""
SHARED_EDGE_BYTES = 64
"""Unless rows start at multiples of this, neighbouring panels share sectors. Those are moved twice
if the panels drift apart, so split panels run in lockstep, and others are made wide."""

Views = tuple[rt.ArrayView, ...]


class Problem(NamedTuple):
    """A scan along the last axis of the results. Each line along that axis is a *row*."""

    monoid: Monoid
    inputs: Views
    """Of the results' shape, or of several axes if they are to be flattened and no view can be."""
    results: Views
    exclusive: bool
    reverse: bool

    @property
    def length(self) -> int:
        return self.results[0].shape[-1]

    @property
    def rows(self) -> int:
        return math.prod(self.results[0].shape[:-1])

    @property
    def views(self) -> Views:
        return *self.inputs, *self.results

    @property
    def adjacent(self) -> int:
        """The rows that lie side by side in the results' memory, as a matrix's columns do."""
        first = self.results[0]
        is_across = first.ndim > 1 and abs(first.strides[-2]) < abs(first.strides[-1])
        return first.shape[-2] if is_across else 1

    @property
    def shares_sectors(self) -> bool:
        """Whether neighbouring panels of those rows would."""
        first = self.results[0]
        is_wide = self.adjacent * first.dtype.itemsize >= NARROW_BYTES
        return is_wide and first.strides[-1] % SHARED_EDGE_BYTES != 0

    def has_vectors(self, axis: int) -> bool:
        """Whether 16-byte accesses along an axis are possible in every array."""
        return all(x.spec.aligned and x.spec.unit_axis == axis % x.ndim for x in self.views)

    def viewed(self, change: Callable[[rt.ArrayView], rt.ArrayView]) -> "Problem":
        inputs, results = tuple(map(change, self.inputs)), tuple(map(change, self.results))
        return self._replace(inputs=inputs, results=results)

    def forwards(self) -> "Problem":
        """The same scan, with reversed views in place of `reverse`."""
        return self.viewed(lambda x: x[..., ::-1])._replace(reverse=False) if self.reverse else self

    def along(self, axis: int | None) -> "Problem":
        """Bring `axis` last, and the others into the results' order in memory, and merge those."""
        if axis is None or self.results[0].size == self.results[0].shape[axis]:
            return self.viewed(flattened)
        shape, strides = self.results[0].shape, self.results[0].strides
        others = sorted(set(range(len(shape))) - {axis}, key=lambda n: -abs(strides[n]))
        merged = coalesced_shape(self.views, others)
        return self.viewed(lambda x: x.transpose([*others, axis]).reshape(*merged, shape[axis]))
