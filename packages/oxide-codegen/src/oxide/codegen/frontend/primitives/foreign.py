"""How values cross to code that the compiler cannot see into: a user's PTX, or C++."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.arrays import contiguous_strides
from oxide.codegen.frontend.faults import check, literal
from oxide.codegen.frontend.kinds import INT, Kind, kind_of
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.permissions import whole_array
from oxide.codegen.frontend.structure import describe
from oxide.codegen.frontend.values import Array


def addressable(cx: Context, value: Any) -> Array:
    """An array that can be passed as a bare address. The thread checks that it is C-contiguous."""
    array = whole_array(cx, value)
    packed = contiguous_strides(cx, array.shape, array.dtype.itemsize)
    has_no_gaps = cx.truth(cx.call(_is_packed, array.shape, array.strides, packed))
    problem = f"`{array.provenance.name}` is passed as an address, so it must be C-contiguous"
    check(cx, has_no_gaps, ValueError, literal(problem))
    return array


def _is_packed(shape: Sequence[int], strides: Sequence[int], packed: Sequence[int]) -> bool:
    is_packed, is_empty = True, False
    for axis in range(len(shape)):
        is_packed &= (strides[axis] == packed[axis]) | (shape[axis] == 1)
        is_empty |= shape[axis] == 0
    return is_packed | is_empty


def as_declared(cx: Context, number: Any, kind: Kind, what: str, *, wrap: bool = False) -> Any:
    """`number` as a `kind`. A float may round, but an integer must fit unless it is to `wrap`."""
    given, wanted = kind_of(number), kind.type
    if (
        given is None
        or (given.type.is_float and not wanted.is_float)
        or (wanted is ir.BOOL and given.type is not ir.BOOL)
    ):
        hint = "convert it yourself" if given else ""
        raise cx.python_error(TypeError, f"{what} must be {kind}, not {describe(number)}", hint)
    if wrap:
        return convert(cx, number, kind, "wrap")
    if given.type.is_integer and wanted.is_integer and given.type is not wanted:
        number = convert(cx, number, INT, "store")
    return convert(cx, number, kind)


def call_model(
    cx: Context, model: Any, arguments: Sequence[Any], written: Collection[int], advice: str
) -> Any:
    """Call the Python model of some PTX or C++. It may write only the arrays that the GPU's code is
    declared to write, so that a run on the CPU finds a missing declaration."""
    given, guarded = list(arguments), set()
    for at, value in enumerate(arguments):
        if isinstance(value, Array) and at not in written:
            given[at] = replace(value, provenance=value.provenance._replace(access="read"))
            guarded.add(value.provenance.name)
    try:
        return cx.call(model, *given)
    except CompileError as error:
        for name in guarded:
            if error.problem.startswith(f"`{name}` is read-only"):
                problem = f"the model writes `{name}`, which is declared as only read"
                raise CompileError(problem, advice, error.location) from None
        raise


def without_model(cx: Context, what: str, advice: str) -> CompileError:
    where = "the checker cannot see into" if cx.target.is_checked else "the CPU cannot run"
    return cx.error(f"{where} {what}", advice)
