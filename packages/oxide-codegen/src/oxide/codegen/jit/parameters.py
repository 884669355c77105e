"""Reads a kernel's annotations, and turns each call into a signature for the frontend."""

import inspect
import typing
from collections import ChainMap
from types import FunctionType, NoneType, UnionType
from typing import Annotated, Any, TypeVar

from oxide.codegen.frontend.declarations import Declared, declared_by
from oxide.codegen.frontend.markers import ACCESS, CONSTANT
from oxide.codegen.frontend.numbers.kinds import KINDS
from oxide.codegen.frontend.signature import Argument
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.jit.annotations import evaluated
from oxide.codegen.jit.arguments import CONSTANT_TYPES, Spec, is_fixed_function
from oxide.runtime.abi import Access, ArraySpec, as_dtype, from_torch
from oxide.runtime.abi.signature import Fixed, Node
from oxide.runtime.calls.reader import VARIADIC, CallReader, Declaration, Parts, take_apart

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


class Parameters(CallReader):
    """The parameters of one kernel function."""

    constant_types = CONSTANT_TYPES
    keeps_call = False
    """Whether the function can tell how each argument was passed, and which were left out."""

    def __init__(self, function: FunctionType, scope: dict[str, Any]) -> None:
        signature = inspect.signature(function)
        variables: dict[str, TypeVar] = {}
        names = ChainMap(scope, inspect.unwrap(function).__globals__)
        demands = []
        self._access: list[Access | Declared] = []
        for name, parameter in signature.parameters.items():
            annotation = evaluated(function, name, parameter.annotation, scope)
            demands.append(_declare(annotation, variables))
            declared = declared_by(annotation, names)
            if declared and parameter.kind in VARIADIC:
                declared = Declared(declared.accesses, each=declared)
            self._access.append(declared or "mut")
        super().__init__(function.__name__, signature, demands)

    def arguments(self, nodes: tuple[Node, ...]) -> list[Argument]:
        return [
            Argument(parameter.name, parameter.kind, node, access)
            for parameter, access, node in zip(self.parameters, self._access, nodes, strict=True)
        ]

    def unwrap(self, value: Any) -> Any:
        return unobserved(value)

    def take_apart(self, value: Any) -> Parts | None:
        is_fixed = type(value) is FunctionType and is_fixed_function(value)
        return None if is_fixed else take_apart(value)

    def stand_in(self, value: Any) -> ArraySpec | None:
        return value.array if isinstance(value, Spec) else None

    def convert(self, cls: type, value: Any, leaves: list[Any]) -> Node:
        if isinstance(value, type) and value in KINDS:
            leaves.append(Spec(None))
            return cls
        return super().convert(cls, value, leaves)


class WrapperParameters(Parameters):
    """Those of a function whose wrapper looks into its `*args` or `**kwargs`.

    A signature has one more node: the count of positional arguments, and the keywords.
    """

    keeps_call = True

    def describe(self, args: Any, kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], list[Any]]:
        nodes, leaves = super().describe(args, kwargs)
        return (*nodes, Fixed((len(args), tuple(kwargs)))), leaves

    def arguments(self, nodes: tuple[Any, ...]) -> list[Argument]:
        count, keywords = nodes[-1].value

        def passed_as(position: int, argument: Argument) -> Any:
            kind = argument.kind
            if kind in VARIADIC or (position < count and kind is not _KEYWORD):
                return kind
            is_named = argument.name in keywords and kind is not inspect.Parameter.POSITIONAL_ONLY
            return _KEYWORD if is_named else None

        return [
            argument._replace(kind=passed_as(position, argument), keywords=keywords)
            for position, argument in enumerate(super().arguments(nodes[:-1]))
        ]


def _declare(annotation: Any, variables: dict[str, TypeVar]) -> Declaration:
    if (dtype := from_torch(annotation)) is not annotation:
        annotation = dtype.type
    origin, details = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if type(origin).__name__ == "TypeAliasType":  # What the `type` statement makes.
        return _declare(origin.__value__[details] if details else origin.__value__, variables)
    if origin is Annotated:
        if any(detail is CONSTANT for detail in details[1:]):
            cls = details[0] if details[0] in (int, float, bool) else None
            return Declaration("constant", cls)
        return _declare(details[0], variables)
    if origin in (typing.Union, UnionType):
        options = [_declare(option, variables) for option in details if option is not NoneType]
        only = options[0] if len(options) == 1 else Declaration()
        return only._replace(optional=True)
    if isinstance(origin, TypeVar):
        return Declaration(variable=_name(origin, variables))
    if isinstance(origin, type) and origin in ACCESS:
        element = details[0] if details else Any
        if isinstance(element, TypeVar):
            return Declaration("array", variable=_name(element, variables))
        return Declaration("array", None if element is Any else as_dtype(element))
    if isinstance(origin, type) and origin in KINDS:
        return Declaration("number", origin)
    return Declaration()


def _name(variable: TypeVar, variables: dict[str, TypeVar]) -> str:
    """Two modules may each have a variable called `T`."""
    name = variable.__name__
    while variables.setdefault(name, variable) is not variable:
        name += "'"
    return name
