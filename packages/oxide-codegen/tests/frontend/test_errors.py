import math
import random
import traceback
from pathlib import Path

import numpy as np
import pytest

import oxide.lang as ox

from .oracle import refusal

X = np.zeros(100)
HOST_LIST = [1, 2]
counter = 0


def uses_a_missing_name(x):
    é = 1
    return é + sqrt(x)  # noqa: F821


def calls_it(x):
    return 2 * uses_a_missing_name(x)


@ox.kernel
def broken(out):
    out[0] = calls_it(out[1])


def test_an_error_shows_the_line_a_caret_and_the_calls():
    with pytest.raises(ox.CompileError) as caught:
        broken[1, 1](X)
    line = uses_a_missing_name.__code__.co_firstlineno + 2
    assert (caught.value.file, caught.value.line) == (__file__, line)
    assert str(caught.value).replace(__file__, "FILE").splitlines() == [
        "name `sqrt` is not defined",
        f"  at FILE:{line}, in uses_a_missing_name",
        "    return é + sqrt(x)  # noqa: F821",
        "               ^",
        f"  called from FILE:{line + 4}, in calls_it",
        "    return 2 * uses_a_missing_name(x)",
        f"  called from FILE:{line + 9}, in broken",
        "    out[0] = calls_it(out[1])",
        "  hint: did you mean `math.sqrt`?",
    ]


def test_an_error_comes_without_the_evaluators_frames_and_the_same_every_time():
    texts = []
    for _ in range(3):
        with pytest.raises(ox.CompileError) as caught:
            broken[1, 1](X)
        texts.append(str(caught.value))
        frames = traceback.extract_tb(caught.value.__traceback__)
        assert len(frames) <= 4
        assert "frontend" not in {Path(frame.filename).parent.name for frame in frames[1:]}
    assert len(set(texts)) == 1
    assert not broken.specializations


def with_try(x):
    try:
        return x[0]
    except IndexError:
        return 0


def with_class(x):
    class Local:
        pass


def assigns_a_global(x):
    global counter
    counter = 1


def changes_type(x):
    value = 1
    if x[0] > 0:
        value = (1, 2)
    return value


def grows_a_list(x):
    items = []
    for value in x:
        items.append(value)
    return items


def switches_lists(x):
    a, b = [1], [2]
    chosen = a if x[0] > 0 else b
    a[0] = 3
    return chosen[0]


def keeps_an_old_array(x):
    previous = np.zeros(100)
    for value in x:
        current = np.zeros(100)
        current[0] = previous[0] + value
        previous = current
    return previous[0]


def resumes_a_generator(x):
    values = (v for v in x)
    return next(values) + next(values)


def writes_a_global_array(x):
    X[0] = 1


CASES = {
    with_try: ("a kernel cannot use `try`", "test the condition first"),
    with_class: ("a kernel cannot use `class`", "outside the kernel"),
    assigns_a_global: ("a kernel cannot assign `counter`", "array argument"),
    changes_type: ("`value` has no single type", "one type on every path"),
    grows_a_list: ("a list changes length", "np.zeros(n, dtype)"),
    switches_lists: ("may be the same object as another", "in place"),
    keeps_an_old_array: ("from an earlier iteration", "before the loop"),
    resumes_a_generator: ("partly consumed", "call the generator function again"),
    writes_a_global_array: ("`X` is read-only", "ox.Disjoint"),
    (lambda x: HOST_LIST.append(1)): ("list that lives on the host", "copy it first"),
    (lambda x: x + 1): ("arrays of up to 64 elements", "for k in range(len(a))"),
    (lambda x: x[len(x) / 2]): ("an index must be an integer, not float", "`//`"),
    (lambda x: x[0, 0]): ("has 2 indices here", ""),
    (lambda x: x.shap): ("has no attribute `shap`", "did you mean `shape`?"),
    (lambda x: x.nonzero()): ("`.nonzero` of a 1-d array of float64 is not available", ""),
    (lambda x: np.zeros(len(x))): ("must be a constant", "ox.Const[int]"),
    (lambda x: np.zeros(10**6)[int(x[0])]): ("the limit is 262144", "as an argument"),
    (lambda x: [k for k in ox.unroll(range(len(x)))]): ("`unroll` needs a range", "ox.Const[int]"),  # noqa: C416
    (lambda x: random.random()): ("`random` cannot be called in a kernel", "before the launch"),
    (lambda x: open("file")): ("`open` cannot be called in a kernel", "before the launch"),  # noqa: SIM115
    (lambda x: calls_it(1, 2)): ("calls_it() takes 1 positional arguments, but 2 were given", ""),
    (lambda x: math.sin(x[0], 2)): ("`sin` takes 1 arguments, not 2", ""),
    (lambda x: len(x, x)): ("len() in a kernel: too many positional arguments", ""),
    (lambda x: broken(x)): ("a kernel cannot call or launch another kernel", "plain function"),
    (lambda x: syncthreads()): ("`syncthreads` is not defined", "`ox.block.sync()`"),  # noqa: F821
    (lambda x: ox.syncthreads()): ("has no attribute `syncthreads`", "`ox.block.sync()`"),
    (lambda x: ox.threadIdx.x): ("has no attribute `threadIdx`", "`ox.thread_idx`"),
    (lambda x: cuda.blockDim.x): ("`cuda` is not defined", "ox.thread_idx"),  # noqa: F821
    (lambda x: ox.grid(1)): ("Grid cannot be called", "`ox.index()`"),
    (lambda x: ox.shared.array(4, ox.f32)): ("has no attribute `array`", "ox.shared(shape, dtype)"),
    (lambda x: 3**10**9): ("over 65536 bits", ""),
    (lambda x: [0] * 10**9): ("at most 100000", ""),
    (lambda x: "ab" * 10**12): ("at most 100000", ""),
}


@pytest.mark.parametrize("function", CASES, ids=[problem for problem, _ in CASES.values()])
def test_refusals_say_what_to_write(function):
    error, (problem, hint) = refusal(function, X), CASES[function]
    assert problem in error.problem
    assert hint in error.hint
    assert error.file == __file__
    assert error.line in {line for *_, line in function.__code__.co_lines()}


def unrolls_for_ever(x):
    for _ in ox.unroll(range(10**12)):
        x[0] += 1


def inlines_for_ever(x):
    return inlines_for_ever(x)


def doubles_at_each_level(x, depth=40):
    return (
        x[0]
        if depth == 0
        else doubles_at_each_level(x, depth - 1) + doubles_at_each_level(x, depth - 1)
    )


def grows_for_ever(x):
    nest = ()
    while x[0] > 0:
        nest = (nest, nest)
    return nest


def doubles_a_tuple(x):
    items = (x[0],)
    for _ in ox.unroll(range(60)):
        items += items


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (unrolls_for_ever, "too large"),
        (inlines_for_ever, "nested over 100 deep"),
        (doubles_at_each_level, "too large"),
        (grows_for_ever, "no single type"),
        (doubles_a_tuple, "too large"),
    ],
)
def test_runaway_compilation_is_refused(function, problem):
    error = refusal(function, X)
    assert problem in error.problem
    assert len(str(error).splitlines()) < 30


def test_a_long_loop_over_constants_stays_a_loop():
    @ox.kernel
    def count(out):
        n = 0
        while n < 10**6:
            n += 1
        out[0] = n

    out = np.zeros(1)
    count[1, 1](out)
    assert out[0] == 10**6


def test_a_kernel_returns_nothing():
    with pytest.raises(ox.CompileError, match="a kernel cannot return int"):
        ox.kernel(lambda: 1)[1, 1]()
