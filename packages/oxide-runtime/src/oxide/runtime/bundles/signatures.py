"""What a prebuilt kernel takes: a node for each argument, as a call and the manifest give them.

A node is an `ArraySpec`, the name of a `NumberType`, a `Constant`, or a `Group` of more nodes.
"""

from collections.abc import Hashable, Iterable, Iterator
from enum import Enum
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import ArraySpec
from oxide.runtime.bundles.constants import StoredMember, as_object, read_constant, write_constant
from oxide.runtime.bundles.dtypes import MAX_AXES, read_dtype, read_number_type, write_dtype
from oxide.runtime.bundles.fields import Field
from oxide.runtime.calls.numbers import number_named, number_type
from oxide.runtime.interop.adapters import try_view
from oxide.runtime.interop.dynamo import as_written

Node = Hashable

_MAX_DEPTH = 32
_FORMS = ("tuple", "list", "dict", "complex", "object")


class Constant(NamedTuple):
    """An argument that the code was compiled for."""

    written: tuple[Any, ...]


class Group(NamedTuple):
    """An argument with others inside."""

    form: str
    """One of `_FORMS`."""
    name: str
    """The class of an object."""
    labels: tuple[str, ...]
    """The name of each part; none in a tuple or a list."""
    parts: tuple[Node, ...]


def split(value: Any, leaves: list[Any], depth: int = 0) -> Node:
    """The node of `value`, whose arrays and numbers are appended to `leaves`.

    Raises `TypeError` or `OverflowError` for what no prebuilt kernel can take.
    """
    cls = type(value)
    if (view := try_view(value)) is not None:
        if cls is np.ndarray and (scalar := as_written(value)) is not value:
            return split(scalar, leaves)
        leaves.append(view)
        return view.spec
    number = number_type(cls)
    if number is not None and number.family != "complex":
        if cls is int and number.values and value not in number.values:
            raise OverflowError(f"{value} does not fit a 64-bit int; pass it as `np.uint64(...)`")
        leaves.append(value)
        return number.name
    parts: dict[str, Any]
    if number is not None:
        form, name, parts = "complex", "", {"real": value.real, "imag": value.imag}
    elif cls in (tuple, list, dict):
        form, name, parts = cls.__name__, "", value if cls is dict else {}
    elif not isinstance(value, Enum | StoredMember) and (found := as_object(value)):
        form, (name, parts) = "object", found
    else:
        return Constant(write_constant(value))
    if depth == _MAX_DEPTH:
        raise TypeError(f"a {cls.__name__} contains itself, or is nested too deeply")
    inner = value if cls in (tuple, list) else parts.values()
    return Group(form, name, tuple(parts), tuple(split(v, leaves, depth + 1) for v in inner))


def leaves_of(nodes: Iterable[Node]) -> Iterator[Any]:
    """The nodes of the arrays and numbers, in the order of the kernel's parameters."""
    for node in nodes:
        if isinstance(node, Group):
            yield from leaves_of(node.parts)
        elif not isinstance(node, Constant):
            yield node


def spell(node: Any) -> str:
    """A node, for a message."""
    if isinstance(node, ArraySpec):
        return f"{node.dtype}[{', '.join(':' * node.ndim)}]"
    if isinstance(node, Constant):
        value = read_constant(Field(node.written))
        return value.__name__ if isinstance(value, type) else repr(value)
    if not isinstance(node, Group):
        return str(number_named(node))
    parts = [spell(part) for part in node.parts]
    if node.labels:
        parts = [f"{label}={part}" for label, part in zip(node.labels, parts, strict=True)]
    return f"{node.name or node.form}({', '.join(parts)})"


def write_node(node: Any) -> tuple[Any, ...]:
    """An array's layout is left out, since each variant has its own."""
    if isinstance(node, ArraySpec):
        return "array", write_dtype(node.dtype), node.ndim
    if isinstance(node, Constant):
        return "constant", node.written
    if isinstance(node, Group):
        return node.form, node.name, node.labels, [write_node(part) for part in node.parts]
    return "number", node


def read_node(field: Field) -> Node:
    tag = field.items(1)[0].choice(("array", "number", "constant", *_FORMS))
    if tag == "array":
        _, dtype, ndim = field.row(3)
        return ArraySpec(read_dtype(dtype), ndim.integer(0, MAX_AXES))
    if tag == "number":
        return read_number_type(field.row(2)[1], real=True).name
    if tag == "constant":
        return Constant(write_constant(read_constant(field.row(2)[1])))
    _, name, labels, parts = field.row(4)
    nodes = tuple(read_node(part) for part in parts.items())
    named = labels.row(0 if tag in ("tuple", "list") else len(nodes))
    return Group(tag, name.text(), tuple(label.text() for label in named), nodes)
