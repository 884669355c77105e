"""The frontend marks the f64 arithmetic that the author did not ask for, and no other."""

import dataclasses
import math

import numpy as np
import pytest

import oxide.lang as ox
from oxide import ir

PYTHON = "Python numbers"


def causes(function):
    """The marks on `function(i, a, n, x, d)`, of an int, a float, an i32, an f32 and an f64."""

    @ox.kernel
    def kernel(a: float, n, x, d):
        i = ox.index()
        x[i] = function(i, a, n[i], x[i], d[i])

    kernel._options = dataclasses.replace(kernel._options, may_use_host=False)
    specs = map(ox.spec, (ox.i32, ox.f32, ox.f64))
    ops = ir.parse(kernel.compile(1.0, *specs, target="sm_90a").ir).body.walk()
    return {op.attributes["implicit_f64"] for op in ops if "implicit_f64" in op.attributes}


def total_of(first, term):
    def add_up(i, a, n, x, d):
        total = first
        for _ in range(i):
            total = total * 0.5 + term(n, x, d)
        return total

    return add_up


def root_in_an_f64_loop(i, a, n, x, d):
    total = 0.0
    for _ in range(i):
        total = np.sqrt(total) + d
    return total


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda i, a, n, x, d: i * 0.5, PYTHON),
        (lambda i, a, n, x, d: i / 2, PYTHON),
        (lambda i, a, n, x, d: math.sqrt(i), PYTHON),
        (lambda i, a, n, x, d: a**1.5, PYTHON),
        (lambda i, a, n, x, d: -a * x, PYTHON),
        (lambda i, a, n, x, d: x if a > 0 else 0, PYTHON),
        (lambda i, a, n, x, d: float(x) + 1, PYTHON),
        (lambda i, a, n, x, d: n * x, "i32 and f32"),
        (lambda i, a, n, x, d: n // x, "i32 and f32"),
        (lambda i, a, n, x, d: n < x, "i32 and f32"),
        (lambda i, a, n, x, d: math.hypot(n, x), "i32 and f32"),
        (lambda i, a, n, x, d: n / 2, "i32 and int"),
        (lambda i, a, n, x, d: np.sqrt(i), "int"),
        (lambda i, a, n, x, d: np.exp(a), "float"),
        (lambda i, a, n, x, d: (n * 2j).imag, "i32 and float"),
        (total_of(0.0, lambda n, x, d: n), "float and i32"),
        (total_of(ox.f32(0), lambda n, x, d: n), "f32 and i32"),
    ],
)
def test_implicit_f64_is_marked(function, cause):
    assert causes(function) == {cause}


@pytest.mark.parametrize(
    "function",
    [
        lambda i, a, n, x, d: a * x + 0.5,
        lambda i, a, n, x, d: i * x,
        lambda i, a, n, x, d: x * (math.sqrt(2) / 3),
        lambda i, a, n, x, d: ox.f32(n) / 2,
        lambda i, a, n, x, d: d * a + i * d + math.sqrt(d) + np.exp(d) + (d > n),
        lambda i, a, n, x, d: ox.f64(i) * 0.5,
        lambda i, a, n, x, d: ox.f64(n) * x,
        total_of(0.0, lambda n, x, d: x),
        total_of(0.0, lambda n, x, d: d),
        total_of(ox.f64(0), lambda n, x, d: n),
        root_in_an_f64_loop,
    ],
)
def test_f32_and_requested_f64_are_not(function):
    assert causes(function) == set()
