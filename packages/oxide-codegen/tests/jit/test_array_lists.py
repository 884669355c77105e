"""Lists of like arrays that a kernel indexes at run time."""

import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt


def tensor(x):
    return pytest.importorskip("torch").tensor(x).to(str(rt.default_device()))


def cupy_array(x):
    return pytest.importorskip("cupy").asarray(x)


ON_DEVICE = [
    rt.asarray,
    pytest.param(tensor, marks=[pytest.mark.torch, pytest.mark.gpu]),
    pytest.param(cupy_array, marks=pytest.mark.gpu),
]
PLACES = [np.array, pytest.param(tensor, marks=pytest.mark.torch), rt.asarray, ON_DEVICE[2]]


def ramps(count, place=rt.asarray, least=1):
    return [place(np.arange(least + 7 * t % 45, dtype=np.float32) + t) for t in range(count)]


def flat(arrays):
    return np.concatenate([rt.asarray(x).to_numpy().ravel() for x in arrays])


def descend(params: list[ox.Disjoint], grads: list[ox.Array], lr: ox.f32):
    for t in range(len(params)):
        for i in ox.grid_stride(len(params[t])):
            params[t][i] -= lr * grads[t][i]


step = ox.kernel(descend)


@pytest.mark.parametrize("place", PLACES)
def test_one_build_takes_any_number_of_arrays(place, assembled):
    kernel = ox.kernel(descend)
    for count in 40, 700, 33:
        params = ramps(count, place, least=0)
        kernel.over(32, 32)(params, ramps(count, place, least=0), 0.25)
        np.testing.assert_array_equal(flat(params), 0.75 * flat(ramps(count, np.array, least=0)))
    (build,) = kernel.specializations
    assert not build._rebuilds
    assert "params: list[f32[::1]" in repr(build)


def test_a_short_list_of_disjoints_may_be_indexed_too():
    @ox.kernel
    def negate(xs: list[ox.Disjoint]):
        t, i = ox.index_2d()
        if t < len(xs) and i < len(xs[t]):
            xs[t][i] = -xs[t][i]

    for count in 3, 1, 5:
        negate.over((count, 45))(xs := ramps(count))
        np.testing.assert_array_equal(flat(xs), -flat(ramps(count)))
    assert len(negate.specializations) == 1


@pytest.mark.parametrize("place", ON_DEVICE)
def test_a_repeated_launch_takes_the_fast_path_and_notices_every_change(place, monkeypatch):
    kernel, params, grads = ox.kernel(descend), ramps(40, place), ramps(40, place)
    launch, expected = kernel.over(64, 32), flat(params)

    def run():
        launch(params, grads, place(np.array(0.5, np.float32)))
        expected[:] -= 0.5 * flat(grads)
        np.testing.assert_array_equal(flat(params), expected)

    run(), run()
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "_describe_launch", None)
        for t in range(20):  # More tables than are kept.
            grads[t] = place(np.full(len(grads[t]), t, np.float32))
            run()
    shorter = place(np.ones(2, np.float32))
    for wrong, error in (params[5], rt.AliasError), (shorter, IndexError):
        with pytest.raises(error):  # noqa: PT012
            launch(ramps(5, place) + params[5:], [*grads[:5], wrong, *grads[6:]], grads[0][:1][0])
            rt.synchronize()


@pytest.mark.parametrize("place", [np.array, *ON_DEVICE])
def test_a_disjoint_member_overlaps_nothing(place):
    @ox.kernel
    def fill(outs: list[ox.Disjoint], others: list[ox.Array], source: ox.Array, out: ox.Disjoint):
        t, i = ox.index_2d()
        if t < len(outs):
            outs[t][i] = source[i] + others[t][i]

    memory = place(np.zeros(4 * 90, np.float32))
    rows = [memory[at : at + 4] for at in range(0, len(memory), 4)]
    outs, others, launch = rows[:40], rows[40:80], fill[(1, 40), 4]
    for _ in range(3):
        launch(outs, [others[0], *others[:-1]], others[3], rows[81])
    twice = outs[:1] + outs[:-1]
    mistakes = {
        r"'outs\[0\]' .* overlaps argument 'outs\[1\]'": (twice, others, *rows[80:82]),
        r"'outs\[39\]' .* overlaps argument 'others\[0\]'": (outs, rows[39:79], *rows[80:82]),
        r"'outs\[7\]' .* overlaps argument 'source'": (outs, others, outs[7], rows[81]),
        r"'out' .* overlaps argument 'others\[2\]'": (outs, others, rows[80], others[2]),
    }
    for message, arguments in mistakes.items():
        with pytest.raises(rt.AliasError, match=message):
            launch(*arguments)
    columns = memory[:160].reshape(4, 40).T  # Their spans meet, and their elements do not.
    launch([columns[t] for t in range(40)], others, place(np.ones(4, np.float32)), rows[81])
    assert flat([memory]).tolist() == [1] * 160 + [0] * 200


def test_a_list_is_a_sequence_of_arrays_of_any_layout():
    def survey(xs, ys):
        total = len(xs) + xs[-1][0, -1] + len(xs[3:-2:4]) + xs[::-1][1][0, 0] + bool(ys)
        for k, (x, y) in enumerate(zip(xs, reversed(ys), strict=True)):
            total += k * x[-1, 0] + y.size + (xs if k % 2 else ys)[k].T[0, 0]
        largest = max(range(len(xs)), key=lambda t: xs[t].shape[1])
        return total + largest + isinstance(xs, list) + 2 * isinstance(ys, list)

    @ox.kernel
    def run(xs, ys, out):
        out[0] = survey(xs, ys)

    whole = np.arange(60 * 60).reshape(60, 60)
    xs = [(whole.T if t % 3 else whole[::-1])[t : t + 2, : 1 + t % 7] for t in range(50)]
    ys = tuple(np.full((2, 2), t) for t in range(50))
    run[1, 1](xs, ys, out := np.zeros(1, int))
    assert out[0] == survey(xs, ys)
    assert "list[i64[:, :]]" in repr(run.specializations[0])


def test_members_may_overlap_if_they_are_mut_and_take_atomics():
    @ox.kernel(coarsen=True)
    def count(bins: list[ox.Mut[ox.i32]]):
        ox.atomic.add(bins[ox.index() % len(bins)], ox.index() % 2, 1)

    memory = np.zeros(42, np.int32)
    count.over(41 * 64, 64)([memory[t : t + 2] for t in range(41)])
    assert memory.tolist() == [32, *[64] * 40, 32]
    assert count.specializations[0].not_coarsened == "it takes a list of arrays as a table"


@pytest.mark.slow
def test_a_kernel_that_needs_a_constant_length_gets_one():
    @ox.kernel
    def gather(xs, out):
        firsts = [x[0] for x in xs]
        out[0] = firsts[-1] + len(np.zeros(len(xs))) + (type(xs) is list)

    gather[1, 1](ramps(34), out := np.zeros(1))
    assert out[0] == 33 + 34 + 1
    with pytest.raises(ox.CompileError, match="constant"):
        ox.kernel(gather.__wrapped__)[1, 1](ramps(600), out)


def test_the_type_of_a_list_is_never_wrong():
    @ox.kernel
    def classify(xs, out):
        out[0] = (type(xs) is list) + 2 * (xs.__class__ is list)

    classify[1, 1](ramps(34), out := np.zeros(1))
    assert out[0] == 3


def whole_members(xs: list[ox.Disjoint]):
    if (t := ox.index()) < len(xs):
        xs[t][:] = t


def a_block_for_each(xs: list[ox.Disjoint]):
    t = ox.block.index()
    for j in ox.block.stride(len(xs[t])):
        xs[t][j] = t


@pytest.mark.parametrize("function", [whole_members, a_block_for_each])
def test_a_position_may_be_an_owned_index(function):
    ox.kernel(function)[40, 8](xs := ramps(40))
    assert flat(xs).tolist() == [t for t, x in enumerate(xs) for _ in range(len(x))]


def unowned(xs: list[ox.Disjoint]):
    xs[ox.index() // 2][0] = 1


def two_ways(xs: list[ox.Disjoint]):
    xs[ox.index()][0] = xs[ox.thread_idx.x][ox.index()]


def shifted(xs: list[ox.Disjoint]):
    xs[ox.index()][0] = xs[1:][ox.index()][0]


def half_owned(xs: list[ox.Disjoint]):
    xs[ox.index_2d()[0]][0] = 1


def read_only(xs: list[ox.Array]):
    xs[ox.index()][0] = 1


def clear(xs: list[ox.Array], t):
    xs[t][0] = 0


def restricted(xs):
    clear(xs, ox.index())


def other_dtype(xs: list[ox.Array[ox.f64]]):
    pass


def grown(xs):
    xs.append(xs[0])


@pytest.mark.parametrize("count", [pytest.param(34, marks=pytest.mark.slow), 600])
@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (unowned, "only an owned index opens"),
        (half_owned, "only an owned index opens"),
        (two_ways, "opened another way before"),
        (shifted, "cannot be sliced"),
        (read_only, "is read-only"),
        (restricted, "is read-only"),
        (other_dtype, "declared as an array of float64"),
        (grown, "changes the argument|constant"),
    ],
)
def test_what_is_refused(function, problem, count):
    with pytest.raises(ox.CompileError, match=problem):
        ox.kernel(function).compile([ox.spec(ox.f32)] * count, target="sm_90a")


def test_a_launch_checks_each_member():
    @ox.kernel
    def put(xs, t, i):
        xs[t][i] = 1

    xs = ramps(40, np.array)
    for t, i, message in (40, 0, "40 is out of bounds"), (-39, 8, "8 is out of .* length 8"):
        with pytest.raises(IndexError, match=message):
            put[1, 1](xs, t, i)
    xs[20].flags.writeable = False
    with pytest.raises(rt.LaunchError, match=r"'xs\[20\]' of kernel put is written, but is read"):
        put[1, 1](xs, 0, 0)
    with pytest.raises(TypeError, match="a list of arrays of one dtype and rank"):
        put[1, 1]([*ramps(600, np.array), np.zeros(1)], 0, 0)
    with pytest.raises(TypeError, match="needs real arguments"):
        put[1, 1]([ox.spec(ox.f32)] * 40, 0, 0)


@pytest.mark.parametrize("place", [np.array, *ON_DEVICE])
def test_a_graph_and_a_bound_launch_keep_their_members_and_their_table(place):
    params, grads = ramps(40, place), ramps(40, place)
    with rt.capture() as graph:
        step.over(32, 32)(params, grads, 0.25)
    bound = step.over(32, 32).bind(params, grads, 0.125)
    del grads
    for others in [ramps(40, place) for _ in range(20)]:
        step.over(32, 32)(others, params, 1)
    rt.synchronize()
    for _ in range(2):
        graph.replay(), bound()
    np.testing.assert_array_equal(flat(params), 0.25 * flat(ramps(40)))


@pytest.mark.slow
@pytest.mark.parametrize("place", [np.array, rt.asarray])
def test_the_checker_knows_each_member(place):
    @ox.kernel
    def put(xs, t, i):
        xs[t][i] += 1

    xs = ramps(40, place)
    bound = put[1, 1].bind(xs, 12, 3)
    with rt.check():
        bound()
        assert xs[12][3].item() == 16
        with pytest.raises(rt.RaceError, match=r"xs\[12\]\[3\]"):
            put[1, 2](xs, 12, 3)
        xs[5] = rt.empty(4, np.float32)
        with pytest.raises(rt.RaceError, match=r"xs\[5\]\[3\]"):
            put[1, 1](xs, 5, 3)


def test_no_plan_keeps_a_member_alive():
    params = ramps(40)
    for _ in range(3):
        step.over(32, 32)(params, ramps(40), 1)
    memory = weakref.ref(params[9]._view._storage)
    del params
    rt.synchronize(), gc.collect()
    assert memory() is None


def test_members_are_ordered_across_streams():
    @ox.kernel
    def late(out: ox.Mut):
        for _ in range(20):
            ox.nanosleep(500_000)
        out.fill(8)

    params, grads, first, second = ramps(40), ramps(40), rt.Stream(), rt.Stream()
    for _ in range(3):
        late[1, 1, first](grads[17])
        with second:
            step.over(32, 32)(params, grads, 0.5)
        total = ok.sum(params[17])
    assert total.item() == flat(ramps(40)[17:18]).sum() - 3 * 4 * len(params[17])


def test_an_optimiser_is_an_object_and_may_print(capsys):
    class Momentum:
        def __init__(self, params):
            self.params = params
            self.moments = [rt.zeros_like(x) for x in params]

        @ox.kernel
        def step(self, grads):
            t = ox.block_idx.x
            for i in range(ox.thread_idx.x, len(grads[t]), ox.block_dim.x):
                self.moments[t][i] = 0.5 * self.moments[t][i] + grads[t][i]
                self.params[t][i] -= self.moments[t][i]
            if ox.index() == 0:
                print(len(grads))

    optimiser = Momentum(ramps(200))
    for _ in range(2):
        optimiser.step[200, 32](ramps(200))
    np.testing.assert_array_equal(flat(optimiser.params), -1.5 * flat(ramps(200)))
    assert capsys.readouterr().out == "200\n200\n"


def test_the_debugger_takes_a_list():
    params = ramps(40)
    with rt.debug():
        step.over(4, 4)(params, ramps(40, np.array), 0.5)
    np.testing.assert_array_equal(flat(params), 0.5 * flat(ramps(40)))


ON_A_MOCK_GPU = """
import runpy, sys, numpy as np, oxide.lang as ox, oxide.runtime as rt
driver = runpy.run_path(sys.argv[1])["MockDriver"]()

@ox.kernel
def clear(xs):
    xs[ox.index()][0] = 0

xs = [rt.empty(4, "f4") for _ in range(2000)]
for _ in range(3):
    clear[1, 1](xs)
driver.work.clear()
clear[1, 1](xs)
xs[7], xs[8] = xs[8], xs[7]
clear[1, 1](xs)
print(*(f"{what}:{stream.name == 'legacy'}" for what, stream, _ in driver.work))
"""


@pytest.mark.slow
def test_only_new_addresses_need_an_upload_and_it_waits_for_no_kernel(tmp_path):
    pytest.importorskip("cuda.bindings")
    mock = Path(__file__).parents[3] / "oxide-runtime/tests/mock_driver.py"
    (script := tmp_path / "program.py").write_text(ON_A_MOCK_GPU)
    settings = os.environ | {"OXIDE_DEVICE": "", "OXIDE_CHECK": "", "OXIDE_CUDA_ARCH": ""}
    work = subprocess.check_output([sys.executable, script, mock], env=settings, text=True).split()
    assert work == ["launch:True", "copy:False", "synchronize:False", "launch:True"]
