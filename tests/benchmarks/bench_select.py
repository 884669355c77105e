"""ok.select against CUB and PyTorch, and its siblings against PyTorch.

The times of `select`, `nonzero` and `unique` include their waits for the device. CUB's do not: it
is given room for the result, and leaves the count on the device.
"""

from functools import partial

import torch

import cub
import harness
import oxide.kernels as ok
from harness import Baseline, Case, copy_baseline
from key_data import KINDS, keys
from oxide.kernels.selection.api import compact_once

SIZE = 2**28
SIZES = 10**4, 10**6, 2**24, SIZE
KEYS = *KINDS, "all positive"


def _keys(kind: str, size: int) -> torch.Tensor:
    """About half are positive, or of skewed ones a twelfth."""
    return keys("uniform", size) + 1 if kind == "all positive" else keys(kind, size) - 0.5


def _is_positive(v):
    return v > 0


def _allocating(name: str, x: torch.Tensor, ours, theirs, more=lambda out: ()) -> Case:
    expected = theirs()
    out = torch.empty_like(expected)
    return Case(
        name=name,
        work=x.nbytes + out.nbytes,
        unit="GB/s",
        oxide=ours,
        baselines=[*more(out), Baseline("PyTorch", theirs, None, allocates=True)],
        inputs=[x],
        out=out,
        expected=expected,
        allocates=True,
        device_only=True,
    )


def select(kind: str, size: int) -> Case:
    x = _keys(kind, size)

    def more(out: torch.Tensor) -> list[Baseline]:
        count = torch.empty((), dtype=torch.int32, device=x.device)
        alone = partial(compact_once, "select", x, len(out), _is_positive)
        return [
            Baseline("CUB", cub.bind("select_positive_f32", x, out, count), 1.15),
            Baseline("its kernel alone", alone, None, checked=False),
        ]

    name = f"select of {size:,} {kind} f32"
    return _allocating(name, x, lambda: ok.select(_is_positive, x), lambda: x[x > 0], more)


def nonzero(kind: str, size: int) -> Case:
    x = _keys(kind, size) > 0
    name = f"nonzero of {size:,} {kind} bools"
    return _allocating(name, x, lambda: ok.nonzero(x)[0], lambda: x.nonzero()[:, 0])


def unique(kind: str, size: int) -> Case:
    x = (_keys(kind, size) * 2**20).int()
    name = f"unique with counts of {size:,} {kind} i32"
    return _allocating(
        name, x, lambda: ok.unique(x, True)[1], lambda: x.unique(return_counts=True)[1]
    )


def take(width: int, size: int) -> Case:
    x = torch.rand(max(size // width, 1), width, device=harness.DEVICE).squeeze(1)
    indices, out = torch.randint(len(x), (len(x),), device=x.device), torch.empty_like(x)
    work = 2 * x.nbytes + indices.nbytes
    theirs = Baseline("PyTorch", lambda: torch.index_select(x, 0, indices, out=out), None)
    return Case(
        name=f"take of {len(x):,} rows of {width:,} f32",
        work=work,
        unit="GB/s",
        oxide=lambda: ok.take(x, indices, 0, out=out),
        baselines=[theirs, copy_baseline(work, None)],
        inputs=[x, indices],
        out=out,
        expected=x[indices],
    )


def searchsorted(length: int, size: int) -> Case:
    edges, x = _keys("sorted", length) / 2, _keys("uniform", size)
    out = torch.empty_like(x, dtype=torch.int64)
    return Case(
        name=f"searchsorted of {size:,} f32 in {length:,}",
        work=size,
        unit="G elements/s",
        oxide=lambda: ok.searchsorted(edges, x, out=out),
        baselines=[Baseline("PyTorch", lambda: torch.searchsorted(edges, x, out=out), None)],
        inputs=[edges, x],
        out=out,
        expected=torch.searchsorted(edges, x),
    )


CASES = [
    *(partial(select, kind, size=SIZE) for kind in KEYS),
    *(partial(select, "uniform", size=size) for size in SIZES[:-1]),
    *(partial(nonzero, kind, size=SIZE) for kind in ("uniform", "skewed")),
    *(partial(unique, kind, size=2**26) for kind in ("uniform", "few-valued")),
    *(partial(take, width, size=2**26) for width in (1, 1024)),
    *(partial(searchsorted, length, size=2**24) for length in (1000, 2**24)),
]
