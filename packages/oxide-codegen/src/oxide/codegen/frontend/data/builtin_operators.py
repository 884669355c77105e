"""The binary operators of tuples, lists, dicts, strings, ranges and other constants."""

import operator
from types import MappingProxyType
from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.data import comparisons, sequences, text
from oxide.codegen.frontend.data.indices import integer
from oxide.codegen.frontend.kinds import kind_of
from oxide.codegen.frontend.numbers import arithmetic
from oxide.codegen.frontend.numbers.comparison import negate
from oxide.codegen.frontend.structure import (
    describe,
    python_type,
)
from oxide.codegen.frontend.suggestions import CONSTANT_LENGTH
from oxide.codegen.frontend.values import (
    Scalar,
    is_constant,
)
from oxide.ir.dialects.core import MIRRORED

_MAX_REPEAT = 100_000
_ITEMS_PER_STEP = 64


def binary(cx: Context, name: str, a: Any, b: Any, in_place: bool) -> Any:
    """The result, or `NotImplemented` if no built-in class has this operator."""
    family = next((cls for cls in (tuple, list) if issubclass(python_type(a), cls)), None)
    if family is None and name == "mul" and issubclass(python_type(b), tuple | list):
        return binary(cx, name, b, a, in_place=False)
    if family is not None:
        return _of_sequence(cx, name, family, a, b, in_place)
    if all(issubclass(python_type(side), dict | MappingProxyType) for side in (a, b)) and (
        name == "or" or not is_constant((a, b))
    ):
        return _of_dicts(cx, name, a, b, in_place)
    if name in ("eq", "ne") and python_type(a) is python_type(b) is range:
        equal = cx.call(comparisons.equal_ranges, a, b)
        return equal if name == "eq" else negate(cx, equal)
    if name == "add" and python_type(a) is python_type(b) is str:
        cx.step(len(text.as_text(a).template) // _ITEMS_PER_STEP**2)
        return text.concatenate(cx, [a, b])
    for string, times in ((a, b), (b, a)):
        if name == "mul" and isinstance(string, str | bytes) and kind_of(times):
            return string * _repeats(cx, len(string), times)
    if is_constant(a) and is_constant(b):
        if in_place and hasattr(type(a), f"__i{name}__"):
            problem = f"a kernel cannot change a {describe(a)} that lives on the host"
            raise cx.error(problem, f"write `a = a {arithmetic.SYMBOLS[name]} b` for a new one")
        return cx.call_on_host(getattr(operator, f"__{name}__"), a, b)
    if python_type(a) is str and (name == "mod" or (name in MIRRORED and python_type(b) is str)):
        symbol = arithmetic.SYMBOLS[name]
        hint = "write an f-string" if name == "mod" else "compare the numbers themselves"
        raise cx.error(f"`{symbol}` on a string works only on constants in a kernel", hint)
    return NotImplemented


def _of_dicts(cx: Context, name: str, a: Any, b: Any, in_place: bool) -> Any:
    if name in ("eq", "ne"):
        equal = cx.call(comparisons.equal_dicts, a, b)
        return equal if name == "eq" else negate(cx, equal)
    if name != "or":
        return NotImplemented
    union = a if in_place else cx.call(dict, a)
    cx.call(cx.attribute(union, "update"), b)
    return union


def _of_sequence(cx: Context, name: str, family: type, a: Any, b: Any, in_place: bool) -> Any:
    items = sequences.collect(cx, a)
    in_place = in_place and family is list
    if name == "mul" and kind_of(b):
        items *= _repeats(cx, len(items), b)
    elif name == "add" and (in_place or issubclass(python_type(b), family)):
        items += sequences.collect(cx, b)
        cx.step(len(items) // _ITEMS_PER_STEP)
    elif name in MIRRORED and issubclass(python_type(b), family):
        others, holds = sequences.collect(cx, b), getattr(operator, name)
        return cx.call(comparisons.compare_sequences, holds, items, others)
    else:
        return NotImplemented
    if in_place:
        sequences.replace_contents(cx, a, items)
        return a
    return cx.new_mutable(list, items) if family is list else items


def _repeats(cx: Context, length: int, count: Any) -> int:
    times = integer(cx, count, "a repeat count", allow_bool=True)
    if isinstance(times, Scalar) or times * max(length, 1) > _MAX_REPEAT:
        raise cx.error(
            f"the length of a tuple, list or string must be a constant of at most {_MAX_REPEAT}",
            CONSTANT_LENGTH,
        )
    return max(int(times), 0)
