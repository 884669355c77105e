"""A kernel pickles as a function would: by name if possible, else by value with its source."""

import contextlib
import copyreg
import gc
import importlib
import inspect
import re
import sys
import weakref
from collections.abc import Callable, Iterator
from types import FunctionType, ModuleType
from typing import Any, NamedTuple, Self, SupportsIndex

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Options
from oxide.codegen.frontend.guards import cell_contents
from oxide.codegen.frontend.source import texts
from oxide.codegen.frontend.source.finder import find_text
from oxide.codegen.frontend.source.texts import global_names, is_named
from oxide.runtime import process_locks
from oxide.runtime.abi.signature import numba_source

_MOST_OBJECTS = 100_000


class Picklable:
    """The part of `Kernel` that pickles and copies it. Nothing that was compiled is sent."""

    def __init__(self, function: FunctionType, options: Options, scope: dict[str, Any]) -> None:
        self._recipe = _Recipe(
            function, options, _annotation_scope(function, scope), weakref.ref(self)
        )

        # `__reduce__` is not told who is pickling. So it returns this proxy, which the pickler
        # sends by name or by value, just as it would send the undecorated function.
        def handle() -> None: ...

        handle.__module__ = function.__module__
        handle.__qualname__ = f"{function.__qualname__}._handle"
        vars(handle)["recipe"] = self._recipe
        self._handle = handle

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        if not is_named(self._handle):
            # In two steps, since the function may lead back to the kernel.
            return copyreg.__newobj__, (type(self),), self._recipe  # type: ignore[attr-defined]
        if int(protocol) < 4:  # These protocols cannot pickle a dotted name without its parent.
            return self._recipe.function.__qualname__
        # A function that is passed to the kernel may be travelling beside it, by value.
        spare = (
            texts.send(()) if "cloudpickle" in sys.modules and goes_by_name(self._handle) else ()
        )
        return _from_handle, (type(self), self._handle, spare)

    def __setstate__(self, recipe: "_Recipe") -> None:
        type(self).__init__(self, recipe.function, recipe.options, recipe.scope)

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def __dask_tokenize__(self) -> Any:
        """Unlike the pickle, this stays the same as a notebook gains cells."""
        if goes_by_name(self._handle):
            return self._handle.__module__, self._handle.__qualname__
        return importlib.import_module("dask.base").normalize_token(self._recipe.parts())


class _Recipe(NamedTuple):
    function: Any
    options: Options
    scope: dict[str, Any]
    kernel: Callable[[], Any] | None
    """A weak reference, in the process that made the kernel."""

    def parts(self) -> tuple[Any, ...]:
        scope = {
            name: _Import(value.__name__) if isinstance(value, ModuleType) else value
            for name, value in self.scope.items()
        }
        return self.function, self.options, scope

    def __reduce__(self) -> Any:
        return _received_recipe, (texts.send(_texts_reached(self.function)), *self.parts())


class _Import(NamedTuple):
    """Unpickles as a module, which `pickle` would refuse."""

    name: str

    def __reduce__(self) -> Any:
        return importlib.import_module, (self.name,)


def _received_recipe(
    sent: tuple[texts.Text, ...], function: FunctionType, options: Options, scope: dict[str, Any]
) -> _Recipe:
    texts.receive(sent)
    return _Recipe(function, options, scope, None)


def _from_handle(cls: type[Picklable], handle: FunctionType, sent: tuple[texts.Text, ...]) -> Any:
    texts.receive(sent)
    recipe = vars(handle).get("recipe")
    if recipe is not None and recipe.kernel is not None:
        return recipe.kernel()
    # If the function leads back to the kernel, this is called first while the handle is empty.
    kernel = vars(handle).setdefault("kernel", cls.__new__(cls))
    if recipe is not None:
        kernel.__setstate__(recipe)
    return kernel


def _annotation_scope(function: FunctionType, scope: dict[str, Any]) -> dict[str, Any]:
    """The objects that string annotations refer to, which a pickled function does not include."""
    function, found = inspect.unwrap(function), {}
    annotations = getattr(function, "__annotations__", {})
    generics = {one.__name__: one for one in getattr(function, "__type_params__", ())}
    pending = [value for name, value in annotations.items() if name != "return"]
    while pending:
        if isinstance(annotation := pending.pop(), str):
            for name in re.findall(r"(?<![\w.])\w+", annotation):
                holders = [one for one in (generics, scope, function.__globals__) if name in one]
                if holders and name not in found:
                    found[name] = holders[0][name]
                    pending.append(found[name])
    return found


def goes_by_name(value: Any) -> bool:
    """Whether even cloudpickle leaves it to the other process to import a function or a class."""
    cloudpickle = sys.modules.get("cloudpickle")
    by_value = ["__main__", *(cloudpickle.list_registry_pickle_by_value() if cloudpickle else ())]
    return is_named(value) and not any(f"{value.__module__}.".startswith(f"{m}.") for m in by_value)


def _texts_reached(function: FunctionType) -> set[texts.Text]:
    found = set()
    for reached in _functions_reached(function):
        # One with no source matters only if the kernel calls it, and is reported then.
        with process_locks.compiler, contextlib.suppress(CompileError):
            found.add(find_text(reached.__code__, reached.__globals__))
    return found


def _functions_reached(function: FunctionType) -> Iterator[FunctionType]:
    """The functions that are pickled by value along with `function`."""
    pending: list[Any] = [function]
    seen: dict[int, Any] = {}
    for value in pending:
        if id(value) in seen or isinstance(value, ModuleType | Picklable):
            continue
        seen[id(value)] = value
        if isinstance(value, FunctionType | type) and goes_by_name(value):
            continue
        if isinstance(value, FunctionType):
            yield value
            pending += map(value.__globals__.get, global_names(value.__code__))
            pending += map(cell_contents, value.__closure__ or ())
            pending += [value.__defaults__, value.__kwdefaults__, vars(value)]
        elif isinstance(value, type):
            pending += [*vars(value).values(), *value.__bases__]
        elif (source := numba_source(value)) is not None:
            pending.append(source)
        elif len(pending) < _MOST_OBJECTS:
            pending += filter(gc.is_tracked, gc.get_referents(value))
