"""Records and 0-d arrays as arguments, and kernels as methods."""

import dataclasses
import math
import pickle
import threading

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

POINT = np.dtype([("x", "f4"), ("y", "i2")], align=True)
BODY = np.dtype([("id", "u1"), ("at", POINT), ("v", "f8", 3), ("trail", POINT, (2, 2))])
SETTINGS = np.array([(0.5, 3)], POINT)[0]


def bodies(count=4):
    made = np.zeros(count, BODY).view(np.recarray)
    made.id, made.at.x, made.v = range(count), 1.5, np.arange(3 * count).reshape(count, 3)
    return made


def advance(body, by):
    body.at.x += body.v[1] * by.x
    body.at.y = body.id + by["y"] + SETTINGS.y
    body.v *= 2
    body.trail[1, 0] = body.at
    body.trail.y[0] = 7, 8


@ox.kernel
def advance_all(all: ox.Disjoint, by: ox.Array):
    advance(all[ox.index()], by)


@pytest.mark.parametrize("place", [np.asarray, rt.asarray])
def test_fields_are_attributes(place, assembled):
    expected, by = bodies(), np.array([(2, 1)], POINT)[0]
    given = place(expected.copy())
    for _ in range(3):
        advance_all[1, 4](given, by)
        for body in expected:
            body.at.x += body.v[1] * by["x"]
            body.at.y = body.id + by["y"] + SETTINGS["y"]
            body.v *= 2
            body.trail[1, 0] = body.at
            body.trail["y"][0] = 7, 8
        by["x"] += 1
    np.testing.assert_array_equal(rt.asarray(given).to_numpy(), expected)


def test_a_record_is_a_view_of_its_array():
    @ox.kernel
    def mark(body, others):
        body.id = len(others.v) + others.at.x[0]
        others[0] = body
        others.id[1:2] = 9

    made = bodies()
    mark[1, 1](made[3], made[:2])
    assert made.id.tolist() == [3, 9, 2, 3]
    assert made.v[0].tolist() == [9, 10, 11]
    made.flags.writeable = False
    with pytest.raises(rt.LaunchError, match="'body' of kernel mark is written, but is read-only"):
        mark[1, 1](made[3], bodies())


def test_a_record_that_is_reached_by_name_is_never_stale():
    def read(out):
        out[0] = settings.y

    settings, out, kernel = np.zeros(1, POINT)[0], np.zeros(1), ox.kernel(read)
    for settings["y"] in 1, 2, 3:
        kernel[1, 1](out)
        assert out[0] == settings["y"]


def test_a_field_keeps_its_records_access():
    @ox.kernel
    def write(body: ox.Array):
        body.at.x = 1

    with pytest.raises(ox.CompileError, match="`body` is read-only"):
        write.compile(bodies()[0])


def test_a_field_that_is_named_as_an_attribute_of_numpys_is_refused():
    @ox.kernel
    def read(cells, out):
        out[0] = cells.size + cells[0].size

    with pytest.raises(ox.CompileError, match=r"for the field, write `\['size'\]`"):
        read.compile(np.zeros(2, [("size", "f4")]), np.zeros(1))


@pytest.mark.slow
def test_a_bundle_and_the_checker_take_a_record(tmp_path):
    by, expected = np.array([(2, 1)], POINT)[0], bodies()
    advance_all[1, 4](expected, by)

    @ox.kernel
    def move(all: ox.Disjoint, by: ox.Array):
        all[ox.index()].at.x += by.x

    ox.build(tmp_path / "k.oxk", {move: [(expected, by)]}, targets=[rt.default_device().target])
    rt.load(tmp_path / "k.oxk").move[1, 4](moved := bodies(), by)
    assert moved.at.x.tolist() == [3.5] * 4
    with rt.check():
        advance_all[1, 4](checked := bodies(), by)
    np.testing.assert_array_equal(checked, expected)


def tensor(x):
    return pytest.importorskip("torch").as_tensor(x).to(str(rt.default_device()))


PLACES = [rt.asarray, pytest.param(tensor, marks=pytest.mark.torch)]


def uses(x, total, count, store):
    store(x[count] / total + math.sqrt(total) + math.floor(total) - total * np.exp(-total))
    store(min(total, 2.0) + max(1, count) + round(total) + divmod(count, 2)[0] + abs(-total))
    store(sum(x[k] for k in range(count)) + x[:count][-1] + (1, 2, 3, 4)[count] + pow(total, 2))
    store((1 if total > 1 and count else 0) + float(total) + int(count) + math.isnan(total))
    store(total)


@pytest.mark.parametrize("place", PLACES)
def test_a_0d_array_is_a_number(place):
    @ox.kernel
    def run(x: ox.Array, total: ox.Array, count: ox.Array, out):
        found = []
        uses(x, total, count, found.append)
        for at, value in enumerate(found):
            out[at] = value
        ox.atomic.add(out, 5, total)

    x, out, expected = np.array([1.5, 2, 0.25, 2.5]), np.zeros(6), []
    run[1, 1](place(x), ok.sum(place(x)), place(np.array(3)), out)
    uses(x, x.sum(), np.int64(3), expected.append)
    np.testing.assert_allclose(out, [*expected, x.sum()], rtol=1e-14)


@ox.kernel
def divide(x: ox.Disjoint, by: ox.f32, count: ox.u8 | None = None):
    assert type(by) is ox.f32
    if ox.index() < (len(x) if count is None else count):
        x[ox.index()] /= by


@pytest.mark.parametrize("place", PLACES)
def test_a_0d_array_suits_a_parameter_that_is_declared_as_a_number(place):
    x = place(np.full(4, 64.0))
    for by in 2, 4, 2, 2:
        divide.over(4)(x, place(np.array(by)), place(np.array(3)))
    divide.over(4)(x, 2)
    assert rt.asarray(x).to_numpy().tolist() == [1, 1, 1, 32]
    with pytest.raises(TypeError, match=r"`count` .*: expected u8, got a 0-d array of float64"):
        divide.over(4)(x, 2, place(np.array(3.0)))
    with pytest.raises(OverflowError, match="300 is out of bounds for u8"):  # noqa: PT012
        divide.over(4)(x, 2, place(np.array(300)))
        rt.synchronize()


def test_the_host_never_reads_a_0d_array():
    x, total = rt.asarray(np.array([1, 3], np.float32)), rt.zeros((), np.float32)
    with rt.capture() as graph:  # Where any wait raises.
        ok.sum(x, out=total)
        divide.over(2)(x, total)
    graph.replay()
    assert x.to_numpy().tolist() == [0.25, 0.75]


class Decay:
    rate = 3

    def __init__(self, factor):
        self.factor, self.state = factor, rt.asarray(np.ones(4))
        self.lock, self.log = threading.Lock(), [*range(1000)]

    def decayed(self, value):
        return self.factor * value

    @ox.kernel
    def step(self, shift=0):
        self.state[ox.index()] = self.decayed(self.state[ox.index()]) + shift

    @ox.kernel
    @classmethod
    def fill(cls, out):
        out[0] = cls.rate

    @ox.kernel
    @staticmethod
    def double(out):
        out[0] *= 2

    @staticmethod
    @ox.kernel
    def negate(out):
        out[0] = -out[0]

    @ox.autotune([{"block": 32}, {"block": 64}])
    @ox.kernel
    def halve(self):
        if ox.index() < 4:
            self.state[ox.index()] /= 2

    shared = divide


class Faster(Decay):
    rate = 5

    def decayed(self, value):
        return self.factor * value + 1


def test_a_kernel_is_a_method():
    models = Decay(2.0), Decay(3.0), Faster(2.0)
    for model in models * 3:
        model.step.over(4, 4)()
        model.log.append(object())
    assert [model.state.to_numpy()[0] for model in models] == [8, 27, 15]
    assert len(Decay.step.specializations) == len(model.step.specializations) == 2
    model.factor = 1.0
    model.step[1, 4](shift=4)
    Decay.step.configure(1, 4)(model)
    model.step.configure(1, 4).bind(9)()
    model.halve.over(4)()
    model.shared.over(4)(model.state, 2)
    assert model.state.to_numpy().tolist() == [31 / 4] * 4
    assert "st.global" in model.step.compile(target="sm_90a").ptx
    with pytest.raises(TypeError, match="needs to know how many threads"):
        model.step()


def test_a_repeated_launch_of_a_method_takes_the_fast_path(monkeypatch):
    model = Decay(2.0)
    for _ in range(3):
        model.step[2, 2]()
    monkeypatch.setattr(Decay.step, "describe_call", None)
    model.factor, model.log = 0.5, None
    model.step[2, 2]()
    assert model.state.to_numpy()[0] == 4


def test_class_and_static_methods():
    out = np.zeros(1)
    for owner, rate in (Decay, 3), (Faster, 5), (Faster(1.0), 5):
        for kernel in owner.fill, owner.double, owner.negate:
            pickle.loads(pickle.dumps(kernel))[1, 1](out)
        assert out[0] == -2 * rate


def test_a_bundle_takes_the_whole_of_a_methods_dataclass(tmp_path):
    @dataclasses.dataclass
    class Counter:
        total: object
        unused: int = 0

        @ox.kernel
        def bump(self):
            self.total[0] += 1

    counter, target = Counter(np.zeros(1)), rt.default_device().target
    ox.build(tmp_path / "k.oxk", {Counter.bump: [(counter,)]}, targets=[target])
    rt.load(tmp_path / "k.oxk").bump[1, 1](counter)
    assert counter.total[0] == 1
