"""ok.map against a copy of as many bytes, and a fused expression against PyTorch."""

import functools
from functools import partial

import torch

import harness
import oxide.kernels as ok
from harness import Baseline, Case, copy_baseline

SIDE = 8192
COPY_TARGETS = {"misaligned": 0.85, "odd width": 0.85, "transposed": 0.75, "NCHW to NHWC": 0.75}
DTYPES = {
    "u8": torch.uint8,
    "bf16": torch.bfloat16,
    "f32": torch.float32,
    "f64": torch.float64,
}


def _random(dtype: str, *shape: int) -> torch.Tensor:
    """Integers whose sums are exact in every dtype."""
    return torch.randint(100, shape, dtype=DTYPES[dtype], device=harness.DEVICE)


def _operands(dtype: str, layout: str, side: int) -> tuple[torch.Tensor, ...]:
    """Two inputs and an output. Those of bytes have twice the side, so as not to be brief."""
    n, make = side * (2 if dtype == "u8" else 1), partial(_random, dtype)
    match layout:
        case "contiguous":
            return tuple(make(n * n + 7) for _ in range(3))
        case "in place":
            return (x := make(n, n)), make(n, n), x
        case "misaligned":
            return tuple(make(n * n + offset)[offset:] for offset in (1, 3, 5))
        case "odd width":
            return make(n, n + 1), make(n + 1), make(n, n + 1)
        case "transposed":
            return make(n, n).T, make(), make(n, n)
        case "NCHW to NHWC":
            return make(n // 64, 64, n).mT, make(64), make(n // 64, n, 64)
        case "a row broadcast":
            return make(n, n), make(n), make(n, n)
        case "a column broadcast":
            return make(n, n), make(n, 1), make(n, n)
        case "rows of 64":
            return make(n * n // 64, 64), make(64), make(n * n // 64, 64)
        case "rows of 3":
            return make(n * n // 4, 3), make(3), make(n * n // 4, 3)
        case "four axes":
            shape = n // 64, 64, 16, n // 16
            return make(*shape), make(64, 1, n // 16), make(*shape)
    raise ValueError(f"there is no layout {layout!r}")


def add(dtype: str, layout: str, side: int = SIDE) -> Case:
    a, b, out = _operands(dtype, layout, side)
    moved = a.nbytes + b.nbytes + out.nbytes
    return Case(
        name=f"{dtype} add, {layout}",
        work=moved,
        unit="GB/s",
        oxide=lambda: ok.map(lambda x, y: x + y, a, b, out=out),
        baselines=[
            copy_baseline(moved, COPY_TARGETS.get(layout, 0.92)),
            Baseline("PyTorch", lambda: torch.add(a, b, out=out), None),
        ],
        inputs=[a, b],
        out=out,
        expected=a.float() + b.float(),
        initial=a.clone() if out is a else None,
    )


def expression(a, b, c):
    """Five operations, on numbers or on tensors."""
    return abs(a * b + c) * 0.5 - a


@functools.cache
def _compiled():
    return torch.compile(expression, dynamic=False)


def fused(dtype: str, side: int = SIDE) -> Case:
    a, b, c = (_random(dtype, side, side) / 16 - 3 for _ in range(3))
    out = torch.empty_like(a)
    magnitude = (abs(a * b) + abs(c) + abs(a)).float()
    return Case(
        name=f"{dtype} `abs(a * b + c) * 0.5 - a`",
        work=4 * a.nbytes,
        unit="GB/s",
        oxide=lambda: ok.map(expression, a, b, c, out=out),
        baselines=[
            copy_baseline(4 * a.nbytes, 0.92),
            Baseline("PyTorch", lambda: expression(a, b, c), 3.0, allocates=True),
            Baseline("torch.compile", lambda: _compiled()(a, b, c), 1.0, allocates=True),
        ],
        inputs=[a, b, c],
        out=out,
        expected=expression(a.float(), b.float(), c.float()),  # Exact, for these sixteenths.
        atol=0.0 if dtype == "f32" else 2 * torch.finfo(a.dtype).eps * magnitude,
    )


CASES = [
    *(partial(fused, dtype) for dtype in ("bf16", "f32")),
    *(
        partial(add, dtype, layout)
        for layout in ("contiguous", "misaligned", "transposed")
        for dtype in DTYPES
    ),
    *(
        partial(add, dtype, layout)
        for layout in ("a row broadcast", "a column broadcast", "odd width", "NCHW to NHWC")
        for dtype in ("bf16", "f32")
    ),
    *(
        partial(add, "f32", layout)
        for layout in ("in place", "rows of 64", "rows of 3", "four axes")
    ),
]
