"""One scan as its kernels see it: views of one shape, with as few axes as their strides allow."""

import math
from collections.abc import Callable
from typing import NamedTuple

import oxide.runtime as rt
from oxide.kernels.dispatch.indexing import merged_lengths
from oxide.kernels.dispatch.operands import flattened
from oxide.kernels.scan import tuning
from oxide.kernels.scan.rules import Rule

Views = tuple[rt.ArrayView, ...]


class Problem(NamedTuple):
    """A scan along the last axis of the results."""

    rule: Rule
    inputs: Views
    """Of the results' shape, or of several axes if they are to be flattened and cannot be."""
    results: Views
    exclusive: bool
    reverse: bool

    @property
    def length(self) -> int:
        return self.results[0].shape[-1]

    @property
    def lines(self) -> int:
        return math.prod(self.results[0].shape[:-1])

    @property
    def views(self) -> Views:
        return *self.inputs, *self.results

    @property
    def has_lines(self) -> bool:
        return all(x.shape == self.results[0].shape for x in self.inputs)

    @property
    def width(self) -> int:
        """The lines that lie side by side in the results' memory, as a matrix's columns do."""
        first = self.results[0]
        is_across = first.ndim > 1 and abs(first.strides[-2]) < abs(first.strides[-1])
        return first.shape[-2] if is_across else 1

    @property
    def shares_edges(self) -> bool:
        """Whether strips of those lines would start in the middle of a unit of memory."""
        first = self.results[0]
        is_wide = self.width * first.dtype.itemsize >= tuning.NARROW_BYTES
        return is_wide and first.strides[-1] % tuning.SHARED_EDGE_BYTES != 0

    def is_vectorial(self, axis: int) -> bool:
        """Whether 16-byte accesses along an axis are possible in every array."""
        return all(x.spec.aligned and x.spec.unit_axis == axis % x.ndim for x in self.views)

    def viewed(self, change: Callable[[rt.ArrayView], rt.ArrayView]) -> "Problem":
        inputs, results = tuple(map(change, self.inputs)), tuple(map(change, self.results))
        return self._replace(inputs=inputs, results=results)

    def forwards(self) -> "Problem":
        """The same scan, with the views reversed in its place."""
        return self.viewed(lambda x: x[..., ::-1])._replace(reverse=False) if self.reverse else self

    def along(self, axis: int | None) -> "Problem":
        """Bring `axis` last, and the others into the results' order in memory, and merge those."""
        if axis is None or self.results[0].size == self.results[0].shape[axis]:
            return self.viewed(flattened)
        shape, strides = self.results[0].shape, self.results[0].strides
        others = sorted(set(range(len(shape))) - {axis}, key=lambda n: -abs(strides[n]))
        merged = merged_lengths(self.views, others)
        return self.viewed(lambda x: x.transpose([*others, axis]).reshape(*merged, shape[axis]))
