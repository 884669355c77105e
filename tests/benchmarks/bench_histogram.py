"""ok.histogram and ok.bincount against CUB, which counts in 32 bits, and against PyTorch.

The times of `bincount` include its wait for the device, and so do those of PyTorch's.
"""

from functools import partial

import torch

import cub
import oxide.kernels as ok
from harness import Baseline, Case
from key_data import KINDS, keys

SIZE = 2**28
SIZES = 10**4, 10**6, 2**24, SIZE
DTYPES = {"u8": torch.uint8, "i32": torch.int32, "f32": torch.float32, "f16": torch.float16}
TARGET = 1.25
CUB_BINS = 10**6
"""With more, the copy of the bins that CUB has for each CTA would take tens of gigabytes."""
_PART = 2**26
"""The keys that are drawn or counted at once, so that the temporaries stay small."""


def _keys(kind: str, size: int, bins: int, dtype: str) -> torch.Tensor:
    """Integers under `bins`. Floats are in the middle of a bin, where no rounding matters."""
    drawn = keys(kind, min(size, _PART)).double().mul_(bins).floor_()
    drawn = drawn.add_(0.5 * DTYPES[dtype].is_floating_point).to(DTYPES[dtype])
    repeats = size // len(drawn)
    return drawn.repeat_interleave(repeats) if kind == "sorted" else drawn.repeat(repeats)


def _counts(x: torch.Tensor, bins: int) -> tuple[torch.Tensor, float]:
    """By sorting, since PyTorch's atomics take long where few of many bins are hit."""
    counts = torch.zeros(bins, dtype=torch.int64, device=x.device)
    for part in x.split(_PART):
        found, each = part.int().unique(return_counts=True)
        counts[found.long()] += each
    return counts, 0.0


def _counting(name: str, x: torch.Tensor, dtype: str, bins: int, ours) -> Case:
    greatest = x.new_empty(())
    baselines = [Baseline("one read", lambda: ok.max(x, out=greatest), None, checked=False)]
    if bins <= CUB_BINS and dtype != "f16":
        theirs = x.new_empty(bins, dtype=torch.int32)
        ends = map(float if x.is_floating_point() else int, (0, bins))
        run = cub.bind(f"histogram_{dtype}", x, theirs, bins, *ends)
        baselines.insert(0, Baseline("CUB", lambda: (run(), theirs)[1], TARGET, allocates=True))
    return Case(
        name=name,
        work=x.nbytes,
        unit="GB/s",
        oxide=ours,
        baselines=baselines,
        inputs=[x],
        out=x.new_empty(bins, dtype=torch.int64),
        expected=partial(_counts, x, bins),
        allocates=True,
    )


def histogram(dtype: str, kind: str, bins: int, size: int = SIZE) -> Case:
    x = _keys(kind, size, bins, dtype)
    name = f"histogram of {size:,} {kind} {dtype} in {bins:,} bins"
    return _counting(name, x, dtype, bins, lambda: ok.histogram(x, bins, (0, bins))[0])


def bincount(dtype: str, kind: str, bins: int, size: int = SIZE, is_given: bool = True) -> Case:
    x, minlength = _keys(kind, size, bins, dtype), bins * is_given
    x[-1] = bins - 1
    name = f"bincount of {size:,} {kind} {dtype} in {bins:,} bins"
    name += "" if is_given else ", with no minlength"
    return _counting(name, x, dtype, bins, lambda: ok.bincount(x, minlength=minlength))


def weighted(kind: str, bins: int, size: int = SIZE // 4) -> Case:
    """The weights are multiples of 2^-16, so that every order of f64 additions gives one sum."""
    x = _keys(kind, size, bins, "i32")
    weights = torch.randn(size, device=x.device).mul_(2**16).round_().div_(2**16)
    theirs = partial(torch.bincount, x, weights, bins)
    return Case(
        name=f"bincount of {size:,} {kind} i32 in {bins:,} bins, with f32 weights",
        work=x.nbytes + weights.nbytes,
        unit="GB/s",
        oxide=lambda: ok.bincount(x, weights, bins),
        baselines=[Baseline("PyTorch, in f32", theirs, None, checked=False)],
        inputs=[x, weights],
        out=x.new_empty(bins, dtype=torch.float64),
        expected=lambda: (torch.bincount(x, weights.double(), bins), 0.0),
        allocates=True,
    )


CASES = [
    *(partial(histogram, "u8", kind, 256, size=2**30) for kind in KINDS),
    *(partial(histogram, "f32", kind, 256, size=size) for size in SIZES for kind in KINDS),
    *(partial(histogram, "u8", "uniform", 256, size=size) for size in SIZES),
    *(partial(histogram, dtype, "uniform", 256) for dtype in ("i32", "f16")),
    *(partial(histogram, "f32", "uniform", bins) for bins in (2, 4096, 10**5)),
    *(partial(bincount, "i32", kind, bins) for bins in (256, 10**5, 10**7) for kind in KINDS),
    *(partial(bincount, "i32", "uniform", bins) for bins in (2, 40_000, 250_000, 10**6)),
    *(partial(bincount, "i32", "uniform", 1000, size=size, is_given=False) for size in SIZES),
    *(partial(weighted, kind, 256) for kind in ("uniform", "sorted")),
    *(partial(weighted, "uniform", bins) for bins in (10**4, 10**6)),
]
