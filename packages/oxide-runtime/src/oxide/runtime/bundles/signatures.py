"""The stored form of a kernel's parameters and signatures, which is the same in every process.

It holds no live object: a class is known by its name and its fields, and a constant by its value.
A node is an `ArraySpec`, the name of a `NumberType`, a `Constant`, or a `Group` of more nodes.
`write_node` and `read_node` convert one to and from JSON.
"""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.signature import (
    TIME_CLASSES,
    Compound,
    Fixed,
    Node,
    Signature,
    is_named_tuple,
)
from oxide.runtime.bundles.values import (
    MAX_AXES,
    Field,
    StoredMember,
    as_object,
    read_constant,
    read_dtype,
    read_number_type,
    write_constant,
    write_dtype,
)
from oxide.runtime.calls.numbers import number_named, number_type
from oxide.runtime.calls.parts import Parts, take_apart
from oxide.runtime.calls.reader import CallReader, Declaration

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
    if dataclasses.is_dataclass(cls) or is_named_tuple(cls) or cls in TIME_CLASSES:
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


def format_node(node: Any) -> str:
    """A node, for a message."""
    if isinstance(node, ArraySpec):
        return f"{node.dtype}[{', '.join(':' * node.ndim)}]"
    if isinstance(node, Constant):
        value = read_constant(Field(node.written))
        return value.__name__ if isinstance(value, type) else repr(value)
    if not isinstance(node, Group):
        return str(number_named(node))
    parts = [format_node(part) for part in node.parts]
    if node.labels:
        parts = [f"{label}={part}" for label, part in zip(node.labels, parts, strict=True)]
    return f"{node.name or node.form}({', '.join(parts)})"


def write_node(node: Any) -> tuple[Any, ...]:
    """A node as JSON. An array's layout is left out, since each variant has its own."""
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


_KINDS = {
    "positional_only": inspect.Parameter.POSITIONAL_ONLY,
    "positional_or_keyword": inspect.Parameter.POSITIONAL_OR_KEYWORD,
    "var_positional": inspect.Parameter.VAR_POSITIONAL,
    "keyword_only": inspect.Parameter.KEYWORD_ONLY,
    "var_keyword": inspect.Parameter.VAR_KEYWORD,
}
_MAX_PARAMETERS = 1024


class StoredParameters(CallReader):
    """Knows a dataclass or a named tuple by its class's name, and a bundle's stand-ins too."""

    constant_types = (*CallReader.constant_types, StoredMember)

    def take_apart(self, value: Any) -> Parts:
        found = as_object(value)
        return take_apart(value) if found is None else ("record", *found)


def write_parameters(reader: CallReader) -> list[dict[str, Any]]:
    """Raises `TypeError`, naming the parameter, for a default that is not data."""
    written = []
    for at, parameter in enumerate(reader.parameters):
        declared, has_default = reader.declarations[at], parameter.default is not parameter.empty
        try:
            default = write_constant(parameter.default) if has_default else None
        except TypeError as error:
            raise reader.blame(at, TypeError(f"{error}, which is its default")) from None
        identity = {"name": parameter.name, "kind": parameter.kind.name.lower(), "default": default}
        written.append(identity | declared._asdict() | {"type": _write_type(declared)})
    return written


def read_parameters(field: Field, kernel: str) -> StoredParameters:
    items = field.items(most=_MAX_PARAMETERS)
    try:
        signature = inspect.Signature([_read_parameter(item) for item in items])
    except ValueError as error:
        raise field.error(f"are not a function's: {error}") from None
    return StoredParameters(kernel, signature, [_read_declaration(item) for item in items])


def _write_type(declared: Declaration) -> Any:
    if declared.type is None:
        return None
    if declared.form == "array":
        return write_dtype(declared.type)
    number = number_type(declared.type)
    return number and number.name


def _read_parameter(field: Field) -> inspect.Parameter:
    name, default = field["name"], field["default"]
    name.require(name.text().isidentifier(), "must be an identifier")
    return inspect.Parameter(
        name.text(),
        _KINDS[field["kind"].choice(_KINDS)],
        default=inspect.Parameter.empty if default.value is None else read_constant(default),
    )


def _read_declaration(field: Field) -> Declaration:
    form, demanded = field["form"].choice(("any", "array", "number", "constant")), field["type"]
    type: Any = None
    if form == "array":
        type = demanded.optional(read_dtype)
    elif form == "number" or demanded.value is not None:
        type = read_number_type(demanded, real=True).cls
    return Declaration(form, type, field["optional"].flag(), field["variable"].optional(Field.text))
