"""NumPy's functions on whole arrays, and `bisect`, against NumPy and CPython themselves."""

import bisect
import contextlib
import inspect
import io
import math
import re
import warnings
from pathlib import Path

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.frontend.library import routines

from .oracle import refusal, value_of

NAN, INF = math.nan, math.inf
RANDOM = np.random.default_rng(5)


def plain(value):
    """An array as its dtype and nested tuples, whose reprs show each number's type."""
    if isinstance(value, np.ndarray):
        return str(value.dtype), rows_of(value)
    return tuple([plain(one) for one in value]) if isinstance(value, (tuple, list)) else value


def rows_of(array):
    if array.ndim < 2:
        return tuple(array) if array.ndim else array[()]
    return tuple([rows_of(row) for row in array])


@ox.kernel(fma=False)
def show(idioms: ox.Const[tuple], arguments):
    for idiom in ox.unroll(idioms):
        print(repr(plain(idiom(*arguments))))


def copies(arguments):
    return tuple(a.copy("K") if isinstance(a, np.ndarray) else a for a in arguments)


def in_kernel(idioms, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        show[1, 1](idioms, arguments)
        rt.synchronize()
    return [value_of(line) for line in output.getvalue().splitlines()]


def in_numpy(idiom, *arguments):
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return plain(idiom(*arguments))


def matches(actual, expected, ulps):
    if type(actual) is not type(expected):
        return False
    if isinstance(expected, tuple):
        pairs = zip(actual, expected, strict=False)
        return len(actual) == len(expected) and all(matches(*pair, ulps) for pair in pairs)
    if not isinstance(expected, (float, np.inexact)):
        return actual == expected
    error = ulps * float(np.finfo(type(expected)).eps)
    return np.isclose(complex(actual), complex(expected), error, error, equal_nan=True)


def agree(idioms, *arguments, ulps=4):
    """Each idiom gives NumPy's types, shapes and values, and leaves the arrays as NumPy does."""
    theirs = copies(arguments)
    expected = [in_numpy(idiom, *theirs) for idiom in idioms]
    wrong = [
        f"{inspect.getsource(idiom).strip()}\n  gives {ours}\n  and not {numpys}"
        for idiom, ours, numpys in zip(idioms, in_kernel(idioms, *arguments), expected, strict=True)
        if not matches(ours, numpys, ulps)
    ]
    assert not wrong, "\n".join(wrong)
    for ours, numpys in zip(arguments, theirs, strict=True):
        np.testing.assert_array_equal(ours, numpys)


def raise_alike(idiom, *arguments):
    with pytest.raises((ValueError, ArithmeticError, IndexError)) as numpys:
        in_numpy(idiom, *arguments)
    with pytest.raises(numpys.type):
        in_kernel((idiom,), *arguments)


def sample(shape, dtype):
    values = RANDOM.normal(size=shape) * (40 if np.dtype(dtype).kind in "iu" else 1)
    if np.dtype(dtype).kind == "c":
        values = values + 1j * RANDOM.normal(size=shape)
    if np.dtype(dtype).kind in "iu":
        values = values.astype(int)
    return (values > 0 if dtype == "?" else values).astype(dtype)


def cases(quick, *slow):
    return [quick, *(pytest.param(one, marks=pytest.mark.slow) for one in slow)]


REDUCTIONS = (
    lambda a: (a.sum(), np.prod(a), a.mean(), np.any(a), a.all()),
    lambda a: (np.count_nonzero(a) + np.int64(0), np.dot(a, a), np.var(a), a.std(ddof=1)),
    lambda a: (np.nansum(a), np.nanprod(a), np.nanmean(a), np.nanstd(a), np.linalg.norm(a)),
)
EXTREMES = (
    lambda a: (a.min(), np.max(a), a.argmin(), np.argmax(a)),
    lambda a: (np.nanmin(a), np.nanmax(a)),
)


@pytest.mark.parametrize("dtype", cases("f4", "f8", "f2", "c8", "i1", "u2", "i8", "?"))
def test_a_view_of_any_length_reduces_with_numpys_dtypes(dtype):
    for length in (2, 15, 16, 17, 70):
        agree(REDUCTIONS + EXTREMES * (dtype != "c8"), sample(length, dtype), ulps=16)
    agree(REDUCTIONS[:1], np.zeros(0, dtype))


@pytest.mark.parametrize("is_held", cases(False, True))
def test_nans_infinities_and_ties(is_held):
    idioms = REDUCTIONS + EXTREMES
    if is_held:
        idioms = tuple(lambda a, f=f: f(a.reshape(20)) for f in idioms)
    for special in [NAN], [INF], [INF, -INF], [NAN, -INF, NAN], [9, 9, -9, -9], [3e38, 3e38]:
        for start in (0, 7, 16):
            a = sample(20, "f4")
            a[start : start + len(special)] = special
            agree(idioms, a, ulps=16)


@pytest.mark.parametrize("dtype", cases("f4", "f2", "f8"))
def test_a_long_sum_is_as_accurate_as_numpys(dtype):
    a = np.full(1 << 20, 0.03, dtype)  # Every rounding errs the same way.
    exact = float(a[0]) * len(a)
    idioms = (lambda a: (a.sum(), a.mean(), a.reshape(-1, 4).sum(), a.dot(a)),)
    ((total, mean, of_rows, squares),) = in_kernel(idioms, a)
    found = [total, float(mean) * len(a), of_rows, float(squares) / float(a[0])]
    np.testing.assert_allclose(np.array(found, float), exact, rtol=4 * float(np.finfo(dtype).eps))


def test_a_reduction_takes_a_slice_that_the_end_has_clipped():
    idioms = (lambda a, at: (a[at : at + 3].sum(), a[at : at + 3].max(), a[:at].mean()),)
    for at in (1, 3, 4):
        agree(idioms, sample(5, "f8"), at)


AXES = (
    lambda m, long: (m.sum(0), m.max(axis=1, keepdims=True), m.argmin(-1), m.argmax()),
    lambda m, long: (long.mean(axis=0), long.T.min(1), long.sum(keepdims=True), long.argmax()),
    lambda m, long: (np.dot(long.T, long[:, 0]), np.linalg.norm(long, axis=0)),
    lambda m, long: ((m > 0).all(0), (m > 0).sum(axis=(1, 0)), m.prod(1, np.float64)),
)
MORE_AXES = (
    lambda m, long: (np.ptp(m, 0), m.var(1), np.std(long, 0), np.count_nonzero(m > 0, axis=0)),
    lambda m, long: (m.max(initial=9), np.sum((m[0], m[1]), 0), np.max([1, 2.5]), np.sum(m[0, 0])),
    lambda m, long: (np.average(m, 1, m[0]), np.average(m, weights=m * m), np.average(m)),
    lambda m, long: (m.cumsum(), np.cumsum(m, 0), m.cumprod(1), np.cumsum(m[0] > 0)),
    lambda m, long: (np.diff(m), np.diff(m, 1, 0), np.diff(m[0], 2), np.diff(m > 0)),
    lambda m, long: (np.median(m), np.median(m, 1), np.median((1, 5)), np.median((m[0, 0], NAN))),
    lambda m, long: [np.linalg.norm(m[0], order) for order in (0, 1, 2, 3, INF, -INF)],
    lambda m, long: [np.linalg.norm(m, order) for order in ("fro", 1, -1, INF, -INF)],
    lambda m, long: (np.linalg.norm(m, 1, (1, 0)), np.linalg.norm(m, axis=1, keepdims=True)),
    lambda m, long: (np.array_equal(long, long), np.array_equal(long, long[::-1])),
    lambda m, long: (np.array_equal(m, m.T), np.array_equal(m[0], m[0] + 0)),
)


@pytest.mark.parametrize("idioms", cases(AXES, MORE_AXES))
def test_axes(idioms):
    agree(idioms, sample((2, 3), "f4"), sample((90, 3), "f4"), ulps=16)


def test_empty_and_uneven_arrays_raise_as_in_numpy():
    raise_alike(lambda a: a.max(), np.zeros(0))
    raise_alike(lambda a: a.argmin(), np.zeros((3, 0)))
    raise_alike(lambda a, b: a.dot(b), np.zeros(70), np.zeros(71))
    raise_alike(lambda a: np.dot(np.ones(3), a), np.zeros(4))
    raise_alike(lambda a: np.interp(1, a, a), np.zeros(0))


KNOTS = (0, 0.5, 2.0)
TABLE = ox.ConstantTable([1, 3, 7], ox.f32)
SEARCHES = (
    lambda a, b, x: (np.searchsorted(a, x), a.searchsorted(x, "right"), np.interp(x, a[:-1], b)),
    lambda a, b, x: (bisect.bisect(a, x), bisect.bisect_left(a, x, 2, 9), bisect.bisect(KNOTS, x)),
    lambda a, b, x: bisect.bisect_left(b, x, key=lambda y: y / 2),
    lambda a, b, x: np.interp((x, -x), KNOTS, TABLE, left=-1, right=INF),
    lambda a, b, x: np.interp(x, a[3:4], b[3:4]),
)


def test_searching():
    a = np.array([*np.sort(np.round(sample(79, "f4"), 1)), NAN], "f4")
    b = np.array([-INF, -INF, *range(76), INF], "f4")
    for x in (-9.0, 0.1, 0.5, 2.0, INF, NAN, *a[:4].tolist(), float(a[-2]) - 0.01, float(a[-2])):
        agree(SEARCHES, a, b, x)


def test_sorting():
    for length in (1, 2, 3, 8, 101):
        rows = sample((2, 101), "f4")
        rows[0, length // 2] = NAN
        agree((lambda a, n: a[:, :n].sort(),), rows, length)
    agree((lambda a: a.sort(axis=0),), sample((5, 2), "i2"))
    idioms = (lambda a: (np.sort(a), np.sort(a, 0), a.argsort(kind="stable")),)
    agree(idioms, np.array([[2, NAN, 1, 2, -INF], [NAN, 0, 0, NAN, -1]]))


@pytest.mark.slow
@pytest.mark.parametrize("length", [3, 6, 9, 13])
def test_the_sorting_network_sorts_every_sequence_of_bits(length):
    @ox.kernel
    def sort(rows: ox.Disjoint):
        row = rows[ox.index()]
        row[:] = np.sort(row)

    rows = (np.arange(1 << length)[:, None] >> np.arange(length) & 1).astype("u1")
    expected = np.sort(rows)
    sort[len(rows) // 8, 8](rows)
    np.testing.assert_array_equal(rows, expected)


PRODUCTS = (
    lambda m, v: (np.dot(m, v), v.dot(m), np.cross(v, m[0]), np.outer(v, m[1, :2]), m.trace()),
    lambda m, v: (np.linalg.det(m), np.linalg.solve(m, v), np.linalg.inv(m)),
)
MORE_PRODUCTS = (
    lambda m, v: (np.dot(m, m), np.inner(m, m[:2]), np.vdot(m, m), np.dot(v, 2), np.trace(m, -1)),
    lambda m, v: (np.cross(m, v), np.cross(v, (0, 0, 1)), np.polyval(v, m[0]), np.polyval(v, 0.5)),
    lambda m, v: (np.linalg.solve(m, m[:, :2]), np.linalg.det(m[:2, :2]), np.linalg.inv([[v[0]]])),
    lambda m, v: np.linalg.cholesky(m @ m.T.conj()),
)


@pytest.mark.parametrize("dtype", cases("f4", "c16", "i4"))
def test_products_and_linear_systems(dtype):
    idioms = PRODUCTS if dtype == "f4" else PRODUCTS + MORE_PRODUCTS
    # Each order of the rows needs other pivots, and the first has a zero where one would be.
    matrix = sample((3, 3), dtype) + np.roll(np.eye(3, dtype=dtype), 1, 0) * 9
    matrix[0, 0] = 0
    for order in [0, 1, 2], [1, 0, 2], [2, 1, 0], [1, 2, 0]:
        agree(idioms if order[0] == 2 else PRODUCTS, matrix[order], sample(3, dtype), ulps=64)


@ox.kernel
def solve(a: ox.Array, b: ox.Array, out: ox.Disjoint):
    i = ox.index()
    out[i] = np.linalg.solve(a[i], b[i])


@pytest.mark.parametrize("size", cases(3, 5))
def test_solve_is_backward_stable(size, assembled):
    a = RANDOM.normal(size=(512, size, size)) * 10 ** RANDOM.uniform(-4, 4, (512, size, size))
    a, b, x = a.astype("f4"), sample((512, size), "f4"), np.zeros((512, size), "f4")
    solve.over(512)(a, b, x)
    residual = np.abs((a.astype(float) @ x[..., None])[..., 0] - b).max(1)
    assert (residual <= 4 * 2.0**-23 * np.abs(a).sum(2).max(1) * np.abs(x).max(1)).all()


@pytest.mark.parametrize(
    "matrix", [[[1, 2], [3, 6]], [[0, 1], [0, 2]], [[1, 2, 3], [4, 5, 6], [7, 8, 9]]]
)
def test_a_singular_matrix_raises(matrix):
    a = np.array(matrix, float)
    with pytest.raises(np.linalg.LinAlgError, match="Singular matrix"):
        in_kernel((np.linalg.solve,), a, np.ones(len(a)))
    assert in_kernel((np.linalg.det,), a) == [0]


def test_a_matrix_that_is_nearly_singular_is_still_solved():
    agree((np.linalg.solve,), np.array([[1, 1], [1, 1 + 2.0**-48]]), np.array([1.0, 2.0]))


NEW_ARRAYS = (
    lambda m, x: (np.eye(2), np.eye(2, 3, 1, int), np.arange(3), np.arange(1, 0, -0.3)),
    lambda m, x: (np.stack((m[0], m[1]), -1), np.concatenate((m[0], [x])), np.array([m[1], m[0]])),
    lambda m, x: (m.astype(int), (m * 99).astype(int).astype("i1"), m.T.flatten(), np.copy(m[0])),
    lambda m, x: (np.isclose(m, m[0] + 1e-6), np.isclose(x, 2.5), np.allclose(m, m * (1 + 1e-6))),
)
MORE_NEW_ARRAYS = (
    lambda m, x: (np.identity(2, "f4"), np.arange(len(m)), np.arange(2, dtype="f4")),
    lambda m, x: (np.linspace(0, x, 4), np.linspace(m[0, 0], 1, 3, False), np.linspace(0, 1, 1)),
    lambda m, x: (np.linspace(-4, 4, 4, dtype=int), np.full_like(m, x), np.array(range(3))),
    lambda m, x: (np.hstack((m[0], x, m[1])), np.vstack((m, m[0])), np.column_stack((m[0], m[1]))),
    lambda m, x: (np.concatenate((m, m), None), np.stack([m[0] * k for k in range(2)], dtype="f8")),
    lambda m, x: (np.append(m[0], 1), np.roll(m, 1), np.roll(m, -1, 1), np.tile(m[0], (2, 1))),
    lambda m, x: (m.repeat(2, 0), np.diag(m[0], 1), np.diag(m), np.triu(m), np.tril(m, -1)),
    lambda m, x: (
        m.take((5, int(x))),
        np.take(m, [2, 0], 1),
        m.take(1, 0),
        np.asarray((x, 1), "f4"),
    ),
    lambda m, x: (m.tolist(), m.item(4), m.item(1, 2), m[:1, :1].item(), m.round(1), m.clip(max=0)),
    lambda m, x: (np.nan_to_num(m / 0), np.nan_to_num(m[0] * NAN, nan=x), np.nan_to_num(x * INF)),
    lambda m, x: (np.isclose(m[0] / 0, INF), np.isclose(x * NAN, NAN, equal_nan=True)),
    lambda m, x: (np.shape(m), np.ndim(x), np.size(m, 1), np.sum(TABLE), m.flat[1::2]),
    lambda m, x: (list(m.T.flat), np.array(m.flat), m.mT, m.nbytes, np.full((2, 3), m[0])),
    lambda m, x: (np.zeros_like((1, 2)), (m[0, 0] > 0).any(), m[0, 0].clip(0, 1), sum(m)[1]),
    lambda m, x: (np.linalg.det(m[:2, :2]), np.linalg.inv(m[:1, :1])),
)


@pytest.mark.parametrize("idioms", cases(NEW_ARRAYS, MORE_NEW_ARRAYS))
def test_new_arrays(idioms):
    agree(idioms, sample((2, 3), "f4"), 2.5)


def written_through(view):
    def write(m, at):
        view(m, at)[...] += 1
        return view(m, at)

    return write


def through_flat(m, at):
    m.T.flat[at] = 7
    m.flat[::at] = m.flat[-1]
    return len(m.flat), sum(m.T.flat), m.T.flat[-at]


def copied_by_ravel(m, at):
    local = m.copy()
    local.T.ravel()[0] = local[:, 0].ravel()[1] = 9
    local.ravel()[at] = 5
    return local


VIEWS = (
    written_through(lambda m, at: m.ravel()[3:5]),
    written_through(lambda m, at: m.view(np.int32)[0]),
    written_through(lambda m, at: m.view(np.uint16)[1].view(np.uint64)),
    written_through(lambda m, at: np.flip(m, 1)[0]),
    written_through(lambda m, at: np.asarray(m).astype("f4", copy=False)[1]),
    through_flat,
    copied_by_ravel,
)
MORE_VIEWS = (
    written_through(lambda m, at: np.flipud(np.fliplr(np.transpose(m)))[0]),
    written_through(lambda m, at: np.moveaxis(np.expand_dims(m, (0, 2)), 1, -1).squeeze()[1]),
    written_through(lambda m, at: np.reshape(m, (4, 2)).swapaxes(0, 1)[:1].squeeze(0)),
    lambda m, at: (m.diagonal(1), m.diagonal(-1), m.diagonal(0, 1, 0), m.diagonal(at).sum()),
)


@pytest.mark.parametrize("idioms", cases(VIEWS, MORE_VIEWS))
def test_views_stay_views(idioms):
    agree(idioms, sample((2, 4), "f4"), 3)


def test_a_view_that_numpy_would_copy_or_refuse_raises():
    raise_alike(lambda a: a.view(np.float64).sum(), np.zeros(3, "f4"))
    raise_alike(lambda a: a[::2].view(np.float64).sum(), np.zeros(4, "f4"))
    with pytest.raises(ValueError, match=r"use `flatten\(\)`"):
        in_kernel((lambda a: a.ravel()[0],), np.zeros((3, 4))[:, :2])


def _written_through(view_of):
    def idiom(m, v):
        own = m.copy()
        view = view_of(own)
        view.flat[1] = 9
        return own, view

    return idiom


def _with_diagonal(value_of):
    def idiom(m, v):
        np.fill_diagonal(m, value_of(m, v))
        return m.copy()

    return idiom


RESHAPED = (
    _written_through(lambda a: a.T.reshape(-1)),
    _written_through(lambda a: a[:, :2].reshape(4)),
    _written_through(lambda a: a[:, ::2].reshape(4)),
    _written_through(lambda a: a.T.reshape(2, 1, 2, 2)),
    _written_through(lambda a: a[::-1, ::-1].reshape(4, 2)),
    _written_through(lambda a: a.conj()),
    _written_through(lambda a: a.T.ravel()),
    lambda m, v: (m.T * 2).reshape(-1),
    _written_through(lambda a: np.atleast_2d(a[1])),
)
ASSEMBLED = (
    lambda m, v: (np.block([[m, m[:, :1]], [v, 7]]), np.block([v, 1.5])),
    lambda m, v: (np.pad(v, 1), np.pad(v, (2, 5), "reflect"), np.pad(m, ((0, 1), (1, 0)), "wrap")),
    lambda m, v: (np.delete(m, 1, axis=1), np.delete(v, [0, -1]), np.atleast_1d(v[0])),
    lambda m, v: (np.unravel_index(m.real.argmax(), m.shape), np.unravel_index(2, len(v))),
    _with_diagonal(lambda m, v: 3),
    _with_diagonal(lambda m, v: v[:1]),
    _with_diagonal(lambda m, v: m[0, 1:]),
)
CONTRACTED = (
    lambda m, v: (np.einsum("ij,j->i", m, v), np.einsum("ij, kj", m, m), np.einsum("i,i", v, v)),
    lambda m, v: (np.einsum("ii", m[:, :2]), np.einsum("ij->j", m), np.einsum("b,a", v, m[:, 0])),
    lambda m, v: (np.einsum("ij,j,kj->ki", m, v, m[:1]), np.einsum("ij,ij->i", m, m[:1])),
    lambda m, v: (np.tensordot(m, m), np.tensordot(m, v, 1), np.tensordot(m, m[:, :3], (0, 0))),
    lambda m, v: (np.tensordot(v, v[:2], 0), np.tensordot(m, m.T, ([1, 0], [0, 1]))),
    lambda m, v: (np.kron(m[:, :2], m[:, 1:]), np.kron(v, m[:, :1]), np.kron(v[0], v)),
    lambda m, v: tuple([np.linalg.matrix_power(m[:, :2], n) for n in (0, 1, 5)]),
)


@pytest.mark.parametrize("dtype", cases("f4", "i1", "c16", "?"))
def test_reshaping_assembling_and_contracting(dtype):
    agree(RESHAPED + ASSEMBLED + CONTRACTED, sample((2, 4), dtype), sample(4, dtype), ulps=32)


def test_the_debugger_reshapes_what_a_kernel_does():
    with rt.debug():
        agree(RESHAPED, sample((2, 4), "f4"), sample(4, "f4"))


def test_code_for_any_number_of_axes_takes_numbers_and_arrays():
    idioms = (
        lambda v: (np.float32(v), np.int16(v * 9), np.float64(v) is v),
        lambda v: (v[0].shape, v.sum().ndim, v[0].size),
    )
    agree(idioms, sample(3, "f8"))


@pytest.mark.slow
def test_a_negative_power_and_an_index_beyond_a_shape():
    agree((lambda m: np.linalg.matrix_power(m, -2),), np.array([[2, 1], [1, 3]]))
    raise_alike(lambda at: np.unravel_index(at, (2, 3)), 6)


def test_reshape_takes_a_run_time_minus_one():
    def shape(a, rows, columns):
        return a.reshape(rows, columns).shape, a.reshape(rows, columns)[1, 1]

    for lengths in (-1, 4), (2, -1), (6, 2):
        agree((shape,), np.arange(12), *lengths)
    for lengths in (-1, -1), (-1, 5), (0, -1), (-1, 0):
        raise_alike(shape, np.arange(12), *lengths)


@pytest.mark.parametrize(
    ("idiom", "message"),
    [
        (lambda m, n: m.sum(where=True), "unexpected keyword argument 'where'"),
        (lambda m, n: np.max(m, 0, m[0]), "too many positional arguments"),
        (lambda m, n: m.ravel("F"), "too many positional arguments"),
        (lambda m, n: m.sum(n), "an axis must be a constant"),
        (lambda m, n: m.sum(2), "has no axis 2"),
        (lambda m, n: np.roll(m, n), "`shift` must be a constant"),
        (lambda m, n: np.eye(9), "up to 64 elements"),
        (lambda m, n: np.arange(10**12), "up to 64 elements"),
        (lambda m, n: np.tile(m, (10**6, 10**6)), "up to 64 elements"),
        (lambda m, n: np.linalg.norm(m, 2), "no norm of order 2"),
        (lambda m, n: np.linalg.inv(m), "square matrix"),
        (lambda m, n: np.stack((m[0], m[0, :2])), "same shape"),
        (lambda m, n: np.einsum("ij,j", m, m[:, 0]), "do not fit the shapes"),
        (lambda m, n: np.einsum("ij->ji", m), "makes no view"),
        (lambda m, n: np.einsum("ij->k", m), "not valid subscripts"),
        (lambda m, n: np.tensordot(m, m, 1), "cannot sum these axes"),
        (lambda m, n: np.pad(m, 1, "mean"), "pads by"),
        (lambda m, n: np.pad(m, 10**9), "up to 64 elements"),
        (lambda m, n: m.diagonal().fill(0), "read-only"),
    ],
)
def test_what_is_not_supported_is_refused_at_its_line(idiom, message):
    error = refusal(idiom, np.zeros((2, 3)), 1)
    assert message in error.problem
    assert (error.file, error.line) == (__file__, idiom.__code__.co_firstlineno)


def test_the_manual_lists_every_routine():
    page = (Path(__file__).parents[4] / "docs/numpy.md").read_text("utf-8")
    listed = set(re.findall(r"\w+", " ".join(re.findall(r"`[^`\n]+`", page))))
    names = {routine.__name__ for group in routines._BY_MODULE.values() for routine in group}
    assert names - listed == set()


def test_routines_keep_the_rules_of_access():
    @ox.kernel
    def sort(a: ox.Array):
        a.sort()

    @ox.kernel
    def total(a: ox.Disjoint):
        a[ox.index()] = a.sum()

    with pytest.raises(ox.CompileError, match="read-only"):
        sort.compile(ox.spec(ox.f32))
    with pytest.raises(ox.CompileError, match="only an owned index"):
        total.compile(ox.spec(ox.f32))


@pytest.mark.slow
def test_a_product_written_with_dot_is_tiled(assembled):
    @ox.kernel(coarsen=True)
    def product(a: ox.Array, b: ox.Array, out: ox.Disjoint):
        row, column = ox.index_2d()
        if row < out.shape[0] and column < out.shape[1]:
            out[row, column] = np.dot(a[row], b[:, column])

    a, b, out = sample((40, 100), "f4"), sample((100, 64), "f4"), np.zeros((40, 64), "f4")
    product.over(out.shape)(a, b, out)
    np.testing.assert_allclose(out, a.astype(float) @ b, atol=1e-5)
    assert math.prod(product.compile(a, b, out, target="sm_90a").tile) >= 4
