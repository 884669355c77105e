"""Has reloaders and type checkers treat a kernel as the function that it stands for."""

import sys
from typing import Any

_RELOADERS = ("IPython.extensions.autoreload", "marimo._runtime.reload.autoreload")


class Decorated:
    """What one of our decorators has made of a function.

    `%autoreload` gives it the state of its successor, so that a name imported earlier runs the
    new code.
    """

    __no_type_check__ = True

    def __init__(self) -> None:
        # beartype replaces a callable object with its `__call__`, which would have no `over`.
        if "beartype" in sys.modules:
            vars(self)["__call__"] = self
        # A reloader runs the module again before it applies its rules, so this is in time.
        for name in _RELOADERS:
            rules = getattr(sys.modules.get(name), "UPDATE_RULES", None)
            if rules is not None and (_succeeds, _update) not in rules:
                rules.append((_succeeds, _update))


def _succeeds(old: Any, new: Any) -> bool:
    return isinstance(old, Decorated) and isinstance(new, Decorated)


def _update(old: Any, new: Any) -> None:
    old.__class__, old.__dict__ = type(new), vars(new)
