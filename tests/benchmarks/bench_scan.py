"""ok.cumsum and ok.scan against a copy, which moves the same bytes, and against CUB and PyTorch."""

import math
from functools import partial

import torch

import cub
import oxide.kernels as ok
from harness import Baseline, Case

SIZE = 2**28
WIDTHS = (4, 7, 32, 100, 1001, 4096, 12_000, 100_003, 2**20)
TORCH_WIDTHS = {0: 2**16, 1: 100}
"""For each axis, the width below which PyTorch would take up most of the run."""


def _copy(x: torch.Tensor, y: torch.Tensor, target: float) -> Baseline:
    return Baseline("device copy", lambda: y.copy_(x), target=target, expected=x)


def _small_integers(*shape: int) -> torch.Tensor:
    """Their sums stay far below 2^24, so they are exact in f32 in any order."""
    return torch.randint(-4, 5, shape, device="cuda", dtype=torch.int32)


def flat_f32() -> Case:
    x = torch.randn(SIZE, device="cuda")
    y = torch.empty_like(x)
    return Case(
        name="f32 cumsum of 2^28",
        work=x.nbytes + y.nbytes,
        unit="GB/s",
        oxide=lambda: ok.cumsum(x, out=y),
        baselines=[
            Baseline("CUB", cub.bind("inclusive_sum_f32", x, y), target=1.18),
            _copy(x, y, 0.96),
        ],
        inputs=[x],
        out=y,
        expected=x.cumsum(0, dtype=torch.float64),
        # The running total is about sqrt(n), and may be rounded once for every tile.
        atol=math.sqrt(x.numel()) * 2**-13,
    )


def flat_i32() -> Case:
    x = _small_integers(SIZE)
    y = torch.empty_like(x)
    return Case(
        name="i32 cumsum of 2^28, into i32",
        work=x.nbytes + y.nbytes,
        unit="GB/s",
        oxide=lambda: ok.cumsum(x, out=y),
        baselines=[_copy(x, y, 0.96)],
        inputs=[x],
        out=y,
        expected=x.cumsum(0),
        atol=0,
    )


def _latest_nonzero(earlier, later):
    return later if later != 0 else earlier


def flat_with_an_operator() -> Case:
    """Fills each gap with the value before it, which does not commute."""
    x = torch.randn(SIZE, device="cuda") * (torch.rand(SIZE, device="cuda") < 1e-4)
    y = torch.empty_like(x)
    is_set = x != 0
    return Case(
        name="f32 scan of 2^28 with a user's operator",
        work=x.nbytes + y.nbytes,
        unit="GB/s",
        oxide=lambda: ok.scan(_latest_nonzero, x, 0.0, out=y),
        baselines=[_copy(x, y, 0.96)],
        inputs=[x],
        out=y,
        expected=torch.cat([x.new_zeros(1), x[is_set]])[is_set.cumsum(0)],
        atol=0,
    )


def _sums_along_rows(x: torch.Tensor) -> torch.Tensor:
    """By one flat scan, which takes PyTorch the same short time for any shape."""
    running = x.contiguous().view(-1).cumsum(0, dtype=x.dtype).view(x.shape)
    return running - (running[:, :1] - x[:, :1])


def along(axis: int, width: int) -> Case:
    whole = _small_integers(SIZE // width, width)
    expected = _sums_along_rows(whole) if axis else _sums_along_rows(whole.T).T
    x = whole.float()
    y = torch.empty_like(x)
    baselines = [_copy(x, y, 0.70)]
    if width >= TORCH_WIDTHS[axis]:
        baselines.append(Baseline("PyTorch", lambda: torch.cumsum(x, axis, out=y), target=None))
    return Case(
        name=f"f32 cumsum along axis {axis} of {len(x):,} by {width:,}",
        work=x.nbytes + y.nbytes,
        unit="GB/s",
        oxide=lambda: ok.cumsum(x, axis, out=y),
        baselines=baselines,
        inputs=[x],
        out=y,
        expected=expected.float().contiguous(),
        atol=0,
    )


CASES = [
    flat_f32,
    flat_i32,
    flat_with_an_operator,
    *(partial(along, axis, width) for axis in (1, 0) for width in WIDTHS),
]
