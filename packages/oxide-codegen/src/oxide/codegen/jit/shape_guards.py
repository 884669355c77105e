"""What compiled code assumes of a launch's lengths, integers and geometry.

`x[i]` under `if i < len(y)` needs no check if `x` is no shorter than `y`. The compiler assumes
such things if they are true of the launch that it compiles for, and each later launch tests them.
"""

from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from oxide.codegen.jit.arguments import Spec
from oxide.ir.analysis import Quantity, ShapeGuard
from oxide.runtime import host
from oxide.runtime.abi import ArrayParam, Param
from oxide.runtime.host import ArrayView, Geometry

_EXTENTS: dict[str, Literal["grid", "block"]] = {"grid_dim": "grid", "block_dim": "block"}


class Example(NamedTuple):
    """What is known of the launch that a kernel is compiled for."""

    quantities: dict[Quantity, int]
    is_large: bool = False


def example_of(leaves: Sequence[Any], geometry: Geometry | None, any_shape: bool) -> Example:
    numbers: list[int | None] = []
    for leaf in leaves:
        spec = leaf.spec if type(leaf) is ArrayView else leaf.array if type(leaf) is Spec else None
        if spec is None:
            numbers.append(int(leaf) if isinstance(leaf, int | np.integer) else None)
        else:
            unknown = [None] * spec.ndim
            numbers += [None, *(unknown if any_shape or type(leaf) is Spec else leaf.shape)]
            numbers += unknown
    known: dict[Quantity, int] = {at: n for at, n in enumerate(numbers) if n is not None}
    if geometry is None:
        return Example(known)
    for name, extent in _EXTENTS.items():
        known |= {(name, axis): length for axis, length in enumerate(getattr(geometry, extent))}
    return Example(known, geometry.is_large)


def for_runtime(guards: Sequence[ShapeGuard], params: Sequence[Param]) -> list[host.ShapeGuard]:
    """The guards in terms of a launch's leaves, where the IR numbers its machine parameters."""
    quantities: dict[Quantity, host.Quantity] = {
        (name, axis): host.Quantity(extent, axis=axis)
        for name, extent in _EXTENTS.items()
        for axis in range(3)
    }
    position = 0
    for leaf, param in enumerate(params):
        # An array is passed as its address, its lengths, then its strides.
        ndim = param.spec.ndim if isinstance(param, ArrayParam) else 0
        quantities[position] = host.Quantity("value", leaf)
        quantities |= {
            position + 1 + axis: host.Quantity("length", leaf, axis) for axis in range(ndim)
        }
        position += 1 + 2 * ndim
    return [
        host.ShapeGuard(tuple((quantities[term], factor) for term, factor in terms), constant)
        for terms, constant in guards
    ]
