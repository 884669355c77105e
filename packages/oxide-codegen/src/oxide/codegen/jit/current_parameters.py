"""Keeps a kernel's parameters true to its function, which may be wrapped or changed in place."""

import ast
import functools
import inspect
from types import FunctionType
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.guards import Guards, cell_contents
from oxide.codegen.frontend.source.finder import find_definition
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.jit.parameters import Parameters, WrapperParameters
from oxide.runtime.calls.reader import VARIADIC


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
        looking = inspect.unwrap(function, stop=lambda f: f is declaring or _looks_at_call(f))
        reader = Parameters if looking is declaring else WrapperParameters
        if hasattr(declaring, "__wrapped__"):
            function = _with_signature(function, inspect.signature(declaring, follow_wrapped=False))
        return guards, reader(function, self._scope)


def _has_own_parameters(wrapper: Any) -> bool:
    """Whether a call that suits the wrapped function would mean something else to its wrapper."""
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


def _looks_at_call(wrapper: Any) -> bool:
    """Whether it does more with `*args` or `**kwargs` than give both to the function it wraps."""
    if type(wrapper) is not FunctionType or unobserved(wrapper) is not wrapper:
        return False
    try:
        definition = find_definition(wrapper.__code__, wrapper.__globals__)
    except CompileError:  # Compiling it says why, and where.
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
