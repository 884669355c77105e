"""Each scan kernel against NumPy. A dtype or layout costs a compilation, so they are dealt out."""

import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.collective.chained_scan import STAGES
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.dispatch.plan import Plan
from oxide.kernels.scan import heuristics

from .reference import H100, assert_rounded, assert_same, integers, normal

pytestmark = pytest.mark.slow

TILE = heuristics.MAX_TILE_BYTES // 4


def plain(shape, dtype):
    return rt.full(shape, 1, dtype)


def gapped(shape, dtype):
    """Backwards, with no adjacent elements, and no two axes that could be merged."""
    return rt.full([2 * n + 1 for n in shape], 1, dtype)[(slice(-2, None, -2),) * len(shape)]


def lengths(low, high, step=1):
    return st.integers(low, high).map(lambda n: n * step + (step == 2))


def widths(*few):
    """Each width of a narrow matrix is compiled apart."""
    return st.sampled_from(few)


@pytest.mark.parametrize(
    ("variant", "dtype", "layout", "axis", "shapes"),
    [
        ("waves", ox.i32, plain, 1, (lengths(2, 40), lengths(4, 2 * TILE))),
        ("warps", ox.f32, plain, -1, (lengths(2, 20), lengths(1, 400, step=4))),
        ("warps", ox.u64, gapped, 1, (lengths(2, 4), lengths(2, 300), lengths(2, 4))),
        ("blocks", ox.f32, plain, 0, (lengths(2, 700), lengths(4, 300, step=4))),
        ("blocks", ox.i8, gapped, 1, (lengths(2, 3), lengths(2, 600), widths(64, 77, 99))),
        ("teams", ox.f64, plain, 0, (lengths(2, 3000), widths(9, 31, 121, 241))),
        ("half_teams", ox.f32, plain, 0, (lengths(2, 9000), widths(7, 100, 301))),
        ("cluster", ox.f16, plain, 1, (lengths(2, 3), lengths(1, 9000, step=8))),
    ],
    ids=lambda value: getattr(value, "__name__", value if isinstance(value, str) else ""),
)
@settings(max_examples=12, derandomize=True)
@given(data=st.data())
def test_any_shape(variant, dtype, layout, axis, shapes, data):
    values = integers(data.draw(st.tuples(*shapes)), dtype)
    x, out = layout(values.shape, dtype), layout(values.shape, dtype)
    rt.copy(x, values)
    assert variant in ok.variants(ok.cumsum, x, axis, out=out)
    ok.cumsum(x, axis, out=out, variant=variant)
    assert_same(out.to_numpy(), values.cumsum(axis, dtype))


def then(first, second):
    """Composes two maps `v -> a * v + b`, which is exact in integers, and does not commute."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def composed(a, b, axis, exclusive, reverse):
    a, b = (np.moveaxis(x, axis, 0)[:: -1 if reverse else 1].copy() for x in (a, b))
    for distance in (2**k for k in range(len(a).bit_length())):
        earlier, later = slice(None, -distance), slice(distance, None)
        a[later], b[later] = then((a[earlier], b[earlier]), (a[later], b[later]))
    if exclusive:
        a[1:], b[1:], a[0], b[0] = a[:-1].copy(), b[:-1].copy(), 1, 0
    return [np.moveaxis(x[:: -1 if reverse else 1], 0, axis) for x in (a, b)]


@pytest.mark.parametrize(
    ("variant", "device", "shape", "axis", "exclusive", "reverse"),
    [
        ("waves", "cpu:sm_80", (2001, 37), 1, True, True),
        ("blocks", "cpu", (5000, 3), 0, False, True),
        ("teams", "cpu", (40_001, 7), 0, True, False),
        ("teams", "cpu", (3001, 65), 0, False, True),
        ("half_teams", "cpu:sm_75", (3001, 65), 0, True, False),
        ("cluster", "cpu", (2, 40_001), 1, True, True),
    ],
)
def test_order_is_kept_and_there_is_no_race(
    variant, device, shape, axis, exclusive, reverse, monkeypatch
):
    monkeypatch.setattr(heuristics, "POLLED_WORDS", 4)  # So that several threads share the wait.
    a, b = np.random.default_rng(0).integers(0, 2**32, (2, *shape), ox.u32) | 1
    options = {"axis": axis, "exclusive": exclusive, "reverse": reverse}
    with rt.Stream(device), rt.check():
        results = ok.scan(then, (a, b), (ox.u32(1), ox.u32(0)), variant=variant, **options)
    for result, expected in zip(results, composed(a, b, **options), strict=True):
        assert_same(result, expected)


def test_bulk_copies_cycle_through_the_pipeline_in_place_and_no_function_sees_padding():
    def checked(v):
        assert v != 0
        return v

    x = integers((STAGES + 2) * rt.device("cpu").sm_count * TILE + 77, ox.i32) | 1
    expected = x[::-1].cumsum(dtype=ox.i32)[::-1]
    with rt.Stream("cpu"), rt.check():
        ok.scan(operator.add, x, 0, reverse=True, transform=checked, out=x)
    assert_same(x, expected)


def test_every_variant_flattens_what_no_view_can():
    x = integers((90, 100), np.bool_)
    for variant in ok.variants(ok.cumsum, x):
        assert_same(ok.cumsum(rt.asarray(x).T, variant=variant).to_numpy(), x.T.cumsum())


@pytest.mark.parametrize("size", [1, 3, 129, TILE - 1, TILE, TILE + 1, 3 * TILE + 2])
def test_sizes_around_a_tile(size):
    x = integers(size, ox.f32)
    assert_same(ok.cumsum(x, variant="waves"), x.cumsum())


@pytest.mark.parametrize("size", [1, 4097, 2**14, 2**14 + 1, 100_000, 2**17, 2**17 + 1])
def test_sizes_around_a_cluster_in_place(size):
    x = integers(size, ox.f32)
    expected = x.cumsum()
    assert_same(ok.cumsum(x, out=x, variant="cluster"), expected)


def test_a_cluster_passes_on_narrow_fields_and_wide_products():
    def add_within_segments(earlier, later):
        return earlier[0] or later[0], later[1] if later[0] else earlier[1] + later[1]

    heads, ones = np.arange(50_000) % 20_000 == 0, np.ones(50_000, ox.f32)
    seen, counts = ok.scan(add_within_segments, (heads, ones), (False, 0.0), variant="cluster")
    assert_same(counts, (np.arange(50_000) % 20_000 + 1).astype(ox.f32))
    assert seen.all()
    factors = np.repeat(np.float32([2.0**100, 2.0**-100, 3]), [10_000, 10_000, 1])
    assert_same(ok.cumprod(factors, variant="cluster")[-3:], np.float32([2.0**100, 1, 3]))


def test_a_cumsum_of_moderate_size_is_one_launch_with_no_workspace():
    plan, _ = plan_call(H100, ok.cumsum, rt.placeholder(100_000, ox.f32))
    assert (len(plan.launches), plan.workspace_bytes) == (1, 0)


@pytest.mark.parametrize(("waves", "extra"), [(1, 0), (1, 1), (2 * STAGES + 1, TILE + 5)])
def test_sizes_around_a_wave(sm_count, waves, extra):
    x = integers(waves * sm_count * TILE + extra, ox.f32)
    assert_same(ok.cumsum(x, variant="waves"), x.cumsum())


def test_several_waves_are_accurate(sm_count):
    x = abs(normal(3 * sm_count * TILE + 77, ox.f32))
    exact = x.cumsum(dtype=np.float64)
    # Within a warp 16 + 5, over the warps 4, over a wave 5 + 5, over the waves 4, and then 7 more.
    assert_rounded(ok.cumsum(x), exact, exact, steps=46)


def test_a_million_floats_give_the_same_bits_every_time():
    x = rt.asarray(np.random.default_rng(0).random(10**6, ox.f32))
    assert len({ok.cumsum(x).to_numpy().tobytes() for _ in range(5)}) == 1


@pytest.mark.parametrize("special", [np.nan, np.inf])
def test_a_special_value_reaches_only_what_follows_it(special):
    x = np.ones(5 * TILE, ox.f32)
    x[TILE + 1001] = special
    assert_same(ok.cumsum(x), x.cumsum())


def test_negative_zeros_keep_their_sign():
    assert np.signbit(ok.cumsum(np.full(5 * TILE + 5, -0.0, ox.f32))).all()


@pytest.mark.gpu
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("width", [4, 37, 1000, 12_001, 70_001, 2**20])
def test_large_matrices_are_right_and_repeatable_with_under_1_percent_of_scratch(
    width, axis, monkeypatch
):
    sizes, scratch = [], Plan.workspace

    def counted(*args, **kwargs):
        memory = scratch(*args, **kwargs)
        sizes.append(memory.size * memory.dtype.itemsize)
        return memory

    monkeypatch.setattr(Plan, "workspace", counted)
    x = integers((2**25 // width, width), ox.f32)
    assert_same(ok.cumsum(rt.asarray(x), axis).to_numpy(), x.cumsum(axis))
    assert sum(sizes) < x.nbytes / 100
    noise = rt.asarray(normal(x.shape, ox.f32))
    assert len({ok.cumsum(noise, axis).to_numpy().tobytes() for _ in range(3)}) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2**31 + 2**20 + 3,), 0),
        ((2**26 + 5, 33), 1),
        ((2**21 + 5, 1024), 1),
        ((2**29 + 5, 4), 0),
        ((2**21 + 5, 1031), 0),
        ((2053, 2**20), 0),
    ],
)
@pytest.mark.usefixtures("much_gpu_memory")
def test_beyond_two_to_the_31_elements(shape, axis):
    x, period = rt.full(shape, 1, ox.u8), np.arange(1, 257).astype(ox.u8)
    result = np.moveaxis(ok.cumsum(x, axis, out=x).to_numpy(), axis, -1)
    assert (result == np.tile(period, shape[axis] // 256 + 1)[: shape[axis]]).all()


@pytest.mark.gpu
@pytest.mark.usefixtures("much_gpu_memory")
def test_lengths_that_each_fit_32_bits_leave_no_stale_memory_in_the_result():
    shape = 309504, 1, 16384
    zeros = rt.zeros(shape, ox.f32)
    rt.full(shape, 1, ox.f32)  # Freed at once, for the result to reuse.
    result = ok.cumsum(zeros, 1)
    assert not any(result[at : at + 2**15].to_numpy().any() for at in range(0, shape[0], 2**15))


@pytest.mark.gpu
@pytest.mark.parametrize("width", [4, 7])
def test_a_split_panel_in_which_only_a_part_of_a_warp_waits(width):
    x = np.random.default_rng(0).integers(-4, 5, (1 << 21, width)).astype(np.float32)
    np.testing.assert_array_equal(ok.cumsum(x, 0, variant="teams"), x.cumsum(0))
