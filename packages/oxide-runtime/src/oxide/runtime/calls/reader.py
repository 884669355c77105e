"""Splits a call into its signature and its leaves, and checks it against the annotations."""

import copy
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from types import (
    FunctionType,
)
from typing import Any, ClassVar, Literal, NamedTuple, cast

import numpy as np

from oxide.runtime import symbolic
from oxide.runtime.abi import ArraySpec, from_torch
from oxide.runtime.abi.signature import (
    Compound,
    Fixed,
    Node,
    Signature,
    numba_source,
)
from oxide.runtime.calls.array_lists import Leaves, read_list
from oxide.runtime.calls.attributes import (
    Uses,
)
from oxide.runtime.calls.numbers import converted, in_range, number_type, require_convertible
from oxide.runtime.calls.parts import CONSTANT_TYPES, Parts, excerpt, take_apart
from oxide.runtime.interop.adapters import try_view
from oxide.runtime.interop.dynamo import as_written
from oxide.runtime.symbolic import Symbolic

Reader = Callable[[Any, list[Any]], Node]
"""Checks an argument, appends its leaves to the list, and gives its node of the signature."""

MAX_LEAVES = 512
_FEWER = (
    "use an array, or a list of arrays of one dtype and rank, which counts as three in a kernel's"
    " own launch or `bind`"
)
VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)


class Declaration(NamedTuple):
    """What a parameter's annotation demands."""

    form: Literal["any", "array", "number", "constant"] = "any"
    type: Any = None
    """An array's dtype, or the class to which a number or a constant is converted."""
    optional: bool = False
    variable: str | None = None
    """Parameters that share a type variable need one dtype."""


class CallReader:
    """The parameters of one kernel. A subclass may add to the kinds of argument that it knows."""

    constant_types: ClassVar[tuple[type, ...]] = CONSTANT_TYPES
    """Values of these types are always `Fixed`."""
    kind = "kernel"
    """What messages call the parameters' owner."""

    def __init__(
        self, kernel: str, signature: inspect.Signature, declarations: Sequence[Declaration]
    ) -> None:
        self.kernel, self.signature, self.declarations = kernel, signature, declarations
        self.parameters = list(signature.parameters.values())
        self._readers = list(map(self._reader, self.parameters, declarations))
        self._is_plain = all(parameter.kind in _POSITIONAL for parameter in self.parameters)
        self._generic = [(at, d.variable) for at, d in enumerate(declarations) if d.variable]
        self.uses: dict[str, Uses | None] = {}
        """For a parameter of which only some attributes are passed, which those are."""

    def narrow_first(self, uses: Uses | None) -> None:
        """Take only the attributes that a method `uses` of its first argument."""
        if self.declarations[0].form == "any":
            self.uses = {self.parameters[0].name: uses}
            self._readers[0] = lambda value, leaves: self.split(excerpt(value, uses), leaves)

    def unnarrowed(self) -> "CallReader":
        """A reader that takes every argument whole, as a bundle's does."""
        whole = copy.copy(self)
        whole._readers = list(map(self._reader, self.parameters, self.declarations))
        return whole

    def stand_in(self, value: Any) -> ArraySpec | None:
        """The spec of the array that `value` stands for, if it is a placeholder for one."""
        return None

    def unwrap(self, value: Any) -> Any:
        """What the kernel sees in place of `value`."""
        return value

    def take_apart(self, value: Any) -> Parts | None:
        """The parts of an object or a function, or `None` to treat it as a constant."""
        return take_apart(value)

    def convert(self, cls: type, value: Any, leaves: list[Any]) -> Node:
        """Read a number that is not of the declared class."""
        return self.split(_converted(cls, value), leaves)

    def split(self, value: Any, leaves: list[Any], within: tuple[int, ...] = ()) -> Node:
        """The node of `value`, whose arrays and numbers are appended to `leaves`.

        Raises `TypeError` or `OverflowError` for what no kernel can take.
        """
        cls: Any = type(value)
        if (view := try_view(value)) is not None:
            if cls is np.ndarray and (scalar := as_written(value)) is not value:
                return self.split(scalar, leaves)
            leaves.append(view)
            return view.spec
        if cls in (int, float) or ((number := number_type(cls)) and number.family != "complex"):
            leaves.append(in_range(value))
            return cast(Node, cls)
        if isinstance(value := from_torch(value), self.constant_types) or numba_source(value):
            return Fixed(value)
        if (spec := self.stand_in(value)) is not None:
            leaves.append(value)
            return spec
        if isinstance(value, Symbolic):
            leaves.append(value)
            return cast(Node, value.__class__)
        if isinstance(value, int | float):
            if _overrides_arithmetic(cls):
                raise TypeError(f"a {cls.__name__} has operators of its own; pass it as a `Const`")
            return self.split(int(value) if isinstance(value, int) else float(value), leaves)
        may_be_table = cls in (list, tuple) and type(leaves) is Leaves
        if may_be_table and (table := read_list(value, cast(Leaves, leaves), self.stand_in)):
            return table
        value = self.unwrap(value)
        if id(value) in within and cls is not FunctionType:
            raise TypeError(f"a {cls.__name__} that contains itself cannot be passed to a kernel")
        if id(value) in within or (found := self.take_apart(value)) is None:
            return Fixed(value)
        form, facts, parts = found
        within = (*within, id(value))
        nodes = tuple([self.split(part, leaves, within) for part in parts.values()])
        if len(leaves) > MAX_LEAVES:
            raise TypeError(f"a kernel takes at most {MAX_LEAVES} numbers and arrays; {_FEWER}")
        # 1, 1.0 and True are equal keys, which a kernel can tell apart.
        names = (k if type(k) is str else Fixed(k) for k in parts) if facts is dict else parts
        return Compound(form, facts, tuple(names), nodes)

    def describe(
        self, args: Any, kwargs: dict[str, Any], shortest: Mapping[type, int] | None = None
    ) -> tuple[Signature, list[Any]]:
        """The signature and the leaves of a call. Raises `TypeError`, naming the parameter.

        With `shortest`, lists of like arrays are tables, as `Leaves` says.
        """
        if kwargs or not self._is_plain or len(args) != len(self._readers):
            bound = self.bind(args, kwargs)
            bound.apply_defaults()
            args = list(bound.arguments.values())
        if self._generic:
            args = self._unify(list(args))
        nodes: list[Node] = []
        leaves: list[Any] = []
        if shortest is not None:
            leaves = Leaves()
            leaves.shortest = shortest
        try:
            for read, value in zip(self._readers, args, strict=False):
                nodes.append(read(value, leaves))
        except (TypeError, OverflowError) as error:
            raise self.blame(len(nodes), error) from None
        return tuple(nodes), leaves

    def bind(self, args: Any, kwargs: dict[str, Any]) -> inspect.BoundArguments:
        """Give each argument to its parameter. Raises `TypeError`."""
        try:
            return self.signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.signature.parameters)
            raise TypeError(f"{self.kind} {self.kernel}({names}): {error}") from None

    def blame(self, position: int, error: Exception) -> Exception:
        """The same error, with the name of the parameter."""
        name = self.parameters[position].name
        return type(error)(f"argument `{name}` of {self.kind} {self.kernel}: {error}")

    def _unify(self, args: list[Any]) -> list[Any]:
        """Python numbers convert to the dtype of the others that share their type variable."""
        chosen: dict[str, tuple[int, np.dtype[Any]]] = {}
        for at, variable in self._generic:
            value = args[at]
            typed: Any = value if isinstance(value, np.generic) else try_view(value)
            if typed is None and (typed := self.stand_in(value)) is None:
                continue
            first, wanted = chosen.setdefault(variable, (at, typed.dtype))
            if typed.dtype != wanted:
                raise TypeError(
                    f"argument `{self.parameters[at].name}` of kernel {self.kernel} is of"
                    f" {typed.dtype}, but `{self.parameters[first].name}` is of {wanted}, and both"
                    f" are declared as {variable}"
                )
        for at, variable in self._generic:
            if variable in chosen and args[at].__class__ in (bool, int, float):
                try:
                    args[at] = _converted(chosen[variable][1].type, args[at])
                except (TypeError, OverflowError) as error:
                    raise self.blame(at, error) from None
        return args

    def _reader(self, parameter: inspect.Parameter, declared: Declaration) -> Reader:
        read: Reader = self.split
        if declared.form == "array":
            read = partial(self._read_array, declared.type)
        elif declared.form == "number":
            read = partial(self._read_number, declared.type)
        elif declared.form == "constant":
            read = partial(self._read_constant, declared.type)
        if declared.optional:
            read = partial(self._read_optional, read)
        return partial(self._read_many, read) if parameter.kind in VARIADIC else read

    def _read_array(self, dtype: np.dtype[Any] | None, value: Any, leaves: list[Any]) -> Node:
        view = try_view(value)
        spec = self.stand_in(value) if view is None else view.spec
        if spec is None:
            raise TypeError(f"expected an array, got {type(value).__name__}")
        if dtype is not None and spec.dtype != dtype:
            raise TypeError(f"expected an array of {dtype}, got one of {spec.dtype}")
        leaves.append(value if view is None else view)
        return spec

    def _read_number(self, cls: type, value: Any, leaves: list[Any]) -> Node:
        if type(value) is cls:
            return self.split(value, leaves)
        view = try_view(value := as_written(value))
        spec = self.stand_in(value) if view is None else view.spec
        if spec is None or spec.ndim:
            return self.convert(cls, value, leaves)
        # The kernel reads and converts the element, so that the host need not wait for it.
        require_convertible(cls, number_type(spec.dtype.type), f"a 0-d array of {spec.dtype}")
        return self._read_array(None, value, leaves)

    def _read_constant(self, cls: type | None, value: Any, leaves: list[Any]) -> Node:
        if isinstance(value, Symbolic):
            value = value.specialized()
        if type(value) is not cls:
            value = as_written(value) if cls is None else converted(cls, value)
        try:
            hash(value)
        except TypeError:
            problem = f"a Const must be hashable, and {type(value).__name__} is not"
            raise TypeError(problem) from None
        return Fixed(value)

    def _read_optional(self, read: Reader, value: Any, leaves: list[Any]) -> Node:
        return Fixed(None) if value is None else read(value, leaves)

    def _read_many(self, read: Reader, values: Any, leaves: list[Any]) -> Node:
        """The annotation of `*args` or `**kwargs` applies to each of them."""
        named = values if isinstance(values, dict) else dict(enumerate(values))
        parts = tuple(read(value, leaves) for value in named.values())
        if isinstance(values, dict):
            return Compound("mutable", dict, tuple(named), parts)
        return Compound("tuple", None, tuple(named), parts)


def _converted(cls: type, value: Any) -> Any:
    return symbolic.cast(cls, value) if isinstance(value, Symbolic) else converted(cls, value)


@functools.cache
def _overrides_arithmetic(cls: type) -> bool:
    """Whether a subclass of `int` or `float` would compute differently from its plain value."""
    names = set(vars(int))
    names -= {"__new__", "__repr__", "__format__", "__getnewargs__", "__hash__"}
    return any(isinstance(getattr(cls, name, None), FunctionType) for name in names)
