"""Small arrays are values, with NumPy's dtypes, views and aliases."""

import contextlib
import copy
import dataclasses
import pickle
import re

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .oracle import agrees, refusal

GRAVITY = np.array([0, 0, -8], np.float32)
V, W = np.array([1, -2, 4], np.float32), np.array([3, 0, 250], np.uint8)
M = np.arange(9, dtype=np.float32).reshape(3, 3)


@dataclasses.dataclass
class Body:
    p: object
    steps: int = 0


@dataclasses.dataclass(frozen=True)
class Point:
    x: float
    y: float
    z: float


def flat(*arrays):
    """Each array's elements, whose reprs show their dtype."""
    return tuple(tuple(flat(*a)) if a.ndim > 1 else tuple(a) for a in arrays)


def leaves_the_same(function, *cases):
    """For each case, a thread leaves in its arguments what NumPy does."""

    @ox.kernel(fma=False)
    def kernel(*arguments):
        function(*arguments)

    for case in cases:
        actual, expected = copy.deepcopy(case), copy.deepcopy(case)
        kernel[1, 1](*actual)
        function(*expected)
        for pair in zip(actual, expected, strict=True):
            np.testing.assert_array_equal(*pair, strict=True, err_msg=str(case[1:]))


def test_operators_have_numpys_dtypes():
    def operators(v, w, m):
        floats = v + GRAVITY, 2 * v - w, -v / 2, abs(v) ** 0.5, v * (1, 2, 3), v[0] + (1.0, 2.0)
        integers = w + 10, w // 2, w / 2, ~w & 15, w << 1, w + w[::-1], divmod(w, 7)[1]
        flags = v > w, (v > 0) + (w > 0), (v > 0) & (w > 3), v == 1
        grids = m * v, v[:, None] - w, m.T @ v, v @ m, m @ m, m[:, 0] * 1j, m[:0] + 1
        return flat(*floats, *integers, *flags, *grids), v @ v, w @ w, bool(v[:1]), Point(*v).z

    agrees(operators, (V, W, M))


def test_ufuncs_take_arrays_and_outputs():
    def ufuncs(v, w):
        out, whole = np.zeros(3), np.empty_like(v)
        same = np.add(v, w, out=out)
        np.multiply(out[:-1], 2, out[1:])
        fraction, _ = np.modf(v / 8, out=(None, whole))
        others = np.maximum(v, 0), np.sqrt(v * v), np.where(v > 0, v, w), np.clip(w, 1, 9)
        return flat(out, same, fraction, whole, *others, np.negative([v[0], 2]))

    agrees(ufuncs, (V, W))


def test_errors_are_numpys():
    assert "could not be broadcast" in refusal(lambda v: v + v[:2], V).problem
    assert "cannot cast" in refusal(lambda w: np.divide(w, 2, out=w + 0), W).problem
    assert "ambiguous" in refusal(lambda v: 1 if v > 0 else 0, V).problem
    assert "cannot multiply" in refusal(lambda m: m @ m[:2], M).problem
    assert "read-only" in refusal(lambda v: np.add(v, 1, out=GRAVITY), V).problem
    error = refusal(lambda v: v[:, None] * v, np.ones(9))
    assert "up to 64 elements" in error.problem
    assert "(9, 9)" in error.problem
    assert "for k in range(len(a))" in error.hint


def test_slices_have_the_length_that_their_bounds_show():
    def slices(x, k, i):
        windows = x[i : i + 3], x[3 * i : 3 * (i + 1)], x[k[0] - 1 : k[0] + 2], x[:3], x[-3:]
        return flat(*[window + 1 for window in windows], x[i + 4 : i : -2] * 1)

    x = np.arange(100.0)
    agrees(slices, (x, np.array([5]), 7))
    agrees(lambda x: flat(x[:3] + 1), (x,), (x[:2],))
    with pytest.raises(ValueError, match="length 3, but has length 2"):
        agrees(lambda x, i: flat(x[i : i + 3] + 1), (x, 98))


def test_a_slice_that_is_cut_short_is_still_copied_and_updated():
    def tail(x, out, i):
        out[i : i + 4] = x[i : i + 4]
        out[i : i + 4] *= x[i : i + 4]
        out[i : i + 4] += 1

    leaves_the_same(tail, *[(np.arange(10.0), np.zeros(10), i) for i in (0, 8, 12)])


def test_a_chosen_view_sees_what_another_thread_wrote_before_a_barrier():
    @ox.kernel(block=64)
    def relay(out: ox.Mut, flag: bool):
        tile, barrier = ox.shared((2, 3), ox.f32), ox.NamedBarrier(64)
        if ox.block.rank == 0:
            tile[0] = 1
        ox.block.sync()
        v = tile[0] if flag else np.zeros(3, np.float32)
        ox.block.sync()
        if ox.block.rank < 32:
            if ox.block.rank == 0:
                tile[0] = 7
            barrier.arrive()
            return
        barrier.sync()
        out[ox.block.rank - 32] = v

    out = np.zeros((32, 3), np.float32)
    relay[1, 64](out, True)
    assert (out == 7).all()


def test_views_and_aliases():
    def aliases(p, out):
        v = p[0] + 0
        w, old, row = v, v, p[1]
        w += 1
        v = v + 1
        p[1] = p[2]
        p[0, ::-1] = p[0]
        out[0], out[1], out[2], out[3] = v, w, old, row
        out[3] += p.T[0]
        out[4][:] = Body(v).p[::-1]

    leaves_the_same(aliases, (M, np.zeros((5, 3), np.float32)))


def test_loops_and_branches_carry_arrays_lists_and_objects():
    def step(body):
        return Body(body.p * 2, body.steps + 1)

    def carried(v, count):
        body, pair, best, total = Body(v), [0, 1], None, 0.0
        for k in range(count):
            previous, v = v, v + GRAVITY
            body, pair = step(body), [pair[1], pair[0] + pair[1]]
            pair[0] += 1
            total += previous
            if k % 2:
                best = -v
        last = v if best is None else best
        return flat(v, body.p, last, v + total), body.steps, tuple(pair)

    agrees(carried, (V, 0), (V, 1), (V, 5))


def test_an_alias_sees_a_write_whichever_path_made_it(assembled):
    def chosen(p, out, count):
        a, b = np.zeros(3), np.ones(3)
        either = a if count > 1 else b
        either += 5
        v = p[0]
        for _ in range(count):
            v = v * 2
        p[0, 1] = 9
        v[2] = 7
        out[0], out[1], out[2] = a, b, v

    leaves_the_same(chosen, *[(M, np.zeros((3, 3)), count) for count in (0, 2)])


def test_a_carried_view_sees_later_stores(assembled):
    def integrate(state, out, count):
        p, v = state[0], state[1]
        for _ in range(count):
            v = v - p
            p = p + v
        state[0] = p
        state[1, 0] = 5
        out[:] = v

    leaves_the_same(integrate, *[(M, V, count) for count in (0, 3)])


def test_an_optional_index_is_a_number_once_it_is_tested():
    def nearest(m, limit):
        hit = None
        for k in range(len(m)):
            if m[k, 0] < limit:
                hit = k
        total = 0
        if hit is not None:
            total += m[hit] @ m[hit]
        if hit is None:
            return None
        return m[hit, 1] + total

    agrees(nearest, (M, 4), (M, -1))


def test_a_list_with_an_array_and_the_parts_of_a_complex_one():
    def parts(v):
        items = alias = [1, 2, 3]
        items += v
        z = v * (1 + 2j)
        z.imag *= 2
        return flat(items, z), alias

    agrees(parts, (V,))


@pytest.mark.parametrize("mode", [contextlib.nullcontext, rt.check, rt.debug])
def test_threads_exchange_arrays_and_leave_unselected_elements_alone(mode):
    @ox.kernel(block=64)
    def forces(p: ox.Array, out: ox.Disjoint, roots: ox.Mut, count: int):
        i = ox.index()
        v = p[i]
        for _ in range(count):
            v = v + np.ones(len(v), v.dtype)
        out[i] = ox.warp.shuffle_xor(v, 1) + ox.warp.reduce(np.add, v) + ox.block.reduce(np.add, v)
        if i < 3:
            np.sqrt(p[0] ** 2, out=roots, where=np.arange(3) == i)

    p = np.arange(192, dtype=np.float32).reshape(64, 3)
    out, roots, v = np.zeros_like(p), np.ones(3, np.float32), p + 2
    with mode():
        forces[1, 64](p, out, roots, 2)
    by_warp = v.reshape(2, 32, 3).sum(1).repeat(32, 0)
    np.testing.assert_array_equal(out, v[np.arange(64) ^ 1] + by_warp + v.sum(0))
    np.testing.assert_array_equal(roots, p[0])


def test_advanced_indexing(assembled):
    def gather(m, k):
        cube = m[:, :, None] * m
        return flat(m[k], m[0][[1, 2, 0]], m[k, k], cube[:, k, 0], cube[k, :, 1], cube[..., k[:2]])

    def scatter(m, v, k):
        m[[0, k[0]]] = m[[k[0], 0]]
        m[k, 1] += v
        m[[1, 2], 2] = v[1:] if k[0] else np.ones(2)
        m[m > 6] = -1
        m[v < 0] *= v
        v[v > 0] -= 9
        np.floor_divide(7, k, out=k, where=k != 0)

    k = np.array([2, 0, -1])
    agrees(gather, (M, k), (M, k + 1))
    leaves_the_same(scatter, (M, V, k))
    assert "np.where" in refusal(lambda v: v[v > 0], V).hint


def test_short_views_have_a_constant_number_of_items():
    def items(m):
        first, *rest = m[0]
        squares = []
        for k in range(len(m[1])):
            squares.append(m[1, k] ** 2)
        pairs = [(k, a) for k, a in enumerate(reversed(m[:, 0]))]
        unrolled = [(1, "a", 2.0)[k] for k in ox.unroll(range(m.shape[1]))]
        return first, rest, squares, pairs, unrolled, Point(*m[2]).y, 4 in m, 9 in m

    agrees(items, (M,))


def test_an_alias_that_a_loop_cannot_keep_is_refused():
    def arrays(count):
        first = v = np.zeros(3)
        for _ in range(count):
            v = v + 1
        v += 1
        return first[0]

    def twins(count):
        a, b = [0], [1]
        for _ in range(count):
            a = b = [a[0] + 1]
        a[0] += 1
        return b[0]

    def identity(count):
        first = body = Body(0)
        for _ in range(count):
            body = Body(1)
        return body is first

    for function in (arrays, twins):
        error = refusal(function, 2)
        assert "may be the same object as another" in error.problem
        assert "copy" in error.hint
    assert "depends on the path" in refusal(identity, 2).problem


def test_long_views_overlap_as_in_numpy():
    def assign(x, to, count, at, step):
        x[to:][:count] = x[at::step][:count]

    def update(x, to, count, at, step):
        x[to:][:count] -= x[at::step][:count]

    x = np.arange(300) ** 2
    forwards = [(x, to, 70, at, step) for to, at in ((0, 5), (30, 0), (200, 3)) for step in (1, 2)]
    leaves_the_same(update, *forwards)
    del forwards[3]  # NumPy's own assignment overwrites what it has yet to read there.
    leaves_the_same(assign, *forwards, (x, 0, 300, 299, -1), (x, 9, 71, 150, -2), (x, 5, 0, 5, 1))


@pytest.mark.slow
def test_long_matrices_overlap_as_in_numpy():
    def statements(m, other):
        m[1:, :-1] = m[:-1, 1:]
        m[:] = m[::-1, ::-1]
        m[:, 0] += m[:, 1]
        m[3:] *= m[0]
        other[:] = m
        m[:40] = m[7]

    def transposes(m):
        m[:] = m.T

    m = np.arange(4900).reshape(70, 70)
    leaves_the_same(statements, (m, m.astype(np.int8)), (m.T, m.astype(np.int8)))
    leaves_the_same(transposes, (M,))
    with pytest.raises(ValueError, match="overlap in a way that needs a copy"):
        leaves_the_same(transposes, (m,))
    with pytest.raises(ValueError, match="cannot broadcast length 69 to 70"):
        leaves_the_same(lambda m: np.add(m, m[1:], out=m), (m,))


def reverse(p: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(p):
        out[i] = p[i][::-1] * 2


def rows(count, width):
    p = np.arange(count * width, dtype=np.float32).reshape(count, width)
    return rt.asarray(p), rt.zeros(p.shape, p.dtype), p[:, ::-1] * 2


def test_a_kernel_is_specialised_on_short_axes_alone():
    kernel = ox.kernel(reverse)
    for count, width in [(5, 3)] * 3 + [(9, 3), (5, 2), (7, 5), (5, 6), (5, 7), (5, 3)]:
        p, out, expected = rows(count, width)
        kernel.over(count)(p, out)
        np.testing.assert_array_equal(out.to_numpy(), expected)
    assert sum(1 + len(first._rebuilds) for first in kernel.specializations) == 5
    with pytest.raises(ox.CompileError, match=r"shape \(65,\)"):
        kernel.over(5)(*rows(5, 65)[:2])


def test_a_named_array_may_change_its_length():
    table = np.ones(2)

    @ox.kernel
    def total(out: ox.Mut):
        out[0] = (table + 1) @ (table * 1)

    out = np.zeros(1)
    for length in (2, 3):
        table.resize(length, refcheck=False)
        table[:] = 1
        total[1, 1](out)
        assert out[0] == 2 * length


def test_every_way_to_launch_knows_the_lengths(tmp_path):
    kernel, target = ox.kernel(reverse), rt.default_device().target
    specs = [[ox.spec(ox.f32, shape=(None, width))] * 2 for width in (2, 3)]
    ox.build(tmp_path / "k.oxk", {kernel: [*map(tuple, specs)]}, targets=[target])
    built = rt.load(tmp_path / "k.oxk").reverse

    def checked(p, out):
        with rt.check():
            kernel.over(5)(p, out)

    def prepared(p, out):
        kernel.over(5).prepare(p, out)(rt.view(p), rt.view(out))

    for launch in (checked, prepared, built.over(5)):
        for width in (3, 2):
            p, out, expected = rows(5, width)
            launch(p, out)
            np.testing.assert_array_equal(out.to_numpy(), expected)
    with pytest.raises(TypeError, match="other lengths"):
        built.over(5)(*rows(5, 5)[:2])
    launch = kernel.over(5).prepare(*rows(5, 3)[:2])
    with pytest.raises(ValueError, match="length 3, but has length 2"):  # noqa: PT012
        launch(*map(rt.view, rows(5, 2)[:2]))
        rt.synchronize()


def test_a_tuned_kernel_and_a_graph_know_the_lengths():
    tuned = ox.autotune({"block": [32, 64]})(ox.kernel(reverse))
    for width in (3, 2):
        p, out, expected = rows(5, width)
        tuned.over(5)(p, out)
        np.testing.assert_array_equal(out.to_numpy(), expected)
    p, out, expected = rows(5, 4)
    with rt.capture() as graph:
        pickle.loads(pickle.dumps(tuned.kernel)).over(5)(p, out)
    graph.replay()
    np.testing.assert_array_equal(out.to_numpy(), expected)


def test_vectors_stay_in_registers_and_fuse(assembled):
    @ox.kernel(coarsen=False)
    def bounce(p: ox.Array, out: ox.Disjoint, count: int):
        i = ox.index()
        if i < len(p):
            v, total = p[i], np.zeros(3, np.float32)
            for _ in range(count):
                v = v * v + GRAVITY
                if v[0] > 1:
                    v = -v
                total += v
            out[i] = total

    p, out, _ = rows(4, 3)
    bounce.over(4)(p, out, 1)
    v = p.to_numpy() ** 2 + GRAVITY
    np.testing.assert_array_equal(out.to_numpy(), np.where(v[:, :1] > 1, -v, v))
    build = bounce.compile(p, out, 1, target="sm_90a")
    assert "local" not in build.ir + build.ptx
    assert not re.search(r"mul\S*\.f32", build.ptx)
