"""`ok.map` against NumPy. test_repeated_functions.py has its use of the plan cache."""

import collections
import math
import operator
import random
import re

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch import elementwise
from oxide.kernels.dispatch.frame import plan_call

from .reference import H100, assert_same, integers

X = integers((5, 7), "f4")
BYTES = integers((5, 7), "u1", 1)
Polar = collections.namedtuple("Polar", ["size", "is_negative"])


def mixed(a, b, c):
    return 100 * a + 10 * b + c


@pytest.fixture(params=[None, True], ids=["default", "coarsened"])
def coarsening(request, monkeypatch):
    """A launch of a test's size is coarsened only if its kernel asks."""
    if request.param:
        monkeypatch.setattr(elementwise, "map_elements", COARSENED)


COARSENED = ox.kernel(coarsen=True)(elementwise.map_elements.__wrapped__)


@pytest.mark.parametrize(
    "dtype", [bool, ox.u8, ox.i16, ox.i64, ox.f8e4m3, ox.bf16, ox.f16, ox.f32, ox.f64, ox.c64]
)
def test_each_dtype(dtype, coarsening):
    a, b = (integers(1031, dtype, seed) for seed in range(2))
    assert_same(ok.map(operator.mul, a, b), a * b)


def any_view(chance, shape, dtype, seed):
    """With its axes in any order, and with any steps and offsets."""
    order = chance.sample(range(len(shape)), len(shape))
    steps = [chance.choice([1, 1, 1, -1, 2]) for _ in shape]
    margin = chance.choice([0, 0, 1, 4])
    whole = [shape[axis] * abs(step) + margin for axis, step in zip(order, steps, strict=True)]
    part = integers(whole, dtype, seed)[(*(slice(margin, None),) * len(shape), ...)]
    return part[(*(slice(None, None, step) for step in steps), ...)].transpose(np.argsort(order))


def check_random_layouts(seed):
    chance = random.Random(seed)
    shape = [chance.choice([1, 2, 3, 4, 8, 13]) for _ in range(chance.randrange(1, 6))]

    def operand(number):
        lengths = [n if chance.random() < 0.8 else 1 for n in shape[chance.choice([0, 0, 1]) :]]
        return any_view(chance, lengths, chance.choice(["i2", "f4"]), number)

    arrays, out = [operand(n) for n in range(3)], any_view(chance, shape, "f4", 3)
    expected, around = mixed(*arrays), out.base.copy()
    if chance.random() < 0.3:
        assert_same(ok.map(mixed, *arrays), expected)
        return
    before = out.copy()
    assert ok.map(mixed, *arrays, out=out) is out
    assert_same(out, np.broadcast_to(expected, shape).astype("f4"))
    out[...] = before
    assert_same(out.base, around)


@pytest.mark.parametrize("seed", range(8))
def test_random_layouts(seed, coarsening):
    check_random_layouts(seed)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(8, 40))
def test_more_random_layouts(seed, coarsening):
    check_random_layouts(seed)


@pytest.mark.parametrize(
    ("shape", "other", "rank", "split"),
    [
        ((1100,), (1100,), 2, (0, 256)),
        ((2, 1100), (1100,), 3, (1, 256)),
        ((300, 9), (9,), 3, (0, 256)),
        ((2, 300, 9), (300, 1), 3, (1, 256)),
        ((300, 2, 9), (2, 1), 3, (1, 256)),
        ((1100, 3), (3,), 2, (0, 256)),
        ((3,) * 9, (3, 1) * 4, 1, None),
    ],
)
def test_axes_that_are_too_long_for_a_grid(shape, other, rank, split, monkeypatch):
    for name, value in {"MAX_X": 1000, "MAX_BLOCKS": 260, "X_CHUNK": 256, "Y_CHUNK": 256}.items():
        monkeypatch.setattr(elementwise, name, value)
    x, y = integers(shape, "i4"), integers(other, "i4", 1)
    ((_, args),) = plan_call(H100, ok.map, operator.add, x, y)[0].launches
    assert args[-1][:2] == (rank, split)
    expected = x + y
    assert_same(ok.map(operator.add, x, y, out=x), expected)  # No element may be visited twice.


@pytest.mark.parametrize(
    ("shape", "other"),
    [((2**33 + 5,), ()), ((10**9, 3), (3,)), ((10**7, 2, 64), (2, 1)), ((2,) * 30, (2, 1) * 15)],
)
def test_a_huge_array_takes_one_launch_with_few_idle_threads(shape, other):
    x, y = rt.placeholder(shape, ox.u8), rt.placeholder(other, ox.u8)
    ((launch, args),) = plan_call(H100, ok.map, operator.add, x, y)[0].launches
    taken = math.prod(launch.grid + launch.block) * (args[-1].unrolled or 1)
    assert x.size <= taken < 1.5 * x.size


@pytest.mark.gpu
def test_over_two_to_the_32_elements(much_gpu_memory):
    x = rt.zeros(2**32 + 1001, ox.u8)
    x[2**31 + 1 :] = 2
    assert ok.sum(ok.map(operator.add, x, 1, out=x)).item() == len(x) + 2 * (2**31 + 1000)
    rows = x[: 2**32].reshape(2**30, 4)
    assert ok.sum(ok.map(operator.mul, rows, rt.asarray(np.uint8([0, 0, 0, 1])))).item() == 2**31


def test_axes_are_merged_and_a_transposed_operand_is_contiguous_along_y():
    def planned(*arrays, **options):
        ((_, args),) = plan_call(H100, ok.map, operator.add, *arrays, **options)[0].launches
        return [x.shape for x in args[1]], [x.spec.unit_axis for x in (*args[1], *args[2])]

    x, out = rt.placeholder((8, 16, 32, 64), ox.f32), rt.placeholder((8, 16, 32, 64), ox.f32)
    assert planned(x.T[::-1], x.T[::-1], out=out.T[::-1]) == ([(x.size,)] * 2, [0, 0, 0])
    assert planned(x, x[0, 0, 0]) == ([(4096, 64), (64,)], [1, 0, 1])
    assert planned(x.T, x[0, 0, 0, 0]) == ([(32, 64, 16, 8), ()], [1, None, 3])


@pytest.mark.parametrize(
    ("x", "other"),
    [
        (rt.placeholder((2**24 + 1,), ox.bf16), ()),
        (rt.placeholder((2**12, 2**12), ox.f32).T, (2**12,)),
        (rt.placeholder((2**20, 64), ox.f32), (64,)),
        (rt.placeholder((2**23, 4), ox.u8), (4,)),
        (rt.placeholder((32, 2048, 16, 64), ox.f16).transpose(0, 2, 1, 3), ()),
    ],
    ids=["flat", "transposed", "tall", "rows of 4", "four axes"],
)
def test_a_large_call_moves_vectors(x, other):
    plan, _ = plan_call(H100, ok.map, operator.add, x, rt.placeholder(other, x.dtype))
    (compiled,) = plan.compile()
    for instruction in "ld", "st":
        assert re.search(rf"{instruction}\.global\S*\.(v4\.b32|v2\.b64)", compiled.ptx)


@pytest.mark.parametrize("number", [3, 2.5, True, 2j, np.float64(2), np.int8(3), np.array(1.5)])
@pytest.mark.parametrize("x", [X.astype("f2"), BYTES], ids=["f16", "u8"])
def test_numbers_promote_as_in_numpy(x, number):
    assert_same(ok.map(operator.add, number, x), number + x)


def test_another_number_needs_no_compiling():
    for number in 1.5, 2.5, -0.0:
        assert_same(ok.map(math.copysign, X, number), np.copysign(X, number))
        if number == 1.5:
            count = len(elementwise.map_elements.specializations)
    assert len(elementwise.map_elements.specializations) == count


def test_a_python_float_result_is_weak_and_an_int_has_64_bits():
    assert_same(ok.map(max, X, 0.5), np.maximum(X, 0.5))
    assert_same(ok.map(lambda v: 1.0 if v > 2 else 0.0, BYTES), (BYTES > 2) * 1.0)
    assert_same(ok.map(lambda v: (ox.f64(v), float(v)), X)[0], X.astype("f8"))
    assert_same(ok.map(lambda v: int(v) * 1000, BYTES), BYTES.astype("i8") * 1000)


def test_dtype_and_out_cast_the_result():
    assert_same(ok.map(operator.mul, X, 0.75, dtype=ox.i8), (X * 0.75).astype("i1"))
    assert_same(ok.map(abs, X, out=np.empty(X.shape, "f8")), abs(X).astype("f8"))


def test_a_tuple_gives_a_tuple_of_arrays():
    polar = ok.map(lambda v: Polar(abs(v), v < 0), X)
    assert_same(polar.size, abs(X))
    assert_same(polar.is_negative, X < 0)
    (only,) = ok.map(lambda v: (v,), X)
    assert_same(only, X)
    assert [x.dtype for x in ok.map(divmod, BYTES, 3, dtype=ox.f16)] == [ox.f16] * 2


def test_several_arrays_in_place(coarsening):
    a, b = X.copy(), X.T.copy().T + 1
    outs = a, b
    assert ok.map(lambda p, q: (q, p + q), a, b, out=outs) is outs
    assert_same(a, X + 1)
    assert_same(b, 2 * X + 1)
    with rt.check():
        ok.map(operator.sub, X, a, out=a)
    assert (a == -1).all()


@pytest.mark.parametrize(
    "part", [lambda x: x.T, lambda x: x[::-1], lambda x: x[0], lambda x: x[1, 1, ...]]
)
def test_an_out_that_overlaps_an_input(part):
    x = integers((40, 40), "f4")
    expected = x + part(x), x - part(x)
    outs = ok.map(lambda a, b: (a + b, a - b), x, part(x), out=(x, np.empty_like(x)))
    assert_same(np.stack(outs), np.stack(expected))


def test_an_out_that_the_function_reads():
    x = np.arange(300)
    assert_same(ok.map(lambda i: x[-1 - i], x, out=x), np.arange(300)[::-1])


def test_no_elements_no_axes_and_no_arrays():
    assert_same(ok.map(operator.truediv, BYTES[:0, :1], BYTES[0]), np.empty((0, 7)))
    assert type(ok.map(abs, np.array(-2, "i2"))) is np.int16
    assert ok.map(abs, rt.asarray(np.array(-2))).item() == 2
    assert type(ok.map(operator.add, 1, np.float32(2))) is np.float32
    assert_same(ok.map(abs, [[1, -2]]), np.array([[1, 2]]))
    assert_same(ok.map(lambda: 7, out=X.copy()), np.full_like(X, 7))


def test_the_result_is_of_the_kind_of_the_first_array():
    there = rt.asarray(X)
    for first in 2, np.array(2, "f4"):
        assert_same(ok.map(operator.sub, first, there).to_numpy(), 2 - X)
    assert_same(ok.map(operator.add, X, there), 2 * X)


def test_an_exception_of_the_function_is_raised(coarsening):
    def checked(value):
        if value == 777:
            raise ValueError(f"{value} is unlucky")
        return value

    with pytest.raises(ValueError, match=r"777 is unlucky.*test_map.py"):
        ok.map(checked, np.arange(2000))
    assert_same(ok.map(checked, np.arange(777)), np.arange(777))
    with pytest.raises(ZeroDivisionError):
        ok.map(lambda v: 1 // int(v), np.arange(3))


def test_a_graph_reads_its_arrays_at_each_replay():
    x = rt.asarray(X)
    with rt.capture() as graph:
        doubled = ok.map(operator.mul, x, 2)
        ok.map(operator.add, x, doubled, out=x)
    for times in 3, 9:
        graph.replay()
        assert_same(x.to_numpy(), times * X)


@pytest.mark.torch
def test_tensors_in_eager_and_compiled_code():
    torch = pytest.importorskip("torch")
    x = torch.as_tensor(X).to("cuda" if rt.default_device().is_gpu else "cpu")

    def layer(x):
        quotient, rest = ok.map(lambda s, v: divmod(s * v, 3), np.float32(2), x + 1)
        return ok.map(operator.add, 3 * quotient, rest, dtype=torch.float64)

    for function in layer, torch.compile(layer, backend="eager"):
        assert torch.equal(function(x), 2 * (x.double() + 1))
    weight = x.clone().requires_grad_()
    with pytest.raises(RuntimeError, match=r"`arrays\[1\]` requires grad"):
        ok.map(operator.add, x, weight)
    with pytest.raises(RuntimeError, match="requires grad"):
        ok.map(lambda v: v + weight[0, 0], x)
    with torch.no_grad():
        assert torch.equal(ok.map(operator.add, weight, x, out=weight), 2 * x)


@pytest.mark.parametrize(
    ("error", "message", "call"),
    [
        (TypeError, "must be a function", lambda out: ok.map(X, X, out=out)),
        (TypeError, r"arrays\[0\]. must hold", lambda out: ok.map(abs, np.array(["a"]), out=out)),
        (TypeError, "must be of float64", lambda out: ok.map(abs, X, out=out, dtype=float)),
        (TypeError, "one dtype", lambda out: ok.map(divmod, X, 2, dtype=(ox.f32, ox.i32))),
        (TypeError, "at least one", lambda out: ok.map(lambda v: (), X)),
        (ValueError, r"\(5, 7\), \(7, 5\)", lambda out: ok.map(max, X, X.T, out=out)),
        (ValueError, "`out` has shape", lambda out: ok.map(abs, X, out=out[0])),
        (ValueError, "arrays of shapes", lambda out: ok.map(divmod, 1, 2, out=(out[0], out[1:]))),
        (ValueError, "share memory", lambda out: ok.map(divmod, X, 2, out=(out, out[::-1]))),
        (ValueError, "share memory", lambda out: ok.map(divmod, X, 2, out=(out, out))),
        (ValueError, "empty tuple", lambda out: ok.map(abs, X, out=())),
        (ValueError, "read-only", lambda out: ok.map(abs, v := np.broadcast_to(1, 1), out=v)),
        (ox.CompileError, "one number for each", lambda out: ok.map(divmod, X, 2, out=out)),
        (ox.CompileError, "needs a value for `c`", lambda out: ok.map(mixed, X, X, out=out)),
    ],
)
def test_wrong_arguments_are_refused_before_anything_is_written(error, message, call):
    out = np.full(X.shape, 9, "f4")
    with pytest.raises(error, match=message):
        call(out)
    assert (out == 9).all()
