"""Reads a kernel's annotations, and holds each call's arguments to them."""

import inspect
import typing
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from types import FunctionType, NoneType, UnionType
from typing import Annotated, Any, TypeVar

import numpy as np

from oxide.codegen.frontend.markers import ACCESS, CONSTANT
from oxide.codegen.frontend.numbers.kinds import KINDS, kind_of
from oxide.codegen.frontend.signature import Argument, Compound, Fixed, Node
from oxide.codegen.frontend.values import Mutable
from oxide.codegen.jit.annotations import evaluated
from oxide.codegen.jit.arguments import Spec, split
from oxide.runtime.abi import Access, ArraySpec
from oxide.runtime.host import try_view

Reader = Callable[[Any, list[Any]], Node]
"""Checks an argument, appends its leaves to the list, and gives its signature."""


@dataclass(frozen=True)
class _Declared:
    read: Reader = split
    access: Access = "mut"
    variable: TypeVar | None = None


class Parameters:
    """The parameters of one kernel function."""

    def __init__(self, function: FunctionType, scope: dict[str, Any]) -> None:
        self.kernel = function.__name__
        self.signature = inspect.signature(function)
        self.parameters = list(self.signature.parameters.values())
        self.declared = [
            _declare(evaluated(function, p.name, p.annotation, scope)) for p in self.parameters
        ]
        self.readers = [declared.read for declared in self.declared]
        positional = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
        self.is_plain = all(parameter.kind in positional for parameter in self.parameters)
        self.generic = [(at, d.variable) for at, d in enumerate(self.declared) if d.variable]
        for at, parameter in enumerate(self.parameters):
            if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                self.readers[at] = partial(_read_many, self.readers[at])

    def describe(self, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Node, ...], list[Any]]:
        """The signature and the leaves of a call. Raises `TypeError`, naming the parameter."""
        if kwargs or not self.is_plain or len(args) != len(self.readers):
            args = self._bind(args, kwargs)
        if self.generic:
            args = self._unify(list(args))
        nodes: list[Node] = []
        leaves: list[Any] = []
        try:
            for read, value in zip(self.readers, args, strict=False):
                nodes.append(read(value, leaves))
        except (TypeError, OverflowError) as error:
            raise type(error)(f"{self._subject(len(nodes))}: {error}") from None
        return tuple(nodes), leaves

    def arguments(self, nodes: tuple[Node, ...]) -> list[Argument]:
        return [
            Argument(parameter.name, parameter.kind, node, declared.access)
            for parameter, declared, node in zip(self.parameters, self.declared, nodes, strict=True)
        ]

    def _subject(self, position: int) -> str:
        return f"argument `{self.parameters[position].name}` of kernel {self.kernel}"

    def _bind(self, args: Any, kwargs: dict[str, Any]) -> list[Any]:
        try:
            bound = self.signature.bind(*args, **kwargs)
        except TypeError as error:
            names = ", ".join(self.signature.parameters)
            raise TypeError(f"kernel {self.kernel}({names}): {error}") from None
        bound.apply_defaults()
        return list(bound.arguments.values())

    def _unify(self, args: list[Any]) -> list[Any]:
        """Parameters that share a type variable need one dtype, to which Python numbers convert."""
        chosen: dict[TypeVar, tuple[int, np.dtype[Any]]] = {}
        for at, variable in self.generic:
            dtype = _dtype_of(args[at])
            if dtype is None:
                continue
            first, wanted = chosen.setdefault(variable, (at, dtype))
            if dtype != wanted:
                raise TypeError(
                    f"{self._subject(at)} is of {dtype}, but `{self.parameters[first].name}` is of"
                    f" {wanted}, and both are declared as {variable.__name__}"
                )
        for at, variable in self.generic:
            if variable in chosen and type(args[at]) in (bool, int, float):
                try:
                    args[at] = _converted(chosen[variable][1].type, args[at])
                except (TypeError, OverflowError) as error:
                    raise type(error)(f"{self._subject(at)}: {error}") from None
        return args


def _dtype_of(value: Any) -> np.dtype[Any] | None:
    if isinstance(value, Spec):
        return value.array and value.array.dtype
    described = value if isinstance(value, np.generic) else try_view(value)
    return None if described is None else described.dtype


def _declare(annotation: Any) -> _Declared:
    origin, details = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if type(origin).__name__ == "TypeAliasType":  # What the `type` statement makes.
        return _declare(origin.__value__[details] if details else origin.__value__)
    if origin is Annotated:
        if any(detail is CONSTANT for detail in details[1:]):
            return _Declared(partial(_read_constant, details[0]))
        return _declare(details[0])
    if origin in (typing.Union, UnionType):
        options = [_declare(option) for option in details if option is not NoneType]
        # Where the options differ, the most restrictive access is the only safe one.
        access = max((option.access for option in options), key=("mut", "disjoint", "read").index)
        only = options[0] if len(options) == 1 else _Declared()
        return _Declared(partial(_read_optional, only.read), access, only.variable)
    if isinstance(origin, TypeVar):
        return _Declared(variable=origin)
    if isinstance(origin, type) and origin in ACCESS:
        element = details[0] if details else Any
        if isinstance(element, TypeVar):
            return _Declared(partial(_read_array, None), ACCESS[origin], element)
        return _Declared(
            partial(_read_array, None if element is Any else np.dtype(element)), ACCESS[origin]
        )
    if isinstance(origin, type) and origin in KINDS:
        return _Declared(partial(_read_number, origin))
    return _Declared()


def _read_array(dtype: np.dtype[Any] | None, value: Any, leaves: list[Any]) -> Node:
    view = try_view(value)
    if view is None and not isinstance(value, Spec):
        raise TypeError(f"expected an array, got {type(value).__name__}")
    spec: ArraySpec = value.array if view is None else view.spec
    if dtype is not None and spec.dtype != dtype:
        raise TypeError(f"expected an array of {dtype}, got one of {spec.dtype}")
    leaves.append(value if view is None else view)
    return spec


def _converted(cls: Any, value: Any) -> Any:
    kind, wanted = kind_of(value), KINDS[cls].type
    if kind is None or (kind.type.is_float and not wanted.is_float):
        raise TypeError(f"expected {KINDS[cls]}, got {type(value).__name__}")
    if wanted.is_float:
        with np.errstate(over="ignore"):
            return cls(float(value))
    if wanted.is_integer and not wanted.holds(int(value)):
        raise OverflowError(f"{value} is out of bounds for {KINDS[cls]}")
    return cls(int(value))


def _read_number(cls: type, value: Any, leaves: list[Any]) -> Node:
    if type(value) is cls:
        return split(value, leaves)
    if isinstance(value, type) and value in KINDS:
        leaves.append(Spec(None))
        return cls
    return split(_converted(cls, value), leaves)


def _read_constant(cls: Any, value: Any, leaves: list[Any]) -> Node:
    if cls in (int, float, bool) and type(value) is not cls:
        value = _converted(cls, value)
    try:
        hash(value)
    except TypeError:
        raise TypeError(f"a Const must be hashable, and {type(value).__name__} is not") from None
    return Fixed(value)


def _read_optional(read: Reader, value: Any, leaves: list[Any]) -> Node:
    return Fixed(None) if value is None else read(value, leaves)


def _read_many(read: Reader, values: Any, leaves: list[Any]) -> Node:
    """The annotation of `*args` or `**kwargs` applies to each of them."""
    if isinstance(values, dict):
        return Compound(
            Mutable, dict, tuple(values), tuple(read(v, leaves) for v in values.values())
        )
    return Compound(tuple, None, tuple(range(len(values))), tuple(read(v, leaves) for v in values))
