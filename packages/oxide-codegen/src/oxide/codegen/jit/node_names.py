"""Writes the nodes of a signature for people to read."""

import reprlib

from oxide.codegen.frontend.numbers.kinds import KINDS, type_of_dtype
from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.signature import Compound, Fixed, Node


def spelled(node: Node) -> str:
    """As in `f32[:, ::1] aligned` for an array, `int` for a number, and `64` for a constant."""
    if isinstance(node, ArraySpec):
        axes = ", ".join("::1" if axis == node.unit_axis else ":" for axis in range(node.ndim))
        return f"{type_of_dtype(node.dtype) or node.dtype}[{axes}]{' aligned' * node.aligned}"
    if isinstance(node, Fixed):
        return str(getattr(node.value, "__name__", None) or reprlib.repr(node.value))
    if isinstance(node, Compound):
        if node.form == "function":
            name = node.facts[0].object.co_name
        else:
            name = node.facts.__name__ if node.facts else node.form
        return f"{name}({', '.join(map(spelled, node.parts))})"
    assert isinstance(node, type)
    return str(KINDS.get(node, node.__name__))
