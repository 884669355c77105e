"""The functions of `scipy.special`: their errors against mpmath, and SciPy's edge values."""

import functools
import itertools
import math
import os
import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.frontend.library.special.ufuncs import FUNCTIONS

from .oracle import agrees, refusal, within

FLOATS = [np.float32, np.float64]
BINARY = ["xlogy", "xlog1py", "rel_entr"]
UNARY = sorted(FUNCTIONS.keys() - BINARY)


@pytest.fixture
def special():
    return pytest.importorskip("scipy.special")


@ox.kernel
def apply(function: ox.Const[object], arrays, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = function(*[x[i] for x in arrays])


def mapped(function, *arrays):
    out = np.empty_like(arrays[0])
    apply.over(len(out))(function, arrays, out)
    return out


def sweep(dtype, low, high, count=300):
    """Points between the bounds: evenly spread, of every size, and close to each bound."""
    rng, limits = np.random.default_rng(0), np.finfo(dtype)
    low, high = max(low, float(limits.min)), min(high, float(limits.max))
    sizes = np.exp2(rng.uniform(limits.minexp - limits.nmant, limits.maxexp - 1, count))
    near = np.exp2(rng.uniform(-limits.nmant, 0, count // 3))
    even = [rng.uniform(max(low, -reach), min(high, reach), count) for reach in (2, 12, 120, 750)]
    with np.errstate(over="ignore"):
        points = np.concatenate([sizes, -sizes, low + near, high - near, *even]).astype(dtype)
    return points[(low < points) & (points < high)]


def references(mp):
    """For each function: its value, its domain, its error limit in epsilons, and the size that the
    error is relative to where the value is smaller."""

    def ndtr(x):
        return mp.ncdf(min(max(x, -50), 50))

    def erfcx(x):
        return mp.hyperu(0.5, 0.5, x * x) / mp.sqrt(mp.pi) if x > 1 else mp.erfc(x) * mp.exp(x * x)

    def erfcinv(y):
        if y > 0.5:
            return mp.erfinv(1 - y)
        return mp.findroot(lambda x: mp.log(mp.erfc(x) / y), mp.sqrt(-mp.log(y)))

    def log_ndtr(x):
        return mp.log(erfcx(-x / mp.sqrt(2)) / 2) - x * x / 2 if x < 0 else mp.log1p(-ndtr(-x))

    def envelope(x):
        return min(abs(x), 1 / mp.sqrt(abs(x)))

    def scaled_i(order, x):
        return mp.besseli(order, x) * mp.exp(-abs(x))

    line, half = (-math.inf, math.inf), (0, math.inf)
    return {
        "erf": (mp.erf, line, 3),
        "erfc": (mp.erfc, (-100, 100), 6),
        "erfcx": (erfcx, (-30, math.inf), 6),
        "erfinv": (mp.erfinv, (-1, 1), 4),
        "erfcinv": (erfcinv, (0, 2), 4),
        "ndtr": (ndtr, line, 8),
        "log_ndtr": (log_ndtr, line, 8),
        "ndtri": (lambda p: -mp.sqrt(2) * erfcinv(2 * p), (0, 1), 4),
        "gamma": (mp.gamma, (-170, 200), 12),
        "gammaln": (lambda x: mp.loggamma(x).real, (-99, math.inf), 12, lambda x: 2 * (x < 0)),
        "psi": (mp.digamma, (-99, math.inf), 6, lambda x: mp.log(2 - x) if x < 0 else 0),
        "expit": (mp.sigmoid, (-800, 800), 4),
        "log_expit": (lambda x: -mp.log1p(mp.exp(-x)), (-800, 800), 4),
        "logit": (lambda p: mp.log(p / (1 - p)), (0, 1), 4),
        "exprel": (lambda x: mp.expm1(x) / x, (-800, 800), 6),
        "entr": (lambda x: -x * mp.log(x), half, 3),
        **{f"j{n}": (functools.partial(mp.besselj, n), line, 6, envelope) for n in (0, 1)},
        **{f"y{n}": (functools.partial(mp.bessely, n), half, 6, envelope) for n in (0, 1)},
        **{f"i{n}": (functools.partial(mp.besseli, n), (-800, 800), 6) for n in (0, 1)},
        **{f"i{n}e": (functools.partial(scaled_i, n), line, 6) for n in (0, 1)},
    }


@pytest.mark.tools
@pytest.mark.usefixtures("assembled")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", sorted({*UNARY} - {"log1p", "expm1", "exp2", "cbrt", "gammasgn"}))
def test_errors(special, name, dtype):
    mp, limits = pytest.importorskip("mpmath"), np.finfo(dtype)
    exact, domain, limit, *floor = references(mp)[name]
    x = sweep(dtype, *domain, count=int(os.environ.get("OXIDE_SPECIAL_POINTS", 60)))
    x = x[(x > 0) | (x != np.floor(x))] if name in ("gamma", "gammaln", "psi") else x
    with mp.workdps(30):
        for at, found in zip(x.tolist(), mapped(getattr(special, name), x).tolist(), strict=True):
            value = exact(mp.mpf(at))
            if abs(value) > float(limits.max):
                assert found == math.copysign(math.inf, value), at
                continue
            size = max(abs(value), float(limits.smallest_normal), *[f(mp.mpf(at)) for f in floor])
            error = float(abs(found - value) / size) / float(limits.eps)
            assert error <= limit, f"{name}({at}) is {found}: {error} epsilons from {value}"


EDGES = [0.0, -0.0, 0.5, -0.5, 1, -1, 2, -2, 3, -2.5, 800, -800, math.inf, -math.inf, math.nan]


@pytest.mark.tools
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", sorted(FUNCTIONS))
def test_scipys_values_at_the_edges(special, name, dtype):
    function = getattr(special, name)
    arrays = np.array([*itertools.product(EDGES, repeat=function.nin)], dtype).T.copy()
    with np.errstate(all="ignore"):
        found, expected = mapped(function, *arrays), function(*arrays)
    # SciPy's own Bessel functions of 800 are only this close.
    assert_allclose(found, expected, rtol=1e-5 if dtype is np.float32 else 1e-12)
    assert_array_equal(np.signbit(found[found == 0]), np.signbit(expected[found == 0]))


@pytest.mark.tools
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("name", BINARY)
def test_functions_of_two_numbers(special, name, dtype):
    x = sweep(dtype, 0, math.inf)
    x, y = np.tile(x, 2), np.append(np.random.default_rng(1).permutation(x), x * dtype(0.999))
    function, limits = getattr(special, name), np.finfo(dtype)
    with np.errstate(all="ignore"):
        expected = function(x.astype(float), y.astype(float)).astype(dtype)
    assert_allclose(mapped(function, x, y), expected, 6 * limits.eps, limits.smallest_normal)


@pytest.mark.tools
def test_scipys_dtypes(special):
    numbers = [True, np.True_, 1, 0.5, *(t(1) for t in (ox.i8, ox.u16, ox.i32, ox.u64))]
    numbers += [t(0.25) for t in (ox.f16, ox.bf16, ox.f32, ox.f64)]
    functions = special.erf, special.ndtri, special.expit
    agrees(lambda x: tuple(f(x) for f in functions), *numbers, compare=within(8))
    pairs = [(x, y) for x in (ox.f32(3), ox.i8(3), 3.0) for y in (ox.f32(2), 2, 2.0)]
    agrees(lambda x, y: (special.xlogy(x, y), special.rel_entr(x, y)), *pairs, compare=within(8))
    agrees(lambda x: special.i0(max(x, 0.5)), ox.f32(0), ox.f32(1), compare=within(8))


@pytest.mark.tools
def test_on_small_arrays(special):
    def step(x, out):
        special.erfinv(x, out=out[0])
        out[1] = special.xlogy(2, x) + special.j1(x[0]) + special.expit([0.5, 1, 2])

    x = np.array([0.1, 0.5, 0.9], np.float32)
    found, expected = np.zeros((2, 2, 3))
    step(x, expected)
    ox.kernel(step)[1, 1](x, found)
    assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.tools
def test_refusals(special):
    assert "ndtri" in refusal(lambda x: special.zetac(x), 2.0).hint
    assert "real numbers" in str(refusal(lambda z: special.erf(z), 1j))
    agrees(lambda x: x + special.zetac(2.0) + special.erf(1j), 1.0)


SCRIPT = """
import sys
import numpy as np
import oxide.kernels as ok
import oxide.lang as ox
from scipy import special

f = getattr(special, sys.argv[1])

@ox.kernel
def one(x: ox.Mut):
    x[0] = f(x[0]) + special.j0(x[0])

x = np.full(1, 0.25)
one[1, 1](x)
print(x[0] - special.j0(0.25), ok.map(f, np.full(1, 0.25))[0], "oxide.ir.passes" in sys.modules)
"""


@pytest.mark.tools
def test_warm_starts_tell_the_functions_apart(special, tmp_path):
    (script := tmp_path / "main.py").write_text(SCRIPT)
    for name, compiles in (("erfinv", True), ("erfinv", False), ("ndtri", True)):
        command = [sys.executable, script, name]
        *values, compiled = subprocess.check_output(command, text=True).split()
        assert_allclose([*map(float, values)], getattr(special, name)(0.25), rtol=1e-14)
        assert compiled == str(compiles)


@pytest.mark.tools
def test_in_a_bundle(special, tmp_path):
    @ox.kernel
    def quantile(p: ox.Mut):
        p[0] = special.ndtri(p[0]) + special.y1(p[0])

    device = rt.default_device()
    targets = [device.arch if device.is_gpu else "cpu"]
    ox.build(tmp_path / "k.oxk", {quantile: [(ox.spec(ox.f64),)]}, targets=targets)
    p = np.full(1, 0.25)
    rt.load(tmp_path / "k.oxk").quantile[1, 1](p)
    assert_allclose(p, special.ndtri(0.25) + special.y1(0.25), rtol=1e-14)


@pytest.mark.parametrize("dtype", FLOATS)
def test_identities_that_need_no_scipy(dtype):
    f = FUNCTIONS

    @ox.kernel
    def ones(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        v, p = x[i], x[i] / 21
        out[i, 0] = (f["j1"](v) * f["y0"](v) - f["j0"](v) * f["y1"](v)) * v * (math.pi / 2)
        out[i, 1] = f["ndtr"](f["ndtri"](p)) / p
        out[i, 2] = f["expit"](f["logit"](p)) / p
        out[i, 3] = f["erfcx"](p) * math.exp(-p * p) / math.erfc(p)
        out[i, 4] = f["i0"](v)

    x = np.geomspace(1e-3, 20, 256, dtype=dtype)
    out = np.empty((256, 5), dtype)
    ones.over(256)(x, out)
    out[:, 4] /= np.i0(x.astype(float))
    assert_allclose(out, 1, rtol=64 * np.finfo(dtype).eps)
