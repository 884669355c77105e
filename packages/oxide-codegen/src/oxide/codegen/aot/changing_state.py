"""Refuses a bundle whose work can depend on Python state that its functions change.

No number of runs would show that of `if self.step % 100 == 0`. So this is constant propagation
over the calls. A variable, an attribute or an item is unchanged, or is *filled* with the same value
by every call that sets it, or else *varies*. Each case runs from the state before the build, and
then with every filled value in place and an `Unknown` for all that varies, until nothing new
changes. Every run must do the traced work, and none may decide anything by an `Unknown`.
"""

import array
import contextlib
import random
import re
import sys
import traceback
from collections.abc import Callable, Hashable, Iterator, Sequence
from functools import partial
from io import IOBase
from types import FrameType, FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

import numpy as np

from oxide.codegen.aot.exploring import Explorer, Symbol, caller, is_printing, refuse
from oxide.codegen.aot.expressions import value_at
from oxide.codegen.aot.traced_arrays import OPERATORS, TracedArray
from oxide.codegen.aot.user_state import (
    ATOMS,
    CONTAINERS,
    Contents,
    Reachable,
    cells_of,
    fields_of,
    is_library,
    is_unchanged,
    is_users,
)
from oxide.codegen.frontend.guards import MISSING, cell_contents, is_trusted
from oxide.codegen.jit.dispatcher import Kernel
from oxide.ir import Location
from oxide.runtime.abi import from_torch
from oxide.runtime.arrays.copying import tree_map

_MOST_WATCHED_BYTES = 2**16
"""A larger host array is no counter. If a launch reads it, its checksum is compared there."""
_UPDATES = re.compile("add|append(left)?|clear|discard|extend(left)?|insert|update")
_HINT = "a bundle keeps no Python state; keep it in the caller, and pass it as an argument"


def refuse_state(labels: Sequence[str], location: Location | None = None) -> NoReturn:
    names = " or ".join(label if " " in label else f"`{label}`" for label in labels[:3])
    refuse(f"depend on {names}, which changes from one call to the next", _HINT, location)


class Unknown:
    """Stands for state that varies. It can be computed with, added to and printed, but not read."""

    _label: str
    _original: Any
    __array_ufunc__ = None

    def __init__(self, label: str, original: Any = None) -> None:
        vars(self).update(_label=label, _original=original)

    def _read(self, frame: FrameType, shown: Any) -> Any:
        frames = (each for each, _ in traceback.walk_stack(frame))
        user = next((f for f in frames if not is_trusted(f.f_globals.get("__name__"))), frame)
        if user.f_globals.get("__name__") != "logging" and not is_printing(user):
            self._refuse()
        return shown

    def _refuse(self, *args: Any) -> NoReturn:
        refuse_state([self._label])

    def _computed(self, *args: Any, **kwargs: Any) -> "Unknown":
        return Unknown(self._label)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        is_update = type(self._original).__module__ in ("builtins", "collections")
        return self._computed if is_update and _UPDATES.fullmatch(name) else self._computed()

    def __setattr__(self, name: str, value: Any) -> None:
        """Writing tells the function nothing."""

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """`isinstance` asks for this. A library may just be storing it, as PyTorch does."""
        frame = sys._getframe(1)
        is_passing = is_library(frame.f_globals.get("__name__")) or caller() is None
        return Unknown if is_passing else self._read(frame, Unknown)

    __call__ = __bool__ = __hash__ = __iter__ = __contains__ = __array__ = _refuse
    __getitem__ = __setitem__ = __next__ = __neg__ = __abs__ = __round__ = _computed
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _computed  # type: ignore[assignment]


def _display(shown: Any) -> Callable[..., Any]:
    return lambda self, *args: self._read(sys._getframe(1), shown)


for _name in OPERATORS:
    setattr(Unknown, f"__{_name}__", Unknown._computed)
for _name, _shown in {"repr": "?", "format": "?", "index": -1, "float": np.nan, "len": 0}.items():
    setattr(Unknown, f"__{_name}__", _display(_shown))


class _Filled(NamedTuple):
    outline: Hashable
    values: dict[Explorer | None, Any]
    """A value with symbols in it serves only their own trace."""


class ChangingState:
    """What the calls of some functions do to the state that they reach, on one kind of device.

    Attributes:
        discoveries: Counts each time that state is found to be filled, or to vary.
    """

    def __init__(self, reachable: Reachable) -> None:
        """The state as it is now is that before the first call."""
        self._objects = reachable.objects
        self._holders = reachable.holders(lambda value: id(value) in self._objects)
        self._initial = [holder.read() for holder in self._holders]
        self._opaque = [each for each in self._objects.values() if _digest(each[1]) is not None]
        if any(name.startswith("rand") for name in reachable.read):
            self._opaque += _global_generators()
        self._filled: dict[tuple[int, Any], _Filled] = {}
        self._varying: dict[tuple[int, Any], Unknown] = {}
        """Both are by the position of a holder, and the key in it."""
        self._hidden = {at: label for at, (label, x) in self._objects.items() if _is_iterator(x)}
        """By `id`, the objects that vary as a whole. An iterator does not show that it has."""
        self.discoveries = len(self._hidden)

    def labels(self) -> list[str]:
        """What to blame for a run that does other work."""
        slots = [self._holders[at].label(key) for at, key in (*self._varying, *self._filled)]
        return [*dict.fromkeys([*self._hidden.values(), *slots])]

    @contextlib.contextmanager
    def preserved(self) -> Iterator[None]:
        saved = [holder.read() for holder in self._holders]
        try:
            yield
        finally:
            self._write(saved)

    def reset(self) -> None:
        self._write(self._initial)

    def _write(self, state: Sequence[Contents]) -> None:
        for holder, contents in zip(self._holders, state, strict=True):
            holder.restore(contents)

    @contextlib.contextmanager
    def watching(
        self, explorer: Explorer, is_first_call: bool, heading: Location | None
    ) -> Iterator[None]:
        """Set the state for a run at the explorer's current point, and learn from its changes."""
        self._write(self._initial if is_first_call else self._later(explorer))
        before = [holder.read() for holder in self._holders]
        digests = [_digest(value) for _, value in self._opaque]
        hidden = set() if is_first_call else set(self._hidden)
        values = [] if is_first_call else [(s, before[s[0]].get(s[1])) for s in self._filled]
        kept = [(slot, value, self.outline(value)) for slot, value in values]
        yield
        changed = [x for x, old in zip(self._opaque, digests, strict=True) if _digest(x[1]) != old]
        for at, (holder, old) in enumerate(zip(self._holders, before, strict=True)):
            if is_unchanged(now := holder.read(), old):
                continue
            now = {_plain(key): value for key, value in now.items()}
            resized = [key for key in (*now, *old) if (key in now) != (key in old)]
            is_resized = not all(map(partial(self._is_known, at), resized))
            is_later = holder.container is not None and not is_first_call
            if is_later and (is_resized or id(holder.container) in hidden):
                changed.append((holder.label(None), holder.container))
                continue
            for key in {**old, **now}:
                if (value := now.get(key, MISSING)) is not old.get(key, MISSING):
                    self._assigned(explorer, (at, key), value, old.get(key, MISSING), is_first_call)
        for label, value in changed:
            if id(value) in hidden:  # The function has a way to it that no `Unknown` can block.
                refuse_state([label], heading)
            self._hidden[id(value)] = label
            self.discoveries += 1
        for slot, value, outline in kept:
            if slot in self._filled and self.outline(value) != outline:
                self._varies(slot, value)

    def outline(self, value: Any) -> Hashable:
        """A key that objects share if runs of one trace have made them alike."""
        return _outline_of(
            value, self._objects, lambda x: x.expression if type(x) is Symbol else type(x)
        )

    def _is_known(self, at: int, key: Any) -> bool:
        """Whether a later call may add this item, since its value is another trace's."""
        return (filled := self._filled.get((at, key))) is not None and None not in filled.values

    def _later(self, explorer: Explorer) -> list[Contents]:
        state = [dict(contents) for contents in self._initial]
        for (at, key), (_, values) in self._filled.items():
            if None in values or explorer in values:
                state[at][key] = values.get(explorer, values.get(None))
        for (at, key), unknown in self._varying.items():
            state[at][key] = unknown
        return [
            {
                key: Unknown(self._hidden[id(value)], value) if id(value) in self._hidden else value
                for key, value in contents.items()
                if value is not MISSING
            }
            for contents in state
        ]

    def _assigned(
        self, explorer: Explorer, slot: tuple[int, Any], value: Any, old: Any, is_first_call: bool
    ) -> None:
        if slot in self._varying or (type(value) is Unknown and type(old) is Unknown):
            return
        outline, owner = self._filling(explorer, value)
        filled = self._filled.get(slot)
        if filled is None and type(value) in ATOMS and outline == self._filling(explorer, old)[0]:
            return
        if filled is None and outline is not None and is_first_call:
            filled = self._filled[slot] = _Filled(outline, {})
            self.discoveries += 1
        if filled is None or filled.outline != outline:
            self._varies(slot, value)
        else:
            filled.values.setdefault(owner, value)

    def _varies(self, slot: tuple[int, Any], example: Any) -> None:
        self._filled.pop(slot, None)
        self._varying[slot] = Unknown(self._holders[slot[0]].label(slot[1]), example)
        self.discoveries += 1

    def _filling(self, explorer: Explorer, value: Any) -> tuple[Hashable, Explorer | None]:
        """An outline, or `None` if the value varies in the case; and whose symbols it has."""
        traced: list[Any] = []

        def number(part: Any) -> Hashable:
            traced.append(part)
            if type(part) is not Symbol or part.explorer is not explorer:
                raise LookupError
            expression, path = part.expression, explorer.current()
            if all(variable.detail == 0 for variable in expression.variables):
                # It is the same in all calls, since it only counts the device's multiprocessors.
                return Symbol, value_at(expression, {v: v.high for v in expression.variables})
            if path.case.domain.split(expression, path.point, 1) is None:
                raise LookupError
            return _outline_of(explorer.value(expression), self._objects, number)

        try:
            return _outline_of(value, self._objects, number), explorer if traced else None
        except (LookupError, ArithmeticError):
            return None, None


def _outline_of(value: Any, known: Any, changing: Callable[[Any], Any]) -> Hashable:
    """A key that objects share if they were made alike. Of a library's, it has just the class.

    Args:
        known: The `id`s of the objects that are compared by identity.
        changing: Gives the key of what is traced, unknown or an iterator.
    """
    order: dict[int, tuple[int, Any]] = {}

    def outline(value: Any) -> Any:
        cls = type(value := from_torch(value))
        if cls in ATOMS or issubclass(cls, np.generic | np.dtype):
            return cls, repr(value)
        if cls in (Symbol, TracedArray, Unknown) or _is_iterator(value) or _is_generator(value):
            return changing(value)
        if id(value) in known or (issubclass(cls, type) and not is_users(value)):
            return id(value)
        if id(value) in order:
            return "again", order[id(value)][0]
        if not issubclass(cls, tuple):
            order[id(value)] = len(order), value
        parts: list[Any] = []
        if cls is FunctionType:
            cells = [cell_contents(cell) for _, cell in cells_of(value)]
            return value.__code__, outline((*cells, value.__defaults__, value.__kwdefaults__))
        if issubclass(cls, Kernel):
            parts = [value._function, value.block, value.cluster]
        elif cls is MethodType:
            parts = [value.__func__, value.__self__]
        elif cls is partial:
            parts = [value.func, value.args, value.keywords]
        elif issubclass(cls, (*CONTAINERS, tuple, frozenset)):
            parts = [*(dict.items(value) if issubclass(cls, dict) else value)]
        if is_users(value):
            parts += fields_of(value).items()
        return cls.__qualname__, _digest(value), *map(outline, parts)

    key: Hashable = outline(value)
    return key


def _plain(key: Any) -> Any:
    """A key has been hashed, so the case fixes the value of each symbol in it."""
    if type(key) in ATOMS:
        return key
    return tree_map(key, lambda part: part.specialized() if type(part) is Symbol else part)


def _is_iterator(value: Any) -> bool:
    """One of the user's own classes has attributes that can be watched."""
    cls = type(value)
    return issubclass(cls, Iterator) and not issubclass(cls, IOBase) and not is_users(value)


def _is_generator(value: Any) -> bool:
    """Whether it draws random numbers."""
    return (type(value).__module__, type(value).__name__) in (
        ("random", "Random"),
        ("numpy.random._generator", "Generator"),
        ("numpy.random.mtrand", "RandomState"),
        ("torch._C", "Generator"),
    )


def _global_generators() -> list[tuple[str, Any]]:
    generators = [("random", vars(random)["_inst"])]
    if legacy := sys.modules.get("numpy.random.mtrand"):
        generators.append(("np.random", legacy._rand))
    if torch := sys.modules.get("torch"):
        generators.append(("torch.default_generator", torch.default_generator))
    return generators


def _digest(value: Any) -> Hashable:
    """What changes with a library's object that has no items to watch, or `None` for any other."""
    cls, torch = type(value), sys.modules.get("torch")
    if issubclass(cls, np.ndarray | bytearray | array.array):
        host = np.asarray(value)
        return host.dtype, host.shape, host.nbytes <= _MOST_WATCHED_BYTES and host.tobytes()
    if torch and issubclass(cls, torch.Tensor):
        return value.dtype, value.is_inference() or value._version
    if not _is_generator(value):
        return None
    if cls is random.Random:
        return value.getstate()  # type: ignore[no-any-return]
    if cls.__module__ == "torch._C":
        return bytes(value.get_state().numpy())
    state = value.bit_generator.state if hasattr(value, "bit_generator") else value.get_state(False)
    return _outline_of(state, (), id)
