"""Mixed numbers, whose type depends on the path taken, as in `x[i] if i < n else 0`.

As in Python, each path keeps its own type: the number has a condition and a value for each type.
Dead-code elimination removes most: a sum that starts at `0.0` and adds f32s is one f32 register.
"""

import functools
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from oxide import ir
from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.kinds import INT, UINT, Kind, is_python_constant, number_kind
from oxide.codegen.frontend.numbers.conversion import convert, convert_cases, to_ir
from oxide.codegen.frontend.numbers.promotion import meet
from oxide.codegen.frontend.structure import constant_key
from oxide.codegen.frontend.values import Case, Scalar

TRUE, FALSE = ir.Constant(ir.BOOL, 1), ir.Constant(ir.BOOL, 0)

_MAX_CONSTANTS = 3
"""More constants than this, of one type, become a run-time number of that type."""


def is_mixed(value: Any) -> bool:
    return type(value) is Scalar and bool(value.cases)


def cases_of(value: Any) -> tuple[Case, ...]:
    return value.cases if is_mixed(value) else (Case(TRUE, value),)


def in_one_type(cx: Context, value: Any) -> Any:
    """Convert a mixed number to one type that holds all its cases, for a hardware operation."""
    return convert(cx, value, number_kind(value)) if is_mixed(value) else value


def all_of(cx: Context, conditions: Iterable[ir.Value]) -> ir.Value:
    return _combine(cx, "and", TRUE, FALSE, conditions)


def any_of(cx: Context, conditions: Iterable[ir.Value]) -> ir.Value:
    return _combine(cx, "or", FALSE, TRUE, conditions)


def none_of(cx: Context, conditions: Iterable[ir.Value]) -> ir.Value:
    return cx.value("xor", [any_of(cx, conditions), TRUE], ir.BOOL)


def _combine(
    cx: Context, name: str, neutral: ir.Value, decisive: ir.Value, conditions: Iterable[ir.Value]
) -> ir.Value:
    terms = [condition for condition in dict.fromkeys(conditions) if condition is not neutral]
    if not terms or decisive in terms:
        return decisive if terms else neutral
    return functools.reduce(lambda a, b: cx.value(name, [a, b], ir.BOOL), terms)


@dataclass(frozen=True)
class _Constant:
    key: Hashable
    value: Any = field(compare=False)


_Option = Kind | _Constant


def _option(number: Any, kinds: Iterable[_Option] = ()) -> _Option:
    """The option of a `Layout` that `number` belongs to. A constant joins the run-time numbers of
    its own class, if `kinds` has any; one beyond 64 bits then becomes an overflowed `int`."""
    kind = number_kind(number)
    if isinstance(number, Scalar):
        return kind
    homes = [home for home in (INT, UINT) if home.type.holds(number)] if kind == INT else [kind]
    home = next((home for home in homes or [INT] if home in kinds), None)
    return home or _Constant(constant_key(number), number)


@dataclass(frozen=True)
class Layout:
    """The phis that carry a number, mixed or not, through a join."""

    kind: Kind
    """A kind that holds every option."""
    options: tuple[_Option, ...] = ()
    """The kinds and the constants that the number may be, if they are of several types."""

    @staticmethod
    def of(numbers: Sequence[Any]) -> "Layout | None":
        """The layout for any one of `numbers`; `None` if no type holds them all."""
        plain = [case.number for number in numbers for case in cases_of(number)]
        kinds = {number_kind(number) for number in plain if isinstance(number, Scalar)}
        constants: dict[Kind, dict[Hashable, Any]] = {}
        for number in plain:
            if not isinstance(number, Scalar):
                constants.setdefault(number_kind(number), {})[constant_key(number)] = number
        for kind, values in constants.items():
            if len(values) > _MAX_CONSTANTS or (not kinds and len(constants) == 1):
                is_unsigned = kind == INT and all(map(ir.U64.holds, values.values()))
                kinds.add(UINT if is_unsigned and max(values.values()) >= 2**63 else kind)
        options = tuple(dict.fromkeys(_option(number, kinds) for number in plain))
        numbers = [option.value for option in options if isinstance(option, _Constant)]
        typed = [number_kind(number) for number in numbers if not is_python_constant(number)]
        common = meet(
            [*(option for option in options if isinstance(option, Kind)), *typed],
            [number for number in numbers if is_python_constant(number)],
        )
        return common and Layout(common, options if len(options) > 1 else ())

    @functools.cached_property
    def _held(self) -> dict[ir.Type, Kind]:
        """One value is carried for each type. An `int` is carried as one, to show its overflow."""
        kinds = [self.kind, *(option for option in self.options if isinstance(option, Kind))]
        return {kind.type: INT if kind.type is ir.I64 and INT in kinds else kind for kind in kinds}

    @property
    def types(self) -> list[ir.Type]:
        """The phis' types: a value for each type, `kind`'s first, and then the conditions."""
        return [*self._held, *[ir.BOOL] * len(self.options)]

    def flatten(self, cx: Context, number: Any) -> list[ir.Value]:
        """One path's `number`, as an operand for each phi."""
        if not self.options:
            return [to_ir(cx, number, self.kind, "wrap" if type(number) is int else "python")]
        conditions: dict[_Option, list[ir.Value]] = {option: [] for option in self.options}
        for case in cases_of(number):
            conditions[_option(case.number, self.options)].append(case.condition)
        values = [to_ir(cx, number, kind, "wrap") for kind in self._held.values()]
        return values + [any_of(cx, each) for each in conditions.values()]

    def assemble(self, values: Iterator[ir.Value]) -> Scalar:
        """The inverse of `flatten`, from the next of `values`."""
        held = {type: next(values) for type in self._held}
        cases = tuple(
            Case(next(values), Scalar(held[o.type], o.weak) if isinstance(o, Kind) else o.value)
            for o in self.options
        )
        return Scalar(held[self.kind.type], self.kind.weak, cases=cases)


def with_constants(cx: Context, number: Any, constants: Sequence[Case]) -> Scalar | None:
    """A mixed number that is one of `constants` where its condition holds, and otherwise `number`.

    On those paths `number` must already hold the constant, converted. `None` if it cannot be.
    """
    if not isinstance(number, Scalar) or number.cases:
        return None
    conditions: dict[_Option, list[ir.Value]] = {}
    for condition, constant in constants:
        conditions.setdefault(_option(constant, [number_kind(number)]), []).append(condition)
    cases = [
        Case(any_of(cx, each), option.value)
        for option, each in conditions.items()
        if isinstance(option, _Constant)
    ]
    if not cases:
        return number
    layout = Layout.of([number, *(case.number for case in cases)])
    if layout is None:
        return None
    cases.append(Case(none_of(cx, [case.condition for case in cases]), number))
    value = convert_cases(cx, cases, number, layout.kind)
    return Scalar(value, layout.kind.weak, cases=tuple(cases))
