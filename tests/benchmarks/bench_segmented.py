"""ok.segmented_reduce on several mixes of lengths, against a copy of as many bytes and PyTorch."""

import operator
from functools import partial

import torch

import harness
import oxide.kernels as ok
from harness import Baseline, Case, copy_baseline

SIZE = 2**28
LARGE = 2**24
"""The target holds from this size. Below it, the time is mostly that of the launches."""
MIXES = "1", "4", "16", "100", "1000", "100000", "one", "empty", "giant", "power law", "drawn"
TORCH_MIXES = "16", "100", "1000"
"""With the others, PyTorch would take up most of the run."""


def _lengths(mix: str, size: int) -> torch.Tensor:
    """They add up to about `size`, unless nearly all are 0."""
    ones = partial(torch.ones, dtype=torch.int64, device=harness.DEVICE)
    uniform = partial(torch.rand, device=harness.DEVICE)
    match mix:
        case "one":
            return size * ones(1)
        case "empty":
            return (uniform(size // 4) < 1e-3).long() * 100
        case "giant":
            return torch.cat([ones(size // 16), size * 7 // 8 * ones(1), ones(size // 16)])
        case "power law":
            return (1 / uniform(size // 16)).clamp(max=size // 8).long()
        case "drawn":
            return (uniform(size // 32) * 65).long()
    return int(mix) * ones(max(size // int(mix), 1))


def case(
    mix: str,
    size: int = SIZE,
    dtype: str = "float32",
    index: str = "int32",
    start: int = 0,
    variant: str | None = None,
) -> Case:
    size //= 4 if mix == "1" else 1  # Or the reference would not fit beside the other workers'.
    ends = _lengths(mix, size).cumsum(0).clamp(max=size)
    bounds = torch.cat([ends.new_zeros(1), ends])
    offsets, count = bounds.to(getattr(torch, index)), int(ends[-1])
    # Sums of these are exact in f32, in any order.
    x = torch.randint(-4, 5, (start + count,), device=harness.DEVICE, dtype=torch.int8)
    x = x.to(getattr(torch, dtype))[start:]
    out = x.new_empty(len(ends))

    def reference() -> tuple[torch.Tensor, float]:
        running = torch.cat([x.new_zeros(1), x]).cumsum(0, dtype=torch.int32)
        return running[bounds].diff().to(out.dtype).float(), 0.0

    nbytes = x.nbytes + offsets.nbytes + out.nbytes
    baselines = [copy_baseline(nbytes, 0.75 if size >= LARGE else None)]
    if mix in TORCH_MIXES and dtype == "float32":
        theirs = partial(torch.segment_reduce, x, "sum", offsets=offsets, unsafe=True)
        baselines.append(Baseline("PyTorch", theirs, None, allocates=True))
    notes = "".join(f", {note}" for note in ("misaligned" * start, variant) if note)
    return Case(
        name=f"{dtype} sums of {size:,} with {index} offsets, lengths: {mix}{notes}",
        work=nbytes,
        unit="GB/s",
        oxide=lambda: ok.segmented_reduce(operator.add, x, offsets, 0, out=out, variant=variant),
        baselines=baselines,
        inputs=[x, offsets],
        out=out,
        expected=reference,
        seconds=0.1,
        device_only=True,
        group="Large" if size >= LARGE else "Small",
    )


CASES = [
    *(partial(case, mix) for mix in MIXES),
    *(partial(case, mix, index="int64") for mix in ("1", "empty", "power law")),
    *(partial(case, "power law", dtype=dtype) for dtype in ("float16", "int32", "float64")),
    partial(case, "power law", start=1),
    partial(case, "power law", variant="striped"),
    *(partial(case, mix, size=size) for size in (2**24, 10**6, 10**4) for mix in ("16", "giant")),
]
