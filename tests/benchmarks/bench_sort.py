"""ok.sort and ok.argsort against CUB's radix sort and PyTorch's sort."""

from functools import partial

import torch

import cub
import oxide.kernels as ok
from harness import Baseline, Case
from key_data import KINDS, keys

DTYPES = {"bf16": torch.bfloat16, "i32": torch.int32, "f32": torch.float32, "i64": torch.int64}
SIZES = 10**4, 10**5, 10**6, 2**22, 2**24, 2**28
LARGE = 2**24
ROW_LENGTHS = 32, 100, 1000, 4096, 12_000, 20_000, 100_000
ROWS_SIZE = 2**25


def _case(indices: bool, kind: str, dtype: str, shape: tuple[int, ...], axis: int = -1) -> Case:
    x = keys(kind, *shape, dtype=DTYPES[dtype])
    theirs = torch.empty_like(x), torch.empty_like(x, dtype=torch.int64)
    out, function = theirs[indices], ok.argsort if indices else ok.sort
    is_flat, is_large = len(shape) == 1, x.numel() >= LARGE
    target = (1.5 if indices else 2.5 if is_large else None) if is_flat else 2.0
    baselines = [
        Baseline("PyTorch", lambda: torch.sort(x, stable=True, dim=axis, out=theirs), target)
    ]
    if is_flat and not indices and dtype != "bf16":
        call = cub.bind(f"sort_keys_{dtype}", x, out)
        baselines.insert(0, Baseline("CUB", call, 1.3 if is_large else 1.0))
    if "radix" in ok.variants(function, x, axis)[0]:
        ballots = partial(function, x, axis, out=out, variant="radix-ballots")
        baselines.append(Baseline("`radix-ballots`", ballots, None))
    lengths = " by ".join(f"{length:,}" for length in shape)
    return Case(
        name=f"{dtype} {function.__name__} of {lengths}{', columns' * (axis == 0)}, {kind}",
        work=x.numel(),
        unit="G elements/s",
        oxide=lambda: function(x, axis, out=out),
        baselines=baselines,
        inputs=[x],
        out=out,
        expected=lambda: (x.sort(stable=True, dim=axis)[indices], 0.0),
        device_only=True,
    )


def flat(indices: bool, kind: str, dtype: str, size: int) -> Case:
    return _case(indices, kind, dtype, (size,))


def rows(indices: bool, length: int, axis: int = 1, size: int = ROWS_SIZE) -> Case:
    shape = max(size // length, 2), length
    return _case(indices, "uniform", "f32", shape if axis else shape[::-1], axis)


CASES = [
    *(partial(flat, False, "uniform", "i32", size=size) for size in SIZES),
    *(partial(flat, False, kind, "i32", size=2**26) for kind in KINDS[1:]),
    *(partial(flat, False, kind, dtype, size=2**26) for kind in KINDS for dtype in ("f32", "i64")),
    *(partial(flat, True, "uniform", "f32", size=size) for size in SIZES[::2]),
    *(partial(flat, True, "uniform", dtype, size=2**26) for dtype in ("bf16", "f32", "i64")),
    *(partial(rows, indices, length) for indices in (False, True) for length in ROW_LENGTHS),
    *(partial(rows, False, length, 0) for length in (100, 100_000)),
]
