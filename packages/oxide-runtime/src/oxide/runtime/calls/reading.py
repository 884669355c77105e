"""Holds each call's arguments to what the kernel's parameters declare."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np

from oxide.runtime.abi import ArraySpec
from oxide.runtime.calls.numbers import converted
from oxide.runtime.interop.adapters import try_view
from oxide.runtime.interop.dynamo import as_written

Reader = Callable[[Any, list[Any]], Hashable]
"""Checks an argument, appends its leaves to the list, and gives its node of the signature."""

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


class CallReader(ABC):
    """The parameters of one kernel. A subclass says what its signatures are made of."""

    def __init__(
        self, kernel: str, signature: inspect.Signature, declarations: Sequence[Declaration]
    ) -> None:
        self.kernel, self.signature, self.declarations = kernel, signature, declarations
        self.parameters = list(signature.parameters.values())
        self._readers = list(map(self._reader, self.parameters, declarations))
        self._is_plain = all(parameter.kind in _POSITIONAL for parameter in self.parameters)
        self._generic = [(at, d.variable) for at, d in enumerate(declarations) if d.variable]

    @staticmethod
    @abstractmethod
    def split(value: Any, leaves: list[Any]) -> Hashable:
        """The `Reader` of an argument of which nothing is demanded."""

    @abstractmethod
    def constant(self, value: Any) -> Hashable:
        """The node of a value that is part of the signature."""

    @abstractmethod
    def collection(self, cls: type, names: tuple[Any, ...], parts: tuple[Any, ...]) -> Hashable:
        """The node of the tuple of `*args`, or of the dict of `**kwargs`."""

    def stand_in(self, value: Any) -> ArraySpec | None:
        """The array that `value`, which is none, stands for."""
        return None

    def convert(self, cls: type, value: Any, leaves: list[Any]) -> Hashable:
        """Read a number that is not of the declared class."""
        return self.split(converted(cls, value), leaves)

    def describe(self, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
        """The signature and the leaves of a call. Raises `TypeError`, naming the parameter."""
        if kwargs or not self._is_plain or len(args) != len(self._readers):
            bound = self.bind(args, kwargs)
            bound.apply_defaults()
            args = list(bound.arguments.values())
        if self._generic:
            args = self._unify(list(args))
        nodes: list[Hashable] = []
        leaves: list[Any] = []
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
            raise TypeError(f"kernel {self.kernel}({names}): {error}") from None

    def blame(self, position: int, error: Exception) -> Exception:
        """The same error, with the name of the parameter."""
        name = self.parameters[position].name
        return type(error)(f"argument `{name}` of kernel {self.kernel}: {error}")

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
            if variable in chosen and type(args[at]) in (bool, int, float):
                try:
                    args[at] = converted(chosen[variable][1].type, args[at])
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

    def _read_array(self, dtype: np.dtype[Any] | None, value: Any, leaves: list[Any]) -> Hashable:
        view = try_view(value)
        spec = self.stand_in(value) if view is None else view.spec
        if spec is None:
            raise TypeError(f"expected an array, got {type(value).__name__}")
        if dtype is not None and spec.dtype != dtype:
            raise TypeError(f"expected an array of {dtype}, got one of {spec.dtype}")
        leaves.append(value if view is None else view)
        return spec

    def _read_number(self, cls: type, value: Any, leaves: list[Any]) -> Hashable:
        return self.split(value, leaves) if type(value) is cls else self.convert(cls, value, leaves)

    def _read_constant(self, cls: type | None, value: Any, leaves: list[Any]) -> Hashable:
        if type(value) is not cls:
            value = as_written(value) if cls is None else converted(cls, value)
        try:
            hash(value)
        except TypeError:
            problem = f"a Const must be hashable, and {type(value).__name__} is not"
            raise TypeError(problem) from None
        return self.constant(value)

    def _read_optional(self, read: Reader, value: Any, leaves: list[Any]) -> Hashable:
        return self.constant(None) if value is None else read(value, leaves)

    def _read_many(self, read: Reader, values: Any, leaves: list[Any]) -> Hashable:
        """The annotation of `*args` or `**kwargs` applies to each of them."""
        named = values if isinstance(values, dict) else dict(enumerate(values))
        parts = tuple(read(value, leaves) for value in named.values())
        return self.collection(type(values), tuple(named), parts)
