"""Makes the length of a short axis a constant, for code that needs each element of an array.

The 3 of an `(n, 3)` argument is taken from the launch that is being compiled, behind a shape guard.
A length that the kernel computes, such as that of `x[i : i + 3]`, is inferred from the IR, and then
checked at run time.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.faults import check
from oxide.codegen.frontend.numbers.comparison import compare, select
from oxide.codegen.frontend.values import MAX_ELEMENTS, Array, Scalar
from oxide.ir.dialects.core import INTEGER_FOLDS

_MOST_DEPTH = 16

_Polynomial = Counter[frozenset[tuple[ir.Value, int]]]
"""The coefficient of each product of powers."""


def short_shape(cx: Context, shape: tuple[Any, ...], most: int) -> tuple[int, ...] | None:
    """`shape` as constants, if it is known to have at most `most` elements."""
    found = _short(cx, shape, most)
    return None if found is None else tuple(length for length, _ in found)


def short_view(cx: Context, array: Array, most: int) -> Array | None:
    """`array` with a constant shape, if it is known to have at most `most` elements."""
    if (found := _short(cx, array.shape, most)) is None:
        return None
    # A thread that keeps running after a failed check must stay inside the array.
    strides = (select(cx, holds, s, 0) for (_, holds), s in zip(found, array.strides, strict=True))
    return replace(array, shape=tuple(length for length, _ in found), strides=tuple(strides))


def short_range(cx: Context, *bounds: Any) -> range | None:
    """`range(start, stop, step)` as a constant, if it is known and short."""

    def is_short(numbers: list[int]) -> bool:
        return numbers[2] != 0 and max(map(abs, numbers)) <= MAX_ELEMENTS

    found = _assume(cx, bounds, is_short)
    return None if found is None else range(*(number for number, _ in found))


def expected_shape(cx: Context, shape: tuple[Any, ...]) -> tuple[int | None, ...]:
    """The lengths in the launch that is being compiled, where known. This assumes nothing."""
    return tuple(map(_Inference(cx).length, shape))


class Expected(NamedTuple):
    """A length in the launch that is being compiled, and what that relies on."""

    length: int
    needed: frozenset[tuple[ir.Parameter, tuple[int, int | None]]]


def common_length(cx: Context, lengths: Sequence[Any]) -> Expected | None:
    """The short length that all of these are expected to have, if there is one."""
    inference = _Inference(cx)
    first, *others = {*map(inference.length, lengths)}
    if others or first is None or first > MAX_ELEMENTS:
        return None
    return Expected(first, frozenset(inference.needed.items()))


def _short(cx: Context, shape: tuple[Any, ...], most: int) -> tuple[tuple[int, Any], ...] | None:
    def is_short(numbers: list[int]) -> bool:
        return min(numbers, default=0) >= 0 and math.prod(max(n, 1) for n in numbers) <= most

    return _assume(cx, shape, is_short)


def _assume(
    cx: Context, shape: tuple[Any, ...], accept: Callable[[list[int]], bool]
) -> tuple[tuple[int, Any], ...] | None:
    """Each length, and whether it is right at run time, if all are known and are accepted."""
    inference, numbers = _Inference(cx), []
    for length in shape:
        if (number := inference.length(length)) is None:
            return None
        numbers.append(number)
    if not accept(numbers):
        return None
    needed = sorted(inference.needed.items(), key=lambda pair: cx.kernel.parameters.index(pair[0]))
    is_guarded = {one: cx.lengths.assume(one, *bounds) for one, bounds in needed}

    def confirmed(length: Any, number: int) -> Any:
        if not isinstance(length, Scalar) or is_guarded.get(length.value):  # type: ignore[call-overload]
            return True
        holds = compare(cx, "eq", length, number)
        message = f"this array was compiled as one of length {number}, but has length {{}}"
        check(cx, holds, ValueError, message, [length])
        return holds if cx.options.checks else True

    return tuple((n, confirmed(length, n)) for length, n in zip(shape, numbers, strict=True))


class _Inference:
    """Evaluates lengths for the launch that is being compiled.

    Attributes:
        needed: The least and any greatest value of each argument's length that this relied on.
    """

    def __init__(self, cx: Context) -> None:
        self._cx = cx
        self.needed: dict[ir.Parameter, tuple[int, int | None]] = {}
        self._values: dict[ir.Value, int | None] = {}
        self._definitions: dict[ir.Value, ir.Op] = {}
        self._alike: dict[object, ir.Value] = {}

    def length(self, length: Any) -> int | None:
        return self._value(length.value) if isinstance(length, Scalar) else int(length)

    def _need(self, parameter: ir.Parameter, least: int, most: int | None) -> None:
        low, high = self.needed.get(parameter, (0, None))
        self.needed[parameter] = max(low, least), high if most is None else most

    def _definition(self, value: ir.Value) -> ir.Op | None:
        if not self._definitions:
            for op in self._cx.kernel.body.walk():
                self._definitions |= dict.fromkeys(op.results, op)
        return self._definitions.get(value)

    def _value(self, value: ir.Value) -> int | None:
        if value not in self._values:
            self._values[value] = None if value.type.is_float else self._computed(value)
        return self._values[value]

    def _computed(self, value: ir.Value) -> int | None:
        if isinstance(value, ir.Constant):
            return int(value.value)
        if isinstance(value, ir.Parameter):
            if (number := self._cx.lengths.of(value)) is not None:
                self._need(value, number, number)
            return number
        self._cx.inferred_lengths += 1
        if merged := self._cx.merged_lengths.get(value):
            for parameter, bounds in merged.needed:
                self._need(parameter, *bounds)
            return int(merged.length)
        if value in self._cx.slices:
            return self._slice(*self._cx.slices[value])
        if (op := self._definition(value)) is None:
            return None
        if op.name == "scope":
            exits = (jump for jump in op.body.walk() if jump.target is op)
            first, *others = {self._value(jump.operands[op.results.index(value)]) for jump in exits}
            return None if others else first
        fold = INTEGER_FOLDS.get(op.attributes.get("predicate", op.name))
        operands = [*map(self._value, op.operands)] if fold else [None]
        result = None if fold is None or None in operands else fold(*operands)
        return None if result is None else int(result)

    def _slice(self, start: Any, stop: Any, step: Any, length: Any) -> int | None:
        if (step := self.length(step)) is None or step == 0:
            return None
        if any(isinstance(bound, Scalar) for bound in (start, stop)):
            if start is not None and stop is not None and (width := self._width(start, stop)):
                return len(range(0, width, step))
            known = [bound if bound is None else self.length(bound) for bound in (start, stop)]
            if known.count(None) > sum(bound is None for bound in (start, stop)):
                return None
            start, stop = known
        # As `x[:3]` and `x[-3:]` do, it may have one length on any axis that is long enough.
        bounds, enough = slice(start, stop, step), max(abs(start or 0), abs(stop or 0)) + (step < 0)
        count = len(range(enough)[bounds])
        if count == len(range(2 * enough + 2 * abs(step))[bounds]):
            is_given = isinstance(length, Scalar) and isinstance(length.value, ir.Parameter)
            given = self._cx.lengths.of(length.value) if is_given else None
            if given is None:
                given = _Inference(self._cx).length(length)
            if given is None or given >= enough:
                if is_given and given is not None:
                    self._need(length.value, enough, None)
                return count
        whole = self.length(length)
        return None if whole is None else len(range(whole)[bounds])

    def _width(self, start: Any, stop: Any) -> int | None:
        """`stop - start`, if all that varies within the launch cancels."""
        first, difference = (
            self._polynomial(bound.value, 0) if isinstance(bound, Scalar) else _constant(bound)
            for bound in (start, stop)
        )
        difference.subtract(first)
        total = 0
        for powers, product in difference.items():
            for factor, power in powers if product else ():
                if (number := self._value(factor)) is None:
                    return None
                product *= number**power
            total += product
        return total

    def _polynomial(self, value: ir.Value, depth: int) -> _Polynomial:
        if isinstance(value, ir.Constant):
            return _constant(int(value.value))
        op = self._definition(value)
        if op is not None and op.name == "cast" and op.operands[0].type.is_integer:
            return self._polynomial(op.operands[0], depth + 1)
        if op is None or op.name not in ("add", "sub", "mul") or depth > _MOST_DEPTH:
            return Counter({frozenset({(self._first_like(value), 1)}): 1})
        left, right = (self._polynomial(operand, depth + 1) for operand in op.operands)
        if op.name != "mul":
            (left.update if op.name == "add" else left.subtract)(right)
            return left
        product: _Polynomial = Counter()
        for these, a in left.items():
            for those, b in right.items():
                product[frozenset((Counter(dict(these)) + Counter(dict(those))).items())] += a * b
        return product

    def _first_like(self, value: ir.Value) -> ir.Value:
        """One value for all that are computed alike, as the two `k[i]` in `x[k[i] : k[i] + 3]`."""
        form = self._form(value, 0)
        return self._alike.setdefault(form, value)

    def _form(self, value: ir.Value, depth: int) -> object:
        if isinstance(value, ir.Constant):
            return value.value
        op = self._definition(value)
        if op is None or op.regions or op.name == "local" or depth > _MOST_DEPTH // 2:
            return value
        inner = (self._form(operand, depth + 1) for operand in op.operands)
        return op.name, op.results.index(value), *op.attributes.items(), *inner


def _constant(number: int) -> _Polynomial:
    return Counter({frozenset(): number})
