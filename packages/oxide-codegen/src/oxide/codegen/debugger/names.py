"""Gives a kernel its arguments, and for one launch swaps what it reaches by name for stand-ins.

Python code cannot be given another meaning, but its names can be given other values. The staleness
guards list each place that the kernel reads, and so each that may hold an array or a module.
"""

import contextlib
import dis
import functools
import sys
from collections.abc import Callable, Iterator, MutableMapping, Sequence
from inspect import Parameter
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from oxide.codegen.debugger import library
from oxide.codegen.debugger.arrays import new_object
from oxide.codegen.frontend import guards
from oxide.codegen.frontend.guards import MISSING, Reading
from oxide.codegen.frontend.signature import Argument
from oxide.runtime.abi import ListSpec, from_torch
from oxide.runtime.abi.signature import Compound, Fixed, Node
from oxide.runtime.calls.numbers import converted

Swap = contextlib.AbstractContextManager[None]


class StandIns:
    """What an interpreted thread gets in place of each of the host's objects.

    Args:
        arrays: By the `id` of an array that is reached by name, the array to use.
        codes: The user's code that the kernel reaches.
    """

    def __init__(self, arrays: dict[int, Any], codes: Sequence[CodeType]) -> None:
        self._arrays, self._codes = arrays, codes

    def of(self, value: Any) -> Any:
        """The very same object, if it needs no stand-in."""
        if id(value) in self._arrays:
            return self._arrays[id(value)]
        if isinstance(value, tuple):
            items = [*map(self.of, value)]
            is_same = all(new is old for new, old in zip(items, value, strict=True))
            return value if is_same else tuple.__new__(type(value), items)
        if type(value) is functools.partial:
            parts = value.func, value.args, tuple(value.keywords.items())
            if (new := self.of(parts)) is not parts:
                return functools.partial(new[0], *new[1], **dict(new[2]))
        if (dtype := from_torch(value)) is not value:
            return dtype
        return library.stand_in(value)

    def call(
        self, arguments: Sequence[Argument], leaves: Iterator[Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """The positional and the keyword arguments that a signature and its leaves stand for."""
        args: list[Any] = []
        kwargs: dict[str, Any] = {}
        for name, kind, node, *_ in arguments:
            value = self._argument(node, leaves)
            if kind is Parameter.VAR_KEYWORD:
                kwargs |= value
            elif kind is Parameter.KEYWORD_ONLY:
                kwargs[name] = value
            elif kind is not None:
                args += value if kind is Parameter.VAR_POSITIONAL else [value]
        order = arguments[0].keywords if arguments else ()
        return args, {name: kwargs[name] for name in order or kwargs}

    def _argument(self, node: Node, leaves: Iterator[Any]) -> Any:
        if isinstance(node, Fixed):
            return self.of(node.value)
        if isinstance(node, ListSpec):
            members, _, _ = next(leaves), next(leaves), next(leaves)
            return node.cls(members)
        if not isinstance(node, Compound):
            return next(leaves)
        if node.form == "number":
            return converted(node.facts, next(leaves)[()])
        labels = [from_torch(name.value) if type(name) is Fixed else name for name in node.names]
        values = [self._argument(part, leaves) for part in node.parts]
        parts, cls = dict(zip(labels, values, strict=True)), node.facts
        if node.form == "function":
            return _function(cls, parts)
        if node.form == "partial":
            keywords = {label: value for label, value in parts.items() if isinstance(label, str)}
            return functools.partial(
                values[0], *values[1 : len(values) - len(keywords)], **keywords
            )
        if node.form == "tuple" or cls is list:
            return (cls or tuple)(values)
        if cls is dict:
            return parts
        # Such as a lock, which has no field that a kernel could read, and cannot be made.
        return cls if guards.is_immutable(cls) and not parts else new_object(cls, parts)

    @contextlib.contextmanager
    def in_place(self, readings: Sequence[Reading]) -> Iterator[None]:
        """Put a stand-in wherever one of `readings` found something that needs it."""
        with contextlib.ExitStack() as stack:
            for reading in readings:
                for swap in self._swaps(reading):
                    stack.enter_context(swap)
            yield

    def _swaps(self, reading: Reading) -> Iterator[Swap]:
        reader, args, value = reading.reader, reading.args, reading.value
        is_attribute = reader in (guards.attribute, guards.member_of)
        if reader is guards.item and args[0] is not sys.modules:
            if (new := self._of_global(args[0], args[1], value)) is not value:
                yield _swapped_item(args[0], args[1], new)
        elif reader is guards.items or (reader is tuple and isinstance(args[0], list)):
            for key, item in value if reader is guards.items else enumerate(value):
                if (new := self.of(item)) is not item:
                    yield _swapped_item(args[0], key, new)
        elif reader is guards.cell_contents and (new := self.of(value)) is not value:
            yield swapped_attribute(args[0], "cell_contents", new)
        elif is_attribute and _is_users(args[0]) and (new := self.of(value)) is not value:
            yield swapped_attribute(args[0], args[1], new)

    def _of_global(self, namespace: dict[str, Any], name: str, value: Any) -> Any:
        module = str(namespace.get("__name__"))
        if guards.is_trusted(module):
            # Oxide's own kernel code is written for the host's NumPy too.
            return library.stand_in(value) if name == "math" and "codegen" not in module else value
        if value is MISSING and name == "round":
            return library.rounded
        if library.is_integer_class(value) and self._is_only_called(name):
            return library.cast_to(value)
        return self.of(value)

    def _is_only_called(self, name: str) -> bool:
        return all(
            step.offset in library.callee_offsets(code)
            for outer in self._codes
            for code in _nested(outer)
            for step in dis.get_instructions(code)
            if step.opname == "LOAD_GLOBAL" and step.argval == name
        )


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _nested(constant)


def _is_users(owner: object) -> bool:
    """Whether its attributes may be swapped. A tuple is swapped as a whole."""
    if isinstance(owner, ModuleType):
        return not guards.is_trusted(owner.__name__)
    if isinstance(owner, type | FunctionType):
        return not guards.is_trusted(owner.__module__)
    return not isinstance(owner, tuple | np.generic)


def _function(facts: tuple[Any, Any, int], parts: dict[str, Any]) -> FunctionType:
    code, namespace, captured = facts
    code, names = code.object, [*parts]
    cells = [CellType(parts[name]) if name in parts else CellType() for name in code.co_freevars]
    positional = code.co_varnames[: code.co_argcount]
    defaults = tuple(parts[name] for name in names[captured:] if name in positional)
    function = FunctionType(code, namespace.object, None, defaults, tuple(cells))
    function.__kwdefaults__ = {
        name: parts[name] for name in names[captured:] if name not in positional
    }
    return function


@contextlib.contextmanager
def _swapped(put: Callable[[Any], None], old: Any, new: Any) -> Iterator[None]:
    put(new)
    try:
        yield
    finally:
        put(old)


def _swapped_item(container: Any, key: Any, new: Any) -> Swap:
    def put(value: Any) -> None:
        if value is MISSING:
            del container[key]
        else:
            container[key] = value

    is_absent = isinstance(container, MutableMapping) and key not in container
    return _swapped(put, MISSING if is_absent else container[key], new)


def swapped_attribute(owner: object, name: str, new: Any) -> Swap:
    """For the length of a `with` block. It runs none of the owner's code."""
    if isinstance(owner, type):
        owner = next(base for base in owner.__mro__ if name in vars(base))
        return _swapped(functools.partial(type.__setattr__, owner, name), vars(owner)[name], new)
    if hasattr(getattr(type(owner), name, None), "__set__"):
        put = functools.partial(object.__setattr__, owner, name)
        return _swapped(put, getattr(owner, name), new)
    return _swapped_item(vars(owner), name, new)
