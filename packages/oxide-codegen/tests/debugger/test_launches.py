"""What `rt.debug()` does with each kind of argument and launch, and what it refuses."""

import dataclasses
import functools
import math
import pdb
import subprocess
import sys
import threading
import traceback
import types

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


@pytest.fixture
def stops(monkeypatch):
    """The thread's index, its OS thread and its frame's code, at each `breakpoint()`."""
    found = []

    def hook():
        found.append((ox.index(), threading.current_thread(), sys._getframe(1).f_code))

    monkeypatch.setattr(sys, "breakpointhook", hook)
    return found


@ox.kernel
def add_one(x: ox.Disjoint):
    breakpoint()
    x[ox.index()] += 1


def test_a_kernel_that_never_waits_is_its_own_code_on_the_calling_thread(stops):
    x = np.zeros(4)
    with rt.debug():
        add_one[2, 2](x)
    here, code = threading.current_thread(), add_one.__wrapped__.__code__
    assert stops == [(i, here, code) for i in range(4)]
    assert all(stop[2] is code for stop in stops)
    assert x.tolist() == [1] * 4


def test_a_breakpoint_is_refused_outside_even_after_a_build_inside(stops):
    with rt.debug():
        add_one[1, 1].bind(np.zeros(1))()
    with pytest.raises(ox.CompileError, match=r"with rt\.debug\(\):.*oxide debug") as caught:
        add_one[1, 1](np.zeros(1))
    assert caught.value.line == add_one.__wrapped__.__code__.co_firstlineno + 2

    @ox.kernel
    def stop():
        pdb.set_trace()

    with pytest.raises(ox.CompileError, match=r"rt\.debug"):
        stop[1, 1]()


def test_a_fault_has_a_traceback_into_its_thread():
    def pick(x, at):
        return x[at]

    @ox.kernel
    def gather(x: ox.Array, out: ox.Mut):
        ox.block.sync()
        out[0] = pick(x, ox.index() * 2)

    place = r"block \(1, 0, 0\), thread \(0, 0, 0\)"
    with pytest.raises(IndexError, match=place) as caught, rt.debug():
        gather[2, 2](np.arange(3), np.zeros(1))
    frames = [frame for frame, _ in traceback.walk_tb(caught.tb)]
    assert [frame.f_code.co_name for frame in frames[-2:]] == ["gather", "pick"]
    assert repr(frames[-1].f_locals) == "{'x': array([0, 1, 2]), 'at': 4}"


def test_what_a_compiler_or_a_launch_refuses_does_not_run(stops):
    @ox.kernel
    def write(x: ox.Array):
        breakpoint()
        x[0] = 1

    @ox.kernel
    def copy(x: ox.Array, out: ox.Disjoint):
        breakpoint()
        out[ox.index()] = x[0]

    @ox.kernel
    def list_arrays(x: ox.Mut):
        breakpoint()
        x[0] = len(ox.arrays_read(lambda: x[1]))

    @ox.kernel
    def wait():
        breakpoint()
        ox.grid.sync()

    x = np.zeros(2)
    with rt.debug():
        with pytest.raises(ox.CompileError, match="read-only"):
            write[1, 1](x)
        with pytest.raises(rt.AliasError):
            copy[1, 2](x, x)
        with pytest.raises(rt.LaunchError):
            copy[1, (2, 2)](x, np.zeros(4))
        with pytest.raises(rt.LaunchError, match=r"cannot run `ox\.arrays_read`"):
            list_arrays[1, 1](x)
    assert not stops


def test_a_primitive_with_no_interpreted_meaning_is_refused_by_name(monkeypatch):
    from oxide.codegen.debugger.primitives import MEANINGS
    from oxide.codegen.frontend.primitives import hints

    @ox.kernel
    def read(out: ox.Mut):
        out[0] = ox.global_timer()

    monkeypatch.delitem(MEANINGS, hints.read_clock)
    with pytest.raises(rt.LaunchError, match="cannot run `global_timer`"), rt.debug():
        read[1, 1](np.zeros(1))


def tensor(x):
    return pytest.importorskip("torch").as_tensor(x).to(str(rt.default_device()))


@dataclasses.dataclass(frozen=True)
class Scale:
    by: object


class Layer:
    __slots__ = ("bias",)


TABLE = None


@pytest.mark.parametrize(
    "place", [np.asarray, rt.asarray, pytest.param(tensor, marks=pytest.mark.torch)]
)
def test_arrays_of_any_library_however_they_are_reached(place, monkeypatch, stops):
    def ones(value):
        return place(np.full(4, value, np.uint8))

    def on_host(array):
        return rt.asarray(array).to_numpy().tolist()

    captured, scale, layer, passed = ones(1), Scale(ones(2)), Layer(), ones(8)
    layer.bias, nest = ones(4), {"items": [(ones(16),)]}
    monkeypatch.setitem(globals(), "TABLE", table := ones(32))

    @ox.kernel
    def total(f, settings, out: ox.Disjoint, *more: ox.Array, shift=1j):
        breakpoint()
        i = ox.index()
        named = captured[i] + scale.by[i] + layer.bias[i] + nest["items"][0][0][i] + TABLE[i]
        out[i] = f(i) + named + more[0][i] * settings.times[1] + ox.u8(shift.imag + 128.5)

    out, settings = place(np.zeros(8, np.int64)), types.SimpleNamespace(times=[0, 3])
    with rt.debug():
        f = functools.partial(lambda i, k=1, *, j: passed[i] * k + j, j=0)
        total[1, 4](f, settings, out[::2], ones(64))
    assert on_host(out) == [(63 + 192 + 129) % 256, 0] * 4
    assert len(stops) == 4
    assert TABLE is table
    assert math is sys.modules["math"]
    assert all(type(one) is type(table) for one in (captured, scale.by, layer.bias))


def test_bound_prepared_and_captured_launches_are_interpreted_wherever_they_were_made():
    step = 1

    @ox.kernel
    def bump(x: ox.Mut):
        x[0] += step

    x, lines = rt.zeros(1, np.int32), []
    bound, prepared = bump[1, 1].bind(x), bump[1, 1].prepare(x)
    with rt.capture() as graph:
        bump[1, 1](x)
    runs = bound, lambda: prepared(rt.view(x)), graph.replay, lambda: bump[1, 1](x)
    for run in runs * 3:
        run()

    def profile(frame, event, arg):
        lines.extend([event] * (frame.f_code is bump.__wrapped__.__code__))

    sys.setprofile(profile)
    try:
        with rt.debug():
            for run in runs:
                run()
        for run in runs:
            run()
    finally:
        sys.setprofile(None)
    assert (lines.count("call"), x.item()) == (4, 20)
    step = 2
    with rt.debug(), pytest.raises(rt.LaunchError, match="has changed"):
        bound()


def test_a_tuned_kernel_runs_once_and_is_not_timed(stops):
    @ox.autotune(configs=[{"amount": 1}, {"amount": 2}])
    @ox.kernel
    def bump(x: ox.Mut, amount: ox.Const[int]):
        breakpoint()
        x[0] += amount

    x = np.zeros(1)
    with rt.debug():
        bump[1, 1](x)
    assert (len(stops), x[0]) == (1, 1)


@pytest.mark.slow
def test_a_library_call_and_a_bundle_run_compiled(stops, tmp_path):
    ok = pytest.importorskip("oxide.kernels")

    @ox.kernel
    def double(x: ox.Mut):
        x[0] *= 2

    def stop(value):
        breakpoint()
        return value

    ox.build(
        tmp_path / "k.oxk", {double: [(ox.spec(ox.f64),)]}, targets=[rt.default_device().target]
    )
    x = np.ones(1 << 20)
    with rt.debug():
        rt.load(tmp_path / "k.oxk").double[1, 1](x)
        assert ok.sum(x).item() == len(x) + 1
        with pytest.raises(ox.CompileError, match="library call always runs compiled"):
            ok.map(stop, x)


@pytest.mark.slow
def test_the_inner_of_check_and_debug_applies(stops):
    @ox.kernel
    def race(x: ox.Mut):
        x[0] = ox.index()

    x = np.zeros(1)
    with rt.check(), rt.debug():
        race[1, 4](x)
    assert x[0] == 3
    with rt.debug(), rt.check(), pytest.raises(rt.RaceError):
        race[1, 4](x)


def test_too_many_waiting_threads_are_refused_at_once(monkeypatch):
    @ox.kernel
    def wait():
        ox.grid.sync()

    monkeypatch.setattr("oxide.codegen.debugger.launch.MAX_WAITING", 63)
    with rt.debug(), pytest.raises(rt.LaunchError, match="64 threads that wait"):
        wait[2, 32]()


def test_host_threads_take_turns():
    @ox.kernel
    def roots(x: ox.Mut):
        for i in range(len(x)):
            x[i] = math.sqrt(x[i])

    def work(x):
        with rt.debug():
            for _ in range(3):
                roots[1, 1](x)

    arrays = [np.tile([256.0, -1.0], 1000) for _ in range(3)]
    threads = [threading.Thread(target=work, args=(x,)) for x in arrays]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    np.testing.assert_array_equal(arrays, [np.tile([2, np.nan], 1000)] * 3)
    assert math is sys.modules["math"]


@pytest.mark.slow
def test_the_debugger_is_imported_only_on_use():
    code = "import sys, oxide.lang; print({'bdb', 'oxide.codegen.debugger'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.tools
def test_numbas_helpers_run_from_their_source(stops):
    numba = pytest.importorskip("numba")

    @numba.njit("f4(f4)")
    def third(x):
        return x / 3

    @numba.njit
    def roots(x):
        breakpoint()
        v = np.zeros(2, numba.float32)
        v[0], v[1] = math.sqrt(x), numba.uint8(x * 1000)
        return v

    @ox.kernel
    def run(out: ox.Mut):
        out[0], out[1:] = third(out[0]), roots(out[1])

    out = np.array([1.0, 2.0, 0.0])
    with rt.debug():
        run[1, 1](out)
    assert (out.tolist(), len(stops)) == (np.float32([1 / 3, 2**0.5, 255]).tolist(), 1)
