"""`histogram` and `bincount` against NumPy, and their weighted sums against exact ones."""

import math
import warnings
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.histograms import heuristics, kernels

from .reference import A100, H100, T4, assert_same, integers, normal

slow = pytest.mark.slow
MANY = heuristics.ALONE_ELEMENTS + 4099
"""Enough for several CTAs."""


def slowly(*values):
    return [pytest.param(value, marks=slow) for value in values]


def keys(kind, size, bins, seed=0):
    rng = np.random.default_rng(seed)
    if kind == "skewed":
        return (bins * rng.random(size) ** 12).astype(np.int64)
    drawn = rng.integers(0, bins, size)
    return {"uniform": drawn, "sorted": np.sort(drawn), "few": drawn[drawn % 3]}[kind]


def numpys(*args, **options):
    """Its histogram, or the exception."""
    with warnings.catch_warnings(action="ignore"):
        try:
            return np.histogram(*args, **options)
        except (ValueError, IndexError) as error:
            return error


def assert_bits(found, expected):
    assert_same(np.asarray(found).view(f"u{found.itemsize}"), expected.view(f"u{found.itemsize}"))
    assert found.dtype == expected.dtype


def check_histogram(x, bins=10, range=None, variant=None, **options):
    counts, edges = ok.histogram(x, bins, range, variant=variant, **options)
    expected = numpys(x, bins, range, **options)
    assert_bits(edges, expected[1])
    assert_same(counts, expected[0])


def around(edges, dtype):
    """Each edge in `dtype`, with its neighbours."""
    if np.dtype(dtype).kind in "iu":
        info = np.iinfo(dtype)
        near = [int(edge) + step for edge in edges for step in (-513, -1, 0, 1, 513)]
        return np.array([min(max(each, info.min), info.max) for each in near], dtype)
    with np.errstate(all="ignore"):
        on, top = edges.astype(dtype), dtype(ml_dtypes.finfo(dtype).max)
        return np.concatenate([on, np.nextafter(on, top), np.nextafter(on, -top)])


def check_drawn_ranges(dtype, make_range, rounds, variant=None):
    """With elements on and beside every edge, and bins from wide to too narrow for the dtype."""
    rng, compared = np.random.default_rng(1), 0
    is_integer = np.dtype(dtype).kind in "iu"
    info = np.iinfo(dtype) if is_integer else ml_dtypes.finfo(dtype)
    for _ in range(rounds):
        low = -2 if is_integer else math.log2(float(info.smallest_subnormal))
        scale = 2.0 ** rng.uniform(*((low, math.log2(float(info.max))), (0, 6))[rng.integers(2)])
        first = scale * rng.choice([0, 1, -1, -0.5]) * rng.uniform(0.5, 1)
        last = first + scale * 2.0 ** -rng.uniform(0, rng.choice([2, min(0.8 * info.bits, 56)]))
        ends = np.clip([first, last], float(info.min) * 0.999, float(info.max) * 0.999)
        bins = int(2 ** rng.uniform(0, min(info.bits - 3, 11)))
        given, seed = make_range and tuple(make_range(*map(float, ends))), ends.astype(dtype)
        if isinstance(outcome := numpys(seed, bins, given), Exception):
            if "Too many bins" in str(outcome):
                with pytest.raises(ValueError, match="Too many bins"):
                    ok.histogram(seed, bins, given, variant=variant)
            continue
        x = np.resize(np.concatenate([seed, around(outcome[1], dtype)]), 7001)
        x = x if given else np.where((x >= seed[0]) & (x <= seed[1]), x, seed[0])
        expected = numpys(x, bins, given)
        if isinstance(expected, tuple) and not np.isnan(expected[1]).any():
            check_histogram(x, bins, given, variant)
            compared += 1
    assert compared > rounds // 5


def whole_range(first, last):
    start = int(first) % 2**61
    return start - 5, start + int(last - first) % 2**61


RANGES = {
    "found": None,
    "floats": lambda *ends: ends,
    "ints": whole_range,
    "f32s": lambda *ends: np.clip(ends, -1e38, 1e38).astype(ox.f32),
    "f64s": lambda *ends: np.array(ends),
}
DRAWN = [
    (ox.f32, "found"),
    (ox.f32, "floats"),
    *(
        pytest.param(*case, marks=slow)
        for case in [
            *((dtype, "found") for dtype in (ox.f64, ox.f16, ox.bf16, ox.f8e4m3, ox.i64, ox.i8)),
            *((dtype, "floats") for dtype in (ox.f64, ox.f16, ox.bf16, ox.f8e5m2, ox.u64, ox.i16)),
            *((dtype, "ints") for dtype in (ox.i64, ox.u8)),
            (ox.f64, "f32s"),
            (ox.f32, "f64s"),
        ]
    ),
]


@pytest.mark.parametrize(("dtype", "ends"), DRAWN)
def test_elements_on_and_beside_the_edges(dtype, ends):
    check_drawn_ranges(dtype, RANGES[ends], 30)


def test_what_is_outside_the_range_or_not_finite_is_dropped():
    x = np.resize(ox.f32([np.nan, np.inf, -np.inf, -0.0, 0, 1, 3e38, -1e-45, 0.5]), 2000)
    check_histogram(x, 4, (0, 1))
    check_histogram(x, 3, (1, 1))


def test_equal_ranges_of_other_types_do_not_share_a_plan():
    x = rt.asarray(normal(100, ox.f32))
    for ends in (-1.0, 0.0), (-1.0, -0.0), (-1, 0), np.array([-1.0, 0.0]):
        for _ in range(2):
            assert_bits(ok.histogram(x, 3, ends)[1].to_numpy(), numpys(x.to_numpy(), 3, ends)[1])


def test_no_elements_and_equal_ones():
    check_histogram(np.zeros((0, 3), ox.f32))
    check_histogram(np.zeros(0, ox.f32), 3, (2, 5))
    check_histogram(np.zeros(0, ox.f32), 3, weights=np.zeros(0, ox.f16))
    check_histogram(np.full(9, 0.1, ox.f32))
    for options in {}, {"minlength": 3}, {"minlength": 3, "weights": []}:
        assert_same(ok.bincount([], **options), np.bincount([], **options))


@slow
def test_bools_scalars_and_the_widest_integers():
    check_histogram(integers(3000, bool), 3)
    check_histogram(np.array([-(2**63), 2**63 - 1, 0, -1, 2**62]), 4)
    check_histogram(np.array([2**53 + 1, 2**53 + 2, 2**53 + 41]), 1, (2**53 + 2, 2**53 + 40))
    check_histogram(np.array(7))
    assert_same(ok.bincount(integers(3000, bool)), np.bincount(integers(3000, bool)))


def test_a_range_whose_width_overflows_the_elements_dtype():
    """NumPy fails here, though its edges are right."""
    counts, edges = ok.histogram(np.resize(ox.f32([-3e38, -1, 2e38, 3e38]), 4000), 4, (-3e38, 3e38))
    assert_same(edges, np.linspace(-3e38, 3e38, 5, dtype=ox.f32))
    assert_same(counts, np.array([1000, 1000, 0, 2000]))


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_range_that_is_found_not_finite_is_a_fault(bad):
    x = normal(3000, ox.f32)
    x[1234] = bad
    with pytest.raises(ValueError, match=r"autodetected range of \[.*(nan|inf).*\] is not finite"):
        ok.histogram(x)


@slow
def test_a_fault_in_the_edges_of_several_ctas():
    with pytest.raises(ValueError, match="is not finite"):
        ok.histogram(np.append(normal(MANY, ox.f32), ox.f32(np.inf)), 77)


@slow
def test_densities():
    x = normal(3000, ox.f32)
    check_histogram(x, 7, (-1, 2), density=True)
    check_histogram(x, [-1, 0, 3], density=True, weights=abs(integers(3000, ox.i64)))


def test_a_cached_plan_of_bincount_serves_other_lengths():
    x = rt.zeros(5000, ox.i64)
    for bins in 9000, 9001, 8999, 20, 9001, 30:
        x[...] = host = np.append(keys("uniform", 4999, bins), bins - 1)
        assert_same(ok.bincount(x).to_numpy(), np.bincount(host))


def test_given_edges():
    x = np.resize(ox.f32([np.nan, -np.inf, np.inf, -0.0, 0.1, 1, 2, 2.5, 7]), 3000)
    for bins in [0.0, 0.1, 1, 1, 2.5], [-np.inf, 0, np.inf], [1.0, 1], [0, 2, np.nan], [3.0], []:
        check_histogram(x, bins)
    with pytest.raises(ValueError, match="must increase monotonically"):
        ok.histogram(x, [0.0, 2, 1])


@slow
def test_given_edges_of_integers_are_compared_exactly():
    check_histogram(2**60 + np.arange(9), 2**60 + np.array([1, 2, 5, 7]))
    check_histogram(integers(5000, ox.i8), range(-3, 4))


@pytest.mark.parametrize(
    ("call", "error", "text"),
    [
        (lambda x: ok.histogram(x, 0), ValueError, "must be positive"),
        (lambda x: ok.histogram(x, 2**31), ValueError, "at most"),
        (lambda x: ok.histogram(x, 2.0), TypeError, "integer or an array"),
        (lambda x: ok.histogram(x, "auto"), TypeError, "'auto' is not supported"),
        (lambda x: ok.histogram(x, [[1, 2]]), ValueError, "must be 1d"),
        (lambda x: ok.histogram(x, 2, (1, 0)), ValueError, "max must be larger"),
        (lambda x: ok.histogram(x, 2, (0, np.inf)), ValueError, "is not finite"),
        (lambda x: ok.histogram(x, 2, (np.nan, 1)), ValueError, "is not finite"),
        (lambda x: ok.histogram(x, 2, (0, 1j)), TypeError, "two real numbers"),
        (lambda x: ok.histogram(x, 2, (0, 1, 2)), ValueError, "two real numbers"),
        (lambda x: ok.histogram(x, weights=x[1:]), ValueError, "`weights` has shape"),
        (lambda x: ok.histogram(x * 1j), TypeError, "`x` must hold"),
        (lambda x: ok.bincount(x * 1.0), TypeError, "bools or integers"),
        (lambda x: ok.bincount(x[None]), ValueError, "must be 1-d"),
        (lambda x: ok.bincount(3), ValueError, "must be 1-d"),
        (lambda x: ok.bincount(x, x[1:]), ValueError, "`weights` has shape"),
        (lambda x: ok.bincount(x, minlength=-1), ValueError, "must not be negative"),
        (lambda x: ok.bincount(x, minlength=2.0), TypeError, "must be an integer"),
        (lambda x: ok.bincount(x - 3), ValueError, "no negative elements"),
        (lambda x: ok.bincount(x + 2**62), ValueError, "too big"),
        (lambda x: ok.bincount(*[np.broadcast_to(1, 2**37)] * 2), ValueError, "can have weights"),
    ],
)
def test_errors(call, error, text):
    with pytest.raises(error, match=text):
        call(np.arange(5))


@pytest.mark.parametrize("dtype", [ox.i64, *slowly(ox.i8, ox.i16, ox.u32)])
def test_bincount_reaches_the_greatest_element_or_minlength(dtype):
    for bins in (
        1,
        100,
        min(np.iinfo(dtype).max, heuristics.LEAST_GUESS + 1),
        np.iinfo(dtype).max % 9973,
    ):
        x = np.append(keys("uniform", 5000, bins), bins - 1).astype(dtype)
        for minlength in 0, 1, 7, bins, bins + 1:
            assert_same(ok.bincount(x, minlength=minlength), np.bincount(x, minlength=minlength))
    if np.iinfo(dtype).min:
        x[77] = np.iinfo(dtype).min
        with pytest.raises(ValueError, match=f"no negative elements, but has {x[77]}"):
            ok.bincount(x, minlength=300)


def test_bincount_reads_its_input_once_if_the_bins_are_few_or_given():
    x = rt.placeholder(2**28, ox.i32)
    for minlength in 0, 10**6:
        plan, _ = plan_call(H100, ok.bincount, x, minlength=minlength)
        assert [launch.kernel for launch, _ in plan.launches] == [
            kernels.prepare_bins,
            kernels.count_bins,
        ]
    assert len(plan_call(H100, ok.histogram, x[:10_000], 256, (0, 256))[0].launches) == 1


@pytest.mark.parametrize("dtype", [ox.i32, *slowly(ox.u8)])
def test_every_variant_on_several_ctas(dtype):
    for bins in (2, 256) if dtype is ox.u8 else (2, 3000, 120_000):
        for kind in "uniform", "sorted", "few", "skewed":
            x = keys(kind, MANY, bins).astype(dtype)
            for variant in ok.variants(ok.bincount, x, minlength=bins):
                found = ok.bincount(x, minlength=bins, variant=variant)
                assert_same(found, np.bincount(x, minlength=bins))


@slow
def test_more_bins_than_one_window_of_l2_and_many_flushes():
    each = heuristics.CACHE_ENTRIES * heuristics.ELEMENTS_PER_ENTRY
    size, bins = 3 * rt.default_device().sm_count * each + 77, heuristics.L2_BYTES // 8 + 999
    for kind in "skewed", "few":
        x = np.append(keys(kind, size, bins), bins - 1).astype(ox.i32)
        assert_same(ok.bincount(x), np.bincount(x))
    check_histogram(keys("uniform", size, bins).astype(ox.f32), bins)


@slow
@pytest.mark.parametrize(
    "view",
    [
        lambda x: x.ravel()[1:],
        lambda x: x.T[::-2],
        lambda x: x[:, :64],
        lambda x: np.broadcast_to(x[0], x.shape),
    ],
    ids=["unaligned", "stepped", "padded", "broadcast"],
)
def test_any_strides(view):
    x = view(normal((90, 72), ox.f32))
    check_histogram(x, 7, (-1, 2), weights=integers(x.shape, ox.i32))


def exact_sums(x, weights, bins):
    """Rounded once, as Python's division of integers is."""
    sums = []
    for own in (weights[x == each].astype(ox.f64) for each in range(bins)):
        total = sum(map(Fraction, own[np.isfinite(own)].tolist()))
        rounded = (
            float(total) if abs(total) < 2**1024 - 2**970 else math.inf * (1 if total > 0 else -1)
        )
        special = own[~np.isfinite(own)].tolist()
        sums.append(sum(special) if special else rounded)
    return np.array(sums)


def check_sums(x, weights, bins, variant=None):
    found, expected = ok.bincount(x, weights, bins, variant=variant), exact_sums(x, weights, bins)
    assert_same(found, expected)
    assert not np.signbit(found[expected == 0]).any()


def any_bits(size, dtype, seed=0):
    return (
        np.random.default_rng(seed)
        .integers(0, 256, size * np.dtype(dtype).itemsize, ox.u8)
        .view(dtype)
    )


@pytest.mark.filterwarnings("ignore:invalid value")
@slow
@pytest.mark.parametrize("dtype", [ox.f64, ox.f32, ox.i64])
def test_sums_are_exact_whatever_the_weights_span(dtype):
    x, weights = keys("uniform", 3000, 250), any_bits(3000, dtype)
    check_sums(x, weights, 250)
    if dtype is not ox.i64:
        # All but the last few cancel.
        check_sums(np.tile(x, 2)[:-150], np.concatenate([weights, -weights])[:-150], 250)
    check_sums(x, (normal(3000, ox.f64) * 100).astype(dtype), 250)


def test_sums_at_the_limits_of_f64():
    top, tiny, half = np.finfo(ox.f64).max, 5e-324, 2.0**-53
    bins = [
        *([1e300, 1, -1e300], [top, top, -top], [top, top], [-top, -(2.0**970)], [top, 2.0**969]),
        *([tiny, tiny, -3 * tiny], [-0.0], [1, -1], [], [2.0**-1022, -tiny]),
        *(
            [1, half],
            [1, half, tiny],
            [1 + 2 * half, half],
            [-1, -half, -tiny],
            [1, -half / 2, -tiny],
        ),
        *([np.inf, -top], [-np.inf, -np.inf], [np.inf, -np.inf], [np.nan, 1], [np.inf, -np.nan]),
    ]
    x = np.repeat(np.arange(len(bins)), [*map(len, bins)])
    check_sums(x, np.concatenate(bins), len(bins))


@slow
@pytest.mark.parametrize("variant", ["shared", "cached"])
def test_sums_in_several_windows_and_ctas(variant):
    """The weights' span decides, on the device, among one direct table, several, and caches."""
    x, bins = keys("skewed", 20_000, 7000), 7000
    for span in 0, 30, 150, 1000:
        scales = 2.0 ** np.random.default_rng(0).integers(-span, span + 1, len(x))
        check_sums(x, normal(len(x), ox.f64) * scales, bins, variant)
    for same in 0.0, np.inf, 2.0**53 - 1:
        check_sums(x, np.full(len(x), same), bins, variant)


@slow
def test_a_histograms_sums_have_the_weights_dtype():
    x = normal(3000, ox.f32)
    for weights in integers(3000, ox.f16), integers(3000, bool):
        check_histogram(x, 9, (-2, 2), weights=weights)
    check_histogram(x, [-1.0, 0, 3], weights=any_bits(3000, ox.i64))


@slow
def test_no_variant_races():
    x = keys("skewed", MANY, 200).astype(ox.u8)
    with rt.Stream("cpu"), rt.check():
        for variant in ok.variants(ok.bincount, x):
            assert_same(ok.bincount(x, variant=variant), np.bincount(x))
        check_histogram(x[:3000].astype(ox.f32), 77, (0, 100), weights=x[:3000])
        x = x[:3000]
        check_sums(x, normal(len(x), ox.f64) * 2.0 ** (x * 4.0), 700)


@slow
def test_the_largest_tables_fit_a_chip_with_little_shared_memory():
    x, weights = keys("uniform", MANY, 40_000).astype(ox.i32), integers(MANY, ox.f32)
    there = [rt.asarray(each, device="cpu:sm_75") for each in (x, weights)]
    assert_same(
        ok.bincount(there[0], None, 40_000, variant="shared").to_numpy(),
        np.bincount(x, None, 40_000),
    )
    assert_same(ok.bincount(*there, 40_000).to_numpy(), np.bincount(x, weights, 40_000))


@pytest.mark.parametrize("device", [H100, A100, T4], ids=lambda device: device.arch)
def test_scratch_memory_is_under_2_percent_of_a_large_input(device):
    for dtype in ox.u8, ox.i64:
        for x in rt.placeholder(2**27, dtype), rt.placeholder((2**14, 2**14), dtype)[::-2].T:
            for weights in None, rt.placeholder(x.shape, ox.f16), rt.placeholder(x.shape, ox.f64):
                nbytes = sum(
                    each.size * each.dtype.itemsize for each in (x, weights) if each is not None
                )
                for bins in 2, 1000, 10**5, 10**7:
                    plan, _ = plan_call(device, ok.histogram, x, bins, weights=weights)
                    assert plan.workspace_bytes < nbytes / 50


@slow
def test_a_histogram_is_captured_with_no_range_and_bincount_is_refused():
    x = rt.asarray(normal(3000, ox.f32))
    with rt.capture() as graph:
        counts, edges = ok.histogram(x)
        with pytest.raises(rt.CaptureError, match=r"ok\.bincount"):
            ok.bincount(counts)
    x[...] = host = 5 * normal(3000, ox.f32, seed=1)
    graph.replay()
    assert_same(counts.to_numpy(), np.histogram(host)[0])
    assert_same(edges.to_numpy(), np.histogram(host)[1])


@slow
def test_tensors_give_tensors():
    torch = pytest.importorskip("torch")
    x = torch.from_numpy(keys("uniform", 3000, 50)).to(
        "cuda" if rt.default_device().is_gpu else "cpu"
    )
    for minlength in 0, 0, 9, 9:
        assert torch.equal(ok.bincount(x, minlength=minlength), torch.bincount(x))
    counts, edges = ok.histogram(x, torch.arange(51, device=x.device))
    assert torch.equal(counts, torch.bincount(x))
    assert torch.equal(edges.cpu(), torch.arange(51))


@pytest.mark.gpu
def test_counts_and_sums_of_over_2_to_the_32_elements():
    size = 2**32 + 2**20 + 3
    x = rt.full(size, 3, ox.u8)
    x[size - 2 :] = 200
    expected = np.bincount([3, 200, 200])
    expected[3] = size - 2
    for variant in ok.variants(ok.bincount, x):
        assert_same(ok.bincount(x, variant=variant).to_numpy(), expected)
    assert_same(ok.histogram(x, 2)[0].to_numpy(), np.array([size - 2, 2]))
    weight = 1 - 2.0**-53
    weights = rt.view(rt.full(1, weight, ox.f64)).broadcast_to((size,))
    assert_same(ok.bincount(x, weights).to_numpy(), expected * weight)


@pytest.mark.gpu
@pytest.mark.parametrize("bins", [2, 256, 5000, 200_000, 10**7])
@pytest.mark.parametrize("kind", ["uniform", "sorted", "few", "skewed"])
def test_large_inputs(kind, bins):
    x, weights = keys(kind, 2**24 + 5, bins).astype(ox.i32), integers(2**24 + 5, ox.f32)
    for variant in ok.variants(ok.bincount, x, minlength=bins):
        assert_same(ok.bincount(x, None, bins, variant=variant), np.bincount(x, None, bins))
    assert_same(ok.bincount(x, weights), np.bincount(x, weights))
    check_histogram(x.astype(ox.f32), min(bins, 10**6), (0, bins))
