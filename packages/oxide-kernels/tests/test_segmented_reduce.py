"""`segmented_reduce` against a reduction of each segment by NumPy."""

import operator
from dataclasses import dataclass

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call

from .reference import H100, assert_rounded, assert_same, integers, normal

VARIANTS = ["blocked", "striped"]
MIXES = {
    "ones": lambda chance, n: np.ones(n, int),
    "short": lambda chance, n: chance.integers(0, 4, n // 2),
    "lanes": lambda chance, n: np.full(n // 16, 16),
    "tiles": lambda chance, n: np.full(n // 512, 512),
    "whole": lambda chance, n: np.array([n]),
    "empty": lambda chance, n: np.zeros(n, int),
    "mostly empty": lambda chance, n: (chance.random(n) < 0.002) * chance.integers(1, 300, n),
    "giant": lambda chance, n: np.r_[[1] * (n // 9), n, chance.integers(0, 3, n // 9)],
    "power law": lambda chance, n: np.minimum(chance.zipf(1.5, n // 100 + 1) - 1, n // 3),
}


def offsets_of(lengths, first=0):
    return first + np.r_[0, np.cumsum(lengths)].astype(np.int64)


def sums_of(x, offsets):
    running = np.concatenate([[0], np.cumsum(x.astype(np.float64))])
    return running[offsets[1:]] - running[offsets[:-1]]


def compose(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


def assert_composes(offsets, length, variant=None):
    """Maps `v -> a * v + b` modulo 2**32, which show any element lost, repeated or out of order."""
    chance = np.random.default_rng(length)
    a, b = chance.integers(0, 2**32, (2, -(-length // 4) * 4), np.uint32)[:, :length]
    a |= 1
    found = ok.segmented_reduce(compose, (a, b), offsets, (ox.u32(1), ox.u32(0)), variant=variant)
    # An odd number's inverse is its power 2**30 - 1, so each map follows from running ones.
    one, inverses = np.ones(1, np.uint32), np.ones(length + 1, np.uint32)
    products = np.r_[one, a].cumprod(dtype=np.uint32)
    for _ in range(30):
        inverses = inverses * inverses * products
    terms = (np.r_[one, b] * inverses).cumsum(dtype=np.uint32)
    starts, ends = offsets[:-1], offsets[1:]
    assert_same(found[0], products[ends] * inverses[starts])
    assert_same(found[1], products[ends] * (terms[ends] - terms[starts]))


def test_the_example_of_a_few_segments():
    x = np.array([9, 1, 2, 3, 4, 5, 9], np.float32)
    assert_same(ok.segmented_reduce(operator.add, x, [1, 3, 3, 6], 0.0), np.float32([3, 0, 12]))


@pytest.mark.parametrize("variant", ["blocked", pytest.param("striped", marks=pytest.mark.slow)])
@pytest.mark.parametrize("mix", MIXES)
def test_any_mix_of_lengths_keeps_the_order(mix, variant):
    chance = np.random.default_rng(1)
    for size, first, spare in (600, 0, 0), (5000, 37, 1001), (70_000, 512, 3):
        offsets = offsets_of(MIXES[mix](chance, size), first)
        assert_composes(offsets, offsets[-1] + spare, variant)


@pytest.mark.parametrize("empties", [*range(572, 579), 1151, 1152])
def test_empty_segments_that_just_fill_a_step(empties):
    lengths = np.tile([3, *[0] * empties, 700, 5], 30)
    assert_composes(offsets := offsets_of(lengths), offsets[-1])


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_drawn_runs_of_each_mix(variant):
    chance = np.random.default_rng(2)
    for _ in range(150):
        mixes = chance.choice([*MIXES], chance.integers(1, 6))
        runs = [MIXES[mix](chance, int(2 ** chance.uniform(1, 15))) for mix in mixes]
        offsets = offsets_of(np.concatenate([[0], *runs]), chance.integers(40))
        assert_composes(offsets, offsets[-1] + chance.integers(1, 40), variant)


@pytest.mark.slow
def test_more_ctas_than_the_second_launch_has_threads(monkeypatch):
    monkeypatch.setattr("oxide.kernels.reduction.heuristics._ctas", lambda *_: 700)
    offsets = offsets_of(MIXES["power law"](np.random.default_rng(3), 54_321))
    assert_composes(offsets, offsets[-1])


@pytest.mark.slow
@pytest.mark.parametrize("variant", VARIANTS)
def test_under_the_checker(variant):
    chance = np.random.default_rng(4)
    offsets = offsets_of(np.concatenate([mix(chance, 3000) for mix in MIXES.values()]), 5)
    with rt.Stream("cpu"), rt.check():
        assert_composes(offsets, offsets[-1] + 9, variant)
        offsets[100:4000:2] = 3000
        with pytest.raises(ValueError, match="must not decrease"):  # noqa: PT012
            assert_composes(offsets, offsets[-1] + 9, variant)
            rt.synchronize()


OFFSETS = offsets_of(np.tile([0, 1, 7, 100, 0, 0, 2000, 33], 10), 3)


@pytest.mark.slow
@pytest.mark.parametrize(
    "dtype", [bool, ox.u8, ox.i16, ox.u32, ox.i64, ox.f8e4m3, ox.bf16, ox.f16, ox.f64]
)
def test_sums_have_the_dtypes_of_reduce(dtype):
    x = integers(OFFSETS[-1], dtype)
    found = ok.segmented_reduce(operator.add, x, OFFSETS, 0)
    assert_same(found, sums_of(x, OFFSETS).astype(ok.reduce(operator.add, x[:1], 0).dtype))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [ox.u8, ox.i16, ox.i32, ox.u32, ox.u64])
def test_offsets_of_any_integers_up_to_their_greatest(dtype):
    last = min(np.iinfo(dtype).max, 40_000)
    offsets, x = np.array([2, 2, 100, last - 1, last, last], dtype), integers(50_000, ox.f32)
    found = ok.segmented_reduce(operator.add, x, offsets, 0.0)
    assert_same(found, sums_of(x, offsets).astype(ox.f32))


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["sm_75", "sm_90a"])
def test_any_strides_and_an_out_that_overlaps(chip):
    host = integers(2 * OFFSETS[-1], ox.f32)
    x, spaced = (rt.asarray(a, device=f"cpu:{chip}") for a in (host, OFFSETS.repeat(2)))
    for view in np.s_[1:], np.s_[::-2]:
        found = ok.segmented_reduce(operator.add, x[view], spaced[::2], 0.0)
        assert_same(found.to_numpy(), sums_of(host[view], OFFSETS).astype(ox.f32))
    out = x[200 : 200 + len(OFFSETS) - 1]
    assert ok.segmented_reduce(operator.add, x, spaced[::2], 0.0, out=out) is out
    assert_same(out.to_numpy(), sums_of(host, OFFSETS).astype(ox.f32))


@dataclass(frozen=True)
class Summary:
    low: float
    count: int
    has_nan: bool


@pytest.mark.slow
def test_a_structure_and_a_transform_that_sees_only_the_segments():
    def summarise(value):
        assert value != 99
        return Summary(value, 1, value != value)

    def merge(a, b):
        return Summary(np.minimum(a.low, b.low), a.count + b.count, a.has_nan or b.has_nan)

    x = normal(OFFSETS[-1] + 5, ox.f32)
    x[:3], x[-5:], x[1000] = 99, 99, np.nan
    found = ok.segmented_reduce(merge, x, OFFSETS, Summary(np.inf, 0, False), transform=summarise)
    segments = np.split(x, OFFSETS)[1:-1]
    assert_same(found.low, np.array([each.min(initial=np.inf) for each in segments]))
    assert_same(found.count, np.diff(OFFSETS))
    assert_same(found.has_nan, np.isnan(found.low))


@pytest.mark.slow
def test_a_product_overflows_only_if_the_answer_does():
    x = np.repeat(np.float32([2.0**100, 2.0**-100, 3]), [20_000, 20_000, 2])
    found = ok.segmented_reduce(operator.mul, x, [0, 40_001, 40_001, 40_002], 1.0)
    assert_same(found, np.float32([3, 1, 3]))


@pytest.mark.slow
def test_large_partials_on_the_smallest_chip():
    def add(a, b):
        return tuple(p + q for p, q in zip(a, b, strict=True))

    host = integers(OFFSETS[-1], ox.f64)
    x, spread = rt.asarray(host, device="cpu:sm_75"), lambda v: tuple(v * k for k in range(16))
    found = ok.segmented_reduce(add, x, OFFSETS, (0.0,) * 16, transform=spread)
    assert_same(found[15].to_numpy(), 15 * sums_of(host, OFFSETS))


def test_floats_are_accurate_and_have_the_same_bits_in_a_replay_and_a_graph():
    host, lengths = normal(200_000, ox.f32), [5, 150_000, 0, 900, 49_000]
    x, offsets = rt.asarray(host), rt.asarray(bounds := offsets_of(lengths))
    first, *others = (ok.segmented_reduce(operator.add, x, offsets, 0.0) for _ in range(4))
    assert_rounded(first.to_numpy(), sums_of(host, bounds), sums_of(abs(host), bounds), steps=64)
    others.append(out := rt.zeros(5, ox.f32))
    with rt.Stream():
        with rt.capture() as graph:
            ok.segmented_reduce(operator.add, x, offsets, 0.0, out=out)
        graph.replay()
        rt.synchronize()
    for other in others:
        assert_same(other.to_numpy(), first.to_numpy())


def test_no_elements_or_no_segments():
    nothing = np.zeros(0, ox.f32)
    assert_same(ok.segmented_reduce(operator.add, nothing, [0, 0, 0], 0.0), np.zeros(2, ox.f32))
    assert_same(ok.segmented_reduce(operator.add, nothing, [0], 0.0), nothing)


@pytest.mark.parametrize("count", [3, 40_000])
def test_bad_offsets_raise_and_name_a_bad_segment(count):
    chance, x = np.random.default_rng(count), np.ones(2 * count, ox.f32)
    values = [-1, len(x) + 1, -(2**63), 2**63 - 1, 2**32 + 2, 0, len(x)]
    for at in 0, 1, count // 2, count - 1, count:
        for value in [*values, None]:
            offsets = np.arange(count + 1) * 2
            if value is None:
                chance.shuffle(offsets)
            else:
                offsets[at] = value
            if (np.diff(np.r_[0, offsets, len(x)].astype(object)) >= 0).all():
                continue
            with pytest.raises(ValueError, match="must not decrease") as raised:
                ok.segmented_reduce(operator.add, x, offsets, 0.0)
            segment = int(str(raised.value).split("but segment ")[1].split()[0])
            assert not 0 <= offsets[segment] <= offsets[segment + 1] <= len(x)


@pytest.mark.parametrize(
    ("x", "offsets", "error", "message"),
    [
        (np.ones(4), [0.0, 4.0], TypeError, "must hold integers"),
        (np.ones(4), [False, True], TypeError, "must hold integers"),
        (np.ones(4), np.zeros(0, int), ValueError, "start of each segment"),
        (np.ones(4), [[0, 4]], ValueError, "start of each segment"),
        (np.ones((4, 2)), [0, 4], ValueError, "one axis"),
        ((np.ones(4), np.ones(3)), [0, 3], ValueError, "differ in shape"),
    ],
)
def test_bad_arguments(x, offsets, error, message):
    with pytest.raises(error, match=message):
        ok.segmented_reduce(operator.add, x, offsets, 0.0)


@pytest.mark.parametrize(("size", "segments"), [(2**22, 1), (2**28, 2**28), (2**33, 1000)])
def test_the_workspace_is_small(size, segments):
    x, offsets = rt.placeholder(size, ox.u8), rt.placeholder(segments + 1, ox.i64)
    assert plan_call(H100, ok.segmented_reduce, operator.add, x, offsets, 0)[0].workspace_bytes < (
        size / 100
    )


@pytest.mark.torch
def test_tensors_give_a_tensor():
    import torch

    found = ok.segmented_reduce(operator.add, torch.ones(9), torch.tensor([0, 2, 9]), 0.0)
    assert torch.equal(found, torch.tensor([2.0, 7.0]))


@pytest.mark.gpu
@pytest.mark.parametrize("mix", MIXES)
def test_large_mixes(mix):
    offsets = offsets_of(MIXES[mix](np.random.default_rng(5), 2**22))
    offsets = offsets[offsets < 2**25]
    assert_composes(offsets, offsets[-1] + 1)


@pytest.mark.gpu
def test_more_than_2_to_the_32_elements():
    size = 2**32 + 1000
    offsets = np.array([1, 2**31 - 1, 2**31 + 5, 2**31 + 5, 2**32 + 7, size])
    found = ok.segmented_reduce(operator.add, rt.full(size, 1, ox.u8), rt.asarray(offsets), 0)
    assert_same(found.to_numpy(), np.diff(offsets).astype(ox.u64))


@pytest.mark.gpu
def test_more_than_2_to_the_31_segments():
    offsets = rt.full(2**31 + 1001, 0, ox.u8)
    rt.copy(offsets[-2:], np.uint8([2, 5]))
    found = ok.segmented_reduce(max, rt.asarray(np.uint8([1, 3, 7, 2, 4])), offsets, 0)
    assert_same(found[-3:].to_numpy(), np.uint8([0, 3, 7]))
    assert ok.sum(found).item() == 10
