"""What `kernel`, `autotune` and `extern` share, as decorators of Python functions."""

import inspect
import sys
from types import FunctionType
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.intrinsics import substitute
from oxide.codegen.jit.methods import Bound
from oxide.ir import Location

_RELOADERS = ("IPython.extensions.autoreload", "marimo._runtime.reload.autoreload")


class Decorated:
    """The base class of a decorated function, which reloaders and type checkers must respect.

    `%autoreload` gives an old instance its replacement's state, so earlier imports run new code.
    """

    __no_type_check__ = True

    def __init__(self) -> None:
        # beartype replaces a callable object with its `__call__`, which would have no `over`.
        if "beartype" in sys.modules:
            vars(self)["__call__"] = self
        # A reloader runs the module again before it applies its rules, so this is in time.
        for name in _RELOADERS:
            rules = getattr(sys.modules.get(name), "UPDATE_RULES", None)
            if rules is not None and (_replaces, _update) not in rules:
                rules.append((_replaces, _update))


class Method(Decorated):
    """A decorated function that binds as a method does, if its first parameter is `self` or `cls`.

    Any other that is stored in a class is launched as it is.
    """

    def __init__(self, function: FunctionType) -> None:
        super().__init__()
        self._receiver = receiver_of(function)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """Return the kernel, bound to `instance` or to its class if it is a method."""
        if self._receiver == "cls":
            return Bound(self, instance if isinstance(instance, type) else owner)
        return self if instance is None or self._receiver is None else Bound(self, instance)


def receiver_of(function: FunctionType) -> str | None:
    """The name of the first parameter, if that is `self` or `cls`."""
    code = getattr(inspect.unwrap(function), "__code__", function.__code__)
    return next((n for n in code.co_varnames[: code.co_argcount][:1] if n in ("self", "cls")), None)


def _replaces(old: Any, new: Any) -> bool:
    return isinstance(old, Decorated) and isinstance(new, Decorated)


def _update(old: Any, new: Any) -> None:
    old.__class__, old.__dict__ = type(new), vars(new)


def refuse_in_kernels(cls: type) -> None:
    """Make each way to call or launch a kernel of this class a `CompileError` inside another."""
    for name in ("__call__", "__getitem__", "over", "configure"):
        substitute(getattr(cls, name), _refuse)


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise CompileError(
        "a kernel cannot call or launch another kernel",
        "move the shared code to a plain function, with no decorator",
    )


def evaluated(function: FunctionType, name: str, annotation: Any, scope: dict[str, Any]) -> Any:
    """The annotation of `name`, which may have been a string."""
    function = inspect.unwrap(function)
    generics = {
        variable.__name__: variable for variable in getattr(function, "__type_params__", ())
    }
    try:
        while isinstance(annotation, str):
            annotation = eval(annotation, function.__globals__, scope | generics)
    except Exception as error:
        code = function.__code__
        raise CompileError(
            f"the annotation `{name}: {annotation}` cannot be evaluated: {error}",
            "a kernel's annotations are read when it runs, so import their names for real",
            Location(code.co_filename, code.co_firstlineno, 0, code.co_name),
        ) from None
    return annotation
