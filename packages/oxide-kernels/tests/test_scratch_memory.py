"""A large reduction or scan takes under 1% of its input as scratch, and reads that in place.

Nothing is launched, so the arrays' pages are never touched.
"""

import math

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.work import Work

SIZE = 2**27
WIDTHS = [2, 3, 4, 16, 37, 128, 1000, 4096, 70_001, 2**20, SIZE // 3]
SHAPES = [
    (SIZE + 3,),
    *((SIZE // width, width) for width in WIDTHS),
    (5, SIZE // 35, 7),
    (SIZE // 15, 3, 5),
    (65, 1031, 1001),
]
LAYOUTS = {
    "packed": lambda shape, dtype: np.empty(shape, dtype),
    "transposed": lambda shape, dtype: np.empty(shape, dtype, "F"),
    "unaligned": lambda shape, dtype: np.empty(math.prod(shape) + 1, dtype)[1:].reshape(shape),
    "padded": lambda shape, dtype: np.empty((*shape[:-1], shape[-1] + 1), dtype)[..., :-1],
    "stepped": lambda shape, dtype: np.empty((2 * shape[0], *shape[1:]), dtype)[::-2],
}


def compose(first, second):
    return first[0] * second[0], first[1] * second[0] + second[1]


def reduce_pairs(x, axis, variant):
    return ok.reduce(compose, (x, x), (1, 0), axis=axis, variant=variant)


def scan_pairs(x, axis, variant):
    return ok.scan(compose, (x, x), (1, 0), axis=axis, reverse=True, variant=variant)


def scan_in_place(x, axis, variant):
    return ok.scan(max, x, 0, axis=axis or 0, out=x, variant=variant)


def views_in(value):
    if isinstance(value, tuple):
        return [view for item in value for view in views_in(item)]
    return [value] if isinstance(value, rt.ArrayView) else []


class Ledger:
    """What the calls asked of their `Work`."""

    def __init__(self):
        self.bytes, self.launches = 0, []

    def scratch(self, shape, dtype, zeroed=False):
        memory = np.empty(shape, dtype)
        self.bytes += memory.nbytes
        return rt.view(memory)

    def launch(self, launch, *args):
        self.launches.append(views_in(args))


@pytest.fixture
def ledger(monkeypatch):
    """The calls are planned for as many multiprocessors as an H100 has."""
    ledger, device = Ledger(), rt.device("cpu")
    monkeypatch.setattr(rt, "current_device", lambda: device)
    monkeypatch.setattr(device, "sm_count", 132)
    monkeypatch.setattr(Work, "scratch", ledger.scratch)
    monkeypatch.setattr(Work, "launch", ledger.launch)
    return ledger


@pytest.mark.parametrize("dtype", [ox.u8, ox.f16, ox.f32, ox.f64])
@pytest.mark.parametrize(
    "function", [ok.sum, ok.var, ok.argmax, reduce_pairs, ok.cumsum, scan_pairs, scan_in_place]
)
def test_every_variant_on_any_shape_and_layout(function, dtype, ledger):
    arrays = 2 if function in (reduce_pairs, scan_pairs) else 1
    excessive = []
    for shape in SHAPES:
        axes = [None, *range(len(shape))]
        if len(shape) == 3 and function in (ok.sum, ok.var, reduce_pairs):
            axes += [(0, 1), (0, 2)]
        for layout, make in LAYOUTS.items():
            x = make(shape, dtype)
            for axis in axes:
                for variant in ok.variants(function, x, axis):
                    ledger.bytes, ledger.launches = 0, []
                    function(x, axis, variant=variant)
                    case = shape, layout, axis, variant
                    assert any(map(rt.view(x).overlaps, ledger.launches[0])), case
                    if ledger.bytes >= arrays * x.nbytes / 100:
                        excessive.append((*case, ledger.bytes / x.nbytes))
    assert not excessive
