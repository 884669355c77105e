"""Philox's f64 normal draws."""

import subprocess
import sys
from statistics import NormalDist

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oxide.lang as ox
from oxide.lang.random import Philox, wide_normal_quantile

pytestmark = pytest.mark.usefixtures("assembled")


def quantile(word):
    """From the nearer end, and close to the middle from the series, so that no bit is lost."""
    if abs(middle := (2 * word + 1 - 2**64) / 2**65) < 1e-9:
        return middle * (2 * np.pi) ** 0.5
    size = -NormalDist().inv_cdf((min(word, 2**64 - 1 - word) + 0.5) / 2**64)
    return size if middle > 0 else -size


@pytest.mark.parametrize("settings", [{}, {"fma": False}, {"fast_math": True}], ids=str)
def test_the_quantile_is_accurate_and_has_the_hosts_bits(settings):
    @ox.kernel(**settings)
    def quantiles(words: ox.Array, out: ox.Disjoint):
        i = ox.index()
        out[i] = wide_normal_quantile(words[i])

    drawn = np.random.default_rng(0).integers(2**53, size=128).tolist()
    low = [0, 2**63 - 1, 2**63 - 12345, *(n << 10 >> at // 2 for at, n in enumerate(drawn))]
    words = np.array([*low, *(2**64 - 1 - word for word in low)], np.uint64)
    out = np.zeros(len(words))
    quantiles[1, len(words)](words, out)
    assert_allclose(out, [*map(quantile, words.tolist())], rtol=2e-15)
    assert_array_equal(out, [*map(wide_normal_quantile, words)])
    assert_array_equal(out[: len(low)], -out[len(low) :])
    assert 9.15 < out.max() < 9.16


def test_a_draw_takes_two_words():
    def draws(generator):
        return generator.normal(ox.f64), generator.normal(), generator.normal(float)

    @ox.kernel
    def draw(seed: int, out: ox.Mut):
        out[0], out[1], out[2] = draws(Philox(seed, 3))

    out, generator = np.zeros(3), Philox(7, 3)
    draw[1, 1](7, out)
    words = [int(generator.bits()) for _ in range(5)]
    assert out.tolist() == [*draws(Philox(7, 3))]
    assert out[1] == Philox(7, 3, offset=2).normal()
    expected = [quantile(words[at] << 32 | words[at + 1]) for at in (0, 3)]
    assert_allclose(out[::2], expected, rtol=1e-14)


def test_the_stream_never_changes():
    generator = Philox(1, 2)
    drawn = np.array([generator.normal(ox.f64) for _ in range(50)])
    tails = np.array([wide_normal_quantile(ox.u64(3**n)) for n in range(40)])
    assert np.bitwise_xor.reduce(np.append(drawn, tails).view(np.uint64)) == 8135780977607102


def test_other_dtypes_are_refused():
    with pytest.raises(TypeError, match="an f32 or an f64"):
        Philox(0, 0).normal(ox.f16)


SCRIPT = """
import sys
import numpy as np
import oxide.lang as ox

@ox.kernel
def draw(out: ox.Mut):
    out[0] = ox.random.Philox(len(out), 0).normal(ox.f64)

draw[1, 1](out := np.zeros(1))
print(out[0], "oxide.ir.passes" in sys.modules)
"""


@pytest.mark.slow
def test_a_second_process_starts_warm(tmp_path):
    (script := tmp_path / "main.py").write_text(SCRIPT)
    for compiles in (True, False):
        shown = subprocess.check_output([sys.executable, script], text=True)
        assert shown == f"{Philox(1, 0).normal(ox.f64)} {compiles}\n"
