"""Memoises inlining: a call of Oxide's own code that is like an earlier one copies that one's IR.

Unrolled code makes the same shuffle, load or Philox round many times, on other values. Two calls
are alike if their arguments have the same constants and structure, and run-time numbers of the same
kinds that are equal in the same places. Nothing mutable can be an argument, so such a call can
only emit operations and give a result.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context, NotConstant
from oxide.codegen.frontend.guards import is_settled
from oxide.codegen.frontend.structure import constant_key, is_complex, put_together, take_apart
from oxide.codegen.frontend.values import Array, Provenance, Record, Scalar, Value, is_constant

_MOST_ITEMS = 64
_BY_VALUE = frozenset({int, str, Provenance})


class _Recording(NamedTuple):
    """What one call did."""

    call: object
    """Keeps alive the constants whose `id`s are in the key."""
    inputs: list[ir.Value]
    location: ir.Location | None
    ops: list[ir.Op]
    last_attributes: dict[str, Any]
    """Those of the last operation, to which a caller may add."""
    site_ids: list[ir.Constant]
    steps: int
    result: Any


class _Unrepeatable(Exception):
    """A value may change, or an operation depends on where it was called from."""


def memoized(cx: Context, call: tuple[Any, ...], inline: Callable[[], Any]) -> Any:
    """What `inline` gives for `call`, which is a function and its arguments."""
    if cx.options.is_interpreted:
        return inline()
    found: list[ir.Value] = []
    try:
        form = _form(cx, call, found)
    except _Unrepeatable:
        return inline()
    inputs = [*dict.fromkeys(found)]
    key = form, *(map(inputs.index, found) if len(inputs) < len(found) else ())
    if (earlier := cx.recordings.get(key)) and _has_plain_values(cx):
        try:
            return _replay(cx, earlier, inputs)
        except _Unrepeatable:
            cx.recordings[key] = None
    region, steps = cx.builder.region, cx.steps
    first, numbered = len(region.ops), len(cx.site_ids)
    inferred, result = cx.inferred_lengths, inline()
    # An inferred length depends on how an input was computed, which is no part of the key.
    if (
        cx.inferred_lengths == inferred
        and key not in cx.recordings
        and not (cx.loop and cx.loop.is_incomplete)
    ):
        ops, site_ids = region.ops[first:], cx.site_ids[numbered:]
        last = dict(ops[-1].attributes) if ops else {}
        done = ops, last, site_ids, cx.steps - steps, result
        cx.recordings[key] = _Recording(call, inputs, cx.location, *done)
    return result


def forget(cx: Context, replaced: Iterable[ir.Value]) -> None:
    """Drop the recordings whose operations no longer use these values, which they were given."""
    gone = set(replaced)
    recordings = cx.recordings.items()
    cx.recordings = {key: one for key, one in recordings if not one or gone.isdisjoint(one.inputs)}


def _has_plain_values(cx: Context) -> bool:
    """A chunk's shape and a table's row are known by their identity, which no key has."""
    return not cx.chunks and not cx.table_rows


def _form(cx: Context, values: Sequence[Any], found: list[ir.Value]) -> Hashable:
    """The key of `values` without their IR values, which it adds to `found`.

    A parameter is part of the key, since a call may also reach it by name, or read its attributes.
    """
    if len(values) > _MOST_ITEMS:
        raise _Unrepeatable
    parts: list[Hashable] = []
    for value in values:
        cls = type(value)
        if cls in _BY_VALUE:
            parts.append(value)
        elif cls is Scalar and not value.cases:
            if is_computed := type(value.value) is ir.Value:
                found.append(value.value)
            what = value.value.type if is_computed else value.value
            parts.append((Scalar, what, value.weak, value.owned))
        elif cls is tuple:
            parts.append((tuple, _form(cx, value, found)))
        elif cls is Record or cls is Array:
            parts.append(_compound_form(cx, value, found))
        elif isinstance(value, Value):
            raise _Unrepeatable
        elif (cls is float or isinstance(value, np.number)) and value == value:
            parts.append((float, constant_key(value)))
        else:
            parts.append((id, id(value)))
    return tuple(parts)


def _compound_form(cx: Context, value: Record | Array, found: list[ir.Value]) -> Hashable:
    """As `_form`, but found only once for each value, and quick to hash."""
    if cx.snapshots and (type(value) is Array or not is_complex(value)):
        raise _Unrepeatable  # Each access to an array must then be tracked.
    if value not in cx.forms:
        cx.forms[value], inner = None, list[ir.Value]()
        parts = take_apart(value)
        if parts and (type(value) is not Record or is_settled(value.cls)):
            form = parts[0], _form(cx, parts[1], inner)
            cx.forms[value] = cx.form_tokens.setdefault(form, object()), inner
    if (known := cx.forms[value]) is None:
        raise _Unrepeatable
    found += known[1]
    return known[0]


def _replay(cx: Context, earlier: _Recording, inputs: list[ir.Value]) -> Any:
    if earlier.ops and cx.folding_budget is not None:
        raise NotConstant
    copier = _Copier(cx, earlier, inputs)
    ops, result = copier.ops(earlier.ops), copier.result(earlier.result)
    cx.site()  # As the call would have, so that later ones here get the same sites.
    if ops:
        ops[-1].attributes = dict(earlier.last_attributes)
        cx.builder.region.ops += ops
        for op in ir.Region(ops=ops).walk() if cx.snapshots else ():
            cx.note_operation(op)
        cx.site_ids += copier.site_ids
        cx.step(earlier.steps)
    return result


class _Copier:
    """Copies a recording for a call here. Its methods raise `_Unrepeatable`."""

    def __init__(self, cx: Context, earlier: _Recording, inputs: list[ir.Value]) -> None:
        self._cx = cx
        numbers = enumerate(earlier.site_ids, len(cx.site_ids) + 1)
        self.site_ids = [ir.Constant(old.type, number) for number, old in numbers]
        pairs = zip((*earlier.inputs, *earlier.site_ids), (*inputs, *self.site_ids), strict=True)
        self._values = dict(pairs)
        self._targets: dict[ir.Op | None, ir.Op | None] = {None: None}
        self._locations = {id(earlier.location): cx.location}

    def ops(self, ops: list[ir.Op]) -> list[ir.Op]:
        copies = []
        for op in ops:
            if op.target not in self._targets or self._depends_on_caller(op):
                raise _Unrepeatable
            operands, results = [*map(self._value, op.operands)], self._define(op.results)
            target, location = self._targets[op.target], self._location(op.location)
            copy = ir.Op(op.name, operands, results, op.attributes.copy(), (), target, location)
            if op.regions:
                self._targets[op] = copy
                copy.regions = [
                    ir.Region(self._define(old.arguments), self.ops(old.ops)) for old in op.regions
                ]
            copies.append(copy)
        return copies

    def result(self, value: Any) -> Any:
        if type(value) is Scalar and not value.cases:
            return Scalar(self._value(value.value), value.weak, value.owned)
        if type(value) is Array and value.pointer.type is ir.LOCAL:
            raise _Unrepeatable  # Its provenance has the time of its allocation.
        if is_constant(value):
            return value
        if type(value) not in (tuple, Record, Array) or not (parts := take_apart(value)):
            raise _Unrepeatable
        return put_together(parts[0], [*map(self.result, parts[1])])

    def _define(self, olds: list[ir.Value]) -> list[ir.Value]:
        news = []
        for old in olds:
            new = self._values[old] = ir.Value(old.type)
            self._cx.creation_times[new] = self._cx.clock
            news.append(new)
        return news

    def _value(self, old: ir.Value) -> ir.Value:
        new = self._values.get(old)
        if new is None and type(old) is ir.Value:
            raise _Unrepeatable
        return new or old

    def _location(self, old: ir.Location | None) -> ir.Location | None:
        if id(old) not in self._locations:
            if old is None:
                raise _Unrepeatable
            fields = *old[:4], self._location(old.caller), old.internal
            self._locations[id(old)] = tuple.__new__(ir.Location, fields)
        return self._locations[id(old)]

    def _depends_on_caller(self, op: ir.Op) -> bool:
        """The checker names shared memory after its caller's variable, and f64 arithmetic is marked
        with any promotion in its caller's expression."""
        if self._cx.target.is_checked and any(one.type is ir.SHARED for one in op.results):
            return not op.regions and not any(one.type.is_pointer for one in op.operands)
        values = (*op.operands, *op.results) if self._cx.promoted_to_f64 else ()
        return any(one.type is ir.F64 for one in values)
