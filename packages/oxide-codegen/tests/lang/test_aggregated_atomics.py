"""Aggregating atomics changes nothing but the order of float additions."""

import functools
import os
import random
import re

import ml_dtypes
import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir

N = 5003
BF16 = ml_dtypes.bfloat16
UFUNCS = {
    ox.atomic.add: np.add,
    ox.atomic.min: np.minimum,
    ox.atomic.max: np.maximum,
    ox.atomic.and_: np.bitwise_and,
    ox.atomic.or_: np.bitwise_or,
    ox.atomic.xor: np.bitwise_xor,
}
BLOCK, RUNS, THREAD, BINS = "for each block", "for each run", "for each thread", "own bins"


@functools.cache
def built(function, coarsen=True):
    return ox.kernel(function, coarsen=coarsen)


def run(function, geometry, *args, coarsen=True):
    """Gives what was said of the kernel's newest build. `geometry` is `over`'s, or a list."""
    kernel = built(function, coarsen)
    (kernel[tuple(geometry)] if isinstance(geometry, list) else kernel.over(geometry))(*args)
    rt.synchronize()
    first = kernel.specializations[-1]
    return "\n".join(
        note for note in [first, *first._rebuilds][-1].optimizations if "atomics on" in note
    )


def numbers(dtype, shape=N, seed=0):
    """Integers of every size; or floats that are small integers, so that any sum is exact."""
    chance, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return chance.integers(limits.min, limits.max, shape, dtype, endpoint=True)
    return chance.integers(-4, 5, shape).astype(dtype)


def labels(count, shape=N, seed=1):
    return np.random.default_rng(seed).integers(count, size=shape, dtype=np.int32)


def assert_same_bits(found, expected):
    assert found.dtype == expected.dtype
    assert found.view(f"u{found.itemsize}").tolist() == expected.view(f"u{found.itemsize}").tolist()


def total_and_bins(atomic, x: ox.Array, at: ox.Array, total, bins):
    i = ox.index()
    if i >= len(x):
        return
    v, bin = x[i], at[i]
    atomic(total, 1, v)
    atomic(bins, bin, v)


def cases():
    quick = {"add": "i8 f4", "min": "u4", "max": "f8", "and_": "i4"}
    for atomic, ufunc in UFUNCS.items():
        floats = [np.float16, BF16, np.float32, np.float64] * (ufunc.__name__[:3] != "bit")
        for dtype in map(np.dtype, [np.int32, np.uint32, np.int64, np.uint64, *floats]):
            marks = () if dtype.str[1:] in quick.get(atomic.__name__, "") else pytest.mark.slow
            yield pytest.param(atomic, dtype, id=f"{atomic.__name__}-{dtype}", marks=marks)


@pytest.mark.parametrize(("atomic", "dtype"), list(cases()))
def test_each_operation_and_dtype(atomic, dtype, assembled):
    x, at = numbers(dtype), labels(90)
    if atomic is ox.atomic.and_:
        x |= ~dtype.type(0x0F0F00F0)
    elif atomic is ox.atomic.or_:
        x &= dtype.type(0x0F0F00F0)
    elif dtype.itemsize == 2:
        x[50:-10] = 0
    total, bins = numbers(dtype, 3, seed=2), numbers(dtype, 100, seed=3)
    expected = total.copy(), bins.copy()
    UFUNCS[atomic].at(expected[0], np.ones(N, int), x)
    UFUNCS[atomic].at(expected[1], at, x)
    notes = run(total_and_bins, N, atomic, x, at, total, bins)
    assert re.search(f"`total` .*{BLOCK}\n.*`bins` .*{BINS}", notes)
    assert_same_bits(total, expected[0])
    assert_same_bits(bins, expected[1])


def special_floats(dtype):
    """Zeros, subnormals, infinities, and NaNs of either sign, from the least to the greatest."""
    unsigned = np.dtype(f"u{np.dtype(dtype).itemsize}")
    sign = 1 << 8 * unsigned.itemsize - 1
    infinity, one = (int(np.array(v, dtype).view(unsigned)) for v in (np.inf, 1))
    sizes = [0, 1, one, infinity - 1, infinity, infinity + 1, sign - 1]
    return np.array([*sizes, *(sign | size for size in sizes)], unsigned).view(dtype)


def pairs(atomic, x: ox.Array, at: ox.Array, out):
    i = ox.index()
    if i < len(x):
        atomic(out, at[i], x[i])


@pytest.mark.parametrize("atomic", [ox.atomic.min, ox.atomic.max])
@pytest.mark.parametrize(
    "dtype",
    [
        np.float16,
        *(pytest.param(d, marks=pytest.mark.slow) for d in (BF16, np.float32, np.float64)),
    ],
)
def test_extremes_keep_zeros_and_nans(atomic, dtype):
    values = special_floats(dtype)
    grid = np.stack(np.meshgrid(values, values)).reshape(2, -1)
    is_nan = np.isin(
        grid.view(f"u{grid.itemsize}"), values.view(f"u{grid.itemsize}")[[5, 6, 12, 13]]
    )
    # Which of two NaNs wins depends on their order.
    grid = grid[:, ~is_nan.all(axis=0)]
    at = np.tile(np.arange(grid.shape[1]), 2)
    for start in values[[0, 4, 7, 11, 12]]:
        found, expected = np.full((2, grid.shape[1]), start)
        run(pairs, at.size, atomic, grid.ravel(), at, expected, coarsen=False)
        assert BINS in run(pairs, at.size, atomic, grid.ravel(), at, found)
        assert_same_bits(found, expected)


@pytest.mark.parametrize(
    ("start", "value", "result"),
    [
        (-0.0, -0.0, -0.0),
        (-0.0, 0.0, 0.0),
        (0.0, 1e-38, 0.0),
        (-0.0, -1e-38, -0.0),
        (1e-38, 0.0, 0.0),
    ],
)
def test_f32_sums_keep_zeros_and_flush_subnormals(start, value, result):
    x, at = np.full(N, value, np.float32), labels(2)
    total, bins = np.full((2, 3), start, np.float32)
    run(total_and_bins, N, ox.atomic.add, x, at, total, bins)
    assert_same_bits(total, np.float32([start, result, start]))
    assert_same_bits(bins, np.float32([result, result, start]))


def dot(a: ox.Array, b: ox.Array, out):
    for i in ox.grid_stride(len(a)):
        ox.atomic.add(out, 0, a[i] * b[i])


def test_a_product_is_rounded_before_it_is_added():
    a, out = np.array([0.1, -0.1]), np.zeros(1)
    assert BLOCK in run(dot, [1, 1], a, np.full(2, 0.3), out)
    assert out[0] == 0


@pytest.mark.parametrize("geometry", [[3, 256], [7, 33], [2, 1000]])
def test_a_grid_stride_loop_with_any_block(geometry, assembled):
    a, b, out = numbers(np.float64), numbers(np.float64, seed=1), np.array([0.5])
    assert BLOCK in run(dot, geometry, a, b, out)
    assert out[0] == a @ b + 0.5


def steps(start: ox.Array, out):
    z, y, x = ox.index_3d()
    if z >= start.shape[0] or y >= start.shape[1] or x >= start.shape[2]:
        return
    n = start[z, y, x]
    while n != 1:
        if n % 2:
            ox.atomic.add(out, 0, 1)
            n = 3 * n + 1
        else:
            ox.atomic.max(out, 1, n)
            n //= 2
        if n % 37 == 0:
            ox.atomic.min(out, -1, -n)
            return
    ox.atomic.add(out, 2, 1)


def test_a_divergent_loop_with_early_returns(assembled):
    start = 1 + labels(1000, (5, 9, 40)).astype(np.int64)
    found, expected = np.zeros((2, 4), np.int64)
    geometry = [(4, 3, 2), (11, 3, 3)]
    assert run(steps, geometry, start, expected, coarsen=False) == ""
    assert run(steps, geometry, start, found).count(BLOCK) == 3
    assert found.tolist() == expected.tolist()
    assert found.all()

    # With two kinds of atomic on one element, their order in a thread matters.
    start[:] = 1
    start[0, 0, 0] = 7
    found, expected = np.zeros((2, 4), np.int64)
    for out, coarsen in ((found, True), (expected, False)):
        one = np.lib.stride_tricks.as_strided(out, (4,), (0,))
        run(steps, [(1, 1, 1), (1, 1, 1)], start, one, coarsen=coarsen)
    assert found.tolist() == expected.tolist()


def margins(x: ox.Array, rows, columns):
    r, c = ox.index_2d()
    if r < x.shape[0] and c < x.shape[1]:
        for k in range(x.shape[2]):
            ox.atomic.add(rows, r, x[r, c, k])
            ox.atomic.add(columns, c, x[r, c, k])


@pytest.mark.parametrize("block", [(32, 4), (12, 7), (64, 1)])
def test_an_address_for_each_row_or_column(block, assembled):
    x = numbers(np.float32, (150, 170, 2))
    rows, columns = np.zeros(150, np.float32), np.zeros(170, np.float32)
    notes = run(margins, [(-(-170 // block[0]), -(-150 // block[1])), block], x, rows, columns)
    assert re.search(f"`rows` .*{RUNS}.*\n.*`columns` .*{THREAD}", notes)
    assert (rows.tolist(), columns.tolist()) == (x.sum((1, 2)).tolist(), x.sum((0, 2)).tolist())


def segments(x: ox.Array, out, length):
    i = ox.index()
    if i < len(x):
        ox.atomic.add(out, i // length, x[i])


@pytest.mark.parametrize("length", [1, 3, 20, 32, 45, 700])
def test_runs_of_any_length(length):
    x, out = numbers(np.int64), np.zeros(-(-N // length), np.int64)
    run(segments, N, x, out, length)
    assert out.tolist() == np.add.reduceat(x, np.arange(0, N, length)).tolist()


def joint(a: ox.Array, b: ox.Array, w: ox.Array, counts, weights):
    for i in ox.grid_stride(len(a)):
        ox.atomic.add(counts, (a[i], b[i]), 1)
        ox.atomic.add(weights[a[i]], -1 - b[i], w[i])


def test_two_dimensional_bins_of_any_layout(assembled):
    a, b, w = labels(6), labels(11, seed=2), numbers(np.float64)
    whole = rt.zeros((12, 20), np.int64)
    weights = np.zeros((6, 11), order="F")
    assert run(joint, [3, 128], a, b, w, whole[::2, 3:14], weights).count(BINS) == 2
    expected = np.zeros(whole.shape, np.int64), np.zeros(weights.shape)
    np.add.at(expected[0][::2, 3:14], (a, b), 1)
    np.add.at(expected[1], (a, -1 - b), w)
    assert whole.to_numpy().tolist() == expected[0].tolist()
    assert weights.tolist() == expected[1].tolist()


def histogram(x: ox.Array, bins):
    for i in ox.grid_stride(len(x)):
        ox.atomic.add(bins, x[i], 1)


@pytest.mark.parametrize(
    "builds", [{10: True, 1024: None, 1025: True, 5000: False}, {100_000: False, 200: True}]
)
def test_the_number_of_bins_is_guarded(builds):
    """For each number in turn, whether it has bins; `None` if it needs no build of its own."""
    built.cache_clear()
    for count, has_bins in builds.items():
        x, bins = labels(count), np.zeros(count, np.int32)
        x[0] = count - 1
        notes = run(histogram, [2, 256], x, bins)
        assert has_bins is None or (BINS in notes) == has_bins
        assert bins.tolist() == np.bincount(x).tolist()
    reversed_bins = rt.zeros(10, np.int32)[::-1]
    run(histogram, [2, 256], labels(10), reversed_bins)
    assert reversed_bins.to_numpy().tolist() == np.bincount(labels(10)).tolist()


def test_what_a_gpu_assumes_of_each_stride_is_true():
    """The number of bins is computed from the strides, of which the CPU device assumes nothing."""
    x, bins = labels(4), np.zeros((4, 4), np.int32)
    build = built(joint).compile(x, x, x, bins, bins, target="sm_90a")
    parameters = ir.parse(build.ir).parameters
    at = next(at for at, p in enumerate(parameters) if p.attributes.get("name") == "counts")
    assert [p.attributes["multiple_of"] for p in parameters[at + 3 : at + 5]] == [16, 4]


def running(x: ox.Array, total, seen: ox.Mut):
    for i in ox.grid_stride(len(seen)):
        ox.atomic.add(total, 0, 1)
        seen[i] = x[0]


def test_a_thread_sees_its_own_atomic_through_an_alias():
    memory, seen = rt.zeros(8, np.int32), np.zeros(5, np.int32)
    assert BLOCK in run(running, [1, 1], memory[:4], memory[4:], seen)
    assert (seen.tolist(), memory.to_numpy()[4]) == ([0] * 5, 5)
    run(running, [1, 1], memory[4:], memory[4:], seen)
    assert seen.tolist() == [6, 7, 8, 9, 10]
    run(running, [1, 1], memory[4::-1], memory[4:], seen)
    assert seen.tolist() == [11, 12, 13, 14, 15]


def reads_it(out, other):
    ox.atomic.add(out, 0, 1)
    other[0] = out[0]


def adds_then_caps(out, other):
    ox.atomic.add(out, 0, 5)
    ox.atomic.min(out, 0, 1)


def fences(out, other):
    ox.atomic.add(out, 0, 1)
    ox.fence()


def releases(out, other):
    ox.atomic.add(out, 0, 1, order="release")


def signals_the_host(out, other):
    ox.atomic.add(out, 0, 1, scope="system")


def spins(out, other):
    ox.atomic.add(out, 0, 1)
    while ox.atomic.load(other, 0) == 1:
        pass


@pytest.mark.parametrize(
    "function", [reads_it, adds_then_caps, fences, releases, signals_the_host, spins]
)
def test_what_is_left_alone(function):
    out = np.zeros(1, np.int32)
    notes = run(function, [1, 1], out, out.copy())
    assert all("are not combined" in note for note in notes.splitlines())
    assert out[0] == 1


def positives(x: ox.Array, at: ox.Array, total, rows, bins):
    i = ox.index()
    if i < len(x) and x[i] > 0:
        ox.atomic.add(total, 5, x[i])
        ox.atomic.add(rows, i // 100, x[i])
        ox.atomic.add(bins, at[i], x[i])


@pytest.mark.parametrize("bad", ["none", "total", "rows", "bins"])
def test_a_failed_launch_raises_and_stays_inside_its_arrays(bad):
    """With `none`, no atomic runs, and every array is empty."""
    memory = rt.zeros((3, 300), np.float64)
    lengths = {name: 4 if name == bad else 200 for name in ("total", "rows", "bins")}
    arrays = [memory[at, : n * (bad != "none")] for at, n in enumerate(lengths.values())]
    x, at = numbers(np.float64) * (bad != "none"), labels(6)
    messages = []
    for coarsen in (False, True):
        try:
            run(positives, N, x, at, *arrays, coarsen=coarsen)
        except IndexError as error:
            messages.append(str(error))
    assert len(messages) == (0 if bad == "none" else 2)
    assert rt.default_device().is_gpu or messages[:1] == messages[1:]
    for row, array in zip(memory.to_numpy(), arrays, strict=True):
        assert not row[array.shape[0] :].any()


def test_a_large_launch_on_a_gpu_is_aggregated_by_default():
    x, bins = labels(256, 2**20 + 77).astype(np.uint8), np.zeros(256, np.int64)
    notes = run(pairs, len(x), ox.atomic.add, x, x, bins, coarsen=None)
    assert (BINS in notes) == rt.default_device().is_gpu
    assert bins.tolist() == (np.bincount(x) * np.arange(256)).tolist()
    for part, is_aggregated in (x, True), (x[:256], False):
        build = ox.kernel(pairs).compile(ox.atomic.add, part, part, bins, target="sm_90a")
        assert any(BINS in note for note in build.optimizations) == is_aggregated


@pytest.mark.parametrize("n", [17, 4095, 4097, 16_384, 50_001])
def test_a_persistent_block_runs_each_thread_once(n):
    x, bins = labels(256, n).astype(np.uint8), np.zeros(256, np.int32)
    assert BINS in run(pairs, n, ox.atomic.add, x, x, bins)
    assert bins.tolist() == (np.bincount(x, minlength=256) * np.arange(256)).tolist()
    # Four times the 16 bytes that one load brings.
    assert built(pairs).compile(ox.atomic.add, x, x, bins).tile == (64, 1, 1)


def test_a_forced_launch_of_one_thread_adds_once():
    x, bins = np.array([7], np.uint8), np.zeros(256, np.int32)
    ox.kernel(pairs, coarsen=True).over(1)(ox.atomic.add, x, x, bins)
    assert bins.tolist() == [7 * (at == 7) for at in range(256)]


def random_statements(chance, kinds, depth, names):
    """Lines that branch, loop and leave early around atomics on the arrays `a`, `b` and `m`."""

    def number():
        return chance.choice([*names, "v", "v", "3", "c // 7", "r", "c", "ox.block_idx.x"])

    def index(length):
        return chance.choice(["0", "1", "-1", "n", "r", "c // 9", "c", f"{number()} % {length}"])

    for _ in range(chance.randint(1, 3)):
        form = chance.choice(["atomic"] * 3 + ["if", "if", "for", "while"] * (depth < 3))
        if form == "atomic":
            array = chance.choice("abm")
            at = f"({index(3)}) % 3, {index(5)}" if array == "m" else index(chance.choice([4, 300]))
            yield f"ox.atomic.{chance.choice(kinds[array])}({array}, ({at}), {number()} - 2)"
            continue
        name, inner = f"k{depth}", names
        if form == "if":
            yield f"if {number()} % {chance.randint(2, 4)}:"
        elif form == "for":
            yield f"for {name} in range({chance.choice(['3', 'n', 'v % 4'])}):"
        else:
            yield from (f"{name} = v % 3", f"while {name} > 0:", f"    {name} -= 1")
        inner = names + [name] * (form != "if")
        yield from (f"    {line}" for line in random_statements(chance, kinds, depth + 1, inner))
        if form == "if" and chance.random() < 0.4:
            yield "    " + chance.choice(["return", *["break", "continue"] * bool(names)])


@pytest.mark.slow
@pytest.mark.parametrize("shard", range(2))
def test_random_programs(shard, tmp_path):
    """`OXIDE_FUZZ_PROGRAMS` sets how many to try, and `OXIDE_FUZZ_SEED` which."""
    aggregated = 0
    for number in range(shard, int(os.environ.get("OXIDE_FUZZ_PROGRAMS", "12")), 2):
        chance = random.Random(f"{os.environ.get('OXIDE_FUZZ_SEED', '0')} {number}")
        dtype = chance.choice([np.int32, np.int64, np.float32, np.float64])
        operations = ["add", "add", "min", "max", *["xor", "or_"] * (np.dtype(dtype).kind == "i")]
        kinds = {array: [chance.choice(operations)] for array in "abm"}
        lines = [
            "r, c = ox.index_2d()",
            "if r >= x.shape[0] or c >= x.shape[1]: return",
            "v = int(x[r, c])",
            *random_statements(chance, kinds, 0, []),
            *random_statements(chance, kinds, 0, []),
        ]
        source = "\n    ".join(["def program(x: ox.Array, a, b, m, n):", *lines]) + "\n"
        path, namespace = tmp_path / f"program_{number}.py", {"ox": ox, "__name__": "__main__"}
        path.write_text(source)
        exec(compile(source, path, "exec"), namespace)
        x = labels(9, chance.choice([(3, 1100), (37, 61), (130, 5)]), seed=number)
        lengths = [chance.choice([1200] * 4 + [4, 100]) for _ in range(3)]
        block = chance.choice([(32, 4), (7, 3), (256, 1)])
        grid = tuple(-(-n // size) for n, size in zip(x.shape[::-1], block, strict=True))
        outcomes = []
        for coarsen in (False, True):
            arrays = [numbers(dtype, shape) for shape in (*lengths[:2], (3, lengths[2]))]
            try:
                notes = run(namespace["program"], [grid, block], x, *arrays, 2, coarsen=coarsen)
            except IndexError as error:
                # A `while` loop with an atomic lets other threads run, so any of them may be first.
                is_ordered = not rt.default_device().is_gpu and "while" not in source
                outcomes.append(str(error) if is_ordered else "IndexError")
            else:
                aggregated += BINS in notes or "combined into" in notes
                outcomes.append(np.concatenate([array.ravel() for array in arrays]))
        # Large sums of f32 depend on their order.
        if not isinstance(outcomes[0], str) and dtype is np.float32:
            outcomes = [np.where(abs(outcomes[0]) < 2**22, each, 0) for each in outcomes]
        assert np.array_equal(*outcomes), source
    assert aggregated
