"""Runs: the few adjacent elements that a thread loads, scans and stores at once."""

import itertools
from collections.abc import Sequence
from typing import Any

import oxide.lang as ox
from oxide.kernels.dispatch.indexing import load_run, unravel
from oxide.kernels.scan.rules import Rule, Value

Arrays = tuple[Any, ...]


def load(arrays: Arrays, start: int, count: int) -> list[Value]:
    """From `start` in C order, an element of each array at a time. Beyond the end are zeros."""
    return list(zip(*[load_run(array, start, count) for array in arrays], strict=True))


def store(arrays: Arrays, start: int, values: Sequence[Value]) -> None:
    """Write a field of the values to each array. What lies beyond the end is dropped."""
    for field, array in ox.unroll(enumerate(arrays)):
        numbers = [array.dtype.type(value[field]) for value in values]
        if array.ndim == 1:
            ox.store_vector(array, start, numbers, clip=True)
            continue
        for k, number in ox.unroll(enumerate(numbers)):
            if start + k < array.size:
                array[unravel(start + k, array.shape)] = number


def terms(rule: Rule, elements: Sequence[Value], count: int) -> list[Value]:
    """The operands for the first `count` elements, and the identity in place of the rest."""
    return [rule.lift(each) if k < count else rule.identity for k, each in enumerate(elements)]


def scan_row(
    rule: Rule, run: Sequence[Value], carry: Value, exclusive: bool
) -> tuple[list[Value], Value]:
    """For a warp whose runs follow one another: this lane's results, and the next row's carry."""
    running = list(itertools.accumulate(run, rule.combine))
    through = ox.warp.scan(rule.combine, running[-1])
    earlier = ox.warp.shuffle_up(through, 1)
    before = rule.combine(carry, earlier) if ox.warp.rank > 0 else carry
    results = [rule.combine(before, value) for value in running]
    carry = rule.combine(carry, ox.warp.broadcast(through, ox.warp.size - 1))
    return [*map(rule.finish, [before, *results[:-1]] if exclusive else results)], carry
