"""The variants of `conv2d` that f32 takes: direct, SIMT, and split into bf16s."""

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.frame import plan_call

from .reference import A100, H100, T4, assert_same, integers, normal
from .test_conv import assert_exact, channels_last, checked, reference


def operands(x_shape, w_shape, arrange=np.asarray, dtype=ox.f32, make=integers):
    return arrange(make(x_shape, dtype)), arrange(make(w_shape, dtype, seed=1))


def test_one_channel():
    assert_exact(*operands((2, 1, 19, 9), (1, 1, 3, 3)), "direct-16x1", padding=1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("variant", "x_shape", "w_shape", "arrange", "options"),
    [
        ("4x16", (2, 3, 11, 9), (19, 3, 5, 2), np.asarray, {"stride": 2, "padding": 3}),
        ("4x16-filters4", (1, 2, 6, 5), (68, 2, 2, 2), channels_last, {"padding": 1}),
        ("4x4-channels8", (1, 11, 21, 5), (3, 11, 2, 1), channels_last, {"dilation": 2}),
        ("8x2-parts", (2, 9, 5, 2), (2, 9, 2, 1), np.asarray, {}),
        ("8x2", (1, 90, 5, 5), (2, 90, 1, 3), np.asarray, {"stride": (3, 1), "padding": 1}),
        ("8x2-transposed", (2, 2, 1, 300), (2, 2, 1, 4), np.asarray, {"padding": (0, 2)}),
    ],
)
def test_direct_with_ragged_edges(variant, x_shape, w_shape, arrange, options):
    with checked():
        assert_exact(*operands(x_shape, w_shape, arrange), f"direct-{variant}", **options)


@pytest.mark.slow
def test_many_filters_into_an_out_of_the_other_format():
    x, w = operands((2, 1, 7, 6), (36, 1, 2, 2))
    out = channels_last(np.empty((2, 36, 6, 5), ox.f32))
    ok.conv2d(x, w, out=out, variant="direct-4x16")
    assert_same(out, reference(x, w).astype(ox.f32))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [ox.bf16, ox.f64])
def test_an_infinity_below_a_tall_filter_is_not_seen(dtype):
    """The 9 rows of taps take two steps of 5."""
    x, w = operands((1, 1, 12, 3), (1, 1, 9, 1), dtype=dtype)
    x[0, 0, 9], w[w == 0] = np.inf, 1
    with np.errstate(invalid="ignore"):
        assert np.isfinite(assert_exact(x, w, "direct-16x1")[0, 0, 0]).all()


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["direct-8x2", "tiled-64x64"])
def test_huge_steps(variant):
    x, w = operands((1, 4, 3, 3), (2, 4, 1, 1))
    result = ok.conv2d(x, w, stride=2**40 + 1, dilation=2**33, padding=0, variant=variant)
    assert_same(result, reference(x[..., :1, :1], w).astype(ox.f32))


@pytest.mark.slow
def test_a_padding_beyond_32_bits():
    x, w = operands((1, 4, 3, 3), (2, 4, 2, 2))
    result = ok.conv2d(x, w, stride=2**32, padding=2**32)
    assert_same(
        result, np.pad(reference(x, w)[..., :1, :1], [(0, 0)] * 2 + [(1, 1)] * 2).astype(ox.f32)
    )


@pytest.mark.slow
@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(
    ("variant", "x_shape", "arrange", "stride"),
    [
        ("elements-128x32-split2", (2, 10, 5, 19), np.asarray, 2),
        ("vectors-128x32", (3, 7, 5, 9), channels_last, (1, 2)),
        ("images-128x32", (9, 18, 3, 2), np.asarray, (2, 1)),
    ],
)
def test_tensor_cores_with_ragged_edges_and_an_infinity(variant, x_shape, arrange, stride):
    """Split in two, the 3 K tiles become 4, and the last must see no pixel."""
    x, w = operands(x_shape, (6, x_shape[1], 3, 3), arrange)
    x[0, 0, -1, 0], w[w == 0] = np.inf, 1
    with checked(), np.errstate(invalid="ignore"):
        assert_exact(x, w, f"bf16x3-{variant}", stride=stride, padding=1)


@pytest.mark.parametrize(
    ("device", "channels", "filters", "kind"),
    [
        (H100, 1, 1, "direct"),
        (T4, 3, 64, "direct"),
        (H100, 128, 128, "bf16x3"),
        (A100, 128, 128, "tiled"),
    ],
)
def test_the_default(device, channels, filters, kind):
    x, w = (rt.placeholder(s, ox.f32) for s in [(32, channels, 56, 56), (filters, channels, 3, 3)])
    assert plan_call(device, ok.variants, ok.conv2d, x, w)[1][0].startswith(kind)
    assert plan_call(device, ok.conv2d, x, w)[0].workspace_bytes <= 2 * 4 * (x.size + w.size)


def test_a_short_sum_is_left_to_fmas():
    x, w = (rt.placeholder(shape, ox.f32) for shape in [(2, 3, 5, 5), (64, 3, 3, 3)])
    names = plan_call(H100, ok.variants, ok.conv2d, x, w, stride=2)[1]
    assert not any(name.startswith("bf16x3") for name in names)


@pytest.mark.gpu
@pytest.mark.parametrize("arrange", [np.asarray, channels_last])
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((9, 70, 29, 27), (136, 70, 3, 3), {"padding": 2, "stride": 2, "dilation": 2}),
        ((4, 3, 99, 224), (35, 3, 7, 7), {"padding": 3, "stride": 2}),
    ],
)
def test_each_variant_fills_a_gpu(x_shape, w_shape, options, arrange):
    x, w = operands(x_shape, w_shape, arrange)
    expected = reference(x, w, **options)
    for variant in ok.variants(ok.conv2d, x, w, **options):
        assert np.array_equal(ok.conv2d(x, w, variant=variant, **options), expected), variant


@pytest.mark.gpu
@pytest.mark.needs("wgmma")
@pytest.mark.parametrize("scale", [1, 2.0**-120, 2.0**110])
@pytest.mark.parametrize("sign", [np.positive, np.abs])
def test_tensor_cores_are_no_less_accurate_than_fmas(scale, sign):
    x, w = map(sign, operands((4, 128, 16, 16), (128, 128, 3, 3), channels_last, make=normal))
    x, w = x * ox.f32(scale), w
    exact = reference(x, w, padding=1)
    split, plain = (
        np.linalg.norm(ok.conv2d(x, w, padding=1, variant=variant) - exact)
        for variant in ("bf16x3-columns-128x128", "tiled-128x64")
    )
    assert split <= plain
