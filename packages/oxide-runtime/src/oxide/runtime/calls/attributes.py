"""Which attributes of an object a function can read, as its bytecode shows.

A function that only says `self.bias` needs no other part of `self`. The rest may be large, change
at every call, or be nothing that a kernel could take, as most of a `torch.nn.Module` is.
"""

import dis
import functools
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType, MemberDescriptorType
from typing import Any

from oxide.runtime.abi.signature import registries_of

Uses = Mapping[str, "Uses | None"]
"""The attributes that are read of a value, each with its own uses. `None` stands for any use."""

_ABSENT = object()
_LOADS = ("LOAD_FAST", "LOAD_DEREF", "STORE_FAST_LOAD_FAST")
_MAKES_NO_USE = ("LOAD_CLOSURE", "MAKE_CELL")


@functools.lru_cache(1024)
def attribute_uses(code: CodeType) -> dict[str, Uses]:
    """The parameters and the captured variables of which `code` reads nothing but attributes."""
    if not __debug__:  # The bytecode lacks the `assert`s that a kernel's source has.
        return {}
    found: dict[str, Uses | None] = {}
    for name, uses in _mentions(code):
        found[name] = _union(found.get(name, {}), uses)
    if "__class__" in code.co_freevars and code.co_argcount:  # `super()` takes the first argument.
        found[code.co_varnames[0]] = None
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    everything = {name: found.get(name, {}) for name in (*parameters, *code.co_freevars)}
    return {name: uses for name, uses in everything.items() if uses is not None}


def _mentions(code: CodeType) -> Iterator[tuple[str, Uses | None]]:
    cells = *code.co_cellvars, *code.co_freevars
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for at, step in enumerate(steps):
        if step.opcode not in (*dis.haslocal, *dis.hasfree) or step.opname in _MAKES_NO_USE:
            continue
        # From Python 3.13, an instruction may name two variables, and `LOAD_FAST` loads a cell.
        *others, name = step.argval if type(step.argval) is tuple else (step.argval,)
        yield from ((other, None) for other in others if other not in cells)
        if name in cells and "LOAD_FAST" in step.opname:
            continue
        end = at + 1
        while step.opname.startswith(_LOADS) and steps[end].opname in ("LOAD_ATTR", "LOAD_METHOD"):
            end += 1
        uses: Uses | None = None
        for attribute in reversed(steps[at + 1 : end]):
            uses = {attribute.argval: uses}
        yield name, uses
    for inner in code.co_consts:
        if type(inner) is CodeType:
            yield from ((name, attribute_uses(inner).get(name)) for name in inner.co_freevars)


def _union(a: Uses | None, b: Uses | None) -> Uses | None:
    if a is None or b is None:
        return None
    return {name: _union(a.get(name, {}), b.get(name, {})) for name in {**a, **b}}


def first_parameter_uses(function: Any) -> Uses | None:
    """How a method uses its `self`."""
    if type(function) is not FunctionType or not (code := function.__code__).co_argcount:
        return None
    return attribute_uses(code).get(code.co_varnames[0])


def used_attributes(value: Any, uses: Uses) -> dict[str, tuple[Any, Uses | None]] | None:
    """The instance attributes that `uses` reach, also through methods and properties, with the uses
    of each. `None` if that cannot be told. It runs none of the object's code."""
    cls, own = type(value), getattr(value, "__dict__", {})
    if type(cls.__getattribute__) is FunctionType:
        return None
    found: dict[str, tuple[Any, Uses | None]] = {}
    pending, followed = [*uses.items()], set()
    for name, inner in pending:
        member = _class_member(cls, name)
        if type(member) is MemberDescriptorType:
            held = getattr(value, name, _ABSENT)
        elif name in own and not hasattr(type(member), "__set__"):
            held = own[name]
        elif member is _ABSENT and hasattr(cls, "__getattr__"):
            if not (registries := registries_of(cls)):
                return None
            held = next((own[at][name] for at in registries if name in own.get(at, ())), _ABSENT)
        elif type(member) in (staticmethod, classmethod) or not hasattr(type(member), "__get__"):
            continue
        else:
            method = member.fget if type(member) is property else member
            if (more := first_parameter_uses(method)) is None or (inner and method is member):
                return None
            if name not in followed:
                followed.add(name)
                pending += more.items()
            continue
        if held is not _ABSENT:
            found[name] = held, _union(found[name][1], inner) if name in found else inner
    return found


def _class_member(cls: type, name: str) -> Any:
    for base in cls.__mro__:
        if name in (members := vars(base)):
            return members[name]
    return _ABSENT
