"""Which configuration a launch takes, and when it is tuned again."""

import copy
import itertools
import pickle
import re
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import cloudpickle
import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.jit.tuning import scratch, timing, tuner

pytestmark = pytest.mark.usefixtures("stopwatch")


@ox.kernel
def mark(out: ox.Disjoint, TAG: ox.Const[int]):
    if (i := ox.index()) < len(out):
        out[i] = TAG


@ox.kernel
def shape(out: ox.Mut, n: int = 0):
    if ox.index() == 0:
        out[0], out[1] = ox.grid_dim.x, ox.block_dim.x


@ox.kernel
def tiled(out: ox.Disjoint, TILE: ox.Const[int]):
    i = ox.index()
    assert TILE < 100
    assert len(out) % TILE == 0, f"{len(out)} is ragged"
    if i < len(out):
        out[i] = TILE


def tags():
    return ox.autotune({"TAG": [1, 2]})(mark)


def chosen(tuned, n=8, dtype=np.int32):
    out = rt.zeros(n, dtype)
    tuned.over(n)(out)
    return out[0].item()


def test_the_repr_says_what_is_tuned_and_what_is_left_to_pass():
    tuned = ox.autotune({"TAG": [1, 2], "block": [32]})(mark)
    assert repr(tuned) == "<kernel mark(out), tuned over TAG, block>"


def test_the_fastest_runs_and_is_shown():
    tuned = tags()
    assert chosen(tuned, 6) == 2
    (tuning,) = tuned.tunings
    assert tuning.best == {"TAG": 2}
    assert [trial.seconds for trial in tuning.trials] == [1.0, 0.5]
    assert str(tuning).splitlines() == [
        f"mark on {rt.default_device().name}, out up to 8",
        "* TAG=2   500000.00 us",
        "  TAG=1  1000000.00 us",
    ]


def test_sizes_share_a_tuning_up_to_a_power_of_two(stopwatch):
    tuned, counts = tags(), []
    for n, dtype in [(5, np.int32), (8, np.int32), (9, np.int32), (8, np.int64), (5, np.int32)]:
        chosen(tuned, n, dtype)
        counts.append(stopwatch.tunings)
    assert counts == [1, 1, 2, 3, 3]


def test_the_key_names_what_has_a_size():
    tuned = ox.autotune({"block": [32, 64]}, key=["n"])(shape)
    for length, n in [(2, 100), (20, 128), (2, 129)]:
        tuned[1](np.zeros(length, int), n=n)
    assert [tuning.sizes for tuning in tuned.tunings] == [{"n": (128,)}, {"n": (256,)}]


def test_the_geometry_follows_the_configuration():
    tuned, out = ox.autotune({"block": [32, 64]})(shape), np.zeros(2, int)
    tuned.over(256)(out)
    assert list(out) == [4, 64]
    tuned[lambda meta: meta["n"] // meta["block"]](out, 640)
    assert list(out) == [10, 64]
    ox.autotune({"grid": [1, 3], "block": [32]})(shape).configure()(out)
    assert list(out) == [3, 32]


def test_a_tuned_parameter_may_be_anywhere_and_have_a_default():
    @ox.autotune([{"A": 1, "B": 2}, {"A": 3}])
    @ox.kernel
    def spread(A: ox.Const[int], out, *more, B: ox.Const[int] = 7, c=5):
        out[0] = A * 1000 + B * 100 + c * 10 + more[0]

    out = np.zeros(1, int)
    spread[1, 1](out, 9, c=4)
    assert out[0] == 3749


def test_tune_and_bind_write_nothing():
    launch, out = tags().over(8), np.zeros(8, np.int32)
    assert launch.tune(out).best == {"TAG": 2}
    bound = launch.bind(out)
    assert not out.any()
    bound()
    assert (out == 2).all()


def test_an_empty_launch_is_not_tuned():
    assert tags().over(0).tune(np.zeros(8)) is None


def test_an_empty_launch_is_not_tuned_where_a_block_is_too_large():
    @ox.autotune({"block": [2048, 32, 64]})
    @ox.kernel
    def fill(out: ox.Disjoint):
        out[ox.index()] = 1

    fill.over(0)(np.zeros(8))
    assert not fill.tunings


def test_what_does_not_fit_is_skipped():
    @ox.autotune([{"N": 32, "block": 32}, {"N": 2**20, "block": 32}, {"N": 32, "block": 2048}])
    @ox.kernel
    def staged(out: ox.Disjoint, N: ox.Const[int]):
        tile = ox.shared(N, ox.f32)
        tile[ox.thread_idx.x] = 1
        ox.block.sync()
        out[ox.index()] = tile[0]

    fits, large, wide = staged[1].tune(np.zeros(32)).trials
    assert fits.skipped is None
    assert "bytes of shared memory" in large.skipped
    assert "2048 threads" in wide.skipped


def test_a_size_in_the_bucket_never_gets_a_configuration_that_it_fails(stopwatch):
    tuned = ox.autotune({"TILE": [2, 4, 16, 128]})(tiled)
    assert [chosen(tuned, n) for n in (20, 32, 28, 30, 32)] == [4, 16, 4, 2, 16]
    assert stopwatch.tunings == 3
    reasons = [trial.skipped for trial in tuned.tunings[0].trials]
    assert reasons[2].startswith("20 is ragged")
    assert reasons[3].startswith("assert TILE < 100")


def test_a_precondition_on_a_number_or_the_block_is_tried_for_each_value():
    @ox.autotune({"T": [2, 4]})
    @ox.kernel
    def stepped(out, n: int, T: ox.Const[int]):
        assert n % T == 0 and ox.block_dim.x >= T  # noqa: PT018
        out[0] = T

    out = np.zeros(1, int)
    for block, n, expected in [(4, 8, 4), (4, 6, 2), (2, 8, 2)]:
        stepped[1, block](out, n)
        assert out[0] == expected


def test_a_repeated_call_is_recognised_only_while_it_is_alike(monkeypatch):
    limit = 4

    @ox.autotune({"T": [1, 2, 4]})
    @ox.kernel
    def stepped(out, n, seed, most: ox.Const[int], T: ox.Const[int]):
        assert min(limit, most) >= T
        assert n % T == 0
        assert len(out) % T == 0
        out[0] = T + 0 * seed

    def run(length, n, most, seed=0):
        out = rt.zeros(length, np.int32)
        stepped[1, 1](out, n, seed, most)
        return out[0].item()

    for call, expected in [((8, 8, 4), 4), ((8, 6, 4), 2), ((7, 8, 4), 1), ((8, 8, 2), 2)]:
        assert [run(*call) for _ in range(3)] == [expected] * 3
    with monkeypatch.context() as patch:
        patch.setattr(type(stepped[1, 1]), "_device_of", None)  # The general way needs it.
        assert run(8, 8, 4, seed=9) == 4
    limit = 1
    assert run(8, 8, 4) == 1


def test_a_launch_that_refuses_the_best_takes_the_next():
    tuned, out = ox.autotune({"block": [32, 64]})(shape), np.zeros(2, int)
    tuned[1](out)
    tuned[lambda meta: 2**31 if meta["block"] == 64 else 1](out)
    assert list(out) == [1, 32]


def test_a_refused_launch_is_not_held_against_later_ones():
    tuned = ox.autotune({"TILE": [2, 4]})(tiled)
    with pytest.raises(rt.LaunchError, match="2048 threads"):
        tuned[1, 2048](rt.zeros(8, np.int32))
    assert chosen(tuned) == 4


def test_an_error_of_every_configuration_is_raised():
    with pytest.raises(AssertionError, match="7 is ragged") as caught:
        chosen(ox.autotune({"TILE": [2, 4]})(tiled), 7)
    assert "TILE=4: 7 is ragged" in caught.value.__notes__[0]
    with pytest.raises(rt.LaunchError, match="2048 threads"):
        ox.autotune({"block": [2048, 4096]})(shape)[1](np.zeros(2))
    with pytest.raises(rt.LaunchError, match="read-only"):
        tags().over(8)(np.frombuffer(bytes(64)))


@pytest.mark.parametrize(
    ("bug", "error"), [(1, IndexError), (2, AssertionError), (3, ox.CompileError)]
)
def test_a_fault_of_one_configuration_is_not_hidden(bug, error, folder):
    @ox.autotune({"BUG": [bug, 0]})
    @ox.kernel
    def faulty(x, BUG: ox.Const[int]):
        x[0] += 1
        if BUG == 1:
            x[len(x)] = 1
        assert BUG != 2 or x[0] < 0
        if BUG == 3:
            x.no_such_method()

    x = rt.zeros(4, np.int32)
    with pytest.raises(error) as caught:
        faulty[1, 1](x)
    assert caught.value.__notes__ == [f"while trying BUG={bug}"]
    assert not x.to_numpy().any()
    assert not folder.exists()


def test_the_fault_of_earlier_work_is_not_taken_for_a_misfit():
    with rt.Stream():
        tiled.over(7)(rt.zeros(7, np.int32), 4)
        with pytest.raises(AssertionError, match="7 is ragged"):
            chosen(ox.autotune({"TILE": [4, 2]})(tiled))


def test_the_checker_times_nothing_but_uses_what_is_known(stopwatch):
    tuned = ox.autotune({"TILE": [3, 2, 4]})(tiled)
    with rt.check():
        assert (chosen(tuned), stopwatch.tunings) == (2, 0)
    assert chosen(tuned) == 4
    with rt.check():
        assert chosen(tuned) == 4


def test_a_capture_takes_the_first_until_there_is_a_tuning():
    tuned, out = tags(), rt.zeros(8, np.int32)
    with pytest.warns(RuntimeWarning, match="launch it once beforehand"), rt.capture() as early:
        tuned.over(8)(out)
    tuned.over(8).tune(out)
    with rt.capture() as late:
        tags().over(8)(out)
    assert out[0].item() == 0
    for graph, expected in [(early, 1), (late, 2)]:
        graph.replay()
        assert out[0].item() == expected


def test_another_librarys_capture_is_not_waited_for(monkeypatch):
    queue = types.SimpleNamespace(is_capturing=lambda: True)
    monkeypatch.setattr(tuner, "choose_queue", lambda *_: queue)
    with pytest.warns(RuntimeWarning, match="in a capture"):
        assert chosen(tags()) == 1


def test_a_launch_goes_on_with_no_memory_for_trials(monkeypatch):
    def refuse(*args):
        raise MemoryError("no room")

    monkeypatch.setattr(scratch.Scratch, "_allocate", refuse)
    with pytest.warns(RuntimeWarning, match="no room"):
        assert chosen(tags()) == 1


def test_a_kernel_that_prints_does_so_once(capsys):
    @ox.autotune({"N": [1, 2]})
    @ox.kernel
    def talk(N: ox.Const[int]):
        print(f"N is {N}")

    talk[1, 1]()
    assert capsys.readouterr().out == "N is 1\n"


def test_threads_share_one_tuning(stopwatch):
    tuned = tags()
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(chosen, [tuned] * 4)) == [2] * 4
    assert stopwatch.tunings == len(tuned.tunings) == 1


def test_progress_shows_only_when_slow(monkeypatch, capsys):
    chosen(tags())
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(timing, "clock", itertools.count(step=5).__next__)
    chosen(tags(), 100)
    lines = capsys.readouterr().err.splitlines()
    assert lines[0] == "oxide: tuning mark: compiling 1 of 2"
    assert lines[-1] == "oxide: tuning mark: chose TAG=2"


def test_a_copy_by_value_finds_the_saved_tuning(stopwatch):
    @ox.autotune({"TAG": [1, 2]})
    @ox.kernel
    def local(out, TAG: ox.Const[int]):
        out[0] = TAG

    assert chosen(local) == chosen(pickle.loads(cloudpickle.dumps(local))) == 2
    assert stopwatch.tunings == 1
    assert copy.deepcopy(local) is local


def test_a_modules_kernel_pickles_by_name(tmp_path, monkeypatch):
    source = "import oxide.lang as ox\n@ox.autotune({'block': [32]})\n@ox.kernel\ndef k(): pass\n"
    (tmp_path / "tuned_module.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path)
    tuned = __import__("tuned_module").k
    for protocol in (2, 5):
        assert pickle.loads(pickle.dumps(tuned, protocol)) is tuned
    assert pickle.loads(cloudpickle.dumps(tuned.kernel)) is tuned.kernel
    del sys.modules["tuned_module"]


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda: ox.autotune(mark), "needs configurations"),
        (lambda: ox.autotune([64]), "a configuration is a dict"),
        (lambda: ox.autotune({"TAG": 1}), "needs a list of the values"),
        (lambda: ox.autotune({"TAG": []}), "at least one configuration"),
        (lambda: ox.autotune({"TAG": [1]}, key="out"), "key=['out']"),
        (lambda: ox.autotune({"TAG": [1]}, key=["n"])(mark), "the key names 'n'"),
        (lambda: ox.autotune({"TAG": [1]})(chosen), "put it above `@kernel`"),
        (lambda: ox.autotune({"out": [1]})(mark), "may set TAG, grid, block"),
        (lambda: ox.autotune([{"TAG": 1}, {"block": 32}])(mark), "lacks `TAG`"),
        (lambda: tags().over(1)(np.zeros(1), TAG=1), "`TAG` is tuned"),
        (lambda: tags().over(1)(np.zeros(1), 1), "kernel mark(out): too many"),
        (lambda: tags().configure(block=32), "needs a grid"),
        (lambda: tags()(np.zeros(1)), "how many threads"),
        (lambda: ox.autotune({"block": [32]})(shape)[1, 32], "tunes its block"),
        (lambda: ox.autotune({"grid": [1]})(shape).over(1), "launch it by `configure`"),
    ],
)
def test_misuse_is_explained(misuse, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        misuse()


@pytest.mark.parametrize("shape", [8, lambda given: len(given["out"])], ids=["fixed", "function"])
def test_a_repeated_launch_is_not_described_and_notices_every_change(shape, monkeypatch):
    names = SimpleNamespace(offset=0)

    @ox.autotune({"STEP": [4, 1]})
    @ox.kernel
    def fill(out: ox.Disjoint, n: int, value=1, *, STEP: ox.Const[int]):
        assert n % STEP == 0
        if (i := ox.index()) < len(out):
            out[i] = value + names.offset + 100 * STEP

    monkeypatch.setattr(timing, "compare", lambda launches, *_: {at: 1.0 + at for at in launches})

    def result(*args, **kwargs):
        for _ in range(4):
            fill.over(shape)(out := rt.zeros(8, "i4"), *args, **kwargs)
        return out[7].item()

    assert (result(8), result(8, value=2)) == (401, 402)
    with monkeypatch.context() as patch:
        patch.setattr(fill.kernel, "describe_call", None)
        assert (result(8), result(8, value=3)) == (401, 403)
    assert result(7) == 101
    names.offset = 10
    assert result(8) == 411
    fill.kernel.__wrapped__.__defaults__ = (5,)
    assert result(8) == 415
    with pytest.raises(TypeError, match="integer"):
        fill.over(8.0)(rt.zeros(8, "i4"), 8)
