"""TMA, the tensor memory accelerator: one thread issues a copy, and the hardware carries it out.

`load`, `store` and `reduce` move a box of an array with 1 to 5 axes, through a tensor map. The
`_run` forms copy contiguous bytes. Every name raises `CompileError` without the feature "tma".
"""

from oxide.lang.tma.bulk import commit, load_run, reduce_run, send_run, store_run, wait
from oxide.lang.tma.tensors import load, prefetch, prefetch_descriptor, reduce, store

__all__ = [
    "commit",
    "load",
    "load_run",
    "prefetch",
    "prefetch_descriptor",
    "reduce",
    "reduce_run",
    "send_run",
    "store",
    "store_run",
    "wait",
]
