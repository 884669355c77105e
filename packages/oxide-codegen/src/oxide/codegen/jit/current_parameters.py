"""Keeps a kernel's parameters true to its function, which may be wrapped or changed in place."""

import functools
import inspect
from types import FunctionType
from typing import Any

from oxide.codegen.frontend.guards import Guards
from oxide.codegen.frontend.source.instrumentation import unobserved
from oxide.codegen.jit.parameters import Parameters
from oxide.runtime.calls.reading import VARIADIC


class CurrentParameters:
    """A function's parameters, which are read again if its code or its defaults are replaced."""

    def __init__(self, function: FunctionType, scope: dict[str, Any]) -> None:
        self._function, self._scope = function, scope
        self._state = self._read()

    def get(self) -> Parameters:
        guards, parameters = self._state
        if not guards.hold():
            _, parameters = self._state = self._read()
        return parameters

    def _read(self) -> tuple[Guards, Parameters]:
        guards, function = Guards(), self._function
        declaring = inspect.unwrap(function, stop=_has_own_parameters)
        for name in ("__code__", "__defaults__", "__kwdefaults__"):
            guards.attribute(declaring, name)
        for name in getattr(declaring, "__kwdefaults__", None) or ():
            guards.item(declaring.__kwdefaults__, name)
        if hasattr(declaring, "__wrapped__"):
            function = _with_signature(function, inspect.signature(declaring, follow_wrapped=False))
        return guards, Parameters(function, self._scope)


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


def _with_signature(function: FunctionType, signature: inspect.Signature) -> Any:
    @functools.wraps(function)
    def stand_in() -> None: ...

    vars(stand_in)["__signature__"] = signature
    return stand_in
