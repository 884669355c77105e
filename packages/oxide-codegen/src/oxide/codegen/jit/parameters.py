"""A kernel's parameters: reads their annotations, and turns each call into a signature."""

import ast
import functools
import inspect
import typing
from collections import ChainMap
from collections.abc import Mapping
from types import FunctionType, NoneType, UnionType
from typing import Annotated, Any, TypeVar

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.declarations import Declared, declared_by
from oxide.codegen.frontend.guards import Guards, cell_contents
from oxide.codegen.frontend.kinds import kind_of_class
from oxide.codegen.frontend.markers import ACCESS, CONSTANT
from oxide.codegen.frontend.signature import Argument
from oxide.codegen.frontend.source.finder import find_definition
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.jit.arguments import CONSTANT_TYPES, Spec, is_fixed_function
from oxide.codegen.jit.decorators import evaluated, receiver_of
from oxide.runtime.abi import Access, ArraySpec, as_dtype, from_torch
from oxide.runtime.abi.signature import Compound, Fixed, Node
from oxide.runtime.calls.attributes import first_parameter_uses
from oxide.runtime.calls.parts import Parts, take_apart
from oxide.runtime.calls.reader import VARIADIC, CallReader, Declaration

_KEYWORD = inspect.Parameter.KEYWORD_ONLY


class Parameters(CallReader):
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
        if receiver_of(function) == "self" and not hasattr(function, "__wrapped__"):
            self.narrow_first(first_parameter_uses(function))

    def arguments(self, nodes: tuple[Node, ...]) -> list[Argument]:
        return [
            Argument(parameter.name, parameter.kind, _as_declared(node, declared), access)
            for parameter, declared, access, node in zip(
                self.parameters, self.declarations, self._access, nodes, strict=True
            )
        ]

    def unwrap(self, value: Any) -> Any:
        return unobserved(value)

    def take_apart(self, value: Any) -> Parts | None:
        is_fixed = type(value) is FunctionType and is_fixed_function(value)
        return None if is_fixed else take_apart(value)

    def stand_in(self, value: Any) -> ArraySpec | None:
        return value.array if isinstance(value, Spec) else None

    def convert(self, cls: type, value: Any, leaves: list[Any]) -> Node:
        if kind_of_class(value):
            leaves.append(Spec(None))
            return cls
        return super().convert(cls, value, leaves)


class WrapperParameters(Parameters):
    """The parameters of a function whose wrapper inspects its `*args` or `**kwargs`.

    A signature has one more node: the count of positional arguments, and the keywords.
    """

    keeps_call = True

    def describe(
        self, args: Any, kwargs: dict[str, Any], shortest: Mapping[type, int] | None = None
    ) -> tuple[tuple[Any, ...], list[Any]]:
        nodes, leaves = super().describe(args, kwargs, shortest)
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


def _as_declared(node: Node, declared: Declaration) -> Node:
    """Mark the 0-d arrays that were passed for a parameter that is declared as a number."""
    if declared.form != "number":
        return node
    if isinstance(node, Compound):  # `*args` or `**kwargs`.
        return node._replace(parts=tuple(_as_declared(part, declared) for part in node.parts))
    return Compound("number", declared.type, (), (node,)) if isinstance(node, ArraySpec) else node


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
    if kind_of_class(origin):
        return Declaration("number", origin)
    return Declaration()


def _name(variable: TypeVar, variables: dict[str, TypeVar]) -> str:
    """A unique name for a type variable, since two modules may each have one called `T`."""
    name = variable.__name__
    while variables.setdefault(name, variable) is not variable:
        name += "'"
    return name


class CurrentParameters:
    """A function's parameters, which are read again if its code or its defaults are replaced."""

    def __init__(self, function: FunctionType, scope: dict[str, Any]) -> None:
        self._function, self._scope = function, scope
        self._state = self._read()

    def get(self) -> Parameters:
        guards, parameters = self._state
        return parameters if guards.hold() else self.guarded()[1]

    def guarded(self) -> tuple[Guards, Parameters]:
        """The parameters, after guards that hold for as long as they are current."""
        if not self._state[0].hold():
            self._state = self._read()
        return self._state

    def _read(self) -> tuple[Guards, Parameters]:
        guards, function = Guards(), self._function
        declaring = inspect.unwrap(function, stop=_has_own_parameters)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            guards.attribute(declaring, name)
        for name in getattr(declaring, "__kwdefaults__", None) or ():
            guards.item(declaring.__kwdefaults__, name)
        looking = inspect.unwrap(function, stop=lambda f: f is declaring or _inspects_call(f))
        reader = Parameters if looking is declaring else WrapperParameters
        if hasattr(declaring, "__wrapped__"):
            function = _with_signature(function, inspect.signature(declaring, follow_wrapped=False))
        return guards, reader(function, self._scope)


def _has_own_parameters(wrapper: Any) -> bool:
    """Whether a wrapper's parameters or defaults differ from the wrapped function's."""
    if type(wrapper) is not FunctionType or unobserved(wrapper) is not wrapper:
        return False
    own = inspect.signature(wrapper, follow_wrapped=False).parameters.values()
    wrapped = inspect.signature(wrapper).parameters
    if len(own) != len(wrapped) and not any(one.kind in VARIADIC for one in own):
        return True
    optional = (one for one in own if one.default is not one.empty)
    return any(
        one.name not in wrapped or wrapped[one.name].default is not one.default for one in optional
    )


def _inspects_call(wrapper: Any) -> bool:
    """Whether a wrapper does more with `*args` or `**kwargs` than forward both."""
    if type(wrapper) is not FunctionType or unobserved(wrapper) is not wrapper:
        return False
    try:
        definition = find_definition(wrapper.__code__, wrapper.__globals__)
    except CompileError:  # Compiling the kernel reports this, with its location.
        return False
    spec = definition.arguments
    rest = [one.arg for one in (spec.vararg, spec.kwarg) if one]
    captured = map(cell_contents, wrapper.__closure__ or ())
    cells = zip(wrapper.__code__.co_freevars, captured, strict=True)
    wrapped = [name for name, value in cells if value is vars(wrapper)["__wrapped__"]]
    ending = [mark + one.arg for mark, one in (("*", spec.vararg), ("**", spec.kwarg)) if one]

    def passes_on(call: ast.Call) -> bool:
        given = [ast.unparse(one) for one in (*call.args, *call.keywords)]
        return ast.unparse(call.func) in wrapped and given[len(definition.positional) :] == ending

    nodes = [node for statement in definition.body for node in ast.walk(statement)]
    calls = sum(isinstance(node, ast.Call) and passes_on(node) for node in nodes)
    return sum(isinstance(node, ast.Name) and node.id in rest for node in nodes) > calls * len(rest)


def _with_signature(function: FunctionType, signature: inspect.Signature) -> Any:
    @functools.wraps(function)
    def stand_in() -> None: ...

    vars(stand_in)["__signature__"] = signature
    return stand_in
