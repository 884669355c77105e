"""The launch that a kernel is compiled for, its `Example`: a real one, or the one to expect.

`x[i]` under `if i < len(y)` needs no bounds check if `x` is no shorter than `y`. If that is true of
the example, it becomes a *shape guard* that later launches must pass. The example's size class
decides how the kernel is coarsened.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from oxide.codegen.frontend.context import Options
from oxide.codegen.frontend.evaluator import Outline
from oxide.codegen.jit.arguments import Spec
from oxide.ir.shape_guards import Quantity, ShapeGuard
from oxide.runtime import LaunchError, abi, symbolic, view
from oxide.runtime.host import (
    ArrayView,
    Geometry,
    SizeClass,
    geometry_over,
    passed_strides,
    size_class,
    why_untiled,
)

_EXTENTS: dict[str, Literal["grid", "block"]] = {"grid_dim": "grid", "block_dim": "block"}
_FORCED = SizeClass(64, 1024, 1024, 64)
"""What `coarsen=True` takes every launch to be."""
_LARGE_BITS = 24
"""A `spec` whose lengths are open stands for an array of about 2 to this power elements."""


class Example(NamedTuple):
    """What is known of the launch that a kernel is compiled for."""

    quantities: dict[Quantity, int]
    is_large: bool = False
    size: SizeClass | None = None
    """The limits to coarsen within, or `None` not to."""
    obstacle: str | None = None
    """What keeps this launch from being coarsened, other than a small size."""
    any_axes: bool = False
    """Whether to leave short axes as they are, since this kernel has met too many."""


def options_for(options: Options, example: Example) -> Options:
    """A kernel's options, with those that its launch chooses."""
    if example.size is not None:
        options = dataclasses.replace(options, size_class=example.size, any_axes=example.any_axes)
    return dataclasses.replace(options, max_blocks=None) if example.is_large else options


def size_of(geometry: Geometry, options: Options) -> SizeClass | None:
    """The limits within which to coarsen a kernel for this launch, or `None` not to."""
    coarsen = options.coarsen
    size = size_class(geometry) if coarsen is None else _FORCED if coarsen else None
    return None if size is None or why_untiled(geometry) else size


def example_of(
    leaves: Sequence[Any], geometry: Geometry, options: Options, any_shape: bool
) -> Example:
    """A real launch. With `any_shape`, nothing is known of the arrays but their specs."""
    known = _of_leaves(leaves, any_shape) | _of_geometry(geometry)
    return Example(known, geometry.is_large, size_of(geometry, options), why_untiled(geometry))


def expected_example(
    leaves: Sequence[Any], options: Options, outline: Callable[[], Outline]
) -> Example:
    """The launch that `over` would make on these arguments, of which some may be `Spec`s.

    Its shape is that of the largest output, cut to the axes along which the kernel takes its index.
    `outline` is slow, and is called only if the answer depends on it.
    """
    known = _of_leaves(leaves, any_shape=False)
    shapes = {at: _shape(leaf) for at, leaf in enumerate(leaves) if _array_spec(leaf) is not None}
    is_exact = not any(type(leaves[at]) is Spec for at in shapes)

    def over(shape: tuple[int, ...]) -> Example:
        try:
            geometry = geometry_over(shape or 1, options.block, options.cluster)
        except LaunchError:
            return Example(known)
        if (size := size_of(geometry, options)) is None:
            # Assume nothing of the geometry, so that any small launch can use the code.
            return Example(known, obstacle=why_untiled(geometry))
        quantities = known | _of_geometry(geometry) if is_exact and size_class(geometry) else known
        return Example(quantities, geometry.is_large, size)

    if options.coarsen is False or not shapes:
        return over(())
    first, *others = [over(shape[:axes]) for shape in shapes.values() for axes in (1, 2, 3)]
    if all(other == first for other in others):
        return first
    axes, has_atomics, params = outline()

    def rank(at: int) -> tuple[int, ...]:
        param, shape = params[at], shapes[at]
        assert isinstance(param, abi.ArrayParam)
        # What atomics write, such as a histogram's bins, says nothing of the launch.
        is_output = param.written and not has_atomics
        return len(shape) >= axes, param.access == "disjoint", is_output, math.prod(shape[:axes])

    return over(shapes[max(shapes, key=rank)][:axes])


def typical_example(
    leaves: Sequence[Any], options: Options, outline: Callable[[], Outline]
) -> Example:
    """The launch that a bundle's signature most likely gets: a large one, in which the lengths that
    the `Spec`s leave open are equal, to one another and to the integer arguments."""
    specs = [leaf for leaf in leaves if _array_spec(leaf) is not None]
    length = min(map(_large_length, specs), default=1)

    def typical(leaf: Any) -> Any:
        if _array_spec(leaf) is not None:
            return Spec(leaf.array, _shape(leaf, length), is_dense=True)
        return length if type(leaf) in (int, np.int32, np.int64) else None

    known = _of_leaves([*map(typical, leaves)], any_shape=False)
    return expected_example(leaves, options, outline)._replace(quantities=known)


def _array_spec(leaf: Any) -> abi.ArraySpec | None:
    return leaf.spec if type(leaf) is ArrayView else leaf.array if type(leaf) is Spec else None


def _large_length(spec: Spec) -> int:
    return 1 << _LARGE_BITS // max(sum(type(length) is not int for length in spec.shape), 1)


def _shape(array: ArrayView | Spec, length: int | None = None) -> tuple[int, ...]:
    """An array's lengths, or those of one that fits a spec: open ones large, or near `length`."""
    if isinstance(array, ArrayView):
        return array.shape
    large = length or _large_length(array)

    def chosen(length: int | range | None) -> int:
        if isinstance(length, range):
            return min(max(large, min(length[0], length[-1])), max(length[0], length[-1]))
        return large if length is None else length

    return tuple(map(chosen, array.shape))


def _of_leaves(leaves: Sequence[Any], any_shape: bool) -> dict[Quantity, int]:
    """By the position of each machine parameter. An address counts as its misalignment."""
    numbers: list[int | None] = []
    known: dict[Quantity, int] = {}
    for leaf in leaves:
        if (spec := _array_spec(leaf)) is None:
            numbers.append(symbolic.index(leaf) if isinstance(leaf, int | np.integer) else None)
        elif any_shape:
            numbers += [None] * (1 + 2 * spec.ndim)
        elif type(leaf) is Spec:
            numbers += _of_spec(leaf, spec)
        elif (strides := passed_strides(leaf)) is None:
            numbers += None, *leaf.shape, *[None] * spec.ndim
        else:
            numbers += leaf.address % abi.VECTOR_BYTES, *leaf.shape, *strides
        for at in range(len(numbers) - (spec.ndim if spec else 0), len(numbers)):
            if (stride := numbers[at]) is not None:
                known["alignment", at] = symbolic.gcd(stride, abi.VECTOR_BYTES)
    known |= {at: number for at, number in enumerate(numbers) if number is not None}
    return known | lengths_of(leaves)


def lengths_of(leaves: Sequence[Any]) -> dict[Quantity, int]:
    """The arrays' lengths, for the frontend alone, which needs those of small arrays."""
    known: dict[Quantity, int] = {}
    first = 1
    for leaf in leaves:
        shape = () if _array_spec(leaf) is None else leaf.shape
        for at, length in enumerate(shape, first):
            if type(leaf) is not Spec or type(length) is int:
                known["length", at] = length
        first += 1 + 2 * len(shape)
    return known


def is_length(quantity: Quantity) -> bool:
    """Whether `lengths_of` gives this quantity."""
    return isinstance(quantity, tuple) and quantity[0] == "length"


def named_lengths(params: Sequence[abi.Param], named: Sequence[Any]) -> dict[Quantity, int]:
    """The lengths of the arrays that a kernel reaches by name, which are the last of `params`.

    Their strides are left out, since a bundle may store such an array with others.
    """
    shapes = {at: view(array).shape for at, array in enumerate(named, len(params) - len(named))}
    return {
        position: shapes[leaf][axis]
        for position, (kind, leaf, axis) in (runtime_quantities(params) if named else {}).items()
        if kind == "length" and leaf in shapes and not is_length(position)
    }


def _of_spec(leaf: Spec, spec: abi.ArraySpec) -> list[int | None]:
    lengths = [length if type(length) is int else None for length in leaf.shape]
    strides: list[int | None] = [None] * spec.ndim
    if not leaf.is_dense or 0 in lengths:
        return [None, *lengths, *strides]
    step: int | None = spec.dtype.itemsize
    for axis in range(spec.ndim)[:: 1 if spec.unit_axis == 0 else -1]:
        length = lengths[axis]
        strides[axis] = 0 if length == 1 else step
        step = step and length and step * length
    return [0, *lengths, *strides]


def _of_geometry(geometry: Geometry) -> dict[Quantity, int]:
    return {
        (name, axis): length
        for name, extent in _EXTENTS.items()
        for axis, length in enumerate(getattr(geometry, extent))
    }


def runtime_quantities(params: Sequence[abi.Param]) -> dict[Quantity, abi.Quantity]:
    """What the runtime calls each of the IR's quantities, which number the machine parameters."""
    quantities: list[abi.Quantity] = []
    for leaf, param in enumerate(params):
        if not isinstance(param, abi.ArrayParam):
            quantities.append(abi.Quantity("value", leaf))
        else:
            axes = range(param.spec.ndim)
            quantities.append(abi.Quantity("misalignment", leaf))
            quantities += [abi.Quantity("length", leaf, axis) for axis in axes]
            quantities += [abi.Quantity("stride", leaf, axis) for axis in axes]
    extents: dict[Quantity, abi.Quantity] = {
        (name, axis): abi.Quantity(extent, axis=axis)
        for name, extent in _EXTENTS.items()
        for axis in range(3)
    }
    for at, quantity in enumerate(quantities):
        if quantity.kind == "stride":
            extents["alignment", at] = quantity._replace(kind="pitch_alignment")
        elif quantity.kind == "length":
            extents["length", at] = quantity
    return extents | dict(enumerate(quantities))


def for_runtime(guards: Sequence[ShapeGuard], params: Sequence[abi.Param]) -> list[abi.ShapeGuard]:
    """The guards in terms of a launch's leaves."""
    quantities = runtime_quantities(params) if guards else {}
    return [
        abi.ShapeGuard(tuple((quantities[term], factor) for term, factor in terms), constant)
        for terms, constant in guards
    ]
