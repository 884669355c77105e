"""A function that is passed to a kernel brings only the attributes that it can read."""

import dataclasses
import functools
import threading
import types

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

TIMES = 4
"""Enough for a launch to take its fast path."""
TABLE = np.arange(4.0)


@ox.kernel
def fill(f, out: ox.Mut):
    if (i := ox.index()) < len(out):
        out[i] = f(i)


def values(f, count=4):
    out, seen = rt.zeros(count, "f8"), []
    for _ in range(TIMES):
        fill.over(count)(f, out)
        seen.append(out.to_numpy().tolist())
    assert seen == seen[:1] * TIMES
    return seen[0]


class Layer:
    offset = 100

    def __init__(self):
        self.bias, self.unused = rt.asarray(np.arange(4.0)), np.zeros(3)
        self.config = types.SimpleNamespace(scale=2.0, lock=threading.Lock())
        self.names, self.calls, self.parent = {"a set"}, 0, self

    @property
    def gain(self):
        return self.config.scale

    def scaled(self, i):
        return self.bias[i] * self.gain

    def __call__(self, i):
        return self.scaled(i)


def scaled_by(layer, i):
    return layer.bias[i] * layer.config.scale


def through_a_keyword(i, *, layer):
    return layer.scaled(i)


WAYS = {
    "closure": lambda layer: lambda i: layer.bias[i] * layer.config.scale,
    "nested": lambda layer: lambda i: sum(layer.scaled(j) for j in (i,)),
    "default": lambda layer: lambda i, layer=layer: layer.scaled(i),
    "method": lambda layer: layer.scaled,
    "partial": lambda layer: functools.partial(scaled_by, layer),
    "keyword": lambda layer: functools.partial(through_a_keyword, layer=layer),
}


@pytest.mark.parametrize("way", WAYS)
def test_each_launch_sees_the_current_values_and_nothing_else(way):
    layer = Layer()
    f = WAYS[way](layer)
    assert values(f) == [0, 2, 4, 6]
    key, builds = ox.fingerprint(f)[0], len(fill.specializations)
    layer.calls, layer.unused, layer.bias = 1, None, rt.asarray(np.ones(4))
    assert ox.fingerprint(f) == (key, [layer.bias])
    layer.config = types.SimpleNamespace(scale=3.0)
    assert values(f) == [3] * 4
    assert ox.fingerprint(f)[0] != key
    assert len(fill.specializations) == builds


def test_a_new_attribute_hides_one_of_the_class():
    layer = Layer()

    def f(i):
        return layer.offset + layer.scaled(i)

    assert values(f) == [100, 102, 104, 106]
    layer.offset = 10
    assert values(f) == [10, 12, 14, 16]
    layer.scaled = lambda i: -i
    assert values(f) == [10, 9, 8, 7]


def test_a_replaced_method_may_read_other_attributes(monkeypatch):
    layer = Layer()
    assert values(layer.scaled) == [0, 2, 4, 6]
    monkeypatch.setattr(Layer, "gain", property(lambda self: self.calls + 1))
    assert values(layer.scaled) == [0, 1, 2, 3]


def test_an_object_that_is_handed_on_is_passed_whole_but_for_what_no_kernel_takes():
    class Derived(Layer):
        def scaled(self, i):
            return super().scaled(i) + 1

    layer = Derived()
    del layer.parent
    assert values(lambda i: scaled_by(layer, i)) == [0, 2, 4, 6]
    assert values(layer) == values(layer.scaled) == [1, 3, 5, 7]
    for f in lambda i: len(layer.names), lambda i: 1 if getattr(layer, "names", 0) else 0:
        with pytest.raises(ox.CompileError, match=r"`\.names` of this Derived"):
            values(f)


def test_slots_dataclasses_and_forwarded_attributes():
    @dataclasses.dataclass(frozen=True, slots=True)
    class Frozen:
        scale: float
        names: set

    class Forwarding:
        def __init__(self, inner):
            self.inner = inner

        def __getattr__(self, name):
            return getattr(self.inner, name)

    frozen, forwarding = Frozen(2.0, set()), Forwarding(types.SimpleNamespace(shift=1))
    assert values(lambda i: i * frozen.scale + forwarding.shift) == [1, 3, 5, 7]


@pytest.mark.torch
def test_the_parameters_buffers_and_children_of_a_module():
    torch = pytest.importorskip("torch")
    model = torch.nn.Module()
    model.head, model.scale = torch.nn.Linear(2, 4), 2
    model.register_buffer("shift", torch.arange(4.0))
    model.to(str(rt.default_device())).requires_grad_(False)

    def f(i):
        return model.head.bias[i] * model.scale + model.shift[i]

    for bias in 1.0, 5.0:
        model.head.bias = torch.nn.Parameter(torch.full_like(model.shift, bias), False)
        assert values(f) == [2 * bias + i for i in range(4)]
    assert [*map(id, ox.fingerprint(f)[1])] == [id(model.head.bias), id(model.shift)]
    assert values(lambda i: (lambda whole: whole.head.bias[i] + whole.shift[i])(model)) == [
        5,
        6,
        7,
        8,
    ]


def from_table(i):
    return TABLE[i]


def test_an_array_reached_by_name_needs_no_bounds_check_while_it_is_long_enough(monkeypatch):
    table = np.arange(4.0)
    for f in from_table, lambda i: table[i]:
        assert " index " not in fill.compile(f, np.zeros(4)).ir
    assert " index " in fill.compile(from_table, np.zeros(5)).ir
    assert values(from_table) == [0, 1, 2, 3]
    with pytest.raises(IndexError):
        values(from_table, 5)
    monkeypatch.setitem(globals(), "TABLE", np.arange(3.0))
    with pytest.raises(IndexError):
        values(from_table)


def test_arrays_read_lists_captured_and_named_arrays_and_runs_nothing():
    @ox.kernel
    def lengths(f, out: ox.Mut):
        for array in ox.unroll(ox.arrays_read(f, 9)):
            out[len(array)] = 1

    captured, written, out = np.zeros(2), np.zeros(3), np.zeros(6)

    def f(i):
        written[0] = 1
        return captured[i] + from_table(i)

    lengths.over(1)(f, out)
    assert out.tolist() == [0, 0, 1, 0, 1, 0]
    assert not written.any()
