"""Short lengths and strides become constants where that pays, and never change a result."""

import math

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir
from oxide.ir import analysis


def grey(rgb: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        r, g, b = rgb[i]
        out[i] = (77 * int(r) + 150 * int(g) + 29 * int(b)) >> 8


def first_and_last(x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = x[i, 0] + x[i, 2]


def fir(x: ox.Array, w: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(x) - len(w) + 1:
        total = 0.0
        for k in range(len(w)):
            total += w[k] * x[i + k]
        out[i] = total


def blur(u: ox.Array, w: ox.Array, out: ox.Disjoint):
    r, c = ox.index_2d()
    if r < out.shape[0] and c < out.shape[1]:
        out[r, c] = sum(w[i, j] * u[r + i, c + j] for i in range(5) for j in range(5))


def all_pairs(x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = sum(abs(x[i] - x[j]) for j in range(len(x)))


def gaussian(x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = sum(x[i, k] * math.exp(-ox.f32(k * k)) for k in range(x.shape[1]))


def cooperating(x: ox.Array, out: ox.Disjoint):
    ox.block.sync()
    first_and_last(x, out)


def floats(*shape):
    return rt.asarray(np.random.default_rng(0).random(shape, np.float32))


def fixed(build):
    notes = ir.parse(build.ir).attributes.get("short_axes", ())
    return [note.replace("`", "").replace("is taken to", "to") for note in notes]


def builds(kernel):
    (primary,) = kernel.specializations
    return [primary, *primary._rebuilds]


ALIGNED = " to start at a multiple of 16 bytes"


@pytest.mark.parametrize(
    ("function", "shapes", "notes"),
    [
        (
            grey,
            [(8, 3), (8,)],
            ["rgb.shape[1] to be 3", "rgb.strides[0] to be 12", "rgb" + ALIGNED],
        ),
        (first_and_last, [(8, 4), (8,)], ["x.strides[0] to be 16"]),
        (first_and_last, [(8, 101), (8,)], ["x" + ALIGNED]),
        (fir, [(40,), (32,), (9,)], ["w.shape[0] to be 32"]),
        (fir, [(400,), (100,), (301,)], []),
        (blur, [(12, 12), (5, 5), (8, 8)], ["w.strides[0] to be 20", "w" + ALIGNED]),
        (all_pairs, [(8,), (8,)], []),
        (gaussian, [(8, 4), (8,)], ["x.shape[1] to be 4", "x.strides[0] to be 16"]),
        (cooperating, [(8, 3), (8,)], []),
    ],
)
def test_what_is_fixed(function, shapes, notes):
    arrays = [floats(*shape) for shape in shapes]
    assert fixed(ox.kernel(coarsen=True)(function).compile(*arrays, target="sm_90a")) == notes


@pytest.mark.parametrize("coarsen", [False, None])
def test_a_small_launch_is_left_alone(coarsen):
    assert fixed(ox.kernel(coarsen=coarsen)(grey).compile(floats(8, 3), floats(8))) == []


def test_other_lengths_strides_and_addresses_get_other_code():
    kernel = ox.kernel(coarsen=True)(grey)
    host = np.random.default_rng(0).integers(0, 256, (41, 5), np.uint8)
    dense, wide, out = rt.asarray(host[:, :3].copy()), rt.asarray(host), rt.zeros(40, np.uint8)
    for rgb in dense[:40], dense[1:], wide[:40, :3], wide[1:, 2:], dense[:40]:
        kernel.over(40)(rgb, out)
        assert_array_equal(out.to_numpy(), rgb.to_numpy().astype(int) @ [77, 150, 29] >> 8)
    assert len(builds(kernel)) == 4
    with pytest.raises(ValueError, match="expected 3 values to unpack, got 5"):
        kernel.over(40)(host, np.zeros(40, np.uint8))


def test_many_filter_sizes_end_in_code_that_is_no_worse_than_unspecialised():
    kernel, plain = ox.kernel(coarsen=True)(fir), ox.kernel(coarsen=False)(fir)
    x, out, want = floats(100), floats(100), floats(100)
    for taps in 2 * [3, 5, 7, 9, 11, 13, 15, 3]:
        kernel.over(100)(x, floats(taps), out)
        plain.over(100)(x, floats(taps), want)
        assert out.to_numpy().tobytes() == want.to_numpy().tobytes()
    sizes = [[f"w.shape[0] to be {taps}"] for taps in (3, 5, 7, 9)]
    assert list(map(fixed, builds(kernel))) == [*sizes, []]

    def costliest(build):
        return max(analysis.remaining_checks(ir.parse(build.ir)).values(), default=-1)

    assert max(map(costliest, builds(kernel))) <= costliest(builds(plain)[0])
