"""Compares what two code objects do, whatever their lines, columns and padding."""

import dis
import inspect
import re
from bisect import bisect_left
from collections.abc import Iterator
from types import CodeType
from typing import Any, NamedTuple

_KINDS = (
    inspect.CO_VARARGS | inspect.CO_VARKEYWORDS | inspect.CO_GENERATOR | inspect.CO_COROUTINE
) | inspect.CO_ASYNC_GENERATOR
# Python calls `a.b()` in another way if the module imports `a`, with these instructions.
_WITHOUT_MEANING = frozenset({"NOP", "NOT_TAKEN", "EXTENDED_ARG", "PUSH_NULL", "PRECALL"})
_JUMPS = frozenset(dis.hasjrel + dis.hasjabs)
_VARIABLES = frozenset(dis.haslocal + dis.hasfree)
_FUSED = re.compile(r"(?:LOAD|STORE)_FAST")
_LEAVES = re.compile(r"RETURN|RAISE|RERAISE|YIELD")
_ENDS_STATEMENT = re.compile(r"POP_TOP|STORE_")


class _Step(NamedTuple):
    """An instruction, or one half of a superinstruction."""

    name: str
    argument: Any
    opcode: int
    offset: int
    stack_effect: int


def nested_code(code: CodeType) -> Iterator[CodeType]:
    """The code of each function and class inside `code`, at any depth."""
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested_code(constant)


def same_instructions(a: CodeType, b: CodeType) -> bool:
    """Whether they have the same parameters, and do the same with them."""
    return a == b or (_header(a) == _header(b) and _listing(a, None) == _listing(b, None))


def same_but_for_probes(plain: CodeType, probed: CodeType) -> bool:
    """Whether `probed` only adds statements with no branch and none of `plain`'s names.

    Those are what tracers and coverage tools insert.
    """
    names = {
        step.argument
        for code in (plain, *nested_code(plain))
        for step in _steps(code)
        if _is_variable(step)
    }
    names.update(_header(plain)[0])
    return _listing(plain, names) == _listing(probed, names)


def _header(code: CodeType) -> tuple[Any, ...]:
    rest = (code.co_flags & (inspect.CO_VARARGS | inspect.CO_VARKEYWORDS)).bit_count()
    parameters = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount + rest]
    return parameters, code.co_posonlyargcount, code.co_argcount, code.co_flags & _KINDS


def _listing(code: CodeType, names: set[str] | None) -> list[Any]:
    """With `names`, the statements that use none of them are left out."""
    steps = list(_steps(code))
    if names is not None:
        steps = list(_without_probes(steps, names))
    steps = [step for step in steps if step.name not in _WITHOUT_MEANING]
    offsets = [step.offset for step in steps]

    def spelled(value: Any) -> Any:
        if isinstance(value, CodeType):
            return _listing(value, names)
        return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)

    return [_header(code)] + [
        (name, bisect_left(offsets, argument) if opcode in _JUMPS else spelled(argument))
        for name, argument, opcode, *_ in steps
    ]


def _steps(code: CodeType) -> Iterator[_Step]:
    for one in dis.get_instructions(code):
        if len(halves := _FUSED.findall(one.opname)) == 2:
            for name, variable in zip(halves, one.argval, strict=True):
                yield _Step(name, variable, one.opcode, one.offset, 1 if "LOAD" in name else -1)
            continue
        name = one.opname.replace("LOAD_METHOD", "LOAD_ATTR").removesuffix("_BORROW")
        # `dis` does not look up the constant of Python 3.11's `KW_NAMES`.
        argument = code.co_consts[one.arg or 0] if one.opcode in dis.hasconst else one.argval
        yield _Step(name, argument, one.opcode, one.offset, dis.stack_effect(one.opcode, one.arg))


def _is_variable(step: _Step) -> bool:
    return step.opcode in _VARIABLES or step.name.endswith("_GLOBAL")


def _without_probes(steps: list[_Step], names: set[str]) -> Iterator[_Step]:
    at = 0
    while at < len(steps):
        if (end := _end_of_probe(steps, at, names)) is None:
            yield steps[at]
        at = at + 1 if end is None else end


def _end_of_probe(steps: list[_Step], start: int, names: set[str]) -> int | None:
    depth = 0
    for at in range(start, len(steps)):
        step = steps[at]
        if (
            step.opcode in _JUMPS
            or _LEAVES.match(step.name)
            or (step.name in ("COPY", "SWAP") and step.argument > depth)
            or (_is_variable(step) and step.argument in names)
        ):
            return None
        depth += step.stack_effect
        if depth <= 0:
            return at + 1 if depth == 0 and _ENDS_STATEMENT.match(step.name) else None
    return None
