"""Version 2 of the format, with coarsened code, shape guards and hidden parameters."""

import hashlib

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.runtime as rt
from oxide.runtime.launching import launch

LARGE = 2**20


@pytest.fixture(scope="module")
def ops(version_2, runnable):
    return rt.load(version_2)


@pytest.fixture
def tiled(monkeypatch):
    """For each launch that has taken the general path, whether its code was coarsened."""
    seen, general = [], launch.launch_leaves

    def note(kernel, *rest):
        seen.append(kernel.tiling is not None)
        general(kernel, *rest)

    monkeypatch.setattr(launch, "launch_leaves", note)
    return seen


def test_the_file_is_the_original(version_2):
    digest = hashlib.sha256(version_2.read_bytes()).hexdigest()
    assert digest == "617203d51fc4a6eb271171b71ad2329b2fa7df574b68209630dc3cf80ceff718"


@pytest.mark.parametrize(
    ("n", "step", "is_tiled"), [(LARGE + 3, 1, True), (1000, 1, False), (LARGE, -2, False)]
)
def test_a_large_usual_launch_is_coarsened(ops, tiled, n, step, is_tiled):
    x, y = rt.asarray(np.arange(n, dtype=np.float32) % 64)[::step], rt.zeros(n, np.float32)[::step]
    for _ in range(4):  # The last two take the fast path.
        ops.blend.over(len(y))(x, y, 0.5, -2)
    assert_array_equal(y.to_numpy(), -2 * x.to_numpy())
    assert tiled == [is_tiled] * 2


def test_a_launch_that_fails_a_shape_guard_takes_the_code_that_checks(ops, tiled):
    x, y = np.ones(LARGE - 1, np.float32), np.ones(LARGE, np.float32)
    with pytest.raises(IndexError, match=r"block \(4095, 0, 0\), thread \(255, 0, 0\)"):
        ops.blend.over(LARGE)(x, y, 0.5, 0)
    assert tiled == [False]


def test_a_prepared_launch_assumes_nothing_of_lengths(ops):
    x, y = rt.view(rt.zeros(LARGE, np.float32)), rt.view(rt.zeros(LARGE, np.float32))
    prepared = ops.blend.over(LARGE).prepare(x, y, 0.5, 0)
    with pytest.raises(IndexError, match="length 8"):  # noqa: PT012
        prepared(x[:8], y)
        rt.synchronize()


def test_the_host_gives_ieee_results(ops):
    x, y = np.array([1, -1], np.float32), np.zeros(2, np.float32)
    ops.blend.over(2)(x, y, 0.5, -1)
    assert y.tolist() == [np.inf, -np.inf]


@pytest.mark.parametrize(
    ("width", "part", "is_tiled"),
    [(3, np.s_[:], True), (3, np.s_[1:], False), (4, np.s_[:], False), (5, np.s_[:, :3], False)],
    ids=["as built", "misaligned", "longer rows", "padded rows"],
)
def test_a_short_axis_is_guarded(ops, tiled, width, part, is_tiled):
    x = rt.asarray(np.arange(101 * width, dtype=np.float32).reshape(101, width))[part]
    out = rt.zeros(len(x), np.float32)
    ops.row_sums.over(len(x))(x, out)
    assert_array_equal(out.to_numpy(), x.to_numpy().sum(1))
    assert tiled == [is_tiled]
