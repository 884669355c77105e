"""The cases of `start_time.py`. Making one puts its inputs on the GPU, and calls no contender."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from tables import OPENING

_TOLERANCES = {torch.bfloat16: 1e-2, torch.float16: 2e-3, torch.float32: 1e-4}


class FirstCall(NamedTuple):
    """Each contender gives its result. The peer's is the reference, on inputs in f64."""

    oxide: Callable[..., torch.Tensor]
    peer: Callable[..., torch.Tensor]
    inputs: list[torch.Tensor]
    statistic: Callable[[torch.Tensor], torch.Tensor] | None = None
    """What is compared, if the contenders' elements differ."""
    tolerance: float | None = None
    prebuilt: Callable[..., torch.Tensor] | None = None

    def check(self, result: torch.Tensor) -> None:
        """Raises `AssertionError` if the relative error of `result` is too large, or is NaN."""
        tolerance = self.tolerance or _TOLERANCES.get(result.dtype, 0.0)
        got, want = result.double(), self.peer(*(x.double() for x in self.inputs)).double()
        assert got.shape == want.shape, f"the shape is {got.shape}, not {want.shape}"
        if self.statistic is not None:
            got, want = self.statistic(got), self.statistic(want)
        error = float((got - want).norm() / want.norm())
        assert error <= tolerance, f"the relative error is {error:.2g}"


def _normal(dtype: torch.dtype, *shapes: tuple[int, ...]) -> list[torch.Tensor]:
    return [torch.randn(shape, dtype=dtype, device="cuda") for shape in shapes]


def _case(oxide, peer, dtype: torch.dtype, *shapes: tuple[int, ...], **more):
    return lambda: FirstCall(oxide, peer, _normal(dtype, *shapes), **more)


def _library(name: str, *leading, **options):
    """Looks the function up during the call, since that may import its family."""
    return lambda *arrays: getattr(ok, name)(*leading, *arrays, **options)


def _conv2d(dtype: torch.dtype) -> FirstCall:
    inputs = _normal(dtype, (32, 128, 56, 56), (128, 128, 3, 3))
    inputs = [x.contiguous(memory_format=torch.channels_last) for x in inputs]
    return FirstCall(_library("conv2d", padding=1), partial(F.conv2d, padding=1), inputs)


def _moments(x: torch.Tensor) -> torch.Tensor:
    return torch.stack([(x**power).mean() for power in (1, 2, 3)])


def _round_trip(x: torch.Tensor) -> torch.Tensor:
    blocks = x.view(-1, 128)
    scales = blocks.abs().amax(1, keepdim=True) / 127
    return ((blocks / scales).round().to(torch.int8) * scales).view(x.shape)


@ox.kernel
def _saxpy(a, x: ox.Array, y: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = a * x[i] + y[i]


@ox.kernel
def _jacobi(x: ox.Array, out: ox.Disjoint):
    i, j = ox.index_2d()
    if i < out.shape[0] and j < out.shape[1]:
        out[i, j] = (x[i, j + 1] + x[i + 2, j + 1] + x[i + 1, j] + x[i + 1, j + 2]) / 4


@ox.kernel(block=(16, 16))
def _tiled_matmul(a: ox.Array, b: ox.Array, out: ox.Disjoint):
    tile_a, tile_b = ox.shared((16, 16), ox.f32), ox.shared((16, 16), ox.f32)
    x, y = ox.thread_idx.x, ox.thread_idx.y
    row, column = ox.index_2d()
    total = ox.f32(0)
    for first in range(0, a.shape[1], 16):
        tile_a[y, x], tile_b[y, x] = a[row, first + x], b[first + y, column]
        ox.block.sync()
        for k in range(16):
            total += tile_a[y, k] * tile_b[k, x]
        ox.block.sync()
    out[row, column] = total


def _launched(kernel: ox.Kernel, shape: tuple[int, ...], *numbers: float):
    def call(*arrays: torch.Tensor) -> torch.Tensor:
        out = rt.empty_like(arrays[0], shape)
        kernel.over(shape)(*numbers, *arrays, out)
        return out

    return call


_F32, _LONG, _SQUARE, _HEADS = torch.float32, (2**24,), (4096, 4096), (2, 16, 2048, 128)
_HALVES = {"f16": torch.float16, "bf16": torch.bfloat16}

CASES: dict[str, Callable[[], FirstCall]] = {
    **{
        f"matmul, {name}": _case(_library("matmul"), torch.matmul, dtype, _SQUARE, _SQUARE)
        for name, dtype in _HALVES.items()
    },
    **{
        f"attention, {name}": _case(
            _library("attention", causal=True),
            partial(F.scaled_dot_product_attention, is_causal=True),
            dtype,
            *[_HEADS] * 3,
        )
        for name, dtype in _HALVES.items()
    },
    **{f"conv2d, {name}": partial(_conv2d, dtype) for name, dtype in _HALVES.items()},
    "cumsum, f32": _case(_library("cumsum"), partial(torch.cumsum, dim=0), _F32, _LONG),
    "sum, f32": _case(_library("sum", axis=1), partial(torch.sum, dim=1), _F32, (4, 2**22)),
    "softmax, f32": _case(_library("softmax"), partial(torch.softmax, dim=-1), _F32, _SQUARE),
    "layer_norm, f32": _case(
        _library("layer_norm"),
        lambda x, *affine: F.layer_norm(x, x.shape[1:], *affine),
        _F32,
        *(_SQUARE, _SQUARE[:1], _SQUARE[:1]),
    ),
    "map, f32": _case(
        _library("map", lambda x, y: x * y + 1), lambda x, y: x * y + 1, _F32, *[_LONG] * 2
    ),
    "quantize and dequantize, f32": _case(
        lambda x: ok.dequantize(ok.quantize(x, ox.i8, block=128)),
        _round_trip,
        _F32,
        _SQUARE,
        tolerance=1e-3,
    ),
    "random.normal, f32": _case(
        lambda x: ok.random.normal(seed=1, out=x),
        lambda x: torch.empty_like(x).normal_(),
        _F32,
        _LONG,
        statistic=_moments,
        tolerance=1e-2,
    ),
    "A user's SAXPY": _case(
        _launched(_saxpy, _LONG, 2.0), lambda x, y: torch.add(y, x, alpha=2), _F32, _LONG, _LONG
    ),
    "A user's Jacobi step": _case(
        _launched(_jacobi, (4094, 4094)),
        lambda x: (x[:-2, 1:-1] + x[2:, 1:-1] + x[1:-1, :-2] + x[1:-1, 2:]) / 4,
        _F32,
        _SQUARE,
    ),
    "A user's tiled matmul": _case(
        _launched(_tiled_matmul, (256, 256)), torch.matmul, _F32, (256, 256), (256, 256)
    ),
    OPENING: _case(lambda x: rt.view(x).owner, lambda x: x, _F32, (1,)),
}
