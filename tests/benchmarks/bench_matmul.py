"""ok.matmul of bf16 and f16 against cuBLAS, over many shapes."""

import functools
import math
from collections.abc import Callable

import torch

import oxide.kernels as ok
from harness import Baseline, Case

MEDIAN_TARGETS = {"cuBLAS": 1.0}
NAMES = {torch.bfloat16: "bf16", torch.float16: "f16"}

SHAPES = {
    "square": [(n, n, n) for n in (512, 1024, 2048, 3072, 4096, 8192, 16384)],
    "layer": [(8192, 768, 2304), (8192, 3072, 768), (2048, 4096, 14336), (2048, 14336, 4096)],
    "few rows": [(1, 8192, 8192), (8, 4096, 14336), (32, 14336, 4096), (128, 8192, 8192)],
    "deep": [(512, 32768, 512), (128, 262144, 128)],
    "ragged": [(3000, 3000, 3000), (4097, 4095, 4099), (1000, 776, 50264)],
    "batched": [(64, 512, 512, 512), (96, 1024, 64, 1024), (8, 2048, 2048, 2048)],
}
"""Any batch, then the rows, the depth and the columns."""
WITH_WEIGHTS = ("layer", "few rows")
"""Here `b` is transposed, as a PyTorch layer keeps it."""


def by_library(a: torch.Tensor, b: torch.Tensor, c: torch.Tensor) -> None:
    ok.matmul(a, b, out=c)


def operands(shape: tuple[int, ...], transposed: bool, dtype: torch.dtype) -> list[torch.Tensor]:
    *batch, rows, depth, cols = shape
    a = torch.randn(*batch, rows, depth, dtype=dtype, device="cuda")
    b = torch.randn(*batch, *(depth, cols)[:: -1 if transposed else 1], dtype=dtype, device="cuda")
    return [a, b.mT if transposed else b, a.new_empty(*batch, rows, cols)]


def product(
    shape: tuple[int, ...],
    transposed: bool,
    dtype: torch.dtype = torch.bfloat16,
    target: float = 0.85,
    matmul: Callable = by_library,
    whose: str = "",
) -> Case:
    a, b, c = operands(shape, transposed, dtype)
    theirs = torch.mm if c.ndim == 2 else torch.bmm
    spelling = f"`{'a @ b.T' if transposed else 'a @ b'}`, {' x '.join(map(str, shape))}"
    return Case(
        name=f"{whose} {NAMES[dtype]} {spelling}".strip(),
        work=2 * math.prod(shape),
        unit="TFLOP/s",
        oxide=lambda: matmul(a, b, c),
        baselines=[Baseline("cuBLAS", lambda: theirs(a, b, out=c), target)],
        inputs=[a, b],
        out=c,
        expected=a.float() @ b.float(),
        # One bf16 step, and room for cuBLAS to round partial sums, whose size is about sqrt(depth).
        rtol=2**-7,
        atol=math.sqrt(shape[-2]) * 2**-5,
        seconds=0.4,
    )


HEADLINE = [(n, n, n) for n in (2048, 4096, 8192)]
CASES = [
    *(functools.partial(product, s, t, target=0.98) for s in HEADLINE for t in (False, True)),
    *(
        functools.partial(product, shape, kind in WITH_WEIGHTS, [*NAMES][at % 2])
        for kind, shapes in SHAPES.items()
        for at, shape in enumerate(shapes)
        if shape not in HEADLINE
    ),
]
