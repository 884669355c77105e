"""The user's Python state that a traced function can reach, and how to put it back afterwards.

Tracing really runs the function, and so a cache's `self.position += 1`. Only what the function's
code assigns by name is put back, and containers that have come to hold a traced value. So other
threads' changes to the same objects are kept.
"""

import contextlib
import dis
import functools
import operator
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinMethodType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from oxide.codegen.aot.exploring import Symbol
from oxide.codegen.aot.traced_arrays import TracedArray
from oxide.codegen.frontend.guards import BASE_CLASS_MODULES, MISSING, cell_contents, is_trusted
from oxide.runtime.calls.parts import slots_of

CONTAINERS = (dict, list, deque, set)
ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, range})

_MOST_OBJECTS = 100_000
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "STORE_DEREF", "DELETE_ATTR")
_COMPUTED_STORES = frozenset({"setattr", "vars", "__dict__", "globals"})
_CONSTRUCTORS = ("__new__", "__init__", "__post_init__", "__setstate__")

Contents = dict[Any, Any]


class Holder(NamedTuple):
    """Some variables or attributes of one owner, or a container's items, as a dict."""

    label: Callable[[Any], str]
    """What an error calls the entry that has a key."""
    read: Callable[[], Contents]
    write: Callable[[Contents], None]
    container: Any = None

    def restore(self, contents: Contents) -> None:
        if not is_unchanged(self.read(), contents):
            self.write(contents)


def is_unchanged(now: Contents, before: Contents) -> bool:
    """By identity, since a key or a value may be a symbol. A list's positions are new objects."""
    return (
        len(now) == len(before)
        and all(map(operator.is_, now.values(), before.values()))
        and all(a is b or (type(a) is type(b) is int and a == b) for a, b in zip(now, before))  # noqa: B905
    )


class Reachable:
    """What some functions and objects can reach. With `by_name`, only through names in their code.

    Attributes:
        read, stored: The globals and attributes that the code names; and those, or variables, that
            it assigns.
        objects: By `id`, each with what an error calls it.
    """

    def __init__(self, roots: Iterable[Any], by_name: bool) -> None:
        self.read, self.stored, self._by_name = {"__call__", "forward"}, set[str](), by_name
        self.objects: dict[int, tuple[str, Any]] = {}
        self._waiting = deque(("an argument", root) for root in roots)
        self._unnamed = defaultdict[str, list[tuple[str, Any]]](list)
        """What each name would lead to, if more code turns out to use it."""
        self._classes: set[int] = set()
        while self._waiting and len(self.objects) < _MOST_OBJECTS:
            label, value = each = self._waiting.popleft()
            if type(value) not in ATOMS and id(value) not in self.objects:
                self.objects[id(value)] = each
                self._waiting += [*self._parts(label, value)]

    def _parts(self, label: str, value: Any) -> Iterable[tuple[str, Any]]:
        cls = type(value)
        if cls is FunctionType:
            return self._function_parts(value) if is_users(value) else ()
        if issubclass(cls, dict):
            items = [(_item_label(label, key), x) for key, x in [*dict.items(value)]]
            return [
                *items,
                *((label, key) for key in [*dict.keys(value)]),
                *self._attributes(value),
            ]
        parts: Iterable[Any] = ()
        if cls is MethodType:
            parts = value.__func__, value.__self__
        elif cls is BuiltinMethodType:
            parts = [value.__self__]
        elif cls is functools.partial:
            parts = value.func, value.args, value.keywords
        elif cls in (staticmethod, classmethod):
            parts = [value.__func__]
        elif cls is property:
            parts = value.fget, value.fset
        elif issubclass(cls, (*CONTAINERS, tuple, frozenset)):
            parts = [*value]
        return [*((label, part) for part in parts), *self._attributes(value)]

    def _function_parts(self, function: FunctionType) -> Iterator[tuple[str, Any]]:
        read, stored, imported = _names(function.__code__)
        self.read |= read
        self.stored |= stored
        for name in sorted(read):
            yield from self._unnamed.pop(name, ())
        yield from ((name, function.__globals__.get(name)) for name in sorted(read))
        yield from ((name, sys.modules.get(name)) for name in sorted(imported))
        yield from ((name, cell_contents(cell)) for name, cell in cells_of(function))
        for defaults in function.__defaults__, function.__kwdefaults__:
            yield f"a default of {function.__name__}", defaults
        yield from self._attributes(function)

    def _attributes(self, owner: Any) -> Iterator[tuple[str, Any]]:
        if not is_users(owner):
            return
        is_class, is_instance = issubclass(type(owner), type), not _is_named(owner)
        # A base such as PyTorch's module keeps its children under a name of its own.
        takes_all = is_instance and (
            not self._by_name or any(map(_is_library_base, type(owner).__mro__))
        )
        computed = ("getattr", *_COMPUTED_STORES) if is_instance else ()
        for name, value in fields_of(owner).items():
            yield from self._attribute(owner, name, value, () if takes_all else (name, *computed))
        for cls in _classes_of(owner):
            if is_class or id(cls) not in self._classes:
                self._classes.add(id(cls))
                for name, member in [*vars(cls).items()]:
                    is_special = type(member) is FunctionType and name.startswith("__")
                    is_implied = is_special and (is_class or name not in _CONSTRUCTORS)
                    yield from self._attribute(cls, name, member, () if is_implied else (name,))

    def _attribute(
        self, owner: Any, name: str, value: Any, needs: tuple[str, ...]
    ) -> Iterator[tuple[str, Any]]:
        """An attribute, now or once the code uses one of the names that it `needs`, if any."""
        part = _attribute_label(owner, name), value
        if not needs or not self.read.isdisjoint(needs):
            yield part
        else:
            for each in needs:
                self._unnamed[each].append(part)

    def scopes(self) -> list[Contents]:
        """The globals of the user's functions."""
        functions = (x for _, x in self.objects.values() if type(x) is FunctionType and is_users(x))
        return [*{id(each.__globals__): each.__globals__ for each in functions}.values()]

    def packages(self) -> set[str]:
        """Those that the code names, or that something it reaches is from."""
        modules = (
            x.__name__ if type(x) is ModuleType else _classes_of(x)[0].__module__
            for _, x in self.objects.values()
        )
        return self.read | {str(module).partition(".")[0] for module in modules}

    def holders(self, is_wanted: Callable[[Any], bool] = lambda value: False) -> list[Holder]:
        """Containers, and the names that the code assigns or that hold a value that `is_wanted`."""
        stores_any = not self.read.isdisjoint(_COMPUTED_STORES)

        def names(fields: Contents) -> set[str]:
            return self.stored | {name for name, value in fields.items() if is_wanted(value)}

        holders: dict[int, Holder] = {}
        for label, value in self.objects.values():
            if issubclass(type(value), CONTAINERS):
                holders.setdefault(id(value), _items(label, value))
            if not is_users(value):
                continue
            if type(value) is FunctionType:
                for name, cell in cells_of(value):
                    if name in self.stored or is_wanted(cell_contents(cell)):
                        holders[id(cell)] = _variable(name, cell)
            if type(value) in (FunctionType, ModuleType):
                scope = vars(value) if type(value) is ModuleType else value.__globals__
                if id(scope) not in holders:
                    holders[id(scope)] = _globals(scope, names(scope))
            for owner in () if type(value) is ModuleType else (value, *_classes_of(value)):
                # A user's subclass of a container has both items and attributes.
                if ~id(owner) not in holders and is_users(owner):
                    has_all = stores_any and not _is_named(owner)
                    holders[~id(owner)] = _fields(
                        owner, None if has_all else names(fields_of(owner))
                    )
        return [*holders.values()]


class SavedState:
    """The state that some functions and objects can reach, as it is now."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self._saved = [(each, each.read()) for each in Reachable(roots, by_name=False).holders()]

    def restore(self) -> None:
        for holder, saved in self._saved:
            if holder.container is None or _holds_traced([*(now := holder.read()), *now.values()]):
                holder.restore(saved)


def is_library(module: Any) -> bool:
    package = str(module).partition(".")[0]
    return is_trusted(module) or package in sys.stdlib_module_names or package == "torch"


def _is_library_base(cls: type) -> bool:
    plain = "builtins", "types", *BASE_CLASS_MODULES
    return is_library(cls.__module__) and cls.__module__ not in plain


def is_users(value: Any) -> bool:
    """Whether the attributes of `value` are the user's state."""
    cls = type(value)
    if cls is ModuleType:
        return not is_library(value.__name__)
    if cls.__name__ == "SimpleNamespace" or cls.__module__.startswith("torch.nn.modules"):
        return True
    return not is_library((value if issubclass(cls, type | FunctionType) else cls).__module__)


def _classes_of(value: Any) -> tuple[type, ...]:
    return (value if issubclass(type(value), type) else type(value)).__mro__


def cells_of(function: FunctionType) -> Iterator[tuple[str, CellType]]:
    return zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)


@functools.lru_cache(4096)
def _names(code: CodeType) -> tuple[set[str], set[str], set[str]]:
    """The names that the code uses, those that it assigns, and the modules that it imports."""
    instructions = [*dis.get_instructions(code)]
    read = set(code.co_names)
    stored = {each.argval for each in instructions if each.opname in _STORES}
    imported = {each.argval for each in instructions if each.opname == "IMPORT_NAME"}
    texts = {each for each in code.co_consts if isinstance(each, str)}
    if not read.isdisjoint(_COMPUTED_STORES):
        stored |= texts
    if any(text.startswith("torch.") for text in texts):  # `str(x.dtype) == "torch.float16"`
        read.add("torch")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            for names, more in zip((read, stored, imported), _names(inner), strict=True):
                names |= more
    return read, stored, imported


def fields_of(value: Any) -> Contents:
    """None of the object's own code runs."""
    fields: Contents = {}
    for name in ("__dict__", *(() if _is_named(value) else slots_of(type(value)))):
        with contextlib.suppress(AttributeError):
            found = object.__getattribute__(value, name)
            fields.update(found if name == "__dict__" else {name: found})
    return fields


def _is_named(owner: Any) -> bool:
    return issubclass(type(owner), (type, FunctionType, ModuleType))


def _attribute_label(owner: Any, name: str) -> str:
    return f"{(owner if _is_named(owner) else type(owner)).__name__}.{name}"


def _item_label(label: str, key: Any) -> str:
    return f"{label}[{key!r}]" if type(key) in (str, int) else label


def _named(
    label: Callable[[str], str],
    fields: Callable[[], Contents],
    names: set[str] | None,
    assign: Callable[[str, Any], object],
    delete: Callable[[str], object],
) -> Holder:
    """With no `names`, it has all the fields."""

    def read() -> Contents:
        found = fields()
        return {n: found[n] for n in sorted(found if names is None else found.keys() & names)}

    def write(contents: Contents) -> None:
        now = read()
        for name in now.keys() - contents.keys():
            delete(name)
        for name, value in contents.items():
            if now.get(name, MISSING) is not value:
                with contextlib.suppress(AttributeError):  # A base in C may have read-only fields.
                    assign(name, value)

    return Holder(label, read, write)


def _globals(scope: Contents, names: set[str]) -> Holder:
    return _named(str, scope.copy, names, scope.__setitem__, scope.pop)


def _fields(owner: Any, names: set[str] | None) -> Holder:
    base: Any = type if issubclass(type(owner), type) else object
    return _named(
        functools.partial(_attribute_label, owner),
        functools.partial(fields_of, owner),
        names,
        functools.partial(base.__setattr__, owner),
        functools.partial(base.__delattr__, owner),
    )


def _variable(name: str, cell: CellType) -> Holder:
    return _named(
        str,
        lambda: {} if (value := cell_contents(cell)) is MISSING else {name: value},
        None,
        lambda _, value: setattr(cell, "cell_contents", value),
        lambda _: delattr(cell, "cell_contents"),
    )


def _items(label: str, container: Any) -> Holder:
    def read() -> Contents:
        if isinstance(container, dict):
            return dict(container)
        return (
            dict.fromkeys(container) if isinstance(container, set) else dict(enumerate(container))
        )

    def write(contents: Contents) -> None:
        container.clear()
        if isinstance(container, dict):  # A `Counter`'s own `update` would add.
            base: Any = OrderedDict if isinstance(container, OrderedDict) else dict
            base.update(container, contents)
        elif isinstance(container, set):
            container.update(contents)
        else:
            container.extend(contents.values())

    return Holder(functools.partial(_item_label, label), read, write, container)


def _holds_traced(items: Iterable[Any]) -> bool:
    return any(
        type(item) in (Symbol, TracedArray)
        or (issubclass(type(item), tuple) and _holds_traced(item))
        for item in items
    )
