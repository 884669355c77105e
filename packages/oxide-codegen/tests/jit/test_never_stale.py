import collections
import functools
import math
import subprocess
import sys
import types

import numpy as np
import pytest

import oxide.lang as ox

SCALE = 1
SETTINGS = types.SimpleNamespace(offset=0, nested={"values": [1, 2]})
LOOKUP = np.arange(3)


def helper(v, extra=0):
    return v + extra


class Model:
    gain = 1

    def apply(self, v):
        return v * self.gain


MODEL = Model()


@ox.kernel
def evaluate(f, out):
    out[0] = f()


def run(f):
    out = np.zeros(1)
    evaluate[1, 1](f, out)
    return out[0]


def everything():
    values = SETTINGS.nested["values"]
    return (
        MODEL.apply(helper(SCALE)) + SETTINGS.offset + values[1] + len(values) + LOOKUP[2] + abs(-1)
    )


CHANGES = {
    "a global": lambda patch: patch.setitem(globals(), "SCALE", 1234),
    "a global's type": lambda patch: patch.setitem(globals(), "SCALE", 0.5),
    "an attribute": lambda patch: patch.setattr(SETTINGS, "offset", 7),
    "a dict's item": lambda patch: patch.setitem(SETTINGS.nested, "values", [5, 6, 7]),
    "a helper": lambda patch: patch.setitem(globals(), "helper", lambda v: -v),
    "a helper's default": lambda patch: patch.setattr(helper, "__defaults__", (9,)),
    "a helper's code": lambda patch: patch.setattr(
        helper, "__code__", (lambda v, extra: 8).__code__
    ),
    "a class attribute": lambda patch: patch.setattr(Model, "gain", 3),
    "a method": lambda patch: patch.setattr(Model, "apply", lambda self, v: 50),
    "a new instance attribute": lambda patch: patch.setitem(vars(MODEL), "gain", 4),
    "an array": lambda patch: patch.setitem(globals(), "LOOKUP", np.float32([0, 0, 2.5])),
    "a shadowed builtin": lambda patch: patch.setitem(globals(), "abs", lambda v: v),
}


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_takes_effect_and_so_does_undoing_it(change, monkeypatch):
    before = everything()
    assert run(everything) == before
    change(monkeypatch)
    assert run(everything) == everything() != before
    monkeypatch.undo()
    assert run(everything) == before


def test_elements_changed_in_place_take_effect():
    items, table, zero = [1, [2]], np.array([10]), [0.0]

    @ox.kernel
    def read(out):
        out[0] = items[0] + items[1][0] + table[0] + np.copysign(100, zero[0])

    out = np.zeros(1)
    for container, value, expected in [
        (items, 1, 113),
        (items, 2, 114),
        (items[1], 3, 115),
        (table, 0, 105),
        (zero, -0.0, -95),
    ]:
        container[0] = value
        read[1, 1](out)
        assert out[0] == expected


def test_the_kernels_own_closure_is_watched():
    @ox.kernel
    def read(out):
        out[0] = value

    out = np.zeros(1)
    for value in (1, 2, 1, 1):
        read[1, 1](out)
        assert out[0] == value
    assert len(read.specializations) == 2


def test_a_kernel_that_keeps_recompiling_warns():
    @ox.kernel
    def read(out):
        out[0] = value

    value = 0

    def sweep():
        nonlocal value
        for value in range(20):  # noqa: B007
            read[1, 1](np.zeros(1))

    with pytest.warns(RuntimeWarning, match="keeps recompiling"):
        sweep()


def test_new_captured_values_do_not_recompile():
    def scaled(factor, table):
        return lambda offset=factor: factor * table[0] + offset

    assert run(scaled(1.0, np.ones(1))) == 2
    before = len(evaluate.specializations)
    assert [run(scaled(k / 2, np.full(1, 3.0))) for k in range(4)] == [0, 2, 4, 6]
    assert len(evaluate.specializations) == before


def test_bind_takes_a_snapshot(monkeypatch):
    out = np.zeros(1)
    bound = evaluate[1, 1].bind(lambda: SCALE, out)
    monkeypatch.setitem(globals(), "SCALE", 5)
    bound()
    assert out[0] == 1


SCRIPT = """
import numpy as np, oxide.lang as ox
from neighbour import helper
CONSTANT = {constant}
@ox.kernel
def k(out):
    out[ox.index()] = CONSTANT + helper() {operator} ox.index()
out = np.zeros(2, int)
k[1, 2](out)
print(out.tolist())
"""


def test_edits_between_runs_take_effect_and_the_rest_comes_from_the_cache(tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(cache))

    def run_script(constant, returned, operator):
        (tmp_path / "main.py").write_text(SCRIPT.format(constant=constant, operator=operator))
        (tmp_path / "neighbour.py").write_text(f"def helper():\n    return {returned}\n")
        return subprocess.check_output(
            [sys.executable, "-B", tmp_path / "main.py"], text=True
        ).strip()

    def entries():
        return {path.name: path.stat().st_ino for path in cache.iterdir()}

    assert run_script(123, 1, "+") == "[124, 125]"
    first = entries()
    assert run_script(123, 1, "+") == "[124, 125]"
    assert entries() == first != {}
    assert run_script(1234, 1, "+") == "[1235, 1236]"
    assert run_script(123, 2, "+") == "[125, 126]"
    assert run_script(123, 1, "-") == "[124, 123]"


def test_containers_that_host_code_read_at_compile_time():
    weights, queue, fields = [1.0], collections.deque(), [("a", "i4")]
    nested, other = {"a": [1]}, {"a": [1]}

    def keyword(*, k=1):
        return k

    fixed = functools.partial(keyword, k=3)
    cases = [
        (lambda: math.fsum(weights), lambda: weights.append(2.0)),
        (lambda: 5.0 in frozenset(weights), lambda: weights.append(5.0)),
        (lambda: bool(queue), lambda: queue.append(1)),
        (lambda: np.zeros(1, fields).itemsize, lambda: fields.append(("b", "i4"))),
        (lambda: nested == other, lambda: nested["a"].append(1)),
        (lambda: keyword(), lambda: keyword.__kwdefaults__.update(k=2)),
        (lambda: fixed(), lambda: fixed.keywords.update(k=9)),
    ]
    for f, change in cases:

        @ox.kernel
        def by_name(out):
            out[0] = f()  # noqa: B023

        before, after = np.zeros(1), np.zeros(1)
        by_name[1, 1](before)
        change()
        by_name[1, 1](after)
        assert before[0] != after[0] == f()
