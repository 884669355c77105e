"""Turns a signature that is written for `build` into the frontend's nodes, and the bundle's."""

import dataclasses
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from oxide.codegen.frontend.signature import Compound, Fixed, Node
from oxide.codegen.frontend.structure import is_named_tuple
from oxide.codegen.frontend.values import Mutable, Partial
from oxide.codegen.jit.arguments import Spec, split
from oxide.codegen.jit.parameters import Parameters
from oxide.runtime.abi import ArraySpec
from oxide.runtime.bundles import signatures as stored
from oxide.runtime.bundles.constants import write_constant
from oxide.runtime.bundles.dtypes import write_dtype
from oxide.runtime.calls.numbers import number_type
from oxide.runtime.calls.reading import VARIADIC

_ADVICE = "build a kernel that reaches it by name instead"


def general_nodes(parameters: Parameters, signature: Any) -> tuple[Node, ...]:
    """The nodes that assume only what each `spec` demands. Raises `TypeError`."""
    if type(signature) is not tuple and not isinstance(signature, Mapping):
        raise TypeError(
            f"a signature of kernel {parameters.kernel} is a tuple of its arguments, or a dict of"
            f" them by name, not {signature!r}; write {{{parameters.kernel}: [(first, second)]}}"
        )
    args, kwargs = (signature, {}) if type(signature) is tuple else ((), dict(signature))
    bound = parameters.bind(args, kwargs)
    given = set(bound.arguments)
    # What the caller spelled as a class, but for a `Const` and for a default, is a number.
    numeric = [
        parameter.name in given and declared.form != "constant"
        for parameter, declared in zip(parameters.parameters, parameters.declarations, strict=True)
    ]
    for parameter, is_numeric in zip(parameters.parameters, numeric, strict=True):
        if is_numeric and parameter.kind not in VARIADIC:
            bound.arguments[parameter.name] = _sample(bound.arguments[parameter.name])
    nodes, leaves = parameters.describe(bound.args, bound.kwargs)
    arrays = (leaf for leaf in leaves if not _is_number(leaf))

    def general(node: Node, is_numeric: bool) -> Node:
        if isinstance(node, ArraySpec):
            return node if isinstance(next(arrays), Spec) else ArraySpec(node.dtype, node.ndim)
        if isinstance(node, Fixed):
            is_class = is_numeric and _sample(node.value) is not node.value
            return split(_sample(node.value), []) if is_class else node
        if not isinstance(node, Compound):
            return node
        parts = tuple(general(part, is_numeric) for part in node.parts)
        return _in_declared_order(node._replace(parts=parts))

    return tuple(map(general, nodes, numeric))


def fast_nodes(nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """The nodes of the usual arrays: contiguous, aligned, and indexed in 32 bits."""

    def fast(node: Node) -> Node:
        if isinstance(node, Compound):
            return node._replace(parts=fast_nodes(node.parts))
        if not isinstance(node, ArraySpec):
            return node
        unit_axis = node.ndim - 1 if node.unit_axis is None and node.ndim else node.unit_axis
        return node._replace(unit_axis=unit_axis, aligned=True, narrow=True)

    return tuple(map(fast, nodes))


def stored_nodes(parameters: Parameters, nodes: tuple[Node, ...]) -> tuple[stored.Node, ...]:
    """Raises `TypeError`, naming the parameter, for an argument that a bundle cannot describe."""
    converted: list[stored.Node] = []
    try:
        for node in nodes:
            converted.append(_stored(node))
    except TypeError as error:
        raise parameters.blame(len(converted), TypeError(f"{error}; {_ADVICE}")) from None
    return tuple(converted)


def _sample(value: Any) -> Any:
    number = number_type(value) if isinstance(value, type) else None
    return value if number is None else number.cls(0)


def _is_number(leaf: Any) -> bool:
    return leaf.array is None if isinstance(leaf, Spec) else number_type(type(leaf)) is not None


def _in_declared_order(node: Compound) -> Compound:
    """A loaded kernel passes a dataclass's fields in that order, whenever they were assigned."""
    if node.form is not Mutable or not dataclasses.is_dataclass(node.facts):
        return node
    parts = dict(zip(node.names, node.parts, strict=True))
    declared = [field.name for field in dataclasses.fields(node.facts) if field.name in parts]
    parts = {name: parts[name] for name in declared} | parts
    return node._replace(names=tuple(parts), parts=tuple(parts.values()))


def _stored(node: Any) -> stored.Node:
    if isinstance(node, ArraySpec):
        write_dtype(node.dtype)
        return ArraySpec(node.dtype, node.ndim)
    if isinstance(node, Fixed):
        return stored.Constant(write_constant(node.value))
    if not isinstance(node, Compound):
        number = number_type(node)
        return number and number.name
    if node.form in (FunctionType, Partial):
        raise TypeError("a bundle cannot hold a function")
    cls, parts = node.facts or tuple, tuple(map(_stored, node.parts))
    if cls in (tuple, list):
        return stored.Group(cls.__name__, "", (), parts)
    if not all(type(name) is str for name in node.names):
        raise TypeError("a bundle cannot hold a dict whose keys are not strings")
    if cls in (dict, complex):
        return stored.Group(cls.__name__, "", node.names, parts)
    if dataclasses.is_dataclass(cls) or is_named_tuple(cls):
        return stored.Group("object", cls.__name__, node.names, parts)
    raise TypeError(f"a bundle cannot hold a {cls.__name__}, which is not a dataclass")
