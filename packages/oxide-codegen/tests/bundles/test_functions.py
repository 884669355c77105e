"""Plain functions in `ox.build` and `ox.precompile`. The library's tests cover its calls."""

import builtins
import dataclasses
import functools
import itertools
import math
import pickle
from typing import Any, NamedTuple

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.jit import dispatcher

LENGTHS = range(1, 101)
VECTOR = ox.spec(ox.f32, shape=(LENGTHS,))


@ox.kernel
def axpy(a: ox.f32, x: ox.Array, y: ox.Disjoint):
    i = ox.index()
    if i < len(y):
        y[i] += a * x[i]


@ox.kernel
def fill(value, y: ox.Disjoint):
    i = ox.index()
    if i < len(y):
        y[i] = value


def scaled(a, x):
    y = rt.zeros_like(x)
    axpy.over(len(x))(a, x, y)
    return y


def values(n):
    return np.arange(1, n + 1, dtype=np.float32)


@pytest.fixture(scope="module")
def prebuilt(bundled):
    return bundled(scaled, (ox.f32, ox.spec(ox.f32, shape=(range(0, 2**22),))))


@pytest.mark.parametrize("n", [0, 1, 2, 255, 257, 70_001])
@pytest.mark.parametrize("convert", [np.asarray, rt.asarray])
def test_every_length_and_number_is_right_on_every_repeat(prebuilt, n, convert):
    for a in 2, -0.5, 3.0, 4.0:
        y = prebuilt(a, x := convert(values(n) * a))
        assert type(y) is type(x)
        np.testing.assert_array_equal(y, a * a * values(n))


@pytest.mark.parametrize("key", [np.s_[::2], np.s_[1:], np.s_[::-1]])
def test_an_argument_may_have_any_layout(prebuilt, key):
    for _ in range(3):
        np.testing.assert_array_equal(prebuilt(2, rt.asarray(values(9))[key]), 2 * values(9)[key])


def test_a_graph_replays_it_on_new_values(prebuilt):
    x = rt.zeros(50, ox.f32)
    for _ in range(3):
        with rt.capture() as graph:
            y = prebuilt(2, x)
        for k in 1, 2:
            x[...] = k * values(50)
            graph.replay()
            np.testing.assert_array_equal(y, 2 * k * values(50))


def test_it_pickles_and_describes_itself(prebuilt):
    assert pickle.loads(pickle.dumps(prebuilt))(x=values(2), a=2).tolist() == [2, 4]
    assert prebuilt.signatures == ("scaled(a: f32, x: float32[:])",)
    assert repr(prebuilt).startswith("<prebuilt function scaled(a, x) for ")


@pytest.mark.torch
def test_tensors_give_tensors_unless_they_need_a_gradient(prebuilt):
    import torch

    x = torch.arange(5.0, device="cuda" if rt.default_device().is_gpu else "cpu")
    for _ in range(3):
        assert prebuilt(2, x).tolist() == [0, 2, 4, 6, 8]
    with pytest.raises(RuntimeError, match="requires grad"):
        prebuilt(2, x.requires_grad_())


def test_a_size_outside_the_ranges_is_a_type_error_that_names_them(bundled):
    def add(x, y):
        axpy.over(len(y))(1, x[:, 0], y)

    rows, more = range(2, 11), range(20, 41, 4)
    add = bundled(
        add, *((ox.spec(ox.f32, shape=(n, 3)), ox.spec(ox.f32, shape=(n,))) for n in (rows, more))
    )
    add(np.ones((24, 3), np.float32), y := values(24))
    assert y.tolist() == list(range(2, 26))
    for x_shape, y_shape, message in [
        ((11, 3), 11, r"`x` of function add: .* range\(2, 11\) along axis 0 or range\(20, 41, 4\)"),
        ((22, 3), 22, r"range\(20, 41, 4\) along axis 0; got shape \(22, 3\)"),
        ((5, 4), 5, "built for 3 along axis 1"),
        ((5, 3), 6, r"`y` .* 5 \(an earlier length of the same range\(2, 11\)\)"),
        (5, 5, r"expected float32\[:, :\], got float32\[:\]"),
    ]:
        with pytest.raises(TypeError, match=message):
            add(np.ones(x_shape, np.float32), np.ones(y_shape, np.float32))


def test_a_written_argument_is_copied_back_and_may_overlap_no_other(bundled):
    def accumulate(x, y):
        axpy.over(len(y))(1, x, y)
        return y

    accumulate = bundled(accumulate, (VECTOR, VECTOR))
    whole = rt.asarray(values(8))
    assert accumulate(values(4), part := whole[::2]) is part
    assert whole.to_numpy().tolist() == [2, 2, 5, 4, 8, 6, 11, 8]
    for _ in range(3):
        accumulate(rt.asarray(values(8)), whole)
    with pytest.raises(rt.AliasError):
        accumulate(whole, whole)
    (frozen := values(4)).flags.writeable = False
    with pytest.raises(rt.LaunchError, match="read-only"):
        accumulate(values(4), frozen)


class Pair(NamedTuple):
    first: Any
    second: Any


@dataclasses.dataclass
class Settings:
    width: int
    gain: float


def test_results_keep_their_structure(bundled):
    def parts(x, settings):
        y = scaled(settings.gain, x)
        rows = y[: len(x) // settings.width * settings.width].reshape(-1, settings.width)
        return {"pair": Pair(y, rows.T), 3: [len(rows) / 2, None, "text"], "settings": settings}

    parts = bundled(parts, (ox.spec(ox.f32, shape=(range(3, 50),)), Settings(3, 1.0)))
    for gain in 2.0, 3.0, 4.0:
        found = parts(rt.asarray(values(7)), Settings(3, gain))
        assert type(found["pair"]) is Pair
        np.testing.assert_array_equal(found["pair"].first, gain * values(7))
        np.testing.assert_array_equal(found["pair"].second, gain * values(6).reshape(2, 3).T)
        assert (found[3], found["settings"]) == ([1.0, None, "text"], Settings(3, gain))
    with pytest.raises(TypeError, match=r"`settings` of function parts: .* built for 3; got 4"):
        parts(values(8), Settings(4, 1.0))


def test_it_branches_on_lengths_and_numbers_as_the_function_does(bundled):
    def pick(x, mode, limit, flag, eps=1e-5):
        y = rt.empty_like(x)
        if len(x) % 7 == 3:
            raise ValueError(f"{len(x)} is {len(x) / 7:.2f} weeks")
        value = math.ceil(len(x) / 3) if mode > len(x) else mode * eps
        fill.over(x.size)(-value if flag is True or 0.3 < limit < 0.31 else value, y)
        return y

    prebuilt = bundled(pick, (VECTOR, int, float, bool))
    modes, limits = (-5, 2, 50, 2**40), (0.1, 0.305, math.nan)
    for n, mode, limit, flag in itertools.product((1, 9, 100), modes, limits, (False, True)):
        for rest in (), (0.5,):
            arguments = values(n), mode, limit, flag, *rest
            np.testing.assert_array_equal(prebuilt(*arguments), pick(*arguments))
    with pytest.raises(ValueError, match=r"^17 is 2.43 weeks$"):
        prebuilt(values(17), 1, 1.0, True)


def test_a_range_may_stand_for_a_position(bundled):
    def append(cache, row, position):
        axpy.over(len(row))(position, row, cache[position])
        cache[position, 0] = -1

    append = bundled(append, (ox.spec(ox.f32, shape=(8, 3)), ox.spec(ox.f32, shape=(3,)), range(8)))
    cache, row = rt.zeros((8, 3), ox.f32), rt.asarray(values(3))
    for position in 2, 5, 2, 2, 7:
        append(cache, row, position)
    assert cache.to_numpy()[:, 1].tolist() == [0, 0, 12, 0, 0, 10, 0, 14]
    assert cache.to_numpy()[:, 0].tolist() == [0, 0, -1, 0, 0, -1, 0, -1]
    with pytest.raises(TypeError, match=r"range\(0, 8\); got 8"):
        append(cache, row, 8)


def test_arrays_that_it_reaches_by_name_are_stored_without_their_neighbours(tmp_path):
    secret = np.float32(1234.5678)
    host = np.stack([values(100), np.full(100, secret)], axis=1)
    table, on_device = host[:, 0], rt.asarray(values(100))

    @ox.kernel
    def add_table(y: ox.Disjoint):
        i = ox.index()
        if i < len(y):
            y[i] += table[i]

    def looked_up(x):
        y, scratch = x.copy(), rt.asarray(np.ones(100, np.float32))
        axpy.over(100)(1, table, scratch)
        for source in on_device, scratch, rt.full(len(x), 5, ox.f32):
            axpy.over(len(x))(1, source[: len(x)], y)
        add_table.over(len(y))(y)
        return y

    ox.build(tmp_path / "a.oxk", {looked_up: [(VECTOR,)]}, targets=[rt.default_device().target])
    expected = looked_up(rt.asarray(values(30))).to_numpy()
    host[...] = on_device[...] = 0
    prebuilt = rt.load(tmp_path / "a.oxk").looked_up
    for _ in range(3):
        np.testing.assert_array_equal(prebuilt(rt.asarray(values(30))), expected)
    assert expected.tolist() == (4 * values(30) + 6).tolist()
    assert secret.tobytes() not in (tmp_path / "a.oxk").read_bytes()


def test_temporaries_share_memory_once_they_are_dead(bundled, monkeypatch):
    def chain(x):
        for step in range(20):
            x, earlier = rt.empty_like(x), x
            fill.over(len(x))(ox.f32(step), x)
            axpy.over(len(x))(1, earlier, x)
        return x

    chain, x = bundled(chain, (ox.spec(ox.f32, shape=(4096,)),)), rt.asarray(values(4096))
    backend, sizes = x.device._backend, []
    allocate = backend.allocate
    monkeypatch.setattr(backend, "allocate", lambda n, *rest: sizes.append(n) or allocate(n, *rest))
    np.testing.assert_array_equal(chain(x), values(4096) + sum(range(20)))
    assert sum(sizes) == 3 * x.nbytes


def test_a_kernels_fault_is_raised_at_its_line(bundled):
    def too_short(x):
        axpy.over(len(x))(1, x[1:], y := rt.zeros_like(x))
        return y

    with pytest.raises(IndexError, match="index 4 is out of bounds"):
        bundled(too_short, (VECTOR,))(values(5))


def test_a_helpers_cache_is_left_usable(bundled):
    @functools.cache
    def third(n):
        return n // 3

    def cut(x):
        return scaled(1, x[: third(len(x))])

    prebuilt = bundled(cut, (ox.spec(ox.f32, shape=(range(1, 12),)),))
    assert [len(prebuilt(values(n))) for n in range(1, 12)] == [n // 3 for n in range(1, 12)]
    assert (third(10), builtins.len) == (3, vars(builtins)["len"])
    assert type(builtins.len) is type(abs)


def test_a_length_may_be_any_and_pass_many_tests(bundled, capfd):
    @ox.kernel
    def report(n, x: ox.Array):
        print(n, x[0] + SHARED[0])

    def tested(x):
        report[1, 1](sum(len(x) // k * k <= len(x) for k in range(2, 403)), x)

    prebuilt = bundled(tested, (ox.spec(ox.f32, shape=(None,)),))
    prebuilt(values(12))
    assert capfd.readouterr().out == "401 1.0\n"


def test_a_build_inside_a_stream_is_for_its_own_target(tmp_path):
    seen = set()

    def look(x):
        seen.add(rt.current_device().target)

    with rt.Stream():
        ox.build(tmp_path / "a.oxk", {look: [(VECTOR,)]}, targets=["sm_86"])
    assert seen == {"sm_86"}


SHARED = np.zeros(100, np.float32)
COUNTER = itertools.count()
KEPT = {}
GAIN = 0


def branches(x):
    y = scaled(2, x)
    return x if y[0] > 0 else y  # here


def reads(x):
    return scaled(x[0].item(), x)  # here


def converts(x):
    return np.asarray(x)  # here


def adds(x):
    return x + 1  # here


def needs_the_length(x):
    return scaled(math.sqrt(len(x)), x)  # here


def writes_a_global(x):
    axpy.over(len(x))(1, x, SHARED)  # here


def counts(x):
    fill.over(1)(next(COUNTER), x)  # here


def keeps(x):
    fill.over(1)(1, KEPT.setdefault("y", rt.zeros(4, ox.f32)))  # here


def uses_a_stream(x):
    with rt.Stream():  # here
        pass


def checks_the_class(x):
    return {int: x}[type(len(x))]  # here


def swallows(x):
    try:
        return bool(x[0])  # here
    except Exception:
        return None


def asks_the_type(x):  # here
    fill.over(1)(1 if type(len(x)) is int else 2, x)


def spells_the_length(x):
    fill.over(1)({"3": 1}.get(str(len(x)), 2), x)  # here


def changes_a_name(x):
    global GAIN
    for GAIN in 1, 2:  # noqa: B007
        add_gain.over(len(x))(x)  # here


@ox.kernel
def add_gain(y: ox.Disjoint):
    i = ox.index()
    if i < len(y):
        y[i] += GAIN


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (branches, "branch on an array's values"),
        (reads, "branch on an array's values"),
        (converts, "read them on the host"),
        (swallows, "branch on an array's values"),
        (adds, "operator on an array"),
        (needs_the_length, "exact value of a length"),
        (writes_a_global, "write an array that it reaches by name"),
        (counts, "depend on `COUNTER`"),
        (keeps, "keep an array from one call to the next"),
        (uses_a_stream, "use streams"),
        (checks_the_class, "use a length in this way"),
        (asks_the_type, "from a plain one"),
        (spells_the_length, "exact value of a length"),
        (changes_a_name, "change a name that one of its kernels reads"),
    ],
)
def test_what_cannot_be_traced_is_refused_at_its_line(bundled, function, message):
    with pytest.raises(ox.CompileError, match=message) as refusal:
        bundled(function, (ox.spec(ox.f32, shape=(range(2, 5000),)),))
    assert refusal.value.file == __file__
    assert "# here" in str(refusal.value).splitlines()[2]
    assert type(builtins.len) is type(abs)
    assert not rt.symbolic.is_tracing()


@dataclasses.dataclass
class Cache:
    rows: Any
    position: int = 0
    scratch: Any = None
    history: list = dataclasses.field(default_factory=list)

    def append(self, x):
        if self.scratch is None:
            self.scratch = rt.zeros(3, ox.f32)
        axpy.over(3)(1, x, self.scratch)
        self.rows[self.position] = self.scratch
        self.position += 1
        self.history.append(x)


@pytest.mark.parametrize(
    ("change", "argument"),
    [
        (Cache.append, Cache(ox.spec(ox.f32, shape=(4, 3)))),
        (lambda arrays, x: arrays.reverse(), [VECTOR, VECTOR]),
        (lambda arrays, x: arrays.update(w=scaled(2, x)), {"w": VECTOR}),
    ],
)
def test_a_change_to_an_arguments_container_is_refused(bundled, change, argument):
    with pytest.raises(ox.CompileError, match="change a list, a dict or an object"):
        bundled(change, (argument, ox.spec(ox.f32, shape=(3,))))


def test_tracing_leaves_the_users_state_as_it_was(bundled):
    cache, row = Cache(rt.zeros((40, 3), ox.f32)), ox.spec(ox.f32, shape=(3,))
    ox.precompile(cache.append, [(row,)])
    with pytest.raises(ox.CompileError):
        bundled(cache.append, (row,))
    assert (cache.position, cache.scratch, cache.history) == (0, None, [])
    cache.append(values(3))
    assert cache.rows.to_numpy()[:2].tolist() == [[1, 2, 3], [0, 0, 0]]


def test_text_of_a_length_is_exact_and_a_number_fills_an_array(bundled):
    def described(table, x, value):
        y = rt.full(len(x), value * table.get(str(len(x)), 1), ox.f32)
        y[0] = -value
        return y, f"{len(x):03}"

    signature = ox.spec(ox.f32, shape=(range(2, 6),)), float
    described = bundled(functools.partial(described, {"3": 10}), signature)
    for n, value in (3, 1.0), (3, 2.0), (3, 3.0), (4, 2.0):
        y, text = described(rt.asarray(values(n)), value)
        assert (y.to_numpy().tolist(), text) == (
            [-value] + [value * (10 if n == 3 else 1)] * (n - 1),
            f"00{n}",
        )


def test_a_host_array_may_change_between_launches(bundled):
    def summed(x):
        y, terms = rt.zeros_like(x), np.empty(100, np.float32)
        for term in 1, 2, 3:
            terms[:] = term
            axpy.over(len(x))(1, terms, y)
        return y

    assert bundled(summed, (VECTOR,))(values(2)).tolist() == [6, 6]


def test_the_cases_of_launches_do_not_multiply(bundled):
    def total(x):
        while len(x) > 1:
            half = len(x) // 2
            axpy.over(half)(1, x[len(x) - half :], x[:half])
            x = x[: len(x) - half]
        return x

    total = bundled(total, (ox.spec(ox.f32, shape=(range(1, 2**13),)),))
    assert [total(values(n)).item() for n in (1, 77, 1000)] == [1, 3003, 500500]


def test_a_function_that_always_raises_fails_the_build(bundled):
    def broken(x):
        return x.reshape(len(x) + 1)

    with pytest.raises(ValueError, match=r"cannot reshape 100 elements into shape \(101,\)"):
        bundled(broken, (VECTOR,))


def test_kernels_and_functions_share_a_bundle_with_no_gpu(tmp_path):
    entries = {scaled: [(ox.f32, VECTOR)], axpy: [(ox.f32, ox.spec(ox.f32), ox.spec(ox.f32))]}
    ox.build(tmp_path / "a.oxk", entries, targets=["sm_75", "sm_90a"])
    bundle = rt.load(tmp_path / "a.oxk")
    assert set(bundle) == {"scaled", "axpy"}
    assert bundle.scaled.targets == ("sm_75", "sm_90a")
    with pytest.raises(rt.LaunchError, match="function scaled has no code that cpu can run"):
        bundle.scaled(1, rt.asarray(values(3), "cpu"))


def test_after_precompiling_no_size_compiles(monkeypatch):
    @ox.kernel
    def double(x: ox.Array, y: ox.Disjoint):
        i = ox.index()
        if i < len(y):
            y[i] = 2 * x[i]

    def doubled(x):
        double.over(len(x))(x, y := rt.empty_like(x))
        return y

    ox.precompile(doubled, [(ox.spec(ox.f32, shape=(range(1, 2**21),)),)])
    monkeypatch.setattr(dispatcher.Kernel, "_compile", None)
    for n in 1, 2, 3, 511, 512, 4097, 2**18, 2**20 + 3, 2**21 - 1:
        for x in values(n), rt.asarray(values(n)):
            np.testing.assert_array_equal(doubled(x), 2 * values(n))
    with pytest.raises(TypeError, match="takes a plain function"):
        ox.precompile(double, [(VECTOR, VECTOR)])
