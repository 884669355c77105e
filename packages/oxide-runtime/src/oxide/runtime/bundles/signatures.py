"""The stored form of a signature, which is the same in every process.

It holds no live object: a class is known by its name and its fields, and a constant by its value.
A node is an `ArraySpec`, the name of a `NumberType`, a `Constant`, or a `Group` of more nodes.
`write_node` and `read_node` convert one to and from JSON.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.signature import Compound, Fixed, Node, Signature, is_named_tuple
from oxide.runtime.bundles.constants import read_constant, write_constant
from oxide.runtime.bundles.dtypes import MAX_AXES, read_dtype, read_number_type, write_dtype
from oxide.runtime.bundles.fields import Field
from oxide.runtime.calls.numbers import number_named, number_type
from oxide.runtime.calls.reader import CallReader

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


def stored_signature(reader: CallReader, signature: Signature) -> Signature:
    """Raises `TypeError`, naming the parameter, for an argument that has no stored form."""
    stored: list[Node] = []
    try:
        for node in signature:
            stored.append(_stored(node))
    except TypeError as error:
        raise reader.blame(len(stored), error) from None
    return tuple(stored)


def _stored(node: Any) -> Node:
    if isinstance(node, ArraySpec):
        if node.dtype.fields is not None or node.dtype.char not in "?bBhHiIlLqQefd":
            write_dtype(node.dtype)  # This raises for one that cannot be stored.
        return node
    if isinstance(node, Fixed):
        return Constant(write_constant(node.value))
    if not isinstance(node, Compound):
        number = number_type(node)
        return number and number.name
    if node.form in ("function", "partial"):
        raise TypeError("a bundle cannot hold a function")
    cls, parts = node.facts or tuple, tuple(map(_stored, node.parts))
    if cls in (tuple, list):
        return Group(cls.__name__, "", (), parts)
    if not all(type(name) is str for name in node.names):
        raise TypeError("a bundle cannot hold a dict whose keys are not strings")
    if cls in (dict, complex):
        return Group(cls.__name__, "", node.names, parts)
    if isinstance(cls, str):  # A bundle's own reader gives only the name.
        return Group("object", cls, node.names, parts)
    if dataclasses.is_dataclass(cls) or is_named_tuple(cls):
        return Group("object", cls.__name__, node.names, parts)
    raise TypeError(f"a bundle cannot hold a {cls.__name__}, which is not a dataclass")


def leaves_of(nodes: Iterable[Node]) -> Iterator[Any]:
    """The nodes of the arrays and numbers, in the order of the kernel's parameters."""
    for node in nodes:
        if isinstance(node, Group):
            yield from leaves_of(node.parts)
        elif not isinstance(node, Constant):
            yield node


def has_object_constant(node: Node) -> bool:
    """Whether a constant in it is a dataclass or a named tuple, or could hold one."""
    if isinstance(node, Group):
        return any(map(has_object_constant, node.parts))
    return isinstance(node, Constant) and node.written[0] in ("object", "tuple", "frozenset")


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
