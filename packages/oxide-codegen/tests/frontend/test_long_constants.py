"""Long lists, tuples and dicts of constants are tables in memory, and give Python's values."""

import math
from typing import NamedTuple

import numpy as np
import pytest

import oxide.lang as ox
from oxide.codegen.frontend import evaluator

from .oracle import agrees, equal_values


class Point(NamedTuple):
    x: int
    weight: float


N = 1200
INTS = [i * 7919 % 10007 - 5000 for i in range(N)]
WIDE = (*(i * 2**52 + 1 for i in range(N - 1)), -(2**63))
FLOATS = [*(i / 7 for i in range(N - 3)), -0.0, math.inf, math.nan]
BOOLS = [i % 3 == 0 for i in range(N)]
HALVES = list(np.arange(N, dtype=np.float16) / 8)
COMPLEX = [complex(i, -i / 2) for i in range(N)]
TRIPLES = [(i, i / 2, (i % 2 == 0, 9)) for i in range(N)]
POINTS = [Point(i, i / 4) for i in range(N)]
PAIRS = [[i, i / 2] for i in range(N)]
GRID = [[row * 100 + column for column in range(50)] for row in range(40)]
RAGGED = [list(range(row, 2 * row)) for row in range(60)]
CUBE = [[[a * b - c for c in range(13)] for b in range(12)] for a in range(11)]
TWO_ROWS = tuple(INTS[:600]), tuple(INTS[600:])
MIXED = [i if i % 3 else i + 0.5 for i in range(N)]
OPTIONAL = [None if i % 5 == 0 else i for i in range(N)]
WORDS = [("a", "bb", "ccc")[i % 3] for i in range(N)]
SQUARES = {i * 37 % 4001 - 9: i * i for i in range(N)}
BY_PAIR = {divmod(i, 50): i / 2 for i in range(N)}
BY_FLOAT = {i / 4: (i, -i) for i in range(N)}
MEMBERS = set(INTS)

POSITIONS = (0, 1, 77, N - 1, -1, -2, -3, -N, N, -N - 1)


def lines_of_ir(function, *arguments):
    @ox.kernel
    def show(arguments):
        print(function(*arguments))

    return len(show.compile(arguments, target="sm_75").ir.splitlines())


def is_a_table(function, *cases, **options):
    agrees(function, *cases, **options)
    assert lines_of_ir(function, *(cases[0] if type(cases[0]) is tuple else cases[:1])) < N


@pytest.mark.usefixtures("assembled")
def test_an_index_gives_the_item_with_its_type():
    is_a_table(lambda i: (INTS[i], WIDE[i], FLOATS[i], BOOLS[i], HALVES[i]), *POSITIONS)
    is_a_table(lambda i: (COMPLEX[i], TRIPLES[i], POINTS[i].weight, POINTS[i][0]), *POSITIONS)


def test_items_of_several_types():
    is_a_table(lambda i: MIXED[i], *POSITIONS, compare=equal_values)
    is_a_table(lambda i: (OPTIONAL[i] or -1, len(WORDS[i])), *POSITIONS)


def test_nested_sequences():
    cases = [(0, 0), (7, 3), (-1, -1), (10, 9), (10, 10), (39, 50), (60, 0), (1, -2), (1, 599)]
    is_a_table(lambda i, j: (GRID[i][j], GRID[i][2], len(GRID[i])), *cases)
    is_a_table(lambda i, j: (RAGGED[i][j], RAGGED[i][0], sum(RAGGED[i])), *cases)
    is_a_table(lambda i, j: (CUBE[i][j][i], j in GRID[i]), *cases)
    is_a_table(lambda i, j: TWO_ROWS[i][j], *cases)

    def unpack(i):
        whole, half = PAIRS[i]
        return whole, half, PAIRS[i][0]

    is_a_table(unpack, *POSITIONS)


def test_searches():
    keys = (INTS[5], INTS[-1], min(INTS), max(INTS), 10**12, -5001, np.uint8(200), 2919.0, 0.5)
    is_a_table(lambda x: (x in INTS, x in MEMBERS, x in SQUARES, INTS.count(x)), *keys)
    is_a_table(lambda x: INTS.index(x), *keys[:6])
    is_a_table(lambda x: (x in FLOATS, x in MIXED, x in OPTIONAL), 1.0, 3.5, 5.0, 0.1)


def test_dicts():
    is_a_table(lambda key: SQUARES[key], -9, 28, max(SQUARES), -10, 10**6, 28.0, True)
    is_a_table(lambda key: SQUARES.get(key, -1), -9, 28, -10)
    is_a_table(lambda a, b: BY_PAIR[a, b], (0, 0), (23, 49), (3, 50))
    is_a_table(lambda key: BY_FLOAT[key], 0.25, 299.75, 0.3, 2)


def test_iteration():
    def weigh(x):
        total = 0
        for position, (a, b) in enumerate(zip(INTS, reversed(BOOLS), strict=True)):
            if a == x:
                break
            total += position * a * b
        for row in GRID:
            for item in row:
                total ^= item + x
        return total, sum(key * value % x for key, value in SQUARES.items())

    is_a_table(weigh, 3, INTS[900])
    is_a_table(lambda x: sum(x for item in MIXED if type(item) is int), 2)


def test_a_loop_that_needs_constants_still_gets_them():
    numbers = tuple(range(300))

    def build(x):
        kept = []
        for number in numbers:
            if number % 100 == 0:
                kept.append(number + x)
        return tuple(kept), len(np.zeros(sum(numbers) % 7))

    agrees(build, 1)


def test_a_list_that_changes_while_it_is_iterated_over():
    def carry(x):
        numbers, total = INTS[:300], 0
        for number in numbers:
            numbers[-1] = x
            total += number
        return total

    agrees(carry, 5)
    is_a_table(lambda x: sum(number * x for number in INTS[1:]), 3)


def test_a_changed_item_is_seen():
    table, grid, mapping = list(INTS), [list(row) for row in GRID], dict(SQUARES)

    def read(i):
        return table[i], grid[i][i], mapping[i - 14]

    agrees(read, 5)
    table[:] = map(float, table)
    agrees(read, 5)
    grid[5][5] = -1
    agrees(read, 5)
    mapping[-9] = 2**40
    agrees(read, 5)


@pytest.mark.usefixtures("assembled")
def test_a_list_may_outgrow_constant_memory():
    numbers, small = [i / 3 for i in range(10_000)], ox.ConstantTable([1.0, 2.0])

    @ox.kernel
    def look(out: ox.Mut, i: int):
        out[0] = numbers[i] + small[i & 1]

    look[1, 1](out := np.zeros(1), 9999)
    assert out[0] == 3335


def test_a_row_of_the_host_cannot_be_changed():
    @ox.kernel
    def change(i: int):
        GRID[i][0] = 1

    with pytest.raises(ox.CompileError, match="lives on the host"):
        change[1, 1](0)


def test_a_long_tuple_is_read_once_for_all_iterations(monkeypatch):
    lifted, lift = [], evaluator._lifted_items

    def counting(cx, items, name):
        lifted.append(name)
        return lift(cx, items, name)

    monkeypatch.setattr(evaluator, "_lifted_items", counting)
    agrees(lambda x: x + sum(WIDE[i] % 7 for i in range(300)), 1)
    assert lifted.count("WIDE") == 1
