"""The kernel's parameters, and the values that its body sees, as a call's signature gives them."""

import math
import typing
from typing import Any, NamedTuple

import numpy as np

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data.arrays import load
from oxide.codegen.frontend.declarations import Declared, declared_fields
from oxide.codegen.frontend.inlining import definition_of
from oxide.codegen.frontend.kinds import INT, UINT, kind_of_class, numpy_type
from oxide.codegen.frontend.markers import strictest
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.values import (
    Array,
    Closure,
    Fields,
    Mutable,
    Partial,
    Provenance,
    Record,
    Scalar,
    Slot,
)
from oxide.runtime.abi import (
    NARROW,
    VECTOR_BYTES,
    Access,
    ArrayParam,
    ArraySpec,
    ListParam,
    ListSpec,
    Param,
    ScalarParam,
    from_torch,
)
from oxide.runtime.abi.signature import Compound, Fixed, Node


class Argument(NamedTuple):
    """One of the kernel function's parameters, with what was passed for it."""

    name: str
    kind: Any
    """As `inspect.Parameter` has it, or `None` if the function is to be called without it."""
    node: Node
    access: Access | Declared
    keywords: tuple[str, ...] = ()
    """The order of all the call's keywords, if a wrapper's `**kwargs` can observe it."""


class Parameters:
    """Adds parameters to a kernel, and makes the values that its body sees."""

    def __init__(self, cx: Context) -> None:
        self.cx = cx
        self.params: list[Param] = []
        self.pointers: dict[ir.Parameter, int] = {}
        """The position in `params` of the array that each pointer parameter belongs to."""

    def value(self, node: Any, name: str, access: Access | Declared) -> Any:
        declared = access if isinstance(access, Declared) else Declared(frozenset({access}))
        return self._value(node, name, [declared])

    def _value(self, node: Any, name: str, declarations: list[Declared]) -> Any:
        """An array may be declared by its field, and by each annotation around that."""
        if isinstance(node, Fixed):
            return self.cx.lift(node.value, name)
        if isinstance(node, ArraySpec):
            return self.array(node, name, self._access(node, name, declarations))
        if isinstance(node, ListSpec):
            if any(outer.parts for outer in declarations):
                raise self.cx.error(f"the items of `{name}` are declared one by one")
            each = [declared for outer in declarations if (declared := outer.part(0, 0))]
            return self._list(node, name, self._access(node.member, f"{name}[0]", each))
        if not isinstance(node, Compound):
            kind = kind_of_class(node)
            assert kind is not None
            self.params.append(ScalarParam(name, np.dtype(numpy_type(kind.type))))
            return Scalar(self._add(kind.type, name=name), kind.weak)
        if node.form == "number":
            element = self.array(typing.cast(ArraySpec, node.parts[0]), name, "read")
            return _converted(self.cx, load(self.cx, element), node.facts)
        is_indexed = node.form == "tuple" or node.facts in (list, dict)
        labels = [
            from_torch(label.value) if isinstance(label, Fixed) else label for label in node.names
        ]
        fields = {}
        if isinstance(node.facts, type) and _holds_arrays(node):
            fields = dict(self.cx.guards.note(declared_fields, node.facts, tuple(labels)))
        parts = {}
        for position, (label, part) in enumerate(zip(labels, node.parts, strict=True)):
            inner = [fields.get(label), *(outer.part(label, position) for outer in declarations)]
            path = f"{name}[{label!r}]" if is_indexed else f"{name}.{label}"
            parts[label] = self._value(part, path, [declared for declared in inner if declared])
        return self._compound(node, parts, name)

    def _access(self, spec: ArraySpec, name: str, declarations: list[Declared]) -> Access:
        for wanted in (declared.dtype for declared in declarations):
            if wanted is not None and wanted != spec.dtype:
                raise self.cx.error(
                    f"`{name}` is declared as an array of {wanted}, but is one of {spec.dtype}"
                )
        return strictest(["mut", *(declared.access for declared in declarations)])

    def _list(self, node: ListSpec, name: str, access: Access) -> Record:
        from oxide.codegen.frontend.data.array_lists import array_list

        spec = node.member
        base = self.array(ArraySpec(spec.dtype, 0, aligned=spec.aligned), name, access)
        self.params[-1] = ListParam(name, spec, access, written=False)
        self.params += [ScalarParam(name, np.dtype(cls)) for cls in (np.uint64, np.int64)]
        table = self._add(ir.GLOBAL, name=name, align=8, ndim=0, itemsize=8, access="disjoint")
        table.attributes |= {"noalias": True, "readonly": True}
        count = self._add(ir.I64, range=(0, NARROW - 1))
        del self.cx.arrays[base.pointer.value]  # It is no array that a kernel could copy or read.
        return array_list(self.cx, node, base, Scalar(table), Scalar(count, weak=True))

    def _compound(self, node: Compound, parts: dict[Any, Any], name: str) -> Any:
        values = tuple(parts.values())
        if node.form == "tuple":
            return values
        if node.form == "record":
            return Record(node.facts, parts)
        if node.form == "mutable":
            return Mutable(
                node.facts, self._copy(values if node.facts is list else Fields(parts), name)
            )
        if node.form == "partial":
            keywords = {label: value for label, value in parts.items() if isinstance(label, str)}
            return Partial(values[0], values[1 : len(values) - len(keywords)], keywords)
        assert node.form == "function"
        code, namespace, captured = node.facts
        definition = definition_of(self.cx, code.object, namespace.object)
        cells = {label: self._copy(parts[label], name) for label in node.names[:captured]}
        defaults = {label: parts[label] for label in node.names[captured:]}
        return Closure(definition, namespace.object, dict(cells), defaults)

    def _copy(self, value: Any, name: str) -> Slot:
        slot = Slot(value, -1)
        self.cx.copies[slot] = name
        return slot

    def array(self, spec: ArraySpec, name: str, access: Access) -> Array:
        itemsize, alignment = spec.dtype.itemsize, spec.dtype.alignment
        align = math.lcm(VECTOR_BYTES, alignment) if spec.aligned else alignment
        pointer = self._add(ir.GLOBAL, name=name, align=align)
        pointer.attributes |= {"ndim": spec.ndim, "itemsize": itemsize, "access": access}
        if spec.narrow:
            pointer.attributes["span"] = NARROW * alignment
        self.pointers[pointer] = len(self.params)
        self.params.append(ArrayParam(name, spec, access, written=False))
        lengths = (0, NARROW - 1 if spec.narrow else ir.I64.bounds[1])
        steps = {"range": lengths} if spec.narrow else {}
        shape = [Scalar(self._add(ir.I64, range=lengths), weak=True) for _ in range(spec.ndim)]
        units = [math.gcd(align, itemsize * (axis == spec.unit_axis)) for axis in range(spec.ndim)]
        strides: list[Any] = [
            Scalar(self._add(ir.I64, multiple_of=unit, **steps), weak=True) for unit in units
        ]
        if spec.unit_axis is not None:
            strides[spec.unit_axis] = itemsize
        provenance = Provenance(name, access, -1)
        array = Array(
            Scalar(pointer), spec.dtype, tuple(shape), tuple(strides), provenance, alignment
        )
        self.cx.arrays[pointer] = array
        return array

    def _add(self, type: ir.Type, **attributes: Any) -> ir.Parameter:
        parameter = ir.Parameter(type, attributes)
        self.cx.kernel.parameters.append(parameter)
        self.cx.creation_times[parameter] = -1
        return parameter

    def finish(self) -> tuple[Param, ...]:
        """Mark the written arrays, add `noalias` where sound, and return the ABI's parameters."""
        written = ir.analysis.written_parameters(self.cx.kernel)
        arrays = {}
        for pointer, position in self.pointers.items():
            param = self.params[position]
            assert isinstance(param, ArrayParam | ListParam)
            arrays[pointer] = param
            self.params[position] = param._replace(written=pointer in written)
        # A launch proves that a Disjoint overlaps nothing. Any other written array might.
        if all(arrays[pointer].access == "disjoint" for pointer in written):
            for pointer in arrays:
                pointer.attributes |= {"noalias": True, "readonly": pointer not in written}
        return tuple(self.params)


def _converted(cx: Context, number: Scalar, cls: type) -> Any:
    """Convert a number as the host does an argument: an integer that does not fit raises."""
    kind = kind_of_class(cls)
    assert kind is not None
    if kind.type.is_integer:
        number = convert(cx, number, UINT if number.type is ir.U64 else INT)
    return convert(cx, number, kind, "store")


def _holds_arrays(node: Node) -> bool:
    if isinstance(node, Compound):
        return any(map(_holds_arrays, node.parts))
    return isinstance(node, ArraySpec | ListSpec)
