"""A thread's own adjacent accesses become vectors, with the same results, writes and errors."""

import itertools
import re

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


def columns(i, x, out):
    out[i, 0] = x[i, 0] + x[i, 1] + x[i, 2] + x[i, 3]


def row(i, x, out):
    total = ox.f32(0)
    for k in range(x.shape[1]):
        total += ox.f32(x[i, k]) * ox.f32(x[i, k])
    out[i, 0] = total


def fill(i, x, out):
    for k in range(out.shape[1]):
        out[i, k] = k + i


def constant_loop(i, x, out):
    out[i] = sum(x[4 * i + k] for k in range(4))


def own_part(i, x, out):
    out[i] = max(x[k] for k in range(8 * i, 8 * i + 8))


def checked_loads(i, x, out):
    out[i] = x[4 * i] + x[4 * i + 1] + x[4 * i + 2] + x[4 * i + 3]


def checked_stores(i, x, out):
    value = x[i]
    out[4 * i], out[4 * i + 1], out[4 * i + 2], out[4 * i + 3] = value, 1, 2, value


def wrapping(i, x, out):
    j = ox.u8(i) * 4 + 248
    out[i] = x[j] + x[j + 1] + x[j + 4] + x[j + 5] + x[j + 8] + x[j + 9]


def short_and_long(i, x, out):
    out[0] = sum(x[k] for k in range(7)) + sum(x[k] * k for k in range(4, i))


def cooperating(function, first: int, x: ox.Array, out: ox.Mut):
    ox.fence()
    function(first + ox.index(), x, out)


merged, separate = ox.kernel(cooperating), ox.kernel(coarsen=False)(cooperating)


def ptx(kernel, function, ndim, dtype=ox.f32):
    x = ox.spec(dtype, shape=(None, 32)[:ndim], order="C")
    narrow = rt.zeros((64, 32)[:ndim], dtype)
    return [kernel.compile(function, 0, each, each, target="sm_90a").ptx for each in (x, narrow)]


@pytest.mark.parametrize(
    ("function", "ndim", "dtype", "access"),
    [
        (columns, 2, ox.f32, "ld"),
        (row, 2, ox.f32, "ld"),
        (row, 2, ox.f16, "ld"),
        (row, 2, ox.u8, "ld"),
        (fill, 2, ox.f32, "st"),
        (constant_loop, 1, ox.f32, "ld"),
        (own_part, 1, ox.f32, "ld"),
        (checked_loads, 1, ox.f32, "ld"),
        (checked_stores, 1, ox.f32, "st"),
    ],
)
def test_accesses_of_16_bytes(function, ndim, dtype, access):
    for code in ptx(merged, function, ndim, dtype):
        assert re.search(rf"\b{access}\.global(\.nc)?\.(v4\.b32|v2\.b64)", code)


def test_coarsen_false_turns_it_off():
    assert not any(re.search(r"global\S*\.v4", code) for code in ptx(separate, constant_loop, 1))


def test_a_misaligned_array_gets_no_vectors():
    x = rt.zeros(65, ox.f32)[1:]
    for function in constant_loop, own_part, checked_loads:
        code = merged.compile(function, 0, x, x, target="sm_90a").ptx
        assert not re.search(r"ld\.global\S*\.v[24]", code)


def across_a_check(i, x, out):
    out[i] = x[4 * i] * x[4 * i + 1] + x[4 * i + 2]


def into_a_loop(i, x, out):
    out[i] = sum((x[4 * i + k] for k in range(4)), x[0] * x[1])


@pytest.mark.parametrize("function", [across_a_check, into_a_loop])
def test_no_product_joins_the_block_of_its_sum(function):
    """LLVM would then fuse them, and change the result."""
    x, unfused = rt.zeros(64, ox.f32), ox.kernel(fma=False)(cooperating)
    kept, joined = (k.compile(function, 0, x, x).ir for k in (merged, unfused))
    assert not re.search("pinned|unrolled", kept)
    assert re.search("pinned|unrolled", joined)


def outcome(run, out):
    try:
        run(out)
    except IndexError as error:
        return re.search(r"index -?\d+", str(error))[0], out.tolist()
    return None, out.tolist()


def assert_as_python(function, first, x, length):
    def in_kernel(out):
        on_device = rt.asarray(out)
        try:
            merged[1, 1](function, first, rt.asarray(x), on_device)
            rt.synchronize()
        finally:
            out[...] = on_device.to_numpy()

    with np.errstate(over="ignore"):
        want = outcome(lambda out: function(first, x, out), np.zeros(length, x.dtype))
    assert outcome(in_kernel, np.zeros(length, x.dtype)) == want, (first, x.shape)


@pytest.mark.parametrize(
    "function", [constant_loop, own_part, checked_loads, checked_stores, short_and_long]
)
def test_at_both_ends_of_an_array(function):
    for length, first in itertools.product((13, 14, 15, 16), (-5, -4, -1, 0, 1, 3, 4, 9, 12, 15)):
        assert_as_python(function, first, np.arange(length, dtype=np.float32) ** 2, length)


def test_an_index_that_wraps_is_not_adjacent():
    for first in range(3):
        assert_as_python(wrapping, first, np.arange(272, dtype=np.float32) ** 2, 3)


@pytest.mark.parametrize("dtype", [ox.f32, ox.u8])
@pytest.mark.parametrize("function", [row, fill])
def test_every_remainder(function, dtype):
    whole = (np.arange(3 * 48).reshape(3, 48) % 3).astype(dtype)
    for width in range(1, 36):
        out, want = rt.zeros((3, 48), dtype), np.zeros((3, 48), dtype)
        merged[1, 3](function, 0, rt.asarray(whole)[:, :width], out[:, :width])
        for i in range(3):
            function(i, whole[:, :width], want[:, :width])
        assert out.to_numpy().tolist() == want.tolist(), width
