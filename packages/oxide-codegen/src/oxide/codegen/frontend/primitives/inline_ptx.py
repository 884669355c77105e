"""A user's PTX: the primitive `asm`, with its operands typed and its declarations checked."""

import struct
from collections.abc import Sequence
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import sequences
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.library import scalars
from oxide.codegen.frontend.numbers.kinds import Kind, is_python_constant, kind_of, number_kind
from oxide.codegen.frontend.permissions import require_writable
from oxide.codegen.frontend.primitives import foreign, ptx_templates
from oxide.codegen.frontend.primitives.assembly import emit_asm, ptx_version
from oxide.codegen.frontend.structure import describe, python_type
from oxide.codegen.frontend.values import Array, Scalar
from oxide.codegen.target import address_bits

_MAX_VALUES = 512


@primitive
def inline_ptx(
    cx: Context,
    template: Any,
    operands: tuple[Any, ...],
    returns: Any,
    updates: Any,
    writes: Any,
    pure: Any,
    version: Any,
    model: Any,
) -> Any:
    """See `ox.ptx`. Every target makes the same checks, so a CPU finds the mistakes too."""
    if not isinstance(template, str):
        problem = f"the template must be a constant string, not {describe(template)}"
        raise cx.python_error(TypeError, problem, "pass run-time numbers as operands")
    if not isinstance(pure, bool):
        raise cx.python_error(TypeError, "`pure` must be the constant True or False")
    if returns is not None and updates is not None:
        raise cx.error("PTX has either `returns` or `updates`, not both")
    ptx_version(cx, version)
    tied = _several(cx, updates)
    types = [scalars.scalar_type(cx, dtype) for dtype in _several(cx, returns)]
    types += [_number(cx, value).type for value in tied]
    if len(types) + len(operands) > _MAX_VALUES:
        raise cx.error(f"PTX takes at most {_MAX_VALUES} results and operands")
    code = ptx_templates.checked(cx, template, len(types) + len(operands))
    ptx_templates.require_results_set(cx, code, len(types) - len(tied))
    if pure:
        ptx_templates.require_pure(cx, code)
    spellings = [_spelling(cx, operand) for operand in operands]
    written = _written(cx, code, operands, writes, len(types))

    if cx.target.is_gpu:
        kept = [at for at, spelling in enumerate(spellings) if not isinstance(spelling, str)]
        values = [*types, *spellings]
        op = emit_asm(
            cx,
            ptx_templates.with_typed_registers(code, values, len(types), in_place=bool(tied)),
            [operands[at] for at in kept],
            types[: len(types) - len(tied)],
            tied,
            tuple(map(kept.index, written)),
            effects=not pure,
            version=version,
        )
        op.attributes["legend"] = ", ".join(f"${n} is {_legend(v)}" for n, v in enumerate(values))
        results = tuple(map(Scalar, op.results))
    elif model is None:
        raise foreign.without_model(
            cx, "raw PTX", "give it a `model`, which does the same in Python"
        )
    else:
        moved = [at + len(tied) for at in written]
        given = foreign.call_model(cx, model, (*tied, *operands), moved, "name it in `writes`")
        results = _modelled(cx, given, types, _is_sequence(returns) or _is_sequence(updates))
    if _is_sequence(returns) or _is_sequence(updates):
        return results
    return results[0] if results else None


def _is_sequence(value: Any) -> bool:
    return issubclass(python_type(value), tuple | list)


def _several(cx: Context, value: Any) -> tuple[Any, ...]:
    if _is_sequence(value):
        return tuple(sequences.collect(cx, value))
    return () if value is None else (value,)


def _number(cx: Context, value: Any) -> Kind:
    if kind_of(value) is None:
        raise cx.python_error(TypeError, f"`updates` takes numbers, not {describe(value)}")
    return number_kind(value)


def _spelling(cx: Context, operand: Any) -> ir.Type | str:
    """The type of an operand's register, or its text as an immediate."""
    if isinstance(operand, Array):
        return foreign.addressable(cx, operand).pointer.type
    kind = kind_of(operand)
    if kind is None:
        raise cx.python_error(TypeError, f"PTX takes numbers and arrays, not {describe(operand)}")
    if not is_python_constant(operand) or kind.type is ir.BOOL:
        return kind.type
    if kind.type.is_float:
        return "0d" + struct.pack(">d", operand).hex()
    if not -(1 << 63) <= operand < 1 << 64:
        raise cx.error(f"the constant {operand} does not fit the 64 bits of a PTX immediate")
    return str(int(operand))


def _legend(value: ir.Type | str) -> str:
    if isinstance(value, str):
        return "an immediate"
    if value.is_pointer:
        return f"a {address_bits(value)}-bit {value.name.removeprefix('ptr.')} address"
    return value.name


def _written(cx: Context, code: str, operands: Sequence[Any], writes: Any, first: int) -> list[int]:
    """The positions of the operands that are parts of the arrays in `writes`."""
    arrays = {at: value for at, value in enumerate(operands) if isinstance(value, Array)}
    names = set()
    for array in _several(cx, writes):
        if not isinstance(array, Array):
            raise cx.python_error(TypeError, f"`writes` takes arrays, not {describe(array)}")
        names.add(array.provenance.name)
    if strangers := names - {array.provenance.name for array in arrays.values()}:
        raise cx.error(f"`{min(strangers)}` is in `writes`, but no part of it is an operand")
    written = [at for at, array in arrays.items() if array.provenance.name in names]
    for at in written:
        require_writable(cx, arrays[at])
    for number in ptx_templates.stores(code):
        if number is not None and number - first in arrays.keys() - written:
            name = arrays[number - first].provenance.name
            raise cx.error(f"this PTX stores to `{name}`", "name that array in `writes`")
        if number is None and arrays and writes is None:
            hint = "name the array in `writes`, or pass `writes=()` if it is none of the operands"
            raise cx.error("this PTX stores to memory", hint)
    return written


def _modelled(cx: Context, given: Any, types: Sequence[ir.Type], as_tuple: bool) -> tuple[Any, ...]:
    values = _several(cx, given)
    if len(values) != len(types) or (bool(types) and as_tuple != _is_sequence(given)):
        wanted = f"a tuple of {len(types)}" if as_tuple else "a number" if types else "None"
        raise cx.python_error(TypeError, f"the model must return {wanted}, not {describe(given)}")
    return tuple(
        foreign.as_declared(cx, value, Kind(type), "the model's result", wrap=True)
        for value, type in zip(values, types, strict=True)
    )
