"""How functions and classes stand to the modules that they say they are from."""

import functools
import sys
from types import CodeType
from typing import Any


def is_copy(namespace: dict[str, Any]) -> bool:
    """Whether these globals are no module's own, as with a function that was unpickled by value."""
    module = sys.modules.get(str(namespace.get("__name__")))
    return getattr(module, "__dict__", None) is not namespace


def is_named(value: Any) -> bool:
    """Whether a function or a class is what its module has under its name."""
    try:
        found = functools.reduce(
            getattr, value.__qualname__.split("."), sys.modules[value.__module__]
        )
    except (AttributeError, KeyError):
        return False
    return found is value


def global_names(code: CodeType) -> list[str]:
    """The globals that `code` and the functions inside it may read, among other names."""
    inner = [global_names(one) for one in code.co_consts if isinstance(one, CodeType)]
    return sorted(set(code.co_names).union(*inner))
