"""Exception classes in the manifest. Finding one imports nothing, and runs none of its code."""

import builtins
import inspect
import sys
from functools import cache
from typing import Any

from oxide.runtime.bundles.fields import Field

_BUILTINS = {
    name: cls
    for name, cls in vars(builtins).items()
    if isinstance(cls, type) and issubclass(cls, BaseException)
}


def write_exception(cls: type[BaseException]) -> dict[str, Any]:
    known = [base for base in cls.__mro__ if _BUILTINS.get(base.__name__) is base]
    nearest = [base for base in known if sum(issubclass(other, base) for other in known) == 1]
    bases = [base.__name__ for base in nearest]
    return {"module": cls.__module__, "name": cls.__qualname__, "bases": bases}


def read_exception(field: Field) -> tuple[type[BaseException], bool]:
    """The class, and whether it is the real one rather than a stand-in."""
    module, name = field["module"].text(), field["name"].text()
    bases: Any = tuple(_BUILTINS[base.choice(_BUILTINS)] for base in field["bases"].items(1, 8))
    found: Any = sys.modules.get(module)
    for part in name.split(".", 16):
        # Unlike `getattr`, this does not wake a lazy module.
        found = inspect.getattr_static(found, part, None)
    if issubclass(type(found), type) and all(issubclass(found, base) for base in bases):
        return found, True
    try:
        return _stand_in(module, name, bases), False
    except (TypeError, ValueError) as error:
        raise field.error(f"is not an exception class: {error}") from None


@cache
def _stand_in(module: str, name: str, bases: Any) -> type[BaseException]:
    members = {
        "__module__": module,
        "__qualname__": name,
        # Pickling would otherwise import the module, to find the class by its name.
        "__reduce__": lambda self: (_unpickled, (module, name, bases, self.args)),
    }
    return type(name.rpartition(".")[2], bases, members)


def _unpickled(module: str, name: str, bases: Any, args: tuple[Any, ...]) -> BaseException:
    cls = _stand_in(module, name, bases)
    error = cls.__new__(cls)
    error.args = args
    return error
