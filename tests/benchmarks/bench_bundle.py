"""Functions from a bundle against the same functions called directly, at sizes across their ranges.

Each bundle is built for any number of multiprocessors, as `ox.build` always does.
"""

import functools
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from harness import Baseline, Case


@ox.kernel
def _saxpy(a: ox.f32, x: ox.Array, y: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = a * x[i] + y[i]


def layer(x, w):
    return ok.softmax(ok.matmul(x, w.T, epilogue=lambda v, row, col: max(v, 0)))


def totals(x):
    return ok.cumsum(ok.sum(x, 1))


def saxpy(x, y):
    _saxpy.over(len(x))(2.0, x, y, out := rt.empty_like(x))
    return out


def _spec(*shape):
    return ox.spec(ox.f16, shape=shape)


_LONG = range(1, 2**28)
SIGNATURES = {
    layer: (_spec(range(1, 4097), 4096), _spec(14336, 4096)),
    totals: (_spec(range(1, 2**22), 64),),
    saxpy: (_spec(_LONG), _spec(_LONG)),
}


@functools.cache
def _prebuilt(function: Callable) -> Callable:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "bundle.oxk")
        ox.build(path, {function: [SIGNATURES[function]]}, targets=[rt.default_device().target])
        return rt.load(path)[function.__name__]


def case(function: Callable, length: int) -> Case:
    shapes = [
        (length, *spec.shape[1:]) if type(spec.shape[0]) is range else spec.shape
        for spec in SIGNATURES[function]
    ]
    inputs = [torch.randn(shape, dtype=torch.float16, device="cuda") / 16 for shape in shapes]
    prebuilt, direct = (functools.partial(f, *inputs) for f in (_prebuilt(function), function))
    expected = direct()
    out = torch.empty_like(expected)
    return Case(
        name=f"{function.__name__}, {' x '.join(map(str, shapes[0]))}",
        work=sum(x.nbytes for x in (*inputs, out)),
        unit="GB/s",
        oxide=lambda: out.copy_(prebuilt()),
        baselines=[Baseline("the JIT", lambda: out.copy_(direct()), 0.98)],
        inputs=inputs,
        out=out,
        expected=expected.float(),
        # The matmul may be another variant, whose sums round otherwise.
        rtol=2**-8 * (function is layer),
        atol=2**-23 * (function is layer),
    )


CASES = [
    functools.partial(case, function, length)
    for function, lengths in {
        layer: (1, 37, 600, 4096),
        totals: (1000, 3_000_001),
        saxpy: (10_000, 100_000_007),
    }.items()
    for length in lengths
]
