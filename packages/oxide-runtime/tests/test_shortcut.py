"""The launch that PyTorch's and CuPy's arrays take, tested with a stand-in on any device."""

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.arrays.origin import Origin
from oxide.runtime.launching import launch


class Library(Origin):
    picks_stream = True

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
    monkeypatch.delattr(launch, "launch_anyhow")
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
