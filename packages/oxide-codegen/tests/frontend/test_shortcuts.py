"""What the frontend does only to save time changes nothing that it gives."""

import numpy as np
import pytest

import oxide.lang as ox
from oxide.codegen.frontend import inlining, recordings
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


def reset(x, n):
    total = first = x[0]
    for k in range(n):
        x[k] = total
        total = first
    x[0] = total


def leaves_with_an_idle_number(x, n):
    pair = x[0], x[1]
    for k in range(n):
        if x[k] < 0:
            break
        pair = pair[0], pair[1] + x[k]
    x[0] = pair[0] + pair[1]


def idle_in_the_inner_loop(x, n):
    pair = x[0], x[1]
    for k in range(n):
        for j in range(k):
            pair = pair[0], pair[1] + pair[0] * x[j]
        pair = pair[0] + 1, pair[1]
    x[0] = pair[0] + pair[1]


def from_a_generator(x, n):
    total = x[0]
    for item in (x[k] for k in range(n)):
        total += item
    x[0] = total


def beside_an_optional(x, n):
    pair = x[0], (x[1] if x[2] > 0 else None)
    for k in range(n):
        if x.ndim == 2:
            pair = pair[0] + 1, None
        other = pair[1]
        x[k] = pair[0] if other is None else other


SAVED = {
    beside_an_optional: 0,
    changed: 1,
    left_alone: 0,
    partly_changed: 1,
    widened: -1,
    needs_its_constant: 0,
    reset: 0,
    leaves_with_an_idle_number: 0,
    from_a_generator: 1,
}


@pytest.mark.parametrize(("function", "saved"), SAVED.items())
def test_guessing_what_a_loop_carries_changes_only_the_attempts(function, saved, monkeypatch):
    attempts, attempt = [], loops._Loop._attempt
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "0")
    monkeypatch.setattr(loops._Loop, "_attempt", lambda loop: attempts.append(1) or attempt(loop))

    def compiled():
        attempts.clear()
        return ox.kernel(function).compile(np.ones(9, "f4"), 5, target="sm_90a").ir, len(attempts)

    with_guesses, count = compiled()
    monkeypatch.setattr(loops._Loop, "_guess", lambda loop: None)
    assert compiled() == (with_guesses, count + saved)


@pytest.mark.parametrize(
    "function", [*(f for f in SAVED if f is not needs_its_constant), idle_in_the_inner_loop]
)
def test_a_loop_with_guesses_gives_what_python_does(function):
    got, expected = (np.array([1, 2, 3, 4, -5, 6], "f4") for _ in "ab")
    ox.kernel(function)[1, 1](got, 5)
    function(expected, 5)
    assert got.tolist() == expected.tolist()


def shuffles(x):
    a, b = x[0], x[1]
    if a > 0:
        a = ox.warp.shuffle_xor(a, 1) + ox.warp.shuffle_xor(b, 1) + ox.warp.shuffle_xor(b, 2)
    x[0] = a + ox.warp.shuffle_xor(ox.i32(b), 1)


def equal_arguments(x):
    a, b = x[0], x[1]
    x[0] = np.fmax(a, a) + np.fmax(a, b) + np.fmax(b, a) + np.fmax(b, b)


def signed_zeros(x):
    x[0], x[1], x[2] = np.fmin(x[0], 0.0), np.fmin(x[1], -0.0), np.fmin(x[2], 0.0)


def on_an_idle_phi(x):
    pair = x[0], x[1]
    for k in range(len(x)):
        pair = pair[0], np.fmax(pair[0], x[k])
    x[0] = np.fmax(x[2], pair[1]) + np.fmax(x[3], pair[1])


def with_scratch_memory(x):
    for k in ox.unroll(range(3)):
        x[k] = ox.block.reduce(np.fmax, x[k])


def promoted(x):
    x[0] = np.fmax(x[0], x[1]) + np.fmax(x[2], x[3])
    x[1] = np.add(x[0], ox.i32(x[1]))
    x[2] = np.add(x[1], ox.i32(x[2]))


@pytest.mark.parametrize("target", ["sm_90a", "cpu"])
@pytest.mark.parametrize(
    "function",
    [shuffles, equal_arguments, signed_zeros, on_an_idle_phi, with_scratch_memory, promoted],
)
def test_a_memoised_call_gives_the_same_ir_at_the_same_lines(function, target, monkeypatch):
    replays, replay = [], recordings._replay
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "0")
    monkeypatch.setattr(recordings, "_replay", lambda *a: replays.append(a[1].ops) or replay(*a))

    def compiled():
        return ox.kernel(function, block=64).compile(np.ones(9, "f4"), target=target).ir

    memoised = compiled()
    assert any(replays)
    monkeypatch.setattr(inlining, "memoized", lambda cx, call, inline: inline())
    assert compiled() == memoised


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
