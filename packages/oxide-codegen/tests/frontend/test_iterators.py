# ruff: noqa: B905

import itertools
import math

import numpy as np
import pytest

from .oracle import agrees, refusal

VALUES = np.array([3, 1, 4, 1, 5], np.float32)


def test_zip_does_not_advance_an_iterator_after_an_earlier_one_has_ended():
    def total(x):
        return sum(v for _, v in zip(range(len(x)), (x[j] for j in itertools.count())))

    def quotients(a):
        return list(zip((v for v in (1, 2)), (6 // v for v in (a, 2, a - 1))))

    agrees(total, VALUES)
    agrees(quotients, 1, 0)


def test_zip_steps_through_several_iterators_of_run_time_length():
    def f(x):
        parts = zip(reversed(x), enumerate(x, 1), map(abs, x[1:]), (v * v for v in x))
        return sum(a * i * b + c + d for a, (i, b), c, d in parts)

    agrees(f, VALUES)


def test_zip_reads_each_item_when_python_would():
    def running_sum(x):
        for i, a, b in zip(range(4), (x[j] for j in range(4)), (x[j + 1] for j in range(4))):
            x[i + 1] = a + b
        return x[4]

    agrees(lambda x: running_sum(np.array([x[0], x[1], x[2], x[3], x[4]])), VALUES)


def test_zip_of_two_generator_functions():
    def twice(v):
        yield v
        yield v + v

    def ends(x):
        yield x[0]
        yield x[-1]

    agrees(lambda a: list(zip(twice(a), twice(a + 1), strict=True)), 3)
    assert "only one generator" in refusal(lambda x: list(zip(ends(x), ends(x))), VALUES).problem


def test_zip_of_an_iterator_with_itself_is_refused():
    def pairs(a):
        items = iter((a, 2, 3, 4))
        return list(zip(items, items))

    assert "partly consumed" in refusal(pairs, 1).problem


def test_changes_made_during_iteration_are_seen_as_in_python():
    def f(a):
        items, table, seen = [1, 2, 3], {"a": 1, "b": 2}, []
        view = table.values()
        for v in reversed(items):
            items[0] = a
            seen.append(v)
        for _, v in table.items():
            table["b"] = a
            seen.append(v)
        for p, q in itertools.product(items, items):
            items[1] = 7
            seen.append(p * q)
        return seen, sum(view), len(view), list(reversed(table))

    agrees(f, 10)


def test_yield_from_gives_what_the_generator_returns():
    def inner(a):
        yield 1
        return a

    def outer(a):
        yield (yield from inner(a))

    agrees(lambda a: list(outer(a)), 5)


def test_next_needs_an_iterator():
    agrees(lambda a: next([a]), 1)


@pytest.mark.parametrize(
    "f",
    [
        lambda x, n: sum(b * a for a, b in itertools.pairwise(x)),
        lambda x, n: max(itertools.accumulate(x)),
        lambda x, n: list(itertools.accumulate((n, 2, 3), max, initial=1)),
        lambda x, n: sum(itertools.islice(itertools.count(), n)),
        lambda x, n: sum(itertools.islice(range(20), n, 4 * n, 2)),
        lambda x, n: list(itertools.combinations((n, 2.5, 3), 2)),
        lambda x, n: sum(i * 10 + j for i, j in itertools.combinations(range(n), 2)),
        lambda x, n: sum(itertools.repeat(2, n)),
        lambda x, n: list(itertools.starmap(divmod, [(n, 2), (7, 3)])),
        lambda x, n: sum(itertools.takewhile(lambda v: v < n, itertools.count())),
    ],
)
def test_itertools(f):
    agrees(f, (VALUES, 0), (VALUES, 4), (VALUES, -1))


def test_sum_of_python_floats_rounds_as_this_python_does():
    agrees(lambda a: (sum([a] * 10), sum((1e100, a, -1e100)), sum([0.1] * 10)), 0.1, math.inf)
    agrees(lambda a: (sum(a for _ in range(5000)), sum((1e100, a, -1e100, np.float32(1)))), 0.1)


def test_arguments_are_checked_as_in_python():
    agrees(lambda a: list(enumerate((7,), a)), np.int32(5))
    assert "must be an integer" in refusal(lambda a: list(enumerate((7,), a)), 1.5).problem
    assert "must be an integer" in refusal(lambda a: range(a, None), 1).problem
    assert "with one iterable" in refusal(lambda a: max(a, 1, default=3), 2).problem
