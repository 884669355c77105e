"""Python state that a bundle's function changes: refused if the work can depend on it."""

import collections
import functools
import itertools
import logging
import random
import threading
import types

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

VECTOR = ox.spec(ox.f32, shape=(range(1, 9),))
LOG = logging.getLogger(__name__)
STEP = 0


@ox.kernel
def fill(value: ox.f32, y: ox.Disjoint):
    i = ox.index()
    if i < len(y):
        y[i] = value


@ox.kernel
def fill_twice(value: ox.f32, y: ox.Disjoint):
    i = ox.index()
    if i < len(y):
        y[i] = 2 * value


@ox.kernel
def fill_with_step(y: ox.Disjoint):
    i = ox.index()
    if i < len(y):
        y[i] = STEP // 100


def filled(value, x):
    fill.over(len(x))(value, y := rt.empty_like(x))
    return y


class Model:
    calls = 0

    def __init__(self):
        self.step, self.tokens, self.cached, self.first = 0, 0, None, True
        self.stats, self.history, self.table = {"calls": 0, "gain": 3}, [], {}
        self.counts, self.ticks, self.box = np.zeros(1, int), itertools.count(1), [0]
        self.rng, self.seen = np.random.default_rng(0), collections.Counter()
        self.inner, self.pair = types.SimpleNamespace(step=0), ([], 1)
        self.a = self.b = self.c = False

    def attribute(self, x):
        self.step += 1
        return filled(2 if self.step % 100 == 0 else 1, x)  # here

    def operand(self, x):
        self.step += 1
        fill.over(1)(self.step // 100, x)  # here

    def global_variable(self, x):
        global STEP
        STEP += 1
        return filled(2 if STEP > 100 else 1, x)  # here

    def read_by_a_kernel(self, x):
        global STEP
        fill_with_step.over(len(x))(x)  # here
        STEP += 1

    def class_attribute(self, x):
        type(self).calls += 1
        return filled(2 if self.calls > 100 else 1, x)  # here

    def nested(self, x):
        self.inner.step += 1
        return filled(2 if self.inner.step > 100 else 1, x)  # here

    def computed_name(self, x, name="step"):
        setattr(self, name, getattr(self, name) + 1)
        return filled(2 if getattr(self, name) > 100 else 1, x)  # here

    def dict_item(self, x):
        self.stats["calls"] += 1
        return filled(2 if self.stats["calls"] > 100 else 1, x)  # here

    def list_item(self, x):
        self.box[0] += 1
        return filled(2 if self.box[0] > 100 else 1, x)  # here

    def list_length(self, x):
        self.history.append(0)
        return filled(2 if len(self.history) > 100 else 1, x)  # here

    def list_in_a_tuple(self, x):  # here
        self.pair[0].append(0)
        return filled(2 if len(self.pair[0]) > 100 else 1, x)

    def array_element(self, x):
        self.counts[0] += 1
        return filled(2 if self.counts[0] > 100 else 1, x)  # here

    def iterator(self, x):
        return filled(2 if next(self.ticks) > 100 else 1, x)  # here

    def generator(self, x):
        return filled(2 if self.rng.random() < 1e-9 else 1, x)  # here

    def global_generator(self, x):  # here
        return filled(2 if random.random() < 1e-9 else 1, x)

    def lazy_counter(self, x):
        if self.cached is None:
            self.cached = types.SimpleNamespace(n=0)
        self.cached.n += 1
        return filled(2 if self.cached.n > 100 else 1, x)  # here

    def delayed(self, x):
        y = filled(2 if self.c else 1, x)  # here
        self.c, self.b, self.a = self.b, self.a, True
        return y

    def first_length(self, x):
        if self.cached is None:
            self.cached = len(x)
        fill.over(1)(self.cached, x)  # here

    def first_branch(self, x):
        if self.cached is None:
            self.cached = 2 if len(x) > 4 else 1
        return filled(3 if self.cached == 2 else 4, x)  # here

    def first_kernel(self, x):
        (fill_twice if self.first else fill).over(len(x))(1, x)  # here
        self.first = False

    def raises_later(self, x):
        self.tokens += len(x)
        if self.tokens > 10**6:  # here
            raise ValueError("full")

    def only_writes(self, x):
        self.step += 1
        self.tokens = len(x) + self.tokens
        self.stats["calls"] += 1
        self.seen[x.dtype.name] += 1
        self.counts[0] += 1
        self.history.append(x.shape)
        self.cached = x
        print(f"step {self.step:4}", len(self.history))
        LOG.warning("step %d", self.step)
        return filled(self.stats["gain"], x)

    def writes_first(self, x):
        self.step = 1
        self.step += 2
        self.tokens = len(x)
        return filled(self.step + self.tokens - len(x), x)

    def lazy_array(self, x):
        if self.cached is None:
            self.cached = np.full(8, 3, np.float32)
        return rt.asarray(self.cached)[: len(x)].copy()

    def lazy_kernel(self, x):
        if self.cached is None:

            @ox.kernel
            def three(y: ox.Disjoint):
                i = ox.index()
                if i < len(y):
                    y[i] = 3

            self.cached = three
        self.cached.over(len(x))(y := rt.empty_like(x))
        return y

    def lazy_by_shape(self, x):
        if x.shape not in self.table:
            self.table[x.shape] = len(x) + 3
        return filled(self.table[x.shape] - len(x), x)

    def lazy_grid(self, x):
        if self.cached is None:
            self.cached = 2 * x.device.sm_count
        fill[self.cached, 8](3, y := rt.empty_like(x))
        return y

    @functools.cached_property
    def gain(self):
        return 3

    def lazy_property(self, x):
        return filled(self.gain, x)


@pytest.mark.parametrize(
    ("method", "name"),
    [
        ("attribute", "`Model.step`"),
        ("operand", "`Model.step`"),
        ("global_variable", "`STEP`"),
        ("read_by_a_kernel", "STEP"),
        ("class_attribute", "`Model.calls`"),
        ("nested", "`SimpleNamespace.step`"),
        ("computed_name", "`Model.step`"),
        ("dict_item", "`Model.stats['calls']`"),
        ("list_item", "`Model.box[0]`"),
        ("list_length", "`Model.history`"),
        ("list_in_a_tuple", "`Model.pair`"),
        ("array_element", "`Model.counts`"),
        ("iterator", "`Model.ticks`"),
        ("generator", "`Model.rng`"),
        ("global_generator", "`random`"),
        ("lazy_counter", "`Model.cached`"),
        ("delayed", "`Model.c`"),
        ("first_length", "`Model.cached`"),
        ("first_branch", "`Model.cached`"),
        ("first_kernel", "`Model.first`"),
        ("raises_later", "`Model.tokens`"),
    ],
)
def test_work_that_can_depend_on_changed_state_is_refused_by_name(bundled, method, name):
    model = Model()
    before = dict(vars(model))
    with pytest.raises(ox.CompileError, match="as an argument") as refusal:
        bundled(getattr(model, method), (VECTOR,))
    problem, _, line, *_ = str(refusal.value).splitlines()
    assert name in problem + refusal.value.hint
    assert "# here" in line
    assert all(vars(model)[key] is value for key, value in before.items())
    assert (STEP, Model.calls) == (0, 0)


@pytest.mark.parametrize(
    "method",
    [
        *("only_writes", "writes_first", "lazy_array", "lazy_kernel"),
        *("lazy_by_shape", "lazy_grid", "lazy_property"),
    ],
)
def test_caches_and_state_that_is_only_written_are_built(bundled, method):
    model = Model()
    prebuilt = bundled(getattr(model, method), (VECTOR,), (ox.spec(ox.f32, shape=(8,)),))
    for n in 1, 8, 5:
        for function in prebuilt, getattr(model, method):
            assert np.asarray(function(rt.zeros(n, ox.f32))).tolist() == [3] * n
    assert model.step in (0, 3)


def test_an_earlier_signature_may_fill_a_cache(bundled):
    prebuilt = bundled(Model().lazy_by_shape, (ox.spec(ox.f32, shape=(8,)),), (VECTOR,))
    assert [prebuilt(np.zeros(n, np.float32))[0] for n in (7, 8)] == [3, 3]


def test_a_count_of_multiprocessors_may_be_cached(tmp_path):
    model, signatures = Model(), [(VECTOR,), (ox.spec(ox.f32, shape=(9,)),)]
    ox.build(tmp_path / "a.oxk", {model.lazy_grid: signatures}, targets=["sm_80"])
    assert (rt.load(tmp_path / "a.oxk").lazy_grid.targets, model.cached) == (("sm_80",), None)


def test_a_closures_counter_is_refused_but_precompiles(bundled):
    count = 0

    def step(x):
        nonlocal count
        count += 1
        return filled(2 if count % 100 == 0 else 1, x)

    with pytest.raises(ox.CompileError, match="depend on `count`"):
        bundled(step, (VECTOR,))
    ox.precompile(step, [(VECTOR,)])
    assert [step(np.zeros(1, np.float32)).item() for _ in range(100)] == [1] * 99 + [2]


def test_state_that_another_signature_or_function_changes_is_refused(bundled, tmp_path):
    model = Model()

    def first_rank(x):
        model.cached = model.cached or x.ndim
        return filled(model.cached, x.reshape(-1))

    with pytest.raises(ox.CompileError, match=r"`Model\.cached`"):
        bundled(first_rank, (VECTOR,), (ox.spec(ox.f32, shape=(2, 2)),))

    def finish(x):
        model.first = False

    def run(x):
        return filled(2 if model.first else 1, x)

    entries = {finish: [(VECTOR,)], run: [(VECTOR,)]}
    with pytest.raises(ox.CompileError, match=r"`Model\.first`"):
        ox.build(tmp_path / "a.oxk", entries, targets=[rt.default_device().target])


def test_another_threads_changes_are_kept(bundled):
    model = Model()

    def serve():
        model.history.append(0)
        model.tokens += 1

    @functools.cache  # It hides `serve` from the tracer, as a thread of its own would be.
    def start(key):
        (thread := threading.Thread(target=serve)).start()
        thread.join()

    def step(x):
        model.step += 1
        start(object())
        return filled(3, x)

    assert bundled(step, (VECTOR,))(np.zeros(1, np.float32)).item() == 3
    assert len(model.history) == model.tokens == start.cache_info().misses > 2
