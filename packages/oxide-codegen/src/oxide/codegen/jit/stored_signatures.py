"""Turns a signature that is written for `build` into the frontend's nodes, and the bundle's."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from oxide.codegen.jit.arguments import Spec
from oxide.codegen.jit.parameters import Parameters
from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.signature import Compound, Fixed, Node
from oxide.runtime.bundles.signatures import stored_signature
from oxide.runtime.calls.numbers import number_type
from oxide.runtime.calls.reader import VARIADIC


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
            return parameters.split(_sample(node.value), []) if is_class else node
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


def stored_nodes(parameters: Parameters, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Raises `TypeError`, naming the parameter, for an argument that a bundle cannot describe."""
    try:
        return stored_signature(parameters, nodes)
    except TypeError as error:
        raise TypeError(f"{error}; build a kernel that reaches it by name instead") from None


def _sample(value: Any) -> Any:
    number = number_type(value) if isinstance(value, type) else None
    return value if number is None else number.cls(0)


def _is_number(leaf: Any) -> bool:
    return leaf.array is None if isinstance(leaf, Spec) else number_type(type(leaf)) is not None


def _in_declared_order(node: Compound) -> Compound:
    """A loaded kernel passes a dataclass's fields in that order, whenever they were assigned."""
    if node.form != "mutable" or not dataclasses.is_dataclass(node.facts):
        return node
    parts = dict(zip(node.names, node.parts, strict=True))
    declared = [field.name for field in dataclasses.fields(node.facts) if field.name in parts]
    parts = {name: parts[name] for name in declared} | parts
    return node._replace(names=tuple(parts), parts=tuple(parts.values()))
