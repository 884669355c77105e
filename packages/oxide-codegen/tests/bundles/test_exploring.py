"""Symbolic arithmetic against Python's, and the search for every path."""

import itertools
import math
import operator

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oxide.runtime as rt
from oxide.codegen.aot.exploring import Case, Explorer, Symbol
from oxide.codegen.aot.expressions import value_at
from oxide.codegen.aot.sampling import Domain
from oxide.runtime.bundles.program import case_key


def explored(function, *ranges):
    """A function that follows the decision tree, and the number of its cases."""
    explorer = Explorer()
    variables = [explorer.expressions.variable(int, each) for each in ranges]

    def run():
        try:
            return explorer.expression_of(function(*(Symbol(explorer, v) for v in variables)))
        except (ZeroDivisionError, ValueError) as error:
            return type(error)

    tree = explorer.explore(Case(Domain.whole(variables, ranges), {}), run, 4096)

    def follow(*numbers):
        case, point = tree, dict(zip(variables, numbers, strict=True))
        while case.parts:
            case = case.parts[case_key(value_at(case.expression, point))]
        if isinstance(case.outcome, type):
            return case.outcome
        value = value_at(case.outcome, point)
        assert type(value) is not int or case.outcome.low <= value <= case.outcome.high
        return value

    return follow, len([*tree.leaves()])


OPERATIONS = [
    *(getattr(operator, name) for name in ("add", "sub", "mul", "floordiv", "mod", "xor", "or_")),
    *(getattr(operator, name) for name in ("and_", "eq", "ne", "lt", "le", "gt", "ge")),
    *(min, max, rt.symbolic.minimum, rt.symbolic.maximum, rt.symbolic.gcd),
    lambda a, b: a << b % 70,
    lambda a, b: a >> b % 9 - 1,
    lambda a, b: -a + abs(b),
    lambda a, b: (~(a + 0)).bit_length(),
    lambda a, b: math.ceil(a / b),
]
TREES = st.recursive(
    st.sampled_from("xy") | st.integers(-9, 17),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=9,
)


@settings(max_examples=400)
@given(TREES, st.integers(-4, 3), st.integers(-4, 3))
def test_every_point_gets_pythons_value(tree, first, second):
    def function(x, y, tree=tree):
        if type(tree) is not tuple:
            return {"x": x, "y": y}.get(tree, tree)
        return tree[0](function(x, y, tree[1]), function(x, y, tree[2])) + 0

    ranges = range(first, first + 7), range(second, second + 19, 3)
    follow, _ = explored(function, *ranges)
    for point in itertools.product(*ranges):
        try:
            expected = function(*point)
        except (ZeroDivisionError, ValueError) as error:
            expected = type(error)
        assert follow(*point) == expected


def test_equal_lengths_need_no_case():
    def function(b, n):
        return (b * n * 768 // (n * 64) == 12 * b) + ((n + 1) * 4 % 4 == 0) + (n * 2 > 1)

    follow, cases = explored(function, range(1, 2**30), range(1, 2**30))
    assert (follow(3, 5), cases) == (3, 1)


@pytest.mark.parametrize(
    ("condition", "point"),
    [
        (lambda m, n: n == 123_456_789, (5, 123_456_789)),
        (lambda m, n: 1_000_003 < n < 1_000_041 and n % 37 == 1, (5, 1_000_037)),
        (lambda m, n: m == n and n == 77_777, (77_777, 77_777)),
        (lambda m, n: m * n == 99_991, (1, 99_991)),
        (lambda m, n: m % 4096 == 0 and n % 64 == 0 and m * n > 2**45, (2**28, 2**20)),
        (lambda m, n: m == 3 * n + 1 and n > 10**8, (3 * 10**8 + 4, 10**8 + 1)),
        (lambda m, n: m + n < 5 and m > n, (3, 1)),
    ],
)
def test_a_rare_case_is_found_in_ranges_too_large_to_list(condition, point):
    follow, _ = explored(condition, range(1, 2**30), range(1, 2**30))
    assert follow(*point) is True
    assert follow(point[0] + 1, point[1] + 2) is False
