"""The registry of intrinsics: functions, methods and attributes that the compiler implements.

A *handler* runs at compile time. It takes the `Context`, then the call's arguments as values, and
emits IR. `handles` and `primitive` register one. `substitute` and `replaces` instead name a
function in the kernel language, which is inlined in the original's place.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FunctionType
from typing import Any, Concatenate, ParamSpec, TypeVar

import numpy as np

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.guards import is_scipys, ml_dtypes_name
from oxide.codegen.frontend.source.instrumentation import unobserved

P = ParamSpec("P")
Handler = Callable[..., Any]
H = TypeVar("H", bound=Handler)

ONLY_IN_KERNELS = "this works only inside a kernel: launch one with `k.over(n)(...)`"

HANDLERS: dict[int, tuple[Any, Handler, int]] = {}
"""By the function's `id`: the function, kept so that its `id` is not reused, its handler, and a
number that identifies it among those of its module, in every process."""
ML_HANDLERS: dict[str, Handler] = {}
"""For the classes of ml_dtypes, by name, since it may not have been imported."""
UFUNC_HANDLERS: dict[str, Handler] = {}
"""For all the ufuncs of a module that may not have been imported. Each takes the ufunc first."""
METHODS: dict[tuple[type, str], Callable[..., Any]] = {}
"""The methods of built-in classes, as functions of `self`."""
PROPERTIES: dict[tuple[type, str], Handler] = {}

INTERPRETER: ContextVar[Any] = ContextVar("oxide_interpreter", default=None)
"""In a thread that the debugger runs, its launch, which does the work of each primitive."""

_DEBUGGERS = ("pdb", "ipdb", "pudb", "debugpy", "_pytest")
_numbers: dict[object, Iterator[int]] = defaultdict(itertools.count)


def handler_of(function: Any) -> Handler | None:
    found = HANDLERS.get(id(function))
    if found is not None:
        return found[1]
    if type(function) is FunctionType and _enters_debugger(function):
        return HANDLERS[id(breakpoint)][1]
    if (inner := unobserved(function)) is not function:
        return lambda cx, /, *args, **kwargs: cx.call(inner, *args, **kwargs)
    if type(function) is np.ufunc and is_scipys(function):
        return functools.partial(UFUNC_HANDLERS["scipy.special"], function)
    return ML_HANDLERS.get(ml_dtypes_name(function)) if issubclass(type(function), type) else None


def _enters_debugger(function: FunctionType) -> bool:
    is_named_so = function.__name__ in ("set_trace", "breakpoint")
    return is_named_so and str(function.__module__).partition(".")[0] in _DEBUGGERS


def handles(*functions: Any) -> Callable[[H], H]:
    """In a kernel, calling any of `functions` runs the decorated handler."""

    def register(handler: H) -> H:
        for function in functions:
            # Counted by module, since some modules are imported on use, and so in any order.
            number = next(_numbers[getattr(function, "__module__", None)])
            HANDLERS[id(function)] = function, handler, number
        return handler

    return register


def substitute(function: Any, replacement: Callable[..., Any]) -> None:
    """In a kernel, calling `function` inlines `replacement`."""
    handles(function)(lambda cx, /, *args, **kwargs: cx.call(replacement, *args, **kwargs))


def replaces(function: Any) -> Callable[[H], H]:
    """In a kernel, calling `function` inlines the decorated one."""

    def register(replacement: H) -> H:
        substitute(function, replacement)
        return replacement

    return register


def primitive(handler: Callable[Concatenate[Context, P], Any]) -> Callable[P, Any]:
    """Turn a handler into a function that can be called only inside kernels."""

    @functools.wraps(handler)
    def on_host(*args: P.args, **kwargs: P.kwargs) -> Any:
        return interpreted(on_host)(*args, **kwargs)

    handles(on_host)(handler)
    return on_host


def interpreted(function: Any) -> Callable[..., Any]:
    """What Python runs, under the debugger, for a function that only a kernel can call."""
    if (launch := INTERPRETER.get()) is None:
        raise RuntimeError(ONLY_IN_KERNELS)
    return launch.meanings[function]  # type: ignore[no-any-return]


def method(classes: type | tuple[type, ...], name: str) -> Callable[[H], H]:
    """Make the decorated handler a method of built-in classes."""

    def register(handler: H) -> H:
        function = primitive(handler)
        for cls in classes if isinstance(classes, tuple) else (classes,):
            METHODS[cls, name] = function
        return handler

    return register


def attribute(classes: type | tuple[type, ...], name: str) -> Callable[[H], H]:
    """Make the decorated handler a read-only attribute of built-in classes."""

    def register(handler: H) -> H:
        for cls in classes if isinstance(classes, tuple) else (classes,):
            PROPERTIES[cls, name] = handler
        return handler

    return register
