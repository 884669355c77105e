"""What compiled code assumes of a launch's lengths, integers and geometry.

`x[i]` under `if i < len(y)` needs no check if `x` is no shorter than `y`. The compiler assumes
such things if they are true of the launch that it compiles for, and each later launch tests them.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oxide.codegen.jit.arguments import Spec
from oxide.ir.analysis import Quantity, ShapeGuard
from oxide.runtime.abi import ArrayParam, Param
from oxide.runtime.host import ArrayView, Geometry

Test = Callable[[Sequence[Any], Geometry], bool]

_EXTENTS = {"grid_dim": "grid", "block_dim": "block"}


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


def make_test(shape_guards: Sequence[ShapeGuard], params: Sequence[Param], small: bool) -> Test:
    """One expression that tests them all, since it runs at every launch. It holds only numbers."""
    sources: list[str] = []
    for at, param in enumerate(params):
        if isinstance(param, ArrayParam):
            axes = range(param.spec.ndim)
            sources += ["", *(f"leaves[{at}].shape[{axis}]" for axis in axes), *("" for _ in axes)]
        else:
            sources.append(f"int(leaves[{at}])")

    def term(quantity: Quantity, coefficient: int) -> str:
        if isinstance(quantity, int):
            return f"{coefficient} * {sources[quantity]}"
        return f"{coefficient} * geometry.{_EXTENTS[quantity[0]]}[{quantity[1]}]"

    tests = [f"{' + '.join(term(*t) for t in p.terms)} >= {-p.constant}" for p in shape_guards]
    tests.append("not geometry.is_large" if small else "True")
    test: Test = eval(f"lambda leaves, geometry: {' and '.join(tests)}")
    return test
