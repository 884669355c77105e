"""NumPy's reductions. Each new dtype, layout or function is a compilation, so they are shared."""

import warnings

import hypothesis
import hypothesis.strategies as st
import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective import heuristics
from oxide.kernels.dispatch.indexing import FastDivmod
from oxide.kernels.dispatch.plan import Plan

from .reference import assert_rounded, assert_same, integers, normal

TILE = heuristics.STAGED_BYTES // 4
SPLIT = 2 * heuristics.ONE_LAUNCH_BYTES // 4
"""A row of this many f32 is split among CTAs."""

LAYOUTS = {
    "packed": lambda x: x,
    "transposed": lambda x: x.T,
    "reversed": lambda x: x[::-1, ::-1],
    "padded": lambda x: x[:, :-1],
    "offset": lambda x: x[:, 1:],
}


def numpy_gives(name, x, *args, **options):
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return getattr(np, name)(x, *args, **options)


def check(name, x, *args, **options):
    assert_same(getattr(ok, name)(x, *args, **options), numpy_gives(name, x, *args, **options))


def check_variants(name, view, x, axis):
    function, there = getattr(ok, name), view(rt.asarray(x))
    expected = numpy_gives(name, view(x), axis)
    for variant in ok.variants(function, there, axis):
        assert_same(function(there, axis, variant=variant).to_numpy(), expected)


@pytest.fixture
def steps(monkeypatch):
    """The launches and the bytes of scratch memory of the calls on host arrays."""
    seen = {"launches": 0, "scratch": 0}
    launch, scratch = Plan.launch, Plan.workspace

    def counted_launch(*args):
        seen["launches"] += 1
        launch(*args)

    def counted_scratch(*args):
        memory = scratch(*args)
        seen["scratch"] += memory.size * memory.dtype.itemsize
        return memory

    monkeypatch.setattr(Plan, "launch", counted_launch)
    monkeypatch.setattr(Plan, "workspace", counted_scratch)
    return seen


@hypothesis.settings(max_examples=60, derandomize=True)
@hypothesis.given(
    st.sampled_from([2, 3, 4, 5, 8, 12, 33, 64, 130, 257, 1028]),
    st.integers(2, 300),
    st.sampled_from(["packed", "transposed", "padded"]),
    st.sampled_from([0, 1]),
)
def test_every_variant_sums_any_matrix(width, height, layout, axis):
    check_variants("sum", LAYOUTS[layout], integers((height, width + 1), ox.f32) + 1, axis)
    check_variants("sum", LAYOUTS[layout], integers((height, width), ox.f32) + 1, axis)


@hypothesis.settings(max_examples=8, derandomize=True)
@hypothesis.given(st.data())
def test_any_axes_of_any_view(data):
    shape = data.draw(st.tuples(*[st.integers(1, 9)] * 3))
    order = data.draw(st.permutations(range(3)))
    cut = tuple(slice(None, None, data.draw(st.sampled_from([1, -1, 2]))) for _ in shape)
    axis = tuple(data.draw(st.lists(st.integers(-3, -1), unique=True)))
    x, keepdims = integers(shape, ox.f32), data.draw(st.booleans())
    result = ok.sum(rt.asarray(x).transpose(order)[cut], axis, keepdims=keepdims)
    assert_same(result.to_numpy(), x.transpose(order)[cut].sum(axis, keepdims=keepdims))


@pytest.mark.parametrize("axis", [1, (0, 2)], ids=str)
def test_axes_that_do_not_merge(axis):
    check_variants("sum", lambda x: x, integers((5, 37, 72), ox.f32), axis)


@pytest.mark.parametrize("layout", ["transposed", "reversed", "offset"])
def test_a_position_counts_in_c_order_whatever_the_layout(layout):
    x = integers((40, 52), ox.f32)
    there = LAYOUTS[layout](rt.asarray(x))
    for axis in (None, 1):
        assert_same(ok.argmax(there, axis).to_numpy(), LAYOUTS[layout](x).argmax(axis))


def test_a_broadcast_input():
    check("sum", np.broadcast_to(integers(52, ox.f32), (40, 52)), 0)


@pytest.mark.parametrize("size", [3, 33, TILE - 1, TILE, TILE + 1, SPLIT + 3])
def test_sizes_around_a_tile(size):
    x = integers(size, ox.f32) + 5
    assert type(ok.sum(x)) is ox.f32
    check("sum", x)
    x[-1] = 10
    check("argmax", x)


@pytest.mark.parametrize(
    ("shape", "axis"), [((3, SPLIT), 1), ((SPLIT, 4), 0), ((SPLIT, 5), 0), ((4100, 132), 0)]
)
def test_long_rows_are_split_with_little_scratch(shape, axis, steps):
    x = integers(shape, ox.f32)
    check("sum", x, axis)
    assert steps["launches"] == 2
    assert 0 < steps["scratch"] < x.nbytes / 100


def test_as_many_splits_as_a_large_gpu_takes(monkeypatch, steps):
    monkeypatch.setattr(heuristics, "CTAS_PER_SM", heuristics.MANY_SPLITS)
    check("sum", integers((2**19 + 1, 8), ox.f32), 0)
    assert steps["scratch"] > heuristics.MANY_SPLITS * 8 * 4


@pytest.mark.parametrize("axis", [None, 0, 1])
def test_a_small_call_is_one_launch_with_no_scratch(axis, steps):
    check("sum", integers((128, 128), ox.f32), axis)
    assert steps == {"launches": 1, "scratch": 0}


def test_several_waves_are_accurate_and_repeatable(sm_count):
    x = abs(normal(2 * sm_count * heuristics.CTAS_PER_SM * TILE + 77, ox.f32))
    result, exact = ok.sum(x), x.sum(dtype=np.float64)
    # As tight as two launches of trees: over 16 values, 3 turns of a loop, and 512 threads.
    assert_rounded(result, exact, exact, steps=2 * (4 + 3 + 9))
    assert ok.sum(x).tobytes() == result.tobytes()


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *[("sum", dtype) for dtype in (np.bool_, ox.i8, ox.u64)],
        ("prod", ox.i32),
        ("max", ox.u32),
        ("min", ox.i16),
        ("argmin", ox.u8),
        ("argmax", ox.i64),
        ("argmax", np.bool_),
    ],
)
def test_integers_widen_and_wrap_as_numpys_do(name, dtype):
    raw = np.random.default_rng(0).integers(0, 2**64, 1001, np.uint64) | np.uint64(1)
    check(name, raw % 3 == 0 if dtype is np.bool_ else raw.astype(dtype))


@pytest.mark.parametrize(("name", "dtype"), [("sum", ox.f16), ("mean", ox.bf16), ("var", ox.f16)])
def test_narrow_floats_keep_their_dtype_and_round_once(name, dtype):
    x = integers((5001, 4), dtype) + dtype(1)
    expected = numpy_gives(name, x.astype(np.float64), 0).astype(dtype)
    assert_same(getattr(ok, name)(x, 0), expected)


def test_a_float_with_no_infinity():
    x = np.float32([[-448] * 3, [-448, -2, -2], [1, np.nan, 3]]).astype(ox.f8e4m3)
    assert ok.argmax(x, 1).tolist() == [0, 1, 1]


@pytest.mark.parametrize(
    ("name", "source", "dtype"),
    [("sum", ox.f32, ox.i8), ("sum", ox.i32, bool), ("mean", ox.i32, None), ("mean", "f4", "i2")],
)
def test_each_element_is_cast_to_the_dtype_of_the_result(name, source, dtype):
    x = (30 * normal((3, 50), ox.f32)).astype(source)
    x[0] = [1, -1] * 25
    check(name, x, 1, dtype=dtype)


SPECIAL = [0.0, -0.0, 1.0, -1.0, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize(
    "name", ["sum", "prod", "mean", "min", "max", "any", "all", "argmin", "argmax"]
)
def test_every_triple_of_special_values(name):
    x = np.stack(np.meshgrid(*[np.float32(SPECIAL)] * 3), -1).reshape(-1, 3)
    check(name, x, 1)
    if name in ("sum", "prod"):
        expected = numpy_gives(name, x, 1)
        zeros = expected == 0
        assert_same(np.signbit(getattr(ok, name)(x, 1)[zeros]), np.signbit(expected[zeros]))


@pytest.mark.parametrize("special", [9, np.nan, -np.inf])
def test_the_first_of_tied_positions_wins_across_threads_and_splits(special):
    x = np.full((SPLIT, 4), -np.inf, ox.f32)
    for column in range(4):
        x[np.random.default_rng(column).integers(0, SPLIT, 4**column), column] = special
    check("argmax", x, 0)
    check("argmax", x)
    check("max", x)


@pytest.mark.parametrize(("shape", "axis"), [((SPLIT + 1,), 0), ((900, 8), 0), ((900, 7), 1)])
def test_a_variance_far_from_zero(shape, axis):
    x = normal(shape, ox.f32) + ox.f32(1e6)
    expected = x.var(axis, np.float64, ddof=1)
    np.testing.assert_allclose(ok.var(x, axis, ddof=1), expected, rtol=2e-6)


def test_a_variance_of_special_values_and_of_too_few():
    x = np.float32([[1, 2, 3], [1, np.inf, 1], [np.inf] * 3, [1, 1, np.nan], [3e38] * 3])
    assert_same(ok.var(x, 1, ddof=1), np.float32([1, np.nan, np.nan, np.nan, 0]))
    check("var", x[:2], 1, ddof=5)


def test_a_variance_of_integers():
    check("var", np.int32([[1, 2, 3], [7, 7, 7]]), 1, ddof=1)


@pytest.mark.parametrize("name", ["sum", "prod", "mean", "var", "all"])
@pytest.mark.parametrize(("shape", "axis"), [((0, 3), 1), ((3, 0), None)])
def test_empty_arrays(name, shape, axis):
    check(name, np.zeros(shape, ox.f32), axis)


def test_empty_columns_in_every_variant():
    check_variants("sum", lambda x: x, np.zeros((0, 3), ox.f32), 0)


@pytest.mark.parametrize("name", ["min", "max", "argmin", "argmax"])
def test_nothing_has_no_extreme(name):
    check(name, np.zeros((0, 3)), 1)
    for axis in (None, 0):
        with pytest.raises(ValueError, match="zero-size"):
            getattr(ok, name)(np.zeros((0, 3)), axis)


def test_numbers_and_lists():
    check("sum", ox.f32(2.5), 0)
    check("argmax", ox.f32(2.5), keepdims=True)
    assert ok.sum([[1, 2], [3, 4]]) == 10


def test_a_strided_out_of_another_dtype():
    x, memory = integers((6, 50), ox.f32), np.full(12, 0.5)
    out = memory[::-2]
    assert ok.sum(x, 1, out=out) is out
    assert_same(out, x.sum(1, dtype=np.float64))
    assert (memory[::2] == 0.5).all()
    assert_same(ok.argmax(x, 1, out=np.zeros(6, ox.i32)), x.argmax(1).astype(ox.i32))


def test_out_may_be_part_of_the_input():
    x = integers((300, 300), ox.f32)
    expected = x.sum(1)
    ok.sum(x, 1, out=x[-1])
    assert_same(x[-1], expected)


def test_an_older_chip(on_ampere):
    x = integers(TILE + 9, ox.f32)
    assert ok.sum(on_ampere(x)).to_numpy() == x.sum()


@pytest.mark.parametrize("axis", [0, 1])
def test_every_variant_passes_the_race_checker(axis):
    x = integers((140, 132), ox.f32)
    for variant in ok.variants(ok.argmax, x, axis):
        with rt.check():
            assert_same(ok.argmax(x, axis, variant=variant), x.argmax(axis))


@hypothesis.given(st.integers(0, 2**63 - 1), st.integers(1, 2**63 - 1) | st.integers(1, 99))
def test_a_prepared_divisor_is_exact(number, divisor):
    assert FastDivmod.of(divisor).divmod(number) == divmod(number, divisor)


@pytest.mark.parametrize(
    ("name", "options", "error"),
    [
        ("sum", {"axis": 2}, np.exceptions.AxisError),
        ("max", {"axis": (0, -2)}, ValueError),
        ("mean", {"axis": 0.0}, TypeError),
        ("any", {"axis": True}, TypeError),
        ("prod", {"axis": [0]}, TypeError),
        ("var", {"axis": 0, "out": np.zeros(2)}, ValueError),
        ("sum", {"axis": 0, "out": np.broadcast_to(0.0, 3)}, ValueError),
        ("min", {"axis": 0, "out": [0, 0, 0]}, TypeError),
        ("sum", {"dtype": "U3"}, TypeError),
        ("argmax", {"axis": (0, 1)}, TypeError),
        ("argmin", {"axis": 0, "out": np.zeros(3)}, TypeError),
    ],
)
def test_numpys_errors(name, options, error):
    for library in (np, ok):
        with pytest.raises(error):
            getattr(library, name)(np.ones((2, 3)), **options)
    assert not np.any(options.get("out", 0))


@pytest.mark.parametrize("function", [ok.mean, ok.var])
def test_an_average_of_a_number_has_no_axis(function):
    with pytest.raises(np.exceptions.AxisError):
        function(np.float32(3), 0)


def test_a_dtype_may_be_named_in_either_byte_order():
    x, swapped = np.ones(3, ox.f32), np.dtype(ox.f64).newbyteorder()
    assert_same(ok.sum(x, dtype=swapped), np.float64(3))
    assert_same(ok.matmul(x, x, out_dtype=swapped), np.float64(3))


def test_a_variance_is_a_float():
    with pytest.raises(TypeError, match="must be a float"):
        ok.var(np.ones(3), dtype=ox.i32)


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
def test_beyond_two_to_the_31_elements():
    rows, width = 2**19 + 2**10, 2**12
    x = rt.full((rows, width), 1, ox.i8)
    rt.copy(x[-1, -3:], np.int8([5, 7, 7]))
    assert ok.sum(x).item() == rows * width + 16
    assert ok.argmax(x).item() == rows * width - 2
    assert ok.argmax(x[:, 1:]).item() == rows * (width - 1) - 2
    assert ok.sum(x, 0).to_numpy()[-4:].tolist() == [rows, rows + 4, rows + 6, rows + 6]
    assert ok.sum(x, 1).to_numpy()[-2:].tolist() == [width, width + 16]
    assert ok.max(x.reshape(-1, 4), 1)[-2:].to_numpy().tolist() == [1, 7]
    assert ok.argmax(x.reshape(2, -1), 0)[-4:].to_numpy().tolist() == [0, 1, 1, 1]
    assert ok.reduce(lambda a, b: b if b != 1 else a, x, ox.i8(1)).item() == 7
