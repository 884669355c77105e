"""Which kernels are plain, and which of their sums are fused."""

import math
import re

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir
from oxide.codegen.llvm import arithmetic
from oxide.ir.analysis import first_cooperation


def evaluate(function, x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = function(x[0, i], x[1, i], x[2, i], x[3, i])


fused, fast = ox.kernel(evaluate), ox.kernel(fast_math=True)(evaluate)


def in_a_branch(a, b, c, d):
    product = a * b
    return product + c if d > 0 else product


def in_a_loop(a, b, c, d):
    product = a * b
    for _ in range(2 + int(d > 0)):
        c = c + product
    return c


def by_hand_in_a_loop(a, b, c, d):
    c = ox.fma(a, b, ox.fma(a, b, c))
    return ox.fma(a, b, c) if d > 0 else c


def invariant_first(a, b, c, d):
    for _ in range(2):
        c = a * b + c * d
    return c


RULES = {
    "sum": (lambda a, b, c, d: a * b + c, lambda a, b, c, d: ox.fma(a, b, c)),
    "minus a number": (lambda a, b, c, d: a * b - c, lambda a, b, c, d: ox.fma(a, b, -c)),
    "minus a product": (lambda a, b, c, d: c - a * b, lambda a, b, c, d: ox.fma(-a, b, c)),
    "negated": (lambda a, b, c, d: c - -(a * b), lambda a, b, c, d: ox.fma(a, b, c)),
    "two products": (lambda a, b, c, d: a * b - c * d, lambda a, b, c, d: ox.fma(a, b, -(c * d))),
    "builtin": (lambda a, b, c, d: sum((a * b,), c), lambda a, b, c, d: ox.fma(a, b, c)),
    "square": (lambda a, b, c, d: a**2 + 0.75, lambda a, b, c, d: ox.fma(a, a, 0.75)),
    "branch": (in_a_branch, lambda a, b, c, d: ox.fma(a, b, c) if d > 0 else a * b),
    "loop": (in_a_loop, by_hand_in_a_loop),
    "invariant": (invariant_first, lambda a, b, c, d: ox.fma(ox.fma(c, d, a * b), d, a * b)),
}


def results(kernel, function, dtype):
    x = np.random.default_rng(0).standard_normal((4, 64)).astype(dtype)
    out = np.zeros(64, dtype)
    kernel.over(64)(function, x, out)
    return x, out


@pytest.mark.parametrize("dtype", [ox.f32, ox.f64, ox.f16, ox.bf16])
def test_sums_are_fused_by_the_rule(dtype):
    device = rt.default_device()
    if dtype is ox.bf16 and device.arch == "sm_75":
        pytest.skip("needs a chip with a bf16 FMA")
    if device.target.startswith("cpu") and not arithmetic._host_has_fma(False):
        pytest.skip("needs a CPU with FMA instructions")

    @ox.kernel
    def run(x: ox.Array, out: ox.Mut):
        i = ox.index()
        a, b, c, d = x[i]
        for at, (source, _) in enumerate(RULES.values()):
            out[i, at] = source(a, b, c, d)

    x = np.random.default_rng(0).standard_normal((64, 4)).astype(dtype)
    out = np.zeros((64, len(RULES)), dtype)
    run[1, 64](x, out)
    for at, (name, (source, by_hand)) in enumerate(RULES.items()):
        want = np.array([by_hand(*row) for row in x], dtype)
        assert out[:, at].tobytes() == want.tobytes(), name
        assert (np.array([source(*row) for row in x], dtype) != want).any(), name


def test_a_builtin_sees_one_value_of_a_product():
    x, out = results(fused, lambda a, b, c, d: math.modf(a * b)[0] if d > 0 else a * b % c, ox.f64)
    want = np.where(x[3] > 0, np.modf(x[0] * x[1])[0], x[0] * x[1] % x[2])
    assert out.tobytes() == want.tobytes()


def test_a_product_rounded_to_another_type_is_not_fused():
    def function(a, b, c, d):
        return ox.f16(ox.f32(a) * ox.f32(0.1)) + c

    x, out = results(fused, function, ox.f16)
    assert out.tobytes() == function(*x).tobytes()


@pytest.mark.parametrize("dtype", [ox.f32, ox.bf16])
def test_without_the_instruction_the_product_is_rounded(dtype, monkeypatch):
    monkeypatch.setattr(arithmetic, "_has_fma", lambda target, type: False)
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "0")
    x, out = results(ox.kernel(evaluate), lambda a, b, c, d: c - a * b, dtype)
    assert out.tobytes() == (x[2] - x[0] * x[1]).tobytes()


def test_arithmetic_on_arguments_has_pythons_value():
    @ox.kernel
    def run(a: float, b: float, out: ox.Mut):
        out[0] = a * b - 1.0

    a, b, out = 1 + 2**-30, 1 - 2**-30, np.ones(1)
    run[1, 1](a, b, out)
    assert out[0] == a * b - 1.0 != ox.fma(a, b, -1.0)


def test_neither_llvm_nor_ptxas_may_change_the_rounding():
    def function(a, b, c, d):
        return math.exp(a / d) + b / d + (c * a + b) * a

    for kernel in (fused, fast):
        build = kernel.compile(function, ox.spec(ox.f32, 2), ox.spec(ox.f32), target="sm_90a")
        assert not re.search(r"\b(contract|arcp|afn|reassoc)\b", build.llvm)
        assert "add.rn.f32" in build.ptx
        assert not re.search(r"\b(add|sub|mul)\.f32", build.ptx)
    assert build.ptx.count("div.approx.f32") == 2


def special_register(x):
    x[0] = ox.ptx("mov.u32 $0, %laneid;", returns=ox.u32, pure=True, model=lambda: 0)


def pure_ptx(x):
    x[0] = ox.ptx("mov.b32 $0, $1;", x[1], returns=ox.i32, pure=True, model=lambda v: v)


def used_atomic(x):
    x[1] = ox.atomic.add(x, 0, 1)


def clock(x):
    x[0] = ox.clock()


def shuffle(x):
    x[0] = ox.warp.broadcast(x[1], 0)


@ox.kernel(coarsen=False)
def call(function, x: ox.Mut):
    function(x)


@pytest.mark.parametrize(
    ("function", "is_plain"),
    [
        (lambda x: ox.atomic.add(x, ox.index(), 1), True),
        (pure_ptx, True),
        (lambda x: ox.atomic.add(x, 0, 1, order="release"), False),
        (lambda x: ox.ptx("membar.gl;", model=lambda: None), False),
        (lambda x: ox.block.sync(), False),
        (lambda x: ox.nanosleep(1), False),
        *((function, False) for function in (special_register, used_atomic, clock, shuffle)),
    ],
)
@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_both_devices_agree_on_what_is_plain(function, is_plain, target):
    kernel = ir.parse(call.compile(function, ox.spec(ox.i32), target=target).ir)
    assert (first_cooperation(kernel) is None) == is_plain
    assert kernel.attributes.get("plain", False) == is_plain
