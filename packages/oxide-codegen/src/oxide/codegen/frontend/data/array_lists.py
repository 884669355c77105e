"""A list of like arrays that is passed as a table, so its length is a run-time value."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.arrays import moved
from oxide.codegen.frontend.data.indices import checked_index, slice_axis
from oxide.codegen.frontend.flow.unions import split_unions
from oxide.codegen.frontend.intrinsics import primitive
from oxide.codegen.frontend.kinds import INT
from oxide.codegen.frontend.numbers.arithmetic import multiply
from oxide.codegen.frontend.numbers.conversion import to_ir
from oxide.codegen.frontend.permissions import open_disjoint
from oxide.codegen.frontend.structure import as_record
from oxide.codegen.frontend.values import Array, Record, Scalar
from oxide.runtime.abi import VECTOR_BYTES, ArraySpec, ListSpec
from oxide.runtime.abi.signature import ByIdentity

_WORD = 8
_COARSENING = ("coarsen", "aggregate", "stage_stores")


@dataclass(frozen=True, eq=False, repr=False)
class _Table:
    """The fields have names that no kernel would read."""

    _base: Any
    """A 0-d array at the null address, with the members' dtype and permissions."""
    _spec: Any
    _rows: Any
    _step: int
    _count: int

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, key: Any) -> Any:
        return _item(self, key)

    def __iter__(self) -> Iterator[Any]:
        for position in range(self._count):
            yield _item(self, position)

    def __reversed__(self) -> Iterator[Any]:
        for position in range(self._count - 1, -1, -1):
            yield _item(self, position)


class ArrayList(_Table, list[Any]):
    _stands_for = list


class ArrayTuple(_Table, tuple[Any, ...]):
    _stands_for = tuple


def array_list(cx: Context, node: ListSpec, base: Array, rows: Scalar, count: Scalar) -> Record:
    """The value of such an argument."""
    # These passes take each pointer parameter for one array, whose shape is a parameter too.
    for name in _COARSENING:
        cx.kernel.attributes.pop(name, None)
    cx.kernel.attributes["not_coarsened"] = "it takes a list of arrays as a table", None, None
    cx.kernel.attributes["never_coarsened"] = True
    step = _WORD * (1 + 2 * node.member.ndim)
    fields = {
        "_base": base,
        "_spec": _opaque(node.member),
        "_rows": rows,
        "_step": step,
        "_count": count,
    }
    return Record(ArrayList if node.cls is list else ArrayTuple, fields)


_opaque = functools.cache(ByIdentity)
"""Where two lists meet, their specs become a union, and are never merged field by field."""


@primitive
def _item(cx: Context, table: Any, key: Any) -> Any:
    base, spec, *_ = table.fields.values()
    return split_unions(cx, (base, spec, key), functools.partial(_item_of, cx, table))


def _item_of(cx: Context, table: Record, base: Array, spec: ByIdentity, key: Any) -> Any:
    *_, rows, step, count = table.fields.values()
    is_disjoint = base.provenance.access == "disjoint"
    if (bounds := as_record(key)) is not None and bounds.cls is slice:
        if is_disjoint:
            problem = f"`{base.provenance.name}` is a list of `ox.Disjoint`s, and cannot be sliced"
            raise cx.error(problem, "slice it before the launch, or loop over a `range`")
        first, count, stride = slice_axis(cx, bounds.fields, count)
        rows, step = moved(cx, rows, multiply(cx, first, step)), multiply(cx, step, stride)
        return Record(table.cls, table.fields | {"_rows": rows, "_step": step, "_count": count})
    position = checked_index(cx, key, count, None, wrap=True)
    row = [rows.value, *(to_ir(cx, number, INT) for number in (position, count, step))]
    member = _member(cx, base, spec.object, row)
    if is_disjoint and isinstance(key, Scalar) and key.owned is not None:
        member = replace(member, provenance=member.provenance._replace(chosen_by=key.owned))
        return open_disjoint(cx, member, []) if key.owned.axes == 1 else member
    return member


def _member(cx: Context, base: Array, spec: ArraySpec, row: list[ir.Value]) -> Array:
    """The array that a row of the table describes. `row` has the operands of `table_word`."""
    dtype, ndim, unit_axis, is_aligned, _ = spec
    align = math.lcm(VECTOR_BYTES, dtype.alignment) if is_aligned else dtype.alignment

    def word(at: int, *identities: tuple[str, int]) -> Scalar:
        """The operations change nothing, but tell the passes which bits are zero."""
        value = cx.value("table_word", row, ir.I64, word=at)
        for name, operand in identities:
            value = cx.value(name, [value, ir.Constant(ir.I64, operand)], ir.I64)
        return Scalar(value, weak=True)

    aligned = [(shift, align.bit_length() - 1) for shift in ("shr", "shl")]
    shape = tuple(word(1 + axis, ("and", ir.I64.bounds[1])) for axis in range(ndim))
    strides = tuple(
        dtype.itemsize if axis == unit_axis else word(1 + ndim + axis, *aligned)
        for axis in range(ndim)
    )
    return replace(
        base, pointer=moved(cx, base.pointer, word(0, *aligned)), shape=shape, strides=strides
    )
