"""Union splitting: compiles an operation once for each type that a value may have at run time."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from oxide import ir
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.context import Context, PathEnded, PythonError
from oxide.codegen.frontend.faults import check, literal
from oxide.codegen.frontend.flow.join import switch
from oxide.codegen.frontend.kinds import Kind, kind_of, number_kind
from oxide.codegen.frontend.numbers import mixed
from oxide.codegen.frontend.numbers.comparison import compare, select
from oxide.codegen.frontend.numbers.conversion import convert
from oxide.codegen.frontend.structure import put_together, same, take_apart
from oxide.codegen.frontend.values import Case, Scalar, Union, is_constant


def split_union(cx: Context, value: Any, operation: Callable[[Any], Any]) -> Any:
    """`operation(value)`, compiled separately for each option if `value` is a `Union`.

    If Python would reject an option, such as `None` in a sum, that becomes a run-time check.
    """
    if not isinstance(value, Union):
        return operation(value)
    remaining = dict(enumerate(value.options))
    trying, control = 0, None

    def attempt(number: int) -> Any:
        nonlocal trying, control
        trying, control = number, cx.control()
        return operation(remaining[number])

    while True:
        start = cx.checkpoint()
        try:
            return switch(cx, value.tag, {number: partial(attempt, number) for number in remaining})
        except PythonError as error:
            if error.control != control:
                raise  # Only some threads with this option would reach the error.
            del remaining[trying]
            cx.restore(start)
            if not remaining:
                error.control = cx.control()
                raise
            check(cx, compare(cx, "ne", value.tag, trying), error.exception, literal(error.problem))


def split_unions(cx: Context, values: Sequence[Any], operation: Callable[..., Any]) -> Any:
    """`operation(*values)`, compiled for each combination of their options."""
    at = next((at for at, value in enumerate(values) if isinstance(value, Union)), None)
    if at is None:
        return operation(*values)
    before, after = values[:at], values[at + 1 :]
    return split_union(
        cx, values[at], lambda option: split_unions(cx, [*before, option, *after], operation)
    )


CommonKind = Callable[..., Kind | None]
"""Given the kinds of an operation's operands, the one that it converts them all to, if any."""

_Combination = tuple[Case, ...]


def split_types(
    cx: Context, operation: Callable[..., Any], *values: Any, common: CommonKind | None = None
) -> Any:
    """`operation(*values)`, compiled for each combination of the mixed numbers' types.

    Combinations with the same `common` kind share their code. `operation` must have no effects.
    """
    if not any(map(mixed.is_mixed, values)):
        return operation(*values)
    constants: list[_Combination] = []
    groups: dict[tuple[Kind | None, ...], list[_Combination]] = {}
    for combination in _combinations(values):
        plain = tuple(case.number for case in combination)
        kinds = tuple(map(kind_of, plain))
        if is_constant(plain):
            constants.append(combination)
        else:
            kind = common(*kinds) if common and all(kinds) else None
            groups.setdefault((kind,) * len(kinds) if kind else kinds, []).append(combination)
    if len(groups) == 1:
        (kinds,) = groups
        if (result := _without_branch(cx, operation, values, kinds, constants)) is not None:
            return result

    def apply(group: tuple[Sequence[Kind | None], list[_Combination]]) -> Any:
        columns = zip(values, group[0], zip(*group[1], strict=True), strict=True)
        return operation(*[_narrowed(cx, *column) for column in columns])

    options = [*(([None] * len(values), [each]) for each in constants), *groups.items()]
    tag: Any = len(options) - 1
    for number, (_, combinations) in enumerate(options[:-1]):
        holds = mixed.any_of(cx, [_condition(cx, each) for each in combinations])
        tag = select(cx, Scalar(holds), number, tag)
    return split_union(cx, Union(tag, tuple(options)), apply)


def _combinations(values: Sequence[Any]) -> list[_Combination]:
    """The possible combinations of cases. A repeated number, as in `x * x`, keeps one case."""
    siblings = [{case.condition for case in mixed.cases_of(value)} for value in values]
    return [
        combination
        for combination in itertools.product(*map(mixed.cases_of, values))
        if all(len(own.intersection(c.condition for c in combination)) == 1 for own in siblings)
    ]


def _condition(cx: Context, combination: _Combination) -> ir.Value:
    return mixed.all_of(cx, [case.condition for case in combination])


def _narrowed(cx: Context, value: Any, kind: Kind | None, possible: Sequence[Case]) -> Any:
    """`value` on a path where it is one of the `possible` cases, as `kind` if they are several."""
    cases = tuple({case.condition: case for case in possible}.values())
    if len(cases) == 1:
        return cases[0].number
    assert kind is not None
    return convert(cx, Scalar(value.value, value.weak, cases=cases), kind)


def _without_branch(
    cx: Context,
    operation: Callable[..., Any],
    values: Sequence[Any],
    kinds: Sequence[Kind | None],
    constants: Sequence[_Combination],
) -> Any:
    """The result with no branch, if the run-time type's code suits the constant cases; else `None`.

    It must give their exact result, converted. So `max(x, 0.0) * 2` is one multiplication.
    """

    def converted(numbers: Iterable[Any]) -> list[Any]:
        triples = zip(numbers, kinds, values, strict=True)
        return [convert(cx, n, k) if k and mixed.is_mixed(v) else n for n, k, v in triples]

    start, results = cx.checkpoint(), []
    with contextlib.suppress(PathEnded, CompileError):
        for combination in constants:
            plain = [case.number for case in combination]
            operands = converted(plain)
            if not all(map(_is_carried_exactly, values, kinds, operands)):
                break
            exact, typed = (_numbers_in(operation(*each)) for each in (plain, operands))
            if not (exact and len(exact) == len(typed) and is_constant((*exact, *typed))):
                break
            pairs = zip(exact, typed, strict=True)
            if not all(same(convert(cx, a, number_kind(b), "wrap"), b) for a, b in pairs):
                break
            results.append(exact)
    cx.restore(start)
    if len(results) < len(constants):
        return None
    result = operation(*converted(values))
    if not constants:
        return result
    conditions = [_condition(cx, combination) for combination in constants]
    numbers = [
        mixed.with_constants(cx, number, list(map(Case, conditions, exact)))
        for number, *exact in zip(_numbers_in(result), *results, strict=False)
    ]
    if not numbers or any(number is None for number in numbers):
        cx.restore(start)
        return None
    parts = take_apart(result)
    return put_together(parts[0], numbers) if parts else numbers[0]


def _is_carried_exactly(value: Any, kind: Kind | None, constant: Any) -> bool:
    """A constant `int` is unbounded, but its run-time form has only the bits of `kind`."""
    return not (kind and mixed.is_mixed(value) and type(constant) is int) or kind.type.holds(
        constant
    )


def _numbers_in(value: Any) -> Sequence[Any]:
    """The number itself, or the parts of a complex number or a tuple of numbers; else nothing."""
    parts = take_apart(value)
    numbers = parts[1] if parts else [value]
    return numbers if all(map(kind_of, numbers)) else []


def without(
    cx: Context, value: Union, option: Any, exception: type[Exception], message: str
) -> Any:
    """Narrow a union: check at run time that it is not `option`, and remove that."""
    number = next((n for n, candidate in enumerate(value.options) if candidate is option), None)
    if number is None:
        return value
    check(cx, compare(cx, "ne", value.tag, number), exception, literal(message))
    rest = {n: candidate for n, candidate in enumerate(value.options) if n != number}
    return switch(cx, value.tag, {n: partial(rest.__getitem__, n) for n in rest})
