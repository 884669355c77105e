"""The fast paths that PyTorch's and CuPy's arrays take, tested with a stand-in on any device."""

from operator import attrgetter
from typing import NamedTuple

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.interop import adapters
from oxide.runtime.interop.layout_guards import LayoutGuard, comparing
from oxide.runtime.launching import submission
from oxide.runtime.storage import Storage


class Library(Storage):
    has_current_stream = True

    def current_handle(self):
        return 0

    def library_queue(self):
        return self.device._backend.default_queue

    def zeros(self, shape, dtype):
        view = rt.view(rt.zeros(shape, dtype))
        return rt.ArrayView(view.address, view._layout, self, view.owner)


@pytest.fixture
def library(device):
    return Library(device)


def test_usual_launch_avoids_the_general_path(kernels, library, monkeypatch):
    increment, echo = kernels.increment().over(4), kernels.echo(scalars={1: "f2", 3: "i1"})[1, 1]
    x, y, out = library.zeros(4, "i4"), library.zeros(4, "i4"), library.zeros(5, "u8")
    increment(x, y)
    monkeypatch.delattr(submission, "launch_general")
    increment(y, x)
    echo(out, 1.0, x[::2], 7)
    assert x.owner.to_numpy().tolist() == [2] * 4
    assert out.owner.to_numpy().tolist() == [0x3C00, x.address, 2, 8, 7]


def test_unusual_launch_is_still_checked(kernels, library):
    increment, x = kernels.increment().over(4), library.zeros(8, "i4")
    for _ in range(2):
        increment(x[::2], x[1::2])
        with pytest.raises(rt.AliasError):
            increment(x[:4], x[3:7])
        with pytest.raises(rt.AliasError):
            increment(x[:4], x[7:].broadcast_to(4))
    host = np.zeros(4, "i4")
    increment(x[1::2], host)
    assert host.tolist() == [2] * 4


class Tensor(NamedTuple):
    view: rt.ArrayView


@pytest.fixture
def tensor(monkeypatch):
    """Makes a view into an array of a library that has a `LayoutGuard`."""
    read = attrgetter("view")
    guard = LayoutGuard(
        ".view.address", comparing(attrgetter("view._layout")), has_current_stream=True
    )
    monkeypatch.setitem(adapters._adapters, Tensor, read)
    monkeypatch.setitem(adapters._LAYOUT_GUARDS, read, guard)
    return Tensor


def call_of(kernel, x, out):
    for _ in range(2):
        kernel.over(4)(x, out)
    ((fast_path,),) = kernel._plans.values()
    return lambda arrays: fast_path(arrays, {})


def routine_of(kernel, x, out):
    routine = rt.Routine([x, out])
    routine.launch(kernel.over(4), *routine.views)
    routine.finish()
    return lambda arrays: routine.repeat_if_usual(arrays) is not None


@pytest.mark.parametrize("learn", [call_of, routine_of])
def test_only_arrays_that_are_aligned_alike_and_apart_are_repeated(kernels, library, tensor, learn):
    whole = library.zeros(24, "i4")

    def at(*starts):
        return [tensor(whole[start : start + 8 : 2]) for start in starts]

    repeat = learn(kernels.increment(), *at(0, 8))
    assert repeat(at(8, 16))
    assert repeat(at(16, 0))
    for unusual in at(0, 0), at(0, 4), at(4, 0), at(1, 12), at(0, 9), [tensor(whole[:4]), *at(8)]:
        assert not repeat(unusual)
    with rt.Stream():
        assert not repeat(at(0, 8))
    assert whole.owner.to_numpy().tolist() == [3, 0] * 4 + [1, 0] * 4 + [2, 0] * 4
