"""Runs a kernel with and without coarsening, and compares all that can be observed."""

import contextlib

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir
from oxide.ir.builder import compare, conjunction
from oxide.ir.passes.coarsening import prefetching

FAULTS = (IndexError, ZeroDivisionError, AssertionError, ValueError, OverflowError)


def outcome(launch, arguments):
    """The exception, or else the bytes of every array, and of the memory around each view."""
    wholes, given = {}, []
    for argument in arguments:
        if isinstance(argument, View):
            whole = wholes.setdefault(id(argument.whole), rt.asarray(argument.whole.copy()))
            argument = whole[argument.key].T if argument.is_transposed else whole[argument.key]
        elif isinstance(argument, np.ndarray):
            argument = wholes.setdefault(id(argument), rt.asarray(argument.copy()))
        given.append(argument)
    try:
        launch(*given)
        rt.synchronize()
    except FAULTS as error:
        # Where several threads fail, a GPU reports whichever is first.
        return "raised" if rt.default_device().is_gpu else f"{type(error).__name__}: {error}"
    arrays = [whole.to_numpy() for whole in wholes.values()]
    # The sign and the payload of a computed NaN are not defined.
    return [np.where(array != array, 7, array).astype(array.dtype).tobytes() for array in arrays]


class View:
    """Part of a host array, which is copied to the device whole."""

    def __init__(self, whole, key, is_transposed=False):
        self.whole, self.key, self.is_transposed = whole, key, is_transposed

    def __repr__(self):
        return f"View({self.whole.dtype}{self.whole.shape}, {self.key}, {self.is_transposed})"


class BothWays:
    """A function, as a kernel that is coarsened wherever possible, and as one that is not."""

    def __init__(self, function, **settings):
        self.coarse = ox.kernel(function, coarsen=True, **settings)
        self.scalar = ox.kernel(function, coarsen=False, **settings)

    def agree(self, geometry, *arguments):
        """`geometry` is a shape for `over`, or a list of a grid and a block. Gives the outcome."""

        def launch(kernel):
            return kernel[tuple(geometry)] if type(geometry) is list else kernel.over(geometry)

        expected = outcome(launch(self.scalar), arguments)
        with watching_bounds():
            found = outcome(launch(self.coarse), arguments)
        assert found == expected, (geometry, arguments)
        return expected

    @property
    def builds(self):
        return [build for one in self.coarse.specializations for build in (one, *one._rebuilds)]


@contextlib.contextmanager
def watching_bounds():
    """Makes a kernel raise if it accesses a byte that is not in an array, or is misaligned."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(prefetching, "_DISTANCE_BITS", 9)  # So that small arrays are prefetched too.
        patch.setattr(ir.passes, "DEFAULT_PASSES", (*ir.passes.DEFAULT_PASSES, _check_accesses))
        yield


def _check_accesses(kernel):
    sources = {op.result: op.operands[0] for op in kernel.body.walk() if op.name == "offset"}
    for region in [kernel.body, *(region for op in kernel.body.walk() for region in op.regions)]:
        ops, region.ops = region.ops, []
        out = ir.Builder(region)
        for op in ops:
            array = op.operands[0] if op.name in ("load", "store", "gpu.prefetch") else None
            while array in sources:
                array = sources[array]
            if isinstance(array, ir.Parameter):
                out.location = op.location
                choices = _is_inside(out, kernel, array, op), _number(0), _number(-12345)
                position = out.value("select", choices, ir.I64)
                out.emit("index", [position, _number(1)], [ir.I64], axis=None, wrap=False)
            region.ops.append(op)


def _number(value):
    return ir.Constant(ir.I64, value)


def _is_inside(out, kernel, array, access):
    """Whether both ends lie in the array, whose axes are in C's order or in Fortran's."""
    at, ndim = kernel.parameters.index(array) + 1, array.attributes["ndim"]
    axes = list(zip(*(kernel.parameters[at + n * ndim :][:ndim] for n in (0, 1)), strict=True))

    def integer(name, *operands):
        return out.value(name, operands, ir.I64)

    address, start = (
        integer("cast", out.value("address", [pointer], ir.U64))
        for pointer in (access.operands[0], array)
    )
    # A prefetch counts as one byte. Staged stores move words, whatever the array's elements.
    size = sum(value.type.size for value in access.results or access.operands[1:]) or 1
    orders = []
    for order in (axes, axes[::-1]):
        tests = []
        for byte in {0, size - 1}:
            rest = integer("add", integer("sub", address, start), _number(byte))
            tests.append(compare(out, "ge", rest, 0))
            for length, stride in order:
                choices = compare(out, "gt", length, 1), stride, _number(2**62)
                step = integer("select", *choices)
                limit = integer("max", length, _number(1))
                tests.append(compare(out, "lt", integer("floordiv", rest, step), limit))
                rest = integer("mod", rest, step)
            tests.append(compare(out, "lt", rest, array.attributes["itemsize"]))
        orders.append(conjunction(out, tests))
    is_aligned = compare(
        out, "eq", integer("mod", address, _number(access.attributes.get("align", 1))), 0
    )
    return conjunction(out, [out.value("or", orders, ir.BOOL), is_aligned])
