"""`grouped_matmul` against a loop of NumPy's products."""

import itertools

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call

from .reference import A100, H100, T4, assert_same, integers
from .test_matmul_variants import checked

OFFSETS = [2, 5, 5, 6, 150, 166, 166]
"""Of 171 rows: empty groups, a single row, more than a tile, and rows outside at both ends."""
WGMMA, MMA = pytest.mark.needs("wgmma"), pytest.mark.needs("async_copy")
SLOW = pytest.mark.slow


def operands(dtype, rows=171, k=40, cols=72, groups=6):
    return integers((rows, k), dtype), integers((groups, k, cols), dtype, seed=1)


def expected(a, b, offsets, dtype, epilogue=lambda value, row, col, group: value):
    wide = np.complex128 if b.dtype.kind == "c" else np.float64
    result = np.zeros((len(a), b.shape[-1]), wide)
    for group, (start, end) in enumerate(itertools.pairwise(offsets)):
        product = a[start:end].astype(wide) @ b[group].astype(wide)
        result[start:end] = epilogue(product, *np.ogrid[start:end, : b.shape[-1]], group)
    return result.astype(np.int64 if np.dtype(dtype).kind in "iu" else wide).astype(dtype)


def poisoned(shape, dtype, order="C"):
    return np.full(shape, 77, dtype, order)


@pytest.mark.parametrize(
    "variant",
    [
        pytest.param("wgmma-128x256-stack2", marks=[WGMMA, SLOW]),
        pytest.param("wgmma-64x64", marks=[WGMMA, pytest.mark.gpu]),
        pytest.param("mma-64x64", marks=[MMA, SLOW]),
        pytest.param("tiled-64x64", marks=SLOW),
    ],
)
def test_ragged_and_empty_groups_and_rows_in_none(variant):
    (a, b), out = operands(ox.bf16), poisoned((171, 72), ox.bf16)
    a[:2] = a[166:] = np.nan
    with checked():
        ok.grouped_matmul(a, b, OFFSETS, out=out, variant=variant)
    assert_same(out, expected(a, b, OFFSETS, ox.bf16))


@SLOW
@pytest.mark.parametrize(
    ("variant", "dtype", "order"),
    [
        pytest.param("wgmma-128x128", ox.f16, "C", marks=WGMMA),
        pytest.param("wgmma-64x64", ox.i8, "F", marks=[WGMMA, pytest.mark.gpu]),
        pytest.param("mma-64x64", ox.f16, "F", marks=[MMA, pytest.mark.gpu]),
        ("tiled-64x64", ox.f32, "F"),
    ],
)
def test_the_epilogue_gets_the_row_of_a_and_the_group_once(variant, dtype, order):
    a, b = operands(dtype, cols=67)
    a, bias, visits = (
        np.asarray(a, order=order),
        integers((6, 67), ox.i16),
        np.zeros((171, 67), int),
    )

    def result(value, row, col, group):
        return value + bias[group, col] + 100 * row

    def epilogue(value, row, col, group):
        ox.atomic.add(visits, (row, col), 1)
        return result(value, row, col, group)

    out = poisoned((171, 67), ox.f32, order)
    ok.grouped_matmul(a, b, OFFSETS, out=out, epilogue=epilogue, variant=variant)
    assert_same(out, expected(a, b, OFFSETS, ox.f32, result))
    assert (visits[2:166] == 1).all()
    assert visits.sum() == 164 * 67


@pytest.mark.parametrize(
    ("offsets", "dtype", "group"),
    [
        ([0, 9, 4, 12], np.int64, "group 1 is from 9 to 4"),
        ([-1, 2, 4, 12], np.int64, "group 0 is from -1 to 2"),
        ([0, 2, 4, 13], np.int64, "group 2 is from 4 to 13"),
        ([0, 2**63 - 1, -(2**63), 12], np.int64, "group"),
        pytest.param([0, 2, 4, 2**64 - 1], np.uint64, f"to {2**64 - 1}", marks=SLOW),
    ],
)
def test_bad_offsets_raise_and_touch_nothing_beyond_out(offsets, dtype, group):
    a, b = map(rt.asarray, operands(ox.f32, 12, 3, 5, 3))
    memory = rt.asarray(poisoned((40, 5), ox.f32))
    with pytest.raises(ValueError, match=f"must not decrease.* 12 rows.*{group}"):
        ok.grouped_matmul(a, b, np.array(offsets, dtype), out=memory[14:26]), rt.synchronize()
    assert (np.delete(memory.to_numpy(), np.s_[14:26], 0) == 77).all()


def test_arguments_that_do_not_fit_are_refused():
    a, b = operands(ox.f32, 12, 3, 5, 3)
    for offsets in [0, 4, 12], [0, 1, 4, 8, 12], [[0, 1, 4, 12]], 3:
        with pytest.raises(ValueError, match="each of the 3 groups"):
            ok.grouped_matmul(a, b, offsets)
    for dtype in ox.f32, bool, ox.c64:
        with pytest.raises(TypeError, match="`offsets` must hold integers"):
            ok.grouped_matmul(a, b, np.zeros(4, dtype))
    for left, right in (a[None], b), (a, b[0]), (a[:, :2], b):
        with pytest.raises(ValueError, match="groups x K x N"):
            ok.grouped_matmul(left, right, [0, 1, 4, 12])


@SLOW
@pytest.mark.parametrize(("rows", "k", "groups"), [(5, 3, 0), (5, 0, 2), (0, 3, 2), (70, 3, 0)])
def test_nothing_to_multiply_gives_zeros(rows, k, groups):
    a, b = operands(ox.f32, rows, k, 5, groups)
    out = poisoned((rows, 5), ox.f32)
    ok.grouped_matmul(a, b, np.linspace(0, rows, groups + 1).astype(int), out=out)
    assert not out.any()


def test_one_graph_serves_changing_offsets():
    """With more groups than the first kernel scans at once, and one of several bands of tiles."""
    a, b = operands(ox.f32, 1300, 3, 5, 300)
    arrays, offsets = [*map(rt.asarray, (a, b))], rt.zeros(301, np.int64)
    out = rt.empty((1300, 5), ox.f32)
    with rt.capture() as graph:
        ok.grouped_matmul(*arrays, offsets, out=out, variant="tiled-64x64")
    for values in np.repeat([3, 10, 1200, 1290], [5, 270, 20, 6]), np.arange(301) // 9:
        offsets[:] = values
        graph.replay()
        assert_same(out.to_numpy(), expected(a, b, values, ox.f32))


@SLOW
@pytest.mark.parametrize("dtype", [np.uint8, np.int16])
def test_offsets_of_a_narrow_dtype_and_any_stride(dtype):
    a, b = operands(ox.f32, 300, 3, 5, 2)
    offsets = np.array([255, 0, 130, 0, 1], dtype)[::-2]
    assert_same(ok.grouped_matmul(a, b, offsets), expected(a, b, [1, 130, 255], ox.f32))


def test_c128_is_refused_where_its_stages_do_not_fit():
    a, b = rt.placeholder((256, 64), ox.c128), rt.placeholder((4, 64, 64), ox.c64)
    arrays = a, b, rt.placeholder((5,), ox.i32)
    assert plan_call(A100, ok.grouped_matmul, *arrays)[1].dtype == ox.c128
    with pytest.raises(TypeError, match="sm_75 has too little shared memory"):
        plan_call(T4, ok.grouped_matmul, *arrays)


def test_each_chip_takes_its_tensor_cores_and_few_rows_a_short_tile():
    def default(device, rows):
        shapes = (rows, 4096), (64, 4096, 4096)
        arrays = *(rt.placeholder(shape, ox.f16) for shape in shapes), rt.placeholder((65,), ox.i32)
        return plan_call(device, ok.variants, ok.grouped_matmul, *arrays)[1][0]

    assert default(H100, 256).startswith("wgmma-64x")
    assert default(H100, 2**17).startswith("wgmma-128x256")
    assert default(A100, 2**17).startswith("mma-128x")
    assert not default(T4, 2**17).startswith("wgmma")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "result"),
    [
        *[(each, each) for each in (ox.bf16, ox.f32, ox.f64, ox.c64)],
        *[(ox.f16, ox.f32), (ox.i8, ox.i32), (ox.f8e4m3, ox.bf16), (ox.f8e4m3, ox.f32)],
    ],
)
def test_each_variant_when_the_whole_gpu_is_busy(dtype, result):
    random = np.random.default_rng(0)
    offsets = np.sort([*random.integers(5, 4000, 38), 4000, 4000, 8990])
    for number, cols in enumerate((776, 333)):
        a, b = operands(dtype, 9001, 136, cols, 40)
        b = b.transpose(0, 2, 1).copy().transpose(0, 2, 1) if number else b
        arrays, want = [*map(rt.asarray, (a, b, offsets))], expected(a, b, offsets, result)
        options = {"out_dtype": result, "precision": "tf32"}
        for variant in ok.variants(ok.grouped_matmul, *arrays, **options):
            out = rt.asarray(poisoned(want.shape, result))
            ok.grouped_matmul(*arrays, out=out, variant=variant, **options)
            assert_same(out.to_numpy(), want)
