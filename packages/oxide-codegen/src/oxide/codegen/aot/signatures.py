"""Reads a plain function's signature into variables, and makes the arguments that stand for it."""

import inspect
import math
from collections.abc import Callable, Collection, Mapping
from functools import partial
from typing import Any

import numpy as np

from oxide.codegen.aot.exploring import Explorer, Symbol
from oxide.codegen.aot.expressions import Expression
from oxide.codegen.aot.traced_arrays import Buffer
from oxide.codegen.jit.arguments import Spec
from oxide.runtime import Device
from oxide.runtime.arrays.copying import tree_map
from oxide.runtime.bundles.schedule import dense_layout, order_of
from oxide.runtime.bundles.signatures import StoredParameters, stored_signature
from oxide.runtime.calls.numbers import number_type
from oxide.runtime.calls.reader import CallReader, Declaration
from oxide.runtime.host import ArrayView, try_view

_MOST_BYTES = 2**39
"""No larger argument is traced."""


def parameters_of(function: Callable[..., Any]) -> StoredParameters:
    signature = inspect.signature(function)
    named = function.func if isinstance(function, partial) else function
    name = getattr(named, "__name__", type(named).__name__)
    reader = StoredParameters(name, signature, [Declaration()] * len(signature.parameters))
    reader.kind = "function"
    return reader


def bind_signature(reader: CallReader, signature: Any) -> inspect.BoundArguments:
    """Raises `TypeError`."""
    if type(signature) is tuple:
        return reader.bind(signature, {})
    if not isinstance(signature, Mapping):
        raise TypeError(
            f"a signature of {reader.kind} {reader.kernel} is a tuple of its arguments, or a dict"
            f" of them by name, not {signature!r}; write {{{reader.kernel}: [(first, second)]}}"
        )
    return reader.bind((), dict(signature))


class ArrayForm:
    """An array argument: dense, with its axes in `order`, and aligned to 16 bytes."""

    def __init__(
        self, dtype: np.dtype[Any], shape: tuple[Expression, ...], order: tuple[int, ...]
    ) -> None:
        self.dtype, self.shape, self.order = dtype, shape, order


class SymbolicSignature:
    """A signature with an `ArrayForm` for each array, and an `Expression` for each number.

    A number given as a value is a variable too, unless its position among those is `pinned`.

    Attributes:
        variables: The first counts the multiprocessors.
        positions: That of each variable that was given as a value.
    """

    def __init__(
        self,
        reader: StoredParameters,
        signature: Any,
        explorer: Explorer,
        sm_counts: range,
        pinned: Collection[int],
    ) -> None:
        self._reader, self._explorer, self._pinned = reader, explorer, pinned
        self.variables: list[Expression] = []
        self.positions: dict[Expression, int] = {}
        self._lengths: dict[int, Expression] = {}
        self._values = 0
        self._variable(int, sm_counts)
        bound = bind_signature(reader, signature)
        given = set(bound.arguments)
        bound.apply_defaults()
        for name, value in bound.arguments.items():
            read = self._read if name in given else self._read_value
            bound.arguments[name] = tree_map(value, read, Spec)
        self._arguments = bound.args, bound.kwargs

    def _variable(self, cls: type, values: range | None) -> Expression:
        self.variables.append(self._explorer.expressions.variable(cls, values))
        return self.variables[-1]

    def _length(self, length: int | range) -> Expression:
        if not isinstance(length, range):
            return self._explorer.expressions.constant(length)
        if not length:
            raise ValueError(f"a signature of {self._reader.kernel} has the empty {length}")
        if id(length) not in self._lengths:
            self._lengths[id(length)] = self._variable(
                int, length if length.step > 0 else length[::-1]
            )
        return self._lengths[id(length)]

    def _read(self, part: Any) -> Any:
        if isinstance(part, range):
            return self._length(part)
        if isinstance(part, Spec) and (spec := part.array) is not None:
            size = math.prod(n for n in part.shape if type(n) is int and n) * spec.dtype.itemsize
            lengths = range(max(_MOST_BYTES // size, 2))
            shape = (
                self._variable(int, lengths) if n is None else self._length(n) for n in part.shape
            )
            axes = range(spec.ndim)[:: -1 if spec.unit_axis == 0 else 1]
            return ArrayForm(spec.dtype, tuple(shape), tuple(axes))
        if (array := try_view(part)) is not None:
            order = order_of(array._layout)
            return ArrayForm(array.dtype, tuple(map(self._length, array.shape)), order)
        if not isinstance(part, type) or (number := number_type(part)) is None:
            return self._read_value(part)
        if number.family == "complex":
            raise TypeError(
                f"a signature of {self._reader.kernel} must give a complex number's value"
            )
        return self._variable(number.cls, range(2) if number.family == "bool" else None)

    def _read_value(self, part: Any) -> Any:
        if (number := number_type(type(part))) is None or number.family in ("bool", "complex"):
            return part
        self._values += 1
        if self._values in self._pinned:
            return part
        variable = self._variable(number.cls, None)
        self._explorer.literals[variable], self.positions[variable] = part, self._values
        return variable

    def arguments(
        self,
        device: Device,
        number: Callable[[Expression], Any],
        length: Callable[[Expression], Any],
    ) -> tuple[Any, Any, dict[ArrayForm, Buffer]]:
        """The positional and keyword arguments of one call, and the buffer of each array."""
        buffers: dict[ArrayForm, Buffer] = {}

        def argument(part: Any) -> Any:
            if type(part) is not ArrayForm:
                return number(part) if type(part) is Expression else part
            buffers[part] = Buffer(device)
            shape = tuple(map(length, part.shape))
            if math.prod(shape) * part.dtype.itemsize > _MOST_BYTES:
                raise MemoryError(f"an argument of shape {shape} is too large for a bundle")
            return buffers[part].array(dense_layout(part.dtype, shape, part.order))

        args, kwargs = tree_map(self._arguments, argument)
        return args, kwargs, buffers

    def stored(self, device: Device) -> tuple[Any, list[ArrayForm | Expression]]:
        """Its stored form, and its leaves in the order of a call's. Raises `TypeError`."""
        explorer = self._explorer
        args, kwargs, buffers = self.arguments(device, lambda e: Symbol(explorer, e), lambda _: 1)
        nodes, leaves = self._reader.describe(args, kwargs)
        try:
            nodes = stored_signature(self._reader, nodes)
        except TypeError as error:
            raise TypeError(f"{error}; build a function that reaches it by name instead") from None
        forms = {id(buffer): form for form, buffer in buffers.items()}
        return nodes, [
            forms[id(leaf._storage)] if type(leaf) is ArrayView else explorer.expression_of(leaf)
            for leaf in leaves
        ]
