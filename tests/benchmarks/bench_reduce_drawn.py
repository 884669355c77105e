"""Reductions and scans at drawn shapes, axes, dtypes and layouts, against PyTorch and a copy.

`OXIDE_FUZZ_SEED` draws others.
"""

import math
import os
import random
from functools import partial
from typing import NamedTuple

import torch

import harness
import oxide.kernels as ok
from harness import Baseline, Case, copy_baseline

COUNT, SEED = 80, 5821
SIZES = 10**4, 2**28
MAX_BYTES = 2**29
LARGE_BYTES = 2**27
"""The target against a copy holds from this many bytes moved."""
TORCH_STEPS = 2**16
"""PyTorch scans a longer column with one thread, and would take up most of the run."""

FUNCTIONS = {"sum": 4, "mean": 1, "var": 2, "max": 1, "argmax": 1, "cumsum": 6}
DTYPES = {"uint8": 1, "int32": 1, "int64": 1, "float16": 1, "bfloat16": 2, "float32": 6}
DTYPES |= {"float64": 2, "complex64": 1, "complex128": 1}
LAYOUTS = {"packed": 6, "transposed": 1, "sliced": 1, "stepped": 1}
"""Each with its share of the draws."""


class Problem(NamedTuple):
    function: str
    dtype: str
    shape: tuple[int, ...]
    axis: int | None
    layout: str = "packed"
    variants: tuple[str, ...] = ()
    """Those to time beside the default."""

    def __str__(self) -> str:
        along = "" if self.axis is None else f" along axis {self.axis}"
        notes = "" if self.layout == "packed" else f", {self.layout}"
        return f"{self.dtype} {self.function} of {' x '.join(map(str, self.shape))}{along}{notes}"


def drawn(chance: random.Random) -> Problem:
    """The size is uniform in its logarithm, as is each axis's part of it. A third are large."""

    def pick(shares: dict[str, int]) -> str:
        return chance.choices([*shares], [*shares.values()])[0]

    function, dtype = pick(FUNCTIONS), getattr(torch, name := pick(DTYPES))
    is_integer = not (dtype.is_floating_point or dtype.is_complex)
    if (is_integer and function in ("mean", "var")) or (dtype.is_complex and "max" in function):
        return drawn(chance)  # PyTorch has none.
    most = min(SIZES[1] // (4 if is_integer else 1), MAX_BYTES // dtype.itemsize)
    bits = chance.uniform(math.log2(chance.choice([SIZES[0], SIZES[0], most / 4])), math.log2(most))
    parts = [chance.random() for _ in range(chance.choice([1, 2, 2, 2, 3]))]
    shape = [max(round(2 ** (bits * part / sum(parts))), 2) for part in parts]
    if chance.random() < 0.5:  # As most programs' lengths are.
        shape = [n - n % 8 or n for n in shape]
    axis = chance.choice([*range(len(shape)), *[None] * (function != "cumsum")])
    layout = pick(LAYOUTS) if len(shape) > 1 else "packed"
    return Problem(function, name, tuple(shape), axis, layout)


def _input(problem: Problem) -> torch.Tensor:
    """Small integers, whose sums are exact in f32 in any order, and do not overflow an f16."""
    dtype, (*outer, last) = getattr(torch, problem.dtype), problem.shape

    def make(*shape: int) -> torch.Tensor:
        low, high = {torch.uint8: (0, 5), torch.float16: (-1, 2)}.get(dtype, (-4, 5))
        draw = partial(torch.randint, low, high, shape, device=harness.DEVICE, dtype=torch.int8)
        return (draw() + 1j * draw() if dtype.is_complex else draw()).to(dtype)

    match problem.layout:
        case "transposed":
            return make(*problem.shape[::-1]).permute(*reversed(range(len(problem.shape))))
        case "sliced":
            return make(*outer, last + 3)[..., 1:-2]
        case "stepped":
            return make(*outer, 2 * last)[..., ::2]
    return make(*problem.shape)


def _running_sums(x: torch.Tensor, axis: int) -> torch.Tensor:
    """By one flat scan, which takes PyTorch the same short time for any shape."""
    if x.is_complex():
        return torch.complex(*(_running_sums(part, axis).float() for part in (x.real, x.imag)))
    rows = x.movedim(axis, -1).to(torch.int32).contiguous()
    running = rows.view(-1).cumsum(0, dtype=torch.int32).view(rows.shape)
    return (running - (running[..., :1] - rows[..., :1])).movedim(-1, axis)


def case(problem: Problem, group: str = "") -> Case:
    name, axis, x = problem.function, problem.axis, _input(problem)
    options = {"correction": 0} if name == "var" else {}
    theirs = partial(getattr(torch, "amax" if name == "max" else name), dim=axis, **options)
    like = theirs(torch.empty(x.shape, dtype=x.dtype, device="meta"))
    out = torch.empty(like.shape, dtype=like.dtype, device=harness.DEVICE)
    is_half = x.is_floating_point() and x.itemsize == 2

    def reference() -> tuple[torch.Tensor, float]:
        exact = _running_sums(x, axis) if name == "cumsum" else theirs(x.float() if is_half else x)
        return exact.to(out.dtype).float() if is_half and "max" not in name else exact, atol

    # Only these two round before the end. PyTorch's scan of halves does too, so it is not checked.
    atol, rtol = (1e-4, 2 * torch.finfo(out.dtype).eps) if name in ("mean", "var") else (0.0, 0.0)
    # A stepped view's sectors hold twice its bytes.
    nbytes = x.nbytes * (2 if problem.layout == "stepped" else 1) + out.nbytes
    is_slow = name == "cumsum" and axis != x.ndim - 1 and x.shape[axis] > TORCH_STEPS
    is_large = nbytes >= LARGE_BYTES
    baselines = [copy_baseline(nbytes, 0.85 if is_large else None)] if is_large or is_slow else []
    if not is_slow:
        is_checked = not (is_half and name == "cumsum")
        baselines.append(Baseline("PyTorch", partial(theirs, x, out=out), 1.0, checked=is_checked))
    ours = partial(getattr(ok, name), x, axis, out=out)
    baselines += [Baseline(f"`{v}`", partial(ours, variant=v), None) for v in problem.variants]
    return Case(
        name=str(problem),
        work=nbytes,
        unit="GB/s",
        oxide=ours,
        baselines=baselines,
        inputs=[x],
        out=out,
        expected=reference,
        atol=atol,
        rtol=rtol,
        seconds=0.05,
        device_only=True,
        group=group or ("Large" if is_large else "Small"),
    )


CHOSEN = [
    *(
        Problem("sum", dtype, shape, None, layout, ("rows", "lines"))
        for dtype, shape, layout in (
            ("float32", (8192, 8190), "sliced"),
            ("float32", (2**17, 500), "sliced"),
            ("float32", (1024, 1024), "sliced"),
            ("float16", (8192, 8190), "sliced"),
        )
    ),
    *(
        Problem("sum", dtype, shape, axis, variants=variants)
        for axis, variants in enumerate([("columns", "folded_columns"), ("rows", "packed_rows")])
        for dtype, shape in (
            ("float32", (4095, 32_769)),
            ("float32", (134_000, 1001)),
            ("bfloat16", (134_000, 1001)),
        )
    ),
    Problem("sum", "float32", (2**23, 6), None, "sliced"),
    Problem("sum", "float32", (4096, 8192), None, "stepped"),
    *(Problem("var", dtype, (16_384, 4096), 0) for dtype in ("float16", "float32", "float64")),
    *(
        Problem("cumsum", "float32", (size,), 0, variants=("waves", "cluster"))
        for size in (10_000, 40_000, 100_000, 2**17, 200_000)
    ),
    *(
        Problem("cumsum", "float32", (2**27 // width, width), 0, variants=("teams", "half_teams"))
        for width in (4, 7, 32, 100, 1001, 4096, 12_000, 50_003)
    ),
]
"""Where the choice among variants is close, or a kernel is near one of its limits."""

_chance = random.Random(int(os.environ.get("OXIDE_FUZZ_SEED", SEED)))
CASES = [partial(case, drawn(_chance)) for _ in range(COUNT)]
CASES += [partial(case, problem, "Chosen") for problem in CHOSEN]
