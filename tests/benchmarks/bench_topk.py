"""ok.topk against PyTorch's, and against one read of the input."""

from functools import partial

import torch

import oxide.kernels as ok
from harness import Baseline, Case
from key_data import KINDS, keys

DTYPES = {"bf16": torch.bfloat16, "f32": torch.float32, "f64": torch.float64}
TARGET = 4.0


def _expected(x: torch.Tensor, k: int) -> tuple[torch.Tensor, float]:
    """PyTorch breaks ties in no stated order, so only its `k`th value is used."""
    threshold = x.topk(k).values[:, -1:]
    above, tied = x > threshold, x == threshold
    tied &= tied.cumsum(1, dtype=torch.int32) <= k - above.sum(1, keepdim=True, dtype=torch.int32)
    indices = (above | tied).nonzero()[:, 1].view(-1, k)
    order = x.gather(1, indices).sort(descending=True, stable=True).indices
    return indices.gather(1, order), 0.0


def topk(rows: int, length: int, k: int, kind: str = "uniform", dtype: str = "f32") -> Case:
    x = keys(kind, rows, length, dtype=DTYPES[dtype])
    if kind == "skewed":
        x = 1 - x  # So that the crowded end is the one that is selected.
    ours, theirs = ((x.new_empty(rows, k), x.new_empty(rows, k, dtype=torch.int64)) for _ in "ab")
    greatest = x.new_empty(())
    return Case(
        name=f"{dtype} top {k:,} of {rows:,} by {length:,}, {kind}",
        work=x.nbytes,
        unit="GB/s",
        oxide=lambda: ok.topk(x, k, out=ours),
        baselines=[
            Baseline("PyTorch", lambda: torch.topk(x, k, out=theirs), TARGET, checked=False),
            Baseline("one read", lambda: ok.max(x, out=greatest), None, checked=False),
        ],
        inputs=[x],
        out=ours[1],
        expected=partial(_expected, x, k),
        device_only=True,
    )


MAIN_SHAPES = [
    (1, 2**28, 100),
    (64, 128_256, 50),
    (16_384, 4096, 50),
    (10**6, 64, 8),
    (1, 10**4, 100),
]
OTHER_SHAPES = [
    *((1, length, 100) for length in (10**5, 10**6, 2**24)),
    *((1, 2**28, k) for k in (10**4, 10**6)),
    (64, 128_256, 2048),
    (512, 50_257, 40),
    (4096, 16_384, 128),
    (16_384, 4096, 8),
    (2**16, 1000, 5),
    (2**18, 256, 8),
    (2**18, 256, 64),
]
CASES = [
    *(partial(topk, *shape, kind) for shape in MAIN_SHAPES for kind in KINDS),
    *(partial(topk, *shape) for shape in OTHER_SHAPES),
    *(partial(topk, *shape, dtype="bf16") for shape in MAIN_SHAPES[:4]),
    partial(topk, 1, 2**27, 100, dtype="f64"),
]
