"""`conv2d` against a sum over the taps in f64."""

import contextlib
import re

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.conv.heuristics import SM90_TILES
from oxide.kernels.dispatch.frame import plan_call
from oxide.kernels.gemm.config import GemmConfig

from .reference import H100, assert_rounded, assert_same, integers, normal


def reference(x, w, stride=1, padding=0, dilation=1):
    (down, across), (above, beside), (lower, further) = (
        np.broadcast_to(option, 2) for option in (stride, padding, dilation)
    )
    padded = np.pad(x.astype(np.float64), [(0, 0), (0, 0), (above, above), (beside, beside)])
    spans = lower * (w.shape[2] - 1) + 1, further * (w.shape[3] - 1) + 1
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (2, 3))
    under = windows[:, :, ::down, ::across, ::lower, ::further]
    total = sum(
        np.tensordot(under[..., row, col], w[..., row, col].astype(np.float64), (1, 1))
        for row, col in np.ndindex(w.shape[2:])
    )
    return np.moveaxis(total, -1, 1)


def channels_last(x):
    return np.moveaxis(np.ascontiguousarray(np.moveaxis(x, -3, -1)), -1, -3)


def operands(x_shape, w_shape, dtype=ox.f16, make=integers):
    return channels_last(make(x_shape, dtype)), channels_last(make(w_shape, dtype, seed=1))


def checked():
    """A GPU runs the real thing."""
    return contextlib.nullcontext() if rt.default_device().is_gpu else rt.check()


def as_if_large(x, w, **options):
    """The best 16-bit variant with tensor cores, which arrays as small as these would not get."""
    names = ok.variants(ok.conv2d, x, w, **options) if x.dtype.itemsize == 2 else ()
    return next((name for name in names if not name.startswith(("direct", "tiled"))), None)


def assert_exact(x, w, variant=None, **options):
    variant = variant or as_if_large(x, w, **options)
    result = ok.conv2d(x, w, variant=variant, **options)
    assert_same(result, reference(x, w, **options).astype(x.dtype))
    return result


def variants_of(x_shape, w_shape, **options):
    return ok.variants(ok.conv2d, *operands(x_shape, w_shape), **options)


GEMMS = [name for name in variants_of((1, 8, 4, 4), (8, 8, 2, 2)) if "direct" not in name]


@pytest.mark.parametrize("variant", GEMMS)
@pytest.mark.slow
def test_each_variant_with_ragged_edges(variant):
    """Each has more than one tile of pixels, and of filters or else a part of its last piece."""
    kind, *tile = re.split("[-x]", variant)
    filters = min(int(tile[1]), 128) + 8
    x_shape = (2, 24, 3, 45) if kind == "columns" else (19, 24, 3, 6)
    stride = (2, 1) if kind == "columns" else (1, 2)
    x, w = operands(x_shape, (filters, 24, 2, 2))
    with checked():
        assert_exact(x, w, variant, stride=stride, padding=(1, 0), dilation=(1, 2))


@pytest.mark.needs("wgmma")
@pytest.mark.parametrize(
    ("variant", "x_shape"),
    [("images-128x64", (120, 72, 3, 3)), ("columns-64x64", (2, 72, 3, 128))],
)
def test_long_boxes_with_several_k_tiles_for_each_tap(variant, x_shape):
    assert_exact(*operands(x_shape, (8, 72, 2, 3), ox.bf16), variant, padding=(0, 1))


@pytest.mark.parametrize("tile", SM90_TILES, ids=str)
@pytest.mark.slow
def test_no_room_is_left_for_another_stage(tile):
    """With three stages in place of four, tiles of 256 by 64 are a tenth slower."""
    config, x = GemmConfig(*tile), rt.placeholder((64,) * 4, ox.f16).transpose(0, 3, 1, 2)
    (compiled,) = plan_call(H100, ok.conv2d, x, x, variant=f"images-{config.name}")[0].compile()
    room = 228 * 1024 // config.ctas_per_sm - 1024  # The system takes 1 KiB for each CTA.
    assert 0 <= room - compiled.shared_bytes < (config.m + config.n) * config.k_bytes


@pytest.mark.parametrize("channels", [1, 3, 7, 9, 16])
def test_few_channels_in_nchw(channels):
    x, w = integers((2, channels, 9, 8), ox.f16), integers((5, channels, 7, 7), ox.f16, seed=1)
    variant = "gathered-64x64" if rt.default_device().has("async_copy") else None
    with checked():
        result = assert_exact(x, w, variant, stride=2, padding=3)
    assert result.flags.c_contiguous


@pytest.mark.parametrize(
    ("variant", "channels", "dtype"),
    [("gathered-128x128", 24, ox.bf16), ("gathered-128x64", 3, ox.f16)],
)
@pytest.mark.slow
def test_an_older_chip(on_ampere, variant, channels, dtype):
    x, w = operands((3, channels, 7, 7), (72, channels, 3, 3), dtype)
    arrays = on_ampere(x), on_ampere(w)
    assert as_if_large(*arrays).startswith("gathered")
    with rt.check():
        result = ok.conv2d(*arrays, padding=1, variant=variant)
    assert_same(result.to_numpy(), reference(x, w, padding=1).astype(dtype))


@pytest.mark.parametrize("dtype", [ox.f16, ox.bf16, ox.f32, ox.f64])
def test_sums_are_rounded_once(dtype):
    x, w = operands((2, 16, 6, 5), (8, 16, 3, 3), dtype, normal)
    exact, magnitude = reference(x, w, padding=1), reference(abs(x), abs(w), padding=1)
    result = ok.conv2d(x, w, padding=1, variant=as_if_large(x, w))
    assert_rounded(result, exact, magnitude, steps=w[0].size + 1)


@pytest.mark.parametrize("arrange", [channels_last, np.ascontiguousarray])
@pytest.mark.parametrize("taps", [1, 3])
def test_the_result_has_the_format_of_x(arrange, taps):
    x, w = operands((2, 16, 6, 8), (16, 16, taps, taps))
    result = assert_exact(arrange(x), w)
    assert result.strides == arrange(result).strides
    single = ok.conv2d(arrange(x)[1], w, variant=as_if_large(arrange(x)[1], w))
    assert_same(single, result[1])
    assert single.strides == result[1].strides


@pytest.mark.parametrize("arrange", [channels_last, np.ascontiguousarray])
@pytest.mark.parametrize("shape", [(2, 1, 6, 6), (2, 4, 1, 1)])
def test_axes_of_one_element_keep_the_format_too(arrange, shape):
    x, w = integers(shape, ox.f32), integers((8, shape[1], 3, 3), ox.f32)
    if arrange is channels_last:
        x = np.moveaxis(np.moveaxis(x, 1, -1).copy(), -1, 1)
    result = assert_exact(x, w, padding=2)
    assert result.strides == arrange(result).strides


@pytest.mark.parametrize("channels", [3, 64])
def test_a_large_16_bit_layer_gets_tensor_cores(channels):
    shapes = (128, 56, 56, channels), (64, 7, 7, channels)
    x, w = (rt.placeholder(shape, ox.f16).transpose(0, 3, 1, 2) for shape in shapes)
    assert plan_call(H100, ok.variants, ok.conv2d, x, w)[1][0].startswith(("gath", "imag", "col"))


def test_one_tap_is_a_matmul_unless_it_moves():
    shapes = (2, 16, 6, 8), (16, 16, 1, 1)
    assert variants_of(*shapes)[0].startswith("matmul")
    for options in ({"stride": (1, 2)}, {"padding": (1, 0)}):
        assert not any(name.startswith("matmul") for name in variants_of(*shapes, **options))
        assert_exact(*operands(*shapes), **options)


@pytest.mark.parametrize(("dtype", "taps"), [(ox.f16, 1), (ox.f16, 2), (ox.f32, 2)])
def test_any_strides(dtype, taps):
    x, w = operands((2, 16, 6, 8), (16, 32, taps, taps), dtype)
    x, w = x[::-1, :, ::-1, ::-1] if taps == 1 else x[:, ::-1, 1:, ::2], w[:, ::2]
    expected = reference(x, w).astype(dtype)
    whole = np.full([n + 2 for n in expected.shape], 7, dtype)
    out = whole[1:-1, 1:-1, 1:-1, 1:-1]
    assert ok.conv2d(x, w, out=out, variant=as_if_large(x, w)) is out
    assert_same(whole, np.pad(expected, 1, constant_values=7))


def test_a_repeated_call_reads_its_own_arrays():
    for seed in range(3):
        x, w = channels_last(integers((2, 3, 6, 5), ox.f16, seed)), integers((8, 3, 3, 3), ox.f16)
        on_device = rt.asarray(np.moveaxis(x, 1, -1)).transpose(0, 3, 1, 2)
        result = ok.conv2d(on_device, rt.asarray(w), stride=[1, 2], variant=as_if_large(x, w))
        assert result.strides[1] == x.itemsize
        assert_same(result.to_numpy(), reference(x, w, stride=(1, 2)).astype(ox.f16))


def test_out_may_be_x():
    x, w = operands((2, 16, 6, 5), (16, 16, 3, 3), ox.f32)
    expected = reference(x, w, padding=1).astype(ox.f32)
    assert_same(ok.conv2d(x, w, padding=1, out=x), expected)


def test_named_paddings():
    x, w = operands((2, 16, 6, 5), (8, 16, 4, 3))
    assert_same(ok.conv2d(x, w, padding="valid"), reference(x, w).astype(ox.f16))
    # An odd amount has its larger part at the end.
    expected = reference(x, w, padding=2, dilation=(1, 2))[:, :, 1:].astype(ox.f16)
    assert_same(ok.conv2d(x, w, padding="same", dilation=(1, 2)), expected)


@pytest.mark.parametrize("channels", [3, 16])
def test_a_nan_spoils_only_the_pixels_that_see_it(channels):
    x, w = operands((2, channels, 9, 8), (8, channels, 3, 3))
    x[0, 0, 4, 4] = x[1, 0, 0, 0] = np.nan
    assert np.isnan(assert_exact(x, w, padding=1)).sum() == 8 * (9 + 4)


@pytest.mark.parametrize(("images", "channels", "filters"), [(0, 8, 8), (2, 0, 8), (2, 8, 0)])
def test_empty_axes(images, channels, filters):
    x, w = np.ones((images, channels, 4, 4), ox.f16), np.ones((filters, channels, 3, 3), ox.f16)
    assert_same(ok.conv2d(x, w), np.zeros((images, filters, 2, 2), ox.f16))


def ones(*shape, dtype=ox.f16):
    return np.ones(shape, dtype)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"x": ones(5, 5)}, ValueError, "([images,] channels, height, width), not (5, 5)"),
        ({"w": ones(2, 3, 3, 3)}, ValueError, "(filters, 4, height, width)"),
        ({"w": ones(2, 4, 3)}, ValueError, "(filters, 4, height, width)"),
        ({"w": ones(2, 4, 0, 3)}, ValueError, "at least one tap"),
        ({"dilation": (1, 3)}, ValueError, "at least (3, 7), which the taps span, not (5, 5)"),
        ({"x": ones(1, 4, 5, 5, dtype=ox.i8)}, TypeError, "float16, bfloat16, float32, float64"),
        ({"w": ones(2, 4, 3, 3, dtype=ox.f32)}, TypeError, "`w` must be of float16"),
        ({"out": ones(1, 2, 3, 3, dtype=ox.f32)}, TypeError, "`out` must be of float16"),
        ({"out": ones(1, 3, 3, 2)}, ValueError, "the result has shape (1, 2, 3, 3)"),
        ({"stride": 0}, ValueError, "`stride` must be one or two ints of at least 1"),
        ({"stride": (1, 1, 1)}, ValueError, "one or two ints"),
        ({"stride": 2**63}, ValueError, "`stride` must be below 2**62"),
        ({"stride": 1.0}, TypeError, "`stride` must be an int or a pair of ints"),
        ({"padding": (0, -1)}, ValueError, "at least 0"),
        ({"padding": "full"}, ValueError, "('valid', 'same')"),
        ({"padding": "same", "stride": 2}, ValueError, "needs a stride of 1"),
        ({"variant": "winograd"}, ValueError, "choose from"),
    ],
)
def test_mistakes_are_refused(changes, error, message):
    arguments = {"x": ones(1, 4, 5, 5), "w": ones(2, 4, 3, 3), "out": ones(1, 2, 3, 3)} | changes
    with pytest.raises(error, match=re.escape(message)):
        ok.conv2d(**arguments)
    assert (arguments["out"] == 1).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("x_shape", "w_shape", "options"),
    [
        ((128, 64, 20, 20), (264, 64, 3, 3), {"padding": 1}),
        ((70, 136, 29, 27), (136, 136, 3, 3), {"padding": 2, "stride": 2, "dilation": 2}),
        ((16, 3, 224, 224), (64, 3, 7, 7), {"padding": 3, "stride": 2}),
    ],
)
def test_each_variant_fills_a_gpu(x_shape, w_shape, options):
    x, w = operands(x_shape, w_shape)
    expected = reference(x, w, **options).astype(ox.f16)
    for variant in ok.variants(ok.conv2d, x, w, **options):
        assert np.array_equal(ok.conv2d(x, w, variant=variant, **options), expected), variant


@pytest.mark.gpu
@pytest.mark.parametrize("format_", ["contiguous_format", "channels_last"])
@pytest.mark.parametrize("taps", [1, 3])
@pytest.mark.torch
def test_tensors_keep_their_memory_format(format_, taps):
    torch = pytest.importorskip("torch")
    memory_format = getattr(torch, format_)
    x, w = operands((32, 64, 28, 28), (128, 64, taps, taps))
    tensors = [torch.from_numpy(a).cuda().contiguous(memory_format=memory_format) for a in (x, w)]
    expected = reference(x, w, padding=taps // 2).astype(ox.f16)
    for _ in range(3):
        result = ok.conv2d(*tensors, padding=taps // 2)
        assert result.is_contiguous(memory_format=memory_format)
        assert_same(result.cpu().numpy(), expected)
