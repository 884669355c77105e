"""Kernels call helpers that the real Numba has decorated."""

import dataclasses
import importlib
import math
import os
import subprocess
import sys

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.tools
numba = pytest.importorskip("numba")
cuda = importlib.import_module("numba.cuda")

GAIN = 2.0


@numba.njit(fastmath=True)
def norm(v, power=2):
    total = 0.0
    for k in numba.prange(len(v)):
        total += v[k] ** power
    return math.sqrt(total)


@numba.jit
def scaled(x):
    return GAIN * x


@cuda.jit(device=True)
def offset(x):
    return scaled(x) + numba.int32(2.75) + np.zeros(1, numba.float32)[0]


@numba.vectorize
def relu(x):
    return x if x > 0 else 0.0


@ox.kernel
def apply(function, x: ox.Array, out: ox.Disjoint):
    for i in ox.grid_stride(len(out)):
        out[i] = function(x[i])


def applied(function, x):
    out = rt.zeros(len(x), np.float64)
    apply.over(len(x))(function, rt.asarray(x), out)
    return out.to_numpy().tolist()


def test_each_kind_of_helper(assembled):
    rows = np.array([[3.0, -4, 0], [1, 2, -2]])
    found = applied(lambda v: offset(norm(v, power=2)) + sum(relu(v)), rows)
    assert found == [2 * norm(v) + 2 + sum(relu(v)) for v in rows]


def test_a_helper_is_an_argument_or_an_attribute():
    @dataclasses.dataclass
    class Model:
        activation: object

        def __call__(self, x):
            return self.activation(x)

    class Plain:
        __call__ = Model.__call__

    plain, x = Plain(), np.array([-1.0, 2.0])
    for helper in scaled, relu, scaled:
        plain.activation = helper
        for function in (helper, Model(helper), plain) * 3:
            assert applied(function, x) == [*map(helper, x)]
        assert ok.map(helper, x).tolist() == [*map(helper, x)]


def test_what_a_helper_reads_is_never_stale(monkeypatch):
    for gain in 2.0, 2.0, 2.0, 5.0:
        monkeypatch.setitem(globals(), "GAIN", gain)
        assert applied(offset, np.ones(1)) == [gain + 2]


def test_a_signature_converts_the_arguments_and_the_result():
    def third(x):
        return x / 3

    x = np.array([1, 100], np.float32)
    for helper in (
        numba.njit("float64(float64)")(third),
        numba.njit("int32(float32)")(third),
        numba.njit(["int64(int64)", "float64(float64)"])(third),
        numba.vectorize(["int64(int64)", "float64(float64)"])(third),
    ):
        assert applied(helper, x) == [*map(helper, x)]


def test_typed_locals_are_refused():
    @numba.njit(locals={"y": numba.float32})
    def narrowed(x):
        y = x
        return y

    with pytest.raises(ox.CompileError, match="`narrowed` is decorated with `locals=`"):
        applied(narrowed, np.ones(1))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: cuda.threadIdx.x == 0, "in Oxide this is `ox.thread_idx`"),
        (lambda x: cuda.grid(1), "Numba's `grid` has no meaning in a kernel"),
        (lambda x: cuda.shared.array(4, numba.float32), "Numba's `shared` has no meaning"),
    ],
)
def test_numbas_own_intrinsics_are_refused(function, message):
    with pytest.raises(ox.CompileError, match=message):
        applied(cuda.jit(device=True)(function), np.ones(1))


PROGRAM = """
import os, sys, numba, numpy as np, oxide.lang as ox
RESULT, SHIFT = os.environ["RESULT"], int(os.environ["SHIFT"])

@numba.njit(f"{RESULT}(float64)")
def helper(x):
    return x / <<DIVISOR>> + numba.float32(SHIFT)

@ox.kernel
def kernel(out):
    out[0] = helper(out[0])

kernel[1, 1](out := np.ones(1))
print(out[0], "oxide.ir.passes" in sys.modules)
"""


@pytest.mark.slow
def test_the_disk_cache_sees_through_a_helper(tmp_path):
    def run(divisor, result, shift):
        (script := tmp_path / "program.py").write_text(PROGRAM.replace("<<DIVISOR>>", divisor))
        names = {"OXIDE_CACHE_DIR": str(tmp_path), "RESULT": result, "SHIFT": shift}
        command = [sys.executable, "-B", script]
        return subprocess.check_output(command, env=os.environ | names, text=True).split()

    assert run("2", "float64", "0") == ["0.5", "True"]
    assert run("2", "float64", "0") == ["0.5", "False"]
    assert run("2", "float64", "1") == ["1.5", "True"]
    assert run("2", "int64", "1") == ["1.0", "True"]
    assert run("4", "float64", "1") == ["1.25", "True"]
