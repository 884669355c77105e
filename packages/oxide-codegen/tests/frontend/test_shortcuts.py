"""What the frontend does only to save time changes nothing that it gives."""

import numpy as np
import pytest

import oxide.lang as ox
from oxide.codegen.frontend.flow import loops
from oxide.codegen.frontend.source.excerpts import excerpt


def changed(x, n):
    total, pair = x[0], (x[1], x[2])
    for k in range(n):
        total += x[k]
        pair = pair[1], total
    x[0] = total + pair[0]


def left_alone(x, n):
    total = x[0]
    for k in range(n):
        if x.ndim == 2:
            total += x[k]
        x[k] = total


def partly_changed(x, n):
    pair = x[0], x[1]
    for k in range(n):
        pair = pair[0], pair[1] + x[k]
    x[0] = pair[0] + pair[1]


def widened(x, n):
    total = x[0]
    for k in range(n):
        total += ox.f64(x[k])
    x[0] = total


def needs_its_constant(x, n):
    count = ox.i32(2)
    for _ in range(n):
        count *= 1
    x[0] = sum(x[k] for k in ox.unroll(range(count)))


@pytest.mark.parametrize(
    ("function", "saved"),
    [(changed, 1), (left_alone, -1), (partly_changed, -1), (widened, -1), (needs_its_constant, 0)],
)
def test_guessing_what_a_loop_carries_changes_only_the_attempts(function, saved, monkeypatch):
    attempts, attempt = [], loops._Loop._attempt
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "0")
    monkeypatch.setattr(loops._Loop, "_attempt", lambda loop: attempts.append(1) or attempt(loop))

    def compiled():
        attempts.clear()
        return ox.kernel(function).compile(np.ones(9, "f4"), 5, target="sm_90a").ir, len(attempts)

    with_guesses, count = compiled()
    monkeypatch.setattr(loops._Loop, "_guess", lambda loop, assigned: None)
    assert compiled() == (with_guesses, count + saved)


TEXT = """\
import math
from a import (
    b, c)

@first(
    1,
)
@second
def f(x):
# A comment.
    return math.sin(x)

class C(Base):
    size = 1

    def g(
        self,
    ):
        return lambda: c.h()

    def h(self): ...
"""


@pytest.mark.parametrize(
    ("line", "kept", "added"),
    [(5, range(5, 13), ["import math"]), (19, range(16, 21), ["class C:", "import c"])],
)
def test_an_excerpt_is_one_function_at_its_own_lines(line, kept, added):
    lines, found = TEXT.split("\n"), excerpt(TEXT, line).split("\n")
    assert [found[at - 1] for at in kept] == [lines[at - 1] for at in kept]
    assert [text for at, text in enumerate(found, 1) if text and at not in kept] == added
