"""Makes a kernel's checks cost as little as the ranges of its integers allow."""

from collections.abc import Mapping

from oxide.ir.analysis import Quantity, integer_ranges
from oxide.ir.nodes import Kernel
from oxide.ir.passes.narrowing import narrow_integers
from oxide.ir.passes.simplify import simplify
from oxide.ir.passes.versioning import version_loops


def optimize_checks(kernel: Kernel) -> None:
    """Hoist checks out of loops, remove those that cannot fail, and narrow integers.

    If the kernel has the attribute `example`, with the quantities of one launch, that is replaced
    by `shape_guards`: the `ShapeGuard`s that any launch of the result must satisfy.
    """
    example: Mapping[Quantity, int] = dict(kernel.attributes.pop("example", ()))
    ranges = integer_ranges(kernel, example)
    if version_loops(kernel, ranges):
        ranges = integer_ranges(kernel, example)
    simplify(kernel, ranges)
    narrow_integers(kernel, ranges)
    if ranges.shape_guards:
        earlier = kernel.attributes.get("shape_guards", ())
        kernel.attributes["shape_guards"] = (*earlier, *map(tuple, ranges.shape_guards))
