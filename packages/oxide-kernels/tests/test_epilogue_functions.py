"""What an epilogue may be: its parameters, and the arrays and objects that it reads."""

import functools
import re

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.gemm.user_epilogues import as_op

from .reference import H100, assert_same, integers
from .test_repeated_functions import PRODUCT, X, host, plans, repeatedly  # noqa: F401

BIAS, RESIDUAL = rt.placeholder((512,), ox.bf16), rt.placeholder((384, 512), ox.bf16)


def three(value, row, col):
    return -1


def four(value, row, col, batch):
    return batch


def five(first, value, row, col, batch):
    return batch


def passing_on(function, *more):
    @functools.wraps(function)
    def wrapper(*args):
        return function(*args, *more)

    return wrapper


class Callable:
    def __call__(self, value, row, col, batch):
        return batch

    def method(self, value, row, col, batch=-1):
        return batch


@pytest.mark.parametrize(
    ("epilogue", "gets_batch"),
    [
        (three, False),
        (four, True),
        (lambda value, row, col, bias=-1: bias, False),
        (lambda value, row, col, batch, bias=-1: batch, True),
        (lambda *args: 7 if len(args) == 4 else -1, False),
        (functools.partial(four, batch=-1), False),
        (functools.partial(five, 0), True),
        (Callable(), True),
        (Callable().method, False),
        (passing_on(three), False),
        (passing_on(four), True),
        (passing_on(four, -1), False),
        (functools.wraps(four)(lambda value, row, col: four(value, row, col, -1)), False),
    ],
)
def test_only_an_epilogue_that_needs_a_fourth_argument_gets_the_batch(epilogue, gets_batch):
    assert as_op(epilogue)(0.0, 1, 2, 7) == (7 if gets_batch else -1)


@pytest.mark.parametrize("epilogue", [lambda value: 0, five, lambda value, row, col, *, batch: 0])
def test_other_parameters_are_refused(epilogue):
    with pytest.raises(TypeError, match=r"\(value, row, col\) or \(value, row, col, batch\), not"):
        ok.matmul(X, X, epilogue=epilogue)


def kinds_of_variant():
    """One product for each kind of variant, whatever its tile."""
    found = {}
    for dtype, *shape in [
        *[(ox.f16, *each) for each in [(3, 1100, 9), (9, 1100, 3), (9, 1100, 70), (66, 24, 136)]],
        *[(dtype, 9, 1100, 7) for dtype in (ox.f32, ox.f64, ox.c64)],
    ]:
        a, b = np.zeros((2, 1, *shape[:2]), dtype), np.zeros((3, *shape[1:]), dtype)
        for name in ok.variants(ok.matmul, a, b, epilogue=four):
            found.setdefault(re.sub(r"-\d+x\d+|-stack|-row|\d+", "", name), (name, dtype, shape))
    return found


KINDS = kinds_of_variant()
ON_THE_CPU = {kind.partition("-")[0]: kind for kind in sorted(KINDS)}.values()
"""One for each kernel, since each takes seconds to compile."""


@pytest.mark.slow
@pytest.mark.parametrize(
    "kind",
    [pytest.param(kind, marks=[pytest.mark.gpu] * (kind not in ON_THE_CPU)) for kind in KINDS],
)
def test_each_kind_of_variant_gives_the_flat_index_of_a_broadcast_batch(kind):
    variant, dtype, (rows, k, cols) = KINDS[kind]
    a, b = integers((2, 1, rows, k), dtype), integers((3, k, cols), dtype, seed=1)
    shift, wide = 100 * integers((6, rows, cols), ox.f32, seed=2), np.result_type(dtype, ox.f32)

    def epilogue(value, row, col, batch):
        return value + shift[batch, row, col]

    result = ok.matmul(a, b, epilogue=epilogue, out_dtype=wide, variant=variant)
    assert_same(result, a.astype(wide) @ b.astype(wide) + shift.reshape(2, 3, rows, cols))


@pytest.mark.parametrize(
    ("left", "right", "batch"),
    [
        ((2, 3), (3, 2), ()),
        pytest.param((2, 1, 3, 2, 3), (3, 2), (2, 1, 3), marks=pytest.mark.slow),
        pytest.param((3,), (2, 3, 3, 2), (2, 3), marks=pytest.mark.slow),
    ],
)
def test_the_batch_is_that_of_the_result(left, right, batch):
    result = ok.matmul(np.ones(left, "f4"), np.ones(right, "f4"), epilogue=four)
    for index, at in enumerate(np.ndindex(batch)):
        assert (result[at] == index).all()


def with_globals(value, row, col):
    return max(value + ox.f32(BIAS[col]), 0) + ox.f32(RESIDUAL[row, col])


@pytest.mark.slow
@pytest.mark.parametrize("epilogue", [lambda v, row, col: None, lambda v, row, col: (v, v)])
def test_an_epilogue_must_return_one_number(epilogue):
    a = np.ones((2, 2), ox.f32)
    with pytest.raises(ox.CompileError, match="`epilogue` must return one number"):
        ok.matmul(a, a, epilogue=epilogue)


def test_global_arrays_get_the_code_that_captured_ones_do():
    bias, residual = BIAS, RESIDUAL

    def captured(value, row, col):
        return max(value + ox.f32(bias[col]), 0) + ox.f32(residual[row, col])

    def counts(epilogue):
        a, b = rt.placeholder((384, 512), ox.bf16), rt.placeholder((512, 512), ox.bf16)
        plan, _ = plan_call(H100, ok.matmul, a, b, epilogue=epilogue, variant="wgmma-128x128")
        (built,) = plan.compile()
        vectors, elements = (built.ptx.count(f"ld.global.{kind}") for kind in ("v4", "b16"))
        assert vectors > elements
        return [built.ir.count(op) for op in ("gpu.prefetch", " index ", " load ")]

    assert counts(with_globals) == counts(captured)
    assert counts(with_globals)[0]


@pytest.mark.slow
@pytest.mark.torch
def test_a_module_reads_its_own_attributes(plans):  # noqa: F811
    torch = pytest.importorskip("torch")

    class Layer(torch.nn.Linear):
        scale, calls = 1.0, 0

        def forward(self, x):
            self.calls += 1
            return ok.matmul(x, x, epilogue=lambda v, row, col: v * self.scale + self.bias[col])

    device = str(rt.default_device())
    layer, x = Layer(8, 8, device=device), torch.as_tensor(X, device=device)
    with torch.no_grad():
        for bias, scale in (1, 2.0), (3, 2.0), (3, -1.0):
            layer.bias, layer.scale = torch.nn.Parameter(torch.full_like(x[0], bias)), scale
            repeatedly(PRODUCT * ox.f32(scale) + bias, layer, x)
    assert len(plans) == 4 or not rt.default_device().is_gpu
    with pytest.raises(RuntimeError, match="requires grad"):
        layer(x)
    layer.bias.requires_grad_(False)  # The weight still does, but is not read.
    assert_same(host(layer(x)), 3 - PRODUCT)


def test_an_object_whose_other_attributes_change_is_planned_only_twice(plans):  # noqa: F811
    class Layer:
        def epilogue(self, value, row, col):
            return value + self.bias[col]

    layer, x = Layer(), rt.asarray(X)
    for step in range(5):
        layer.bias, layer.step, layer.seen = rt.asarray(X[step]), step, {step}
        assert_same(host(ok.matmul(x, x, epilogue=layer.epilogue)), PRODUCT + X[step])
    assert len(plans) == 2
