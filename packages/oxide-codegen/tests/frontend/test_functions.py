import functools
import itertools
import operator
import statistics
from typing import NamedTuple

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import agrees, in_kernel, refusal


def flexible(a, /, b=2, *rest, c, d=4, **more):
    return a, b, rest, c, d, len(more), more.get("e", 0)


def test_every_kind_of_parameter():
    agrees(lambda n: flexible(n, c=3), 1)
    agrees(lambda n: flexible(*(n, 5, 6, 7), **{"c": n, "e": 9}, d=0), 1)


def test_closures_see_later_assignments_and_nonlocal():
    def counter(n):
        count = 0

        def bump(by=1):
            nonlocal count
            count += by * scale
            return count

        scale = 2
        for i in range(n):
            if bump(i) > 10:
                scale = 1
        return count

    agrees(counter, 0, 3, 8)


def test_functions_are_passed_and_returned():
    def adder(amount):
        if amount < 0:
            return lambda v: v - amount
        return lambda v: v + amount

    def compose(f, g):
        return lambda v: g(f(v))

    agrees(lambda a, b: compose(adder(a), adder(b))(10), (1, 2), (-3, 4))


def test_defaults_are_bound_when_the_function_is_made():
    agrees(lambda n: [f() for f in [lambda k=k: k * n for k in range(3)]], 5)
    agrees(lambda n: [f() for f in [lambda: k * n for k in range(3)]], 5)  # noqa: B023


def twice(function):
    @functools.wraps(function)
    def wrapper(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return wrapper


@twice
@functools.cache
def square(x):
    return x * x


def test_decorators_functools_and_operator():
    triple = functools.partial(operator.mul, 3)

    def use(n):
        @twice
        def local(v):
            return v + 1

        product = functools.reduce(operator.mul, range(1, n), 1)
        pick = operator.itemgetter(1, 0)((n, 2)), operator.attrgetter("real")(n)
        return square(n), local(n), triple(n), functools.partial(pow, exp=2)(n), product, pick

    agrees(use, 1, 6)


def test_a_helper_from_the_standard_library():
    agrees(lambda a, b, c: statistics.median([a, b, c]), (3.0, 1.0, 2.0), (1.0, 5.0, 9.0))


def fibonacci(n) -> int:
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


def test_recursion_to_a_run_time_depth():
    agrees(fibonacci, 0, 1, 2, 15)
    agrees(lambda: fibonacci(20))


def test_recursion_keeps_each_calls_own_variables():
    def paths(x, row, limit) -> tuple[float, int]:
        if row == len(x):
            return 1.0, 1
        seen = np.zeros(2, np.int64)
        total, count = 0.0, 0
        for col in range(0, limit, 2):
            seen[col % 2] += row
            weight, ways = paths(x, row + 1, col + 2)
            total += weight * x[row, col]
            count += ways + int(seen[0])
        return total, count

    agrees(lambda x: paths(x, 0, 5), np.arange(24.0).reshape(4, 6))


def test_recursion_that_assigns_outer_variables():
    def hanoi(n):
        moves = 0

        def move(disks) -> None:
            nonlocal moves
            if disks:
                move(disks - 1)
                moves += 1
                move(disks - 1)

        move(n)
        return moves

    agrees(hanoi, 0, 1, 10)


def test_too_deep_a_recursion_raises():
    def depth(n) -> int:
        return 0 if n == 0 else 1 + depth(n - 1)

    def endless(n) -> int:
        return endless(n + 1)

    assert in_kernel(depth, 199) == "199"
    for function in (depth, endless):
        with pytest.raises(RecursionError, match="200"):
            in_kernel(function, 200)


def test_each_thread_recurses_on_its_own():
    @ox.kernel
    def table(out: ox.Disjoint):
        i = ox.index()
        out[i] = fibonacci(i % 12)

    out = np.zeros(64, np.int64)
    table[2, 32](out)
    assert out.tolist() == [fibonacci(i % 12) for i in range(64)]


def test_recursion_needs_an_annotation_unless_it_ends_on_constants():
    def power(x, n):
        return 1 if n == 0 else x * power(x, n - 1)

    agrees(lambda x: power(x, 5), 3)
    assert "return annotation" in refusal(power, 3, 5).hint


def primes(limit):
    for n in range(2, limit):
        if all(n % d for d in range(2, n)):
            yield n


def test_generators_with_break_and_continue():
    def pairs(limit):
        yield 0, 0
        yield from enumerate(primes(limit), start=1)

    def use(limit, stop):
        total = 0
        for position, prime in pairs(limit):
            if prime == 5:
                continue
            if prime > stop:
                break
            total += position * prime
        else:
            total = -total
        return total

    agrees(use, (0, 5), (30, 100), (30, 12))


def test_a_generator_runs_only_when_it_is_consumed():
    def use(n):
        scale = 1
        values = (scale * k for k in range(n))
        scale = 10
        return sum(values), sum(values)

    agrees(use, 4)


def test_comprehensions():
    def use(n):
        grid = [[n * row + col for col in range(3) if col != 1] for row in range(2)]
        table = {name: -value for name, value in zip("ab", grid[1], strict=True)}
        return grid, tuple(v for row in grid for v in row), table["b"], 2 in {k + 1 for k in (0, 1)}

    agrees(use, 10)


def test_iteration_builtins_on_arrays():
    def use(x, y):
        dot = sum(a * b for a, b in zip(x, y, strict=False))
        weighted = sum(i * v for i, v in enumerate(reversed(x)))
        best = max(range(len(x)), key=lambda i: x[i])
        positive = sum(map(abs, filter(lambda v: v > 0, x)))
        return dot, weighted, best, min(x), positive, any(v > 8 for v in x), all(y), next(iter(y))

    agrees(use, (np.array([3, -1, 9, 4]), np.array([2, 5, 0])))


def test_iteration_builtins_on_nothing():
    agrees(lambda n: max(range(n)), 0, 3)
    agrees(lambda n: min(range(n), default=-1), 0, 3)
    agrees(lambda n: next((k for k in range(n) if k > 1), None), 0, 3)
    agrees(lambda n: functools.reduce(operator.sub, range(n)), 0, 4)
    agrees(lambda n: sum(1 for _ in zip(range(n), range(3), strict=True)), 2, 3, 4)


def test_sorting_and_itertools():
    def use(a, b, c):
        count = sum(i * j for i, j in itertools.product(range(a), itertools.chain((1, 2), (b,))))
        first = next(k for k in itertools.count(c) if k % 7 == 0)
        return sorted([a, b, c]), sorted((a, b, c), key=lambda v: v % 3, reverse=True), count, first

    agrees(use, (3, 1, 2), (4, 7, 1))


def test_reversed_ranges():
    agrees(
        lambda a, b, c: sum(i * k for i, k in enumerate(reversed(range(a, b, c)))),
        (1, 11, 3),
        (9, 0, -2),
        (4, 4, 1),
    )


class Pair(NamedTuple):
    low: int
    high: int = 9


def test_unroll_makes_the_counter_a_constant():
    def use(n):
        mixed = (n, 2.5, Pair(n))
        return [type(mixed[k]).__name__ for k in ox.unroll(range(3))]

    agrees(use, 1)
