"""Kernels written with NumPy's vectors, against the same written out in scalars."""

from collections.abc import Callable, Sequence
from functools import partial

import torch

import harness
import small_array_kernels as kernels
from harness import Baseline, Case

TARGET = 0.97
PAIRS_AT_ONCE = 2**24
"""Pairs in one step of a reference, whose temporaries have three f64s for each."""


def uniform(
    low: float, high: float, *shape: int, dtype: torch.dtype = torch.float32
) -> torch.Tensor:
    return torch.rand(shape, dtype=dtype, device=harness.DEVICE) * (high - low) + low


def case(kernel: str, inputs: Sequence[torch.Tensor], count: int, **facts) -> Case:
    out = torch.empty(count, 3, dtype=inputs[0].dtype, device=harness.DEVICE)
    vectors, scalars = (getattr(kernels, name) for name in (kernel, f"{kernel}_in_scalars"))
    return Case(
        oxide=lambda: vectors.over(count)(*inputs, out),
        baselines=[Baseline("scalars", lambda: scalars.over(count)(*inputs, out), TARGET)],
        inputs=inputs,
        out=out,
        device_only=True,
        **facts,
    )


def in_parts(reference: Callable, count: int, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The results and the tolerances that `reference` gives for slices of `count` rows."""
    step = PAIRS_AT_ONCE // width
    parts = [reference(slice(start, start + step)) for start in range(0, count, step)]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def nbody(count: int) -> Case:
    positions, masses = uniform(-1, 1, count, 3), uniform(0, 2 / count, count)

    def reference(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        apart = positions.double() - positions[rows, None].double()
        terms = apart * (masses * (apart.square().sum(2) + kernels.SOFTENING) ** -1.5)[..., None]
        return terms.sum(1), 2e-4 * terms.abs().sum(1)

    return case(
        "nbody",
        (positions, masses),
        count,
        name=f"n-body, {count:,} bodies",
        work=count**2,
        unit="G steps/s",
        expected=partial(in_parts, reference, count, count),
    )


def rays(count: int, sphere_count: int) -> Case:
    origins = uniform(-1, 1, count, 3)
    directions = torch.nn.functional.normalize(torch.randn_like(origins))
    spheres = torch.cat((uniform(-10, 10, sphere_count, 3), uniform(0.3, 1, sphere_count, 1)), 1)

    def reference(rows: slice) -> tuple[torch.Tensor, torch.Tensor]:
        origin, direction = origins[rows].double(), directions[rows].double()
        offsets = spheres[:, :3] - origin[:, None]
        along = (offsets * direction[:, None]).sum(2)
        gaps = along**2 - offsets.square().sum(2) + spheres[:, 3].double() ** 2
        distances = along - gaps.sqrt()  # NaN for a miss.
        nearest = torch.where(distances > 0, distances, kernels.FAR).amin(1, keepdim=True)
        # Rounding decides whether a ray that grazes a sphere, or starts on it, hits it.
        is_unsure = ((gaps.abs() < 0.01) | (distances.abs() < 0.01)).any(1, keepdim=True)
        tolerance = torch.where(is_unsure, 2 * kernels.FAR, 5e-3).expand(-1, 3)
        return origin + nearest * direction, tolerance

    return case(
        "rays",
        (origins, directions, spheres),
        count,
        name=f"{count:,} rays and {sphere_count} spheres",
        work=count * sphere_count,
        unit="G steps/s",
        expected=partial(in_parts, reference, count, sphere_count),
    )


def solve(count: int, dtype: torch.dtype) -> Case:
    # One element dominates each row, in a column that varies, so every order of pivots is met.
    columns = uniform(0, 1, count, 3, 1).argsort(1) == torch.arange(3, device=harness.DEVICE)
    a, x = uniform(-1, 1, count, 3, 3, dtype=dtype) + 5 * columns, uniform(-1, 1, count, 3).double()
    b = (a * x[:, None]).sum(2).to(dtype)
    return case(
        "solve",
        (a, b),
        count,
        name=f"f{8 * a.itemsize} 3x3 solves, {count:,} systems",
        work=a.nbytes + 2 * b.nbytes,
        unit="GB/s",
        expected=x,
        atol=32 * torch.finfo(dtype).eps,
    )


CASES = [
    partial(nbody, 2**16),
    partial(rays, 2**20, 256),
    partial(solve, 2**22, torch.float32),
    partial(solve, 2**22, torch.float64),
]
