"""ok.prod and ok.cumprod against PyTorch."""

from functools import partial

import torch

import oxide.kernels as ok
from harness import Baseline, Case

SHAPES = {None: (2**28,), 1: (2**16, 2**12), 0: (2**8, 2**20)}
"""For each axis."""
SCALINGS = 64
"""About so many factors of a product are 2 or 1/2 in size, so no part of it overflows."""


def factors(shape: tuple[int, ...], length: int) -> torch.Tensor:
    """Signed powers of two, whose products are exact in any order."""
    chance, share = torch.rand(shape, device="cuda"), SCALINGS / length
    sizes = torch.where(chance < share / 2, 2.0, torch.where(chance < share, 0.5, 1.0))
    return torch.where(torch.rand_like(chance) < 0.5, -sizes, sizes)


def case(name: str, axis: int | None) -> Case:
    shape, dim = SHAPES[axis], axis or 0
    x = factors(shape, shape[dim])
    ours, theirs = getattr(ok, name), getattr(torch, name)
    expected = theirs(x, dim, dtype=torch.float64)
    out = torch.empty_like(expected, dtype=x.dtype)
    where = "of 2^28" if axis is None else f"along axis {axis} of {shape[0]:,} by {shape[1]:,}"
    return Case(
        name=f"f32 {name} {where}",
        work=x.nbytes + out.nbytes,
        unit="GB/s",
        oxide=lambda: ours(x, axis, out=out),
        baselines=[Baseline("PyTorch", lambda: theirs(x, dim, out=out), target=None)],
        inputs=[x],
        out=out,
        expected=expected,
        atol=0,
    )


CASES = [partial(case, name, axis) for name in ("prod", "cumprod") for axis in SHAPES]
