"""`attention` against an f64 reference, with every variant."""

import contextlib
import math

import ml_dtypes
import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call

from .reference import A100, H100, T4, assert_same, normal

NEEDS = {"wgmma-128": "wgmma", "wgmma-160": "wgmma", "mma": "async_copy"}


def case(variant, *values):
    marks = [pytest.mark.needs(NEEDS[variant])] if variant in NEEDS else []
    return pytest.param(variant, *values, marks=marks)


EACH_KERNEL = [case("wgmma-128"), case("mma"), case("portable")]


def checked():
    """A GPU runs the real thing."""
    return contextlib.nullcontext() if rt.default_device().is_gpu else rt.check()


def inputs(dtype, batch, heads, shared, queries, keys, dim, value_dim=None):
    shapes = (heads, queries, dim), (shared, keys, dim), (shared, keys, value_dim or dim)
    return [normal((batch, *shape), dtype, seed) for seed, shape in enumerate(shapes)]


def assert_attention(result, q, k, v, causal=False, scale=None):
    """Each weight may be rounded to the dtype, as may the result, and a score is a sum in f32."""
    assert (result.shape, result.dtype) == ((*q.shape[:3], v.shape[3]), q.dtype)
    info = ml_dtypes.finfo(q.dtype)
    eps, working = float(info.eps), min(float(info.eps), float(np.finfo(ox.f32).eps))
    scale = q.shape[3] ** -0.5 if scale is None else scale
    for batch, head in np.ndindex(q.shape[:2]):
        shared = head // (q.shape[1] // k.shape[1])
        a, b, c = (x.astype(ox.f64) for x in (q[batch, head], k[batch, shared], v[batch, shared]))
        scores = scale * a @ b.T
        if causal:
            scores[np.triu(np.ones(scores.shape, bool), 1)] = -np.inf
        weights = np.exp(scores - scores.max(1, keepdims=True))
        weights /= weights.sum(1, keepdims=True)
        exact, drift = weights @ c, 8 * working * (abs(scale) * (abs(a) @ abs(b).T).max() + 8)
        allowed = (eps / 2 + drift) * (weights @ abs(c) + abs(exact)) + float(info.smallest_normal)
        np.testing.assert_array_less(abs(result[batch, head].astype(ox.f64) - exact), allowed)


@pytest.mark.parametrize(
    ("variant", "dtype", "causal", "shape"),
    [
        case("wgmma-128", ox.bf16, True, (1, 2, 1, 300, 390, 64)),
        case("wgmma-160", ox.f16, False, (2, 1, 1, 70, 490, 72, 128)),
        case("mma", ox.f16, True, (2, 4, 2, 150, 70, 40, 56)),
        case("mma", ox.bf16, False, (1, 1, 1, 20, 130, 128)),
        case("portable", ox.f32, True, (2, 2, 1, 45, 70, 33, 130)),
        case("portable", ox.f64, False, (1, 3, 3, 33, 65, 5)),
    ],
)
@pytest.mark.slow
def test_ragged_unequal_and_grouped(variant, dtype, causal, shape):
    q, k, v = inputs(dtype, *shape)
    with checked():
        assert_attention(ok.attention(q, k, v, causal=causal, variant=variant), q, k, v, causal)


@pytest.mark.parametrize("variant", EACH_KERNEL)
@pytest.mark.parametrize(("queries", "keys"), [(1, 1), (128, 128), (129, 2), (2, 129), (385, 257)])
@pytest.mark.slow
def test_lengths_around_a_tile(variant, queries, keys):
    q, k, v = inputs(ox.bf16, 1, 3, 1, queries, keys, 64)
    assert_attention(ok.attention(q, k, v, causal=True, variant=variant), q, k, v, True)


@pytest.mark.parametrize("variant", EACH_KERNEL)
@pytest.mark.slow
def test_views_of_one_projection_and_a_misaligned_result(variant):
    packed = normal((2, 70, 3, 2, 64), ox.bf16)
    there, memory = rt.asarray(packed), rt.full((2, 70, 2, 65), 7, ox.bf16)
    q, k, v = (there[:, :, n].transpose(0, 2, 1, 3) for n in range(3))
    out = memory[..., 1:].transpose(0, 2, 1, 3)
    assert ok.attention(q, k[:, :, ::-1], v, causal=True, out=out, variant=variant) is out
    q, k, v = packed.transpose(2, 0, 3, 1, 4)
    assert_attention(out.to_numpy(), q, k[:, :, ::-1], v, True)
    assert (memory.to_numpy()[..., 0] == 7).all()


@pytest.mark.parametrize("variant", EACH_KERNEL)
@pytest.mark.parametrize("scale", [30.0, 1e11])
def test_large_scores_pick_the_best_key(variant, scale):
    """The best is in the first tile for some queries and in the last for others."""
    _, k, v = inputs(ox.bf16, 1, 1, 1, 300, 300, 64)
    best = np.random.default_rng(0).integers(0, np.arange(1, 301))
    k = np.sign(k)
    found = ok.attention(k[:, :, best], k, v, causal=True, scale=scale, variant=variant)
    np.testing.assert_array_equal(found.astype("f4"), v[:, :, best].astype("f4"))


@pytest.mark.parametrize("variant", EACH_KERNEL)
def test_a_nan_reaches_only_the_queries_that_see_it_and_minus_infinity_hides_a_key(variant):
    q, k, v = inputs(ox.bf16, 1, 1, 1, 200, 200, 64)
    q[..., 0], k[0, 0, 190, 3], k[0, 0, 100:180, 0] = 1, np.nan, -np.inf
    found = ok.attention(q, k, v, causal=True, variant=variant)
    assert np.isnan(found[0, 0, 190:].astype("f4")).all()
    assert_attention(found[:, :, 100:180], q[:, :, 100:180], k[:, :, :100], v[:, :, :100])


@pytest.mark.parametrize("variant", EACH_KERNEL)
def test_a_masked_value_changes_nothing_even_if_it_is_not_finite(variant):
    q, k, v = inputs(ox.bf16, 1, 2, 1, 150, 150, 64)
    v[0, 0, 140, 5], v[0, 0, 145:] = np.inf, np.nan
    with checked():
        found = ok.attention(q, k, v, causal=True, variant=variant)
    assert_attention(found[:, :, :140], q[:, :, :140], k[:, :, :140], v[:, :, :140], True)
    assert np.isposinf(found[0, :, 140:145, 5].astype("f4")).all()
    assert np.isfinite(found[0, :, 140:145, 6:].astype("f4")).all()
    assert np.isnan(found[0, :, 145:].astype("f4")).all()


@pytest.mark.parametrize("variant", EACH_KERNEL)
def test_scores_and_sums_beyond_f32(variant):
    q, k, v = inputs(ox.bf16, 1, 4, 4, 40, 40, 64)
    v[0, 0] = abs(v[0, 0]) * ox.bf16(6e37)
    q[0, 1], k[0, 1] = q[0, 1] * ox.bf16(1e25), k[0, 1] * ox.bf16(1e25)
    q[0, 2], k[0, 2] = abs(q[0, 1]), -abs(k[0, 1])
    q[0, 3], k[0, 3, :, 0] = 1, -np.inf
    found = ok.attention(q, k, v, causal=True, variant=variant)
    assert_attention(found[:, :1], q[:, :1], k[:, :1], v[:, :1], True)
    for head in 1, 2:
        scores = q[0, head].astype("f8") @ k[0, head].astype("f8").T
        best = np.where(np.tri(40, dtype=bool), scores, -np.inf).argmax(1)
        assert_same(found[0, head].astype("f4"), v[0, head, best].astype("f4"))
    assert not found[0, 3].astype("f4").any()


@pytest.mark.parametrize("scale", [0, -0.7, 1e-30])
def test_a_scale_that_is_not_positive_or_is_tiny(scale):
    q, k, v = inputs(ox.bf16, 1, 1, 1, 20, 40, 64)
    assert_attention(ok.attention(q, k, v, causal=True, scale=scale), q, k, v, True, scale)


def test_no_keys_give_zeros_and_no_queries_nothing():
    q, k, v = inputs(ox.f16, 1, 2, 1, 3, 5, 8)
    assert_same(ok.attention(q, k[:, :, :0], v[:, :, :0]), np.zeros_like(q))
    assert ok.attention(q[:, :, :0], k, v).shape == (1, 2, 0, 8)


def test_the_result_may_replace_an_input():
    q, k, v = inputs(ox.f64, 1, 3, 3, 40, 40, 5)
    there = rt.asarray(v)
    assert_attention(ok.attention(q, k, there, out=there).to_numpy(), q, k, v)


def test_each_chip_has_its_best_kernel_first_and_none_takes_workspace():
    x = rt.placeholder((1, 2, 4096, 64), ox.f16)
    for device, best in (H100, "wgmma-128"), (A100, "mma"), (T4, "portable"):
        _, names = plan_call(device, ok.variants, ok.attention, x, x, x, causal=True)
        assert names[0] == best
        for name in names:
            plan, _ = plan_call(device, ok.attention, x, x, x, causal=True, variant=name)
            assert plan.launches
            assert not plan.workspaces


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": (4, 3, 8)}, ValueError, r"`q` must be \(batch, heads, length, dim\)"),
        ({"k": (1, 2, 5, 8)}, ValueError, r"`k` must be \(2, heads, length, 8\)"),
        ({"k": (2, 2, 5, 9)}, ValueError, r"`k` must be \(2, heads, length, 8\)"),
        ({"v": (2, 2, 6, 8)}, ValueError, r"`v` must be \(2, 2, 5, dim\)"),
        ({"k": (2, 3, 5, 8), "v": (2, 3, 5, 8)}, ValueError, "4 heads .* multiple of the 3"),
        ({"out": (2, 4, 3, 9)}, ValueError, r"has shape \(2, 4, 3, 8\)"),
        ({"out": np.ones((2, 4, 3, 8), "f2")}, TypeError, "`out` must be of float32"),
        ({"v": np.ones((2, 2, 5, 8), "f2")}, TypeError, "must all be f16, bf16, f32 or f64"),
        ({"scale": math.nan}, ValueError, "finite"),
        ({"scale": 1e39}, ValueError, "finite in float32"),
        ({"scale": "1"}, TypeError, "real number"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(changes, error, message):
    given = {"q": (2, 4, 3, 8), "k": (2, 2, 5, 8), "v": (2, 2, 5, 8), "out": (2, 4, 3, 8)} | changes
    given = {name: np.ones(x, "f4") if type(x) is tuple else x for name, x in given.items()}
    with pytest.raises(error, match=message):
        ok.attention(**given)
    assert (given["out"] == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [ox.f16, ox.bf16])
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("causal", [False, True])
def test_every_variant_when_the_whole_gpu_is_busy(dtype, dim, causal):
    q, k, v = inputs(dtype, 5, 16, 4, 523, 700, dim)
    there = [*map(rt.asarray, (q, k, v))]
    for variant in ok.variants(ok.attention, *there, causal=causal):
        first, *later = (ok.attention(*there, causal=causal, variant=variant) for _ in range(3))
        assert_attention(first.to_numpy(), q, k, v, causal)
        assert {each.to_numpy().tobytes() for each in later} == {first.to_numpy().tobytes()}
