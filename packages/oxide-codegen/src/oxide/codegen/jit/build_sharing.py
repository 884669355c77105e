"""Lets unpickled copies of a function share what was compiled.

A Dask worker unpickles new functions, with new globals, for every task. Each copy must follow its
own globals, so their kernels cannot be merged. Instead, a copy reuses the build of an earlier one
whose code and globals were equal by value, and gets staleness guards of its own.
"""

import copy
import functools
import hashlib
from collections.abc import Callable, Hashable
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from oxide.codegen.frontend.guards import Guards, equivalent
from oxide.codegen.frontend.source.texts import global_names, is_copy, is_named
from oxide.codegen.frontend.structure import as_record, constant_key
from oxide.codegen.jit.examples import Example
from oxide.codegen.jit.externs import Extern
from oxide.codegen.jit.pickling import Picklable
from oxide.codegen.jit.specialization import Specialization
from oxide.runtime import BoundedCache
from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.signature import ByIdentity, Compound, Fixed
from oxide.runtime.host import try_view

_KEPT = 64
_LARGEST_ARRAY = 2**24
_METHODS = (FunctionType, property, staticmethod, classmethod)
_HELD: dict[type, tuple[str, ...]] = {
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    MethodType: ("__func__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
}

_builds = BoundedCache[Hashable, list[tuple[Specialization, "_ValueKeys"]]](_KEPT)


def build_or_borrow(
    subject: tuple[Any, ...], example: Example, build: Callable[[], Specialization]
) -> Specialization:
    """Call `build`, or reuse its result for an equal `subject`. Needs the compiler's lock."""
    keys = _ValueKeys()
    try:
        key = keys.of(subject)
    except RecursionError:
        return build()
    if not keys.has_copies:
        return build()
    known = _builds.put(key, _builds.get(key, []))
    for earlier, its_keys in known:
        if earlier._covers(example) and (shared := _borrow(earlier, its_keys, keys)):
            return shared
    known[:] = [(build(), keys), *known[:3]]
    return known[0][0]


def is_borrowed(build: Specialization) -> bool:
    return isinstance(build._guards, _ValueKeys)


def forget_old_copies(specializations: dict[tuple[Any, str], Any]) -> None:
    """Evict the oldest signatures that hold copies of functions, since each copy adds one."""
    if len(specializations) > _KEPT:
        for key in [key for key in specializations if any(map(_passes_copy, key[0]))][:-_KEPT]:
            del specializations[key]


def _passes_copy(node: Any) -> bool:
    if isinstance(node, Fixed):
        return isinstance(node.value, FunctionType) and is_copy(node.value.__globals__)
    return isinstance(node, Compound) and (
        (node.form == "function" and is_copy(node.facts[1].object))
        or any(map(_passes_copy, node.parts))
    )


def _borrow(earlier: Specialization, old: "_ValueKeys", new: "_ValueKeys") -> Specialization | None:
    pairs = zip(old.objects, new.objects, strict=True)
    counterparts = {id(theirs): ours for theirs, ours in pairs}
    # The build also read names that no key includes, such as those of imported modules.
    for reading, value in earlier._guards.readings():
        now = reading()
        # Unpickling a class that is there already gives it new copies of its methods.
        is_renewed = counterparts.get(id(_unbound(value)), new) is _unbound(now)
        if not is_renewed and not equivalent(value, now):
            return None
    for reading, _ in earlier._guards.readings():
        new.read(reading, None, reading)
    shared = copy.copy(earlier)
    shared._rebuilds = []
    shared._follow_names(new, [counterparts.get(id(x), x) for x in earlier._selection.named_arrays])
    return shared


def _unbound(value: Any) -> Any:
    return value.__func__ if isinstance(value, MethodType) else value


class _ValueKeys(Guards):
    """Makes keys that compare functions by value, and guards everything that it read to do so."""

    def __init__(self) -> None:
        super().__init__()
        self.has_copies = False
        self.objects: list[Any] = []
        """The objects that were keyed by value, in order, to pair with those of another copy."""
        self._positions: dict[int, int] = {}

    def of(self, value: Any) -> Hashable:
        cls: Any = type(value)
        if cls is Fixed:
            return Fixed, self.of(value.value)
        if cls is Compound and value.form == "function":
            code, namespace, captured = value.facts
            parts = self.of((captured, value.names, value.parts))
            return Compound, self._code(code.object, namespace.object), parts
        if cls is tuple:
            return cls, *map(self.of, value)
        if cls is ArraySpec or isinstance(value, PurePath):
            return cls, value
        if (record := as_record(value)) is not None:
            return self.of(cls), self.of(tuple(record.fields.items()))
        if id(value) in self._positions:
            return self._positions[id(value)]
        if (inside := self._inside(value)) is None:
            return constant_key(value)
        self._positions[id(value)] = len(self.objects)
        self.objects.append(value)
        return cls, inside()

    def _inside(self, value: Any) -> Callable[[], Hashable] | None:
        """A function that keys a value by its contents, or `None` to key it by identity."""
        cls = type(value)
        if cls is FunctionType and is_copy(value.__globals__):
            return lambda: self._function(value)
        if cls in (list, dict, set):
            return lambda: self.of(self.contents(value))
        if cls is np.ndarray and value.nbytes <= _LARGEST_ARRAY and value.dtype.kind in "biufcV":
            return lambda: self._array(value)
        if isinstance(value, type) and (value.__module__ == "__main__" or not is_named(value)):
            return lambda: self._class(value)
        if cls is Extern or (
            cls.__module__.startswith("oxide.lang.") and hasattr(value, "__dict__")
        ):
            return lambda: self.of(
                tuple(item for item in vars(value).items() if item[0] != "__annotations__")
            )
        if isinstance(value, Picklable):  # A class's methods may launch kernels.
            return lambda: self.of((value._recipe.function, value._recipe.options))
        if names := _HELD.get(cls):
            return lambda: self.of(tuple(getattr(value, name) for name in names))
        return None

    def _code(self, code: Any, namespace: dict[str, Any]) -> Hashable:
        if not is_copy(namespace):
            return ByIdentity(code), ByIdentity(namespace)
        self.has_copies = True
        names = ("__name__", "__file__", "__package__", *global_names(code))
        return code, code.co_filename, *(self.of(self.item(namespace, name)) for name in names)

    def _function(self, function: FunctionType) -> Hashable:
        code = self._code(self.attribute(function, "__code__"), function.__globals__)
        names = ("__qualname__", "__defaults__", "__kwdefaults__", "__dict__")
        facts = [self.attribute(function, name) for name in names]
        return code, self.of((*facts, *map(self.cell, function.__closure__ or ())))

    def _class(self, cls: type) -> Hashable:
        members = vars(cls)
        methods = sorted(name for name in members if isinstance(members[name], _METHODS))
        found = tuple((name, self.item(members, name)) for name in methods)
        return ByIdentity(cls), self.of(found), self.of(cls.__bases__)

    def _array(self, array: np.ndarray[Any, Any]) -> Hashable:
        try:
            spec = self.read(array, ArraySpec, lambda: getattr(try_view(array), "spec", None))
        except TypeError:  # No kernel can read it.
            return ByIdentity(array)
        # The contents count too, since code that ran on the host may have read them.
        return spec, array.dtype, array.shape, hashlib.sha256(array.tobytes()).digest()
