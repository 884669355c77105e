"""Hints for compile errors: what to write in place of an unknown name or an unsupported call."""

import math
from collections.abc import Iterable
from typing import Any

CONSTANT_LENGTH = (
    "an array or a slice has a run-time length until it is reshaped, as in `a.reshape(3)`;"
    " a number is a constant if its parameter is an `ox.Const[int]`"
)

_FROM_OTHER_TOOLS = {
    "threadIdx": "ox.thread_idx",
    "blockIdx": "ox.block_idx",
    "blockDim": "ox.block_dim",
    "gridDim": "ox.grid_dim",
    "syncthreads": "ox.block.sync()",
    "syncwarp": "ox.warp.sync()",
    "threadfence": "ox.fence()",
    "laneid": "ox.warp.rank",
    "warpsize": "ox.warp.size",
    "warpSize": "ox.warp.size",
    "gridsize": "ox.grid.size",
    "atomicAdd": "ox.atomic.add(a, i, v)",
    "atomicCAS": "ox.atomic.compare_exchange(a, i, expected, new)",
    "shfl_sync": "ox.warp.shuffle(v, lane)",
    "shfl_up_sync": "ox.warp.shuffle_up(v, d)",
    "shfl_down_sync": "ox.warp.shuffle_down(v, d)",
    "shfl_xor_sync": "ox.warp.shuffle_xor(v, m)",
    "ballot_sync": "ox.warp.ballot(p)",
    "program_id": "ox.block_idx.x",
    "cuda": "ox`, as in `ox.thread_idx.x",
    "Grid()": "ox.index()",
    "shared.array": "ox.shared(shape, dtype)",
}
_CALLS = {
    **dict.fromkeys(
        ("nonzero", "flatnonzero", "argwhere", "unique"),
        "the result's length would depend on the data: loop over the elements, and test each",
    ),
    "ndindex": "write `itertools.product(range(m), range(n))`",
    "sigmoid": "write `1 / (1 + math.exp(-x))`",
    **dict.fromkeys(("exit", "Quitter"), "`return` ends the thread, and `raise` ends the launch"),
    **dict.fromkeys(("eval", "exec"), "pass a function, not its text"),
    **dict.fromkeys(("locals", "globals", "vars"), "name each variable, or keep them in a dict"),
    "set": "use a tuple, or a set display such as `{1, 2}` for constants",
    "id": "compare objects with `is`",
    "sleep": "write `ox.nanosleep(ns)`",
    "warn": "use `print`, or `raise` to end the launch",
}
_MODULES = {
    "random": "use `ox.random` for numbers in each thread, or draw them before the launch",
    "time": "a kernel reads the time with `ox.clock()` or `ox.global_timer()`",
    "io": "read files before the launch, or write them after it, with the data in an array",
}


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for `name`, given the names that do exist; empty if there is none."""
    if equivalent := _FROM_OTHER_TOOLS.get(name.lstrip("_")):
        return f"in Oxide this is `{equivalent}`"
    if len(name) > 2 and not name.startswith("_") and hasattr(math, name):
        return f"did you mean `math.{name}`?"
    import difflib

    close = difflib.get_close_matches(name, [n for n in known if not n.startswith("_")], n=1)
    return f"did you mean `{close[0]}`?" if close else ""


def instead_of_calling(function: Any, on_constants: bool) -> str:
    """A hint for a host function that a kernel cannot call. `on_constants` says whether all of its
    arguments were constants."""
    name = getattr(function, "__name__", None) or type(function).__name__
    owner = getattr(function, "__self__", None)
    module = str(getattr(function, "__module__", None) or type(owner).__module__)
    if name.endswith(" (vectorized)") or type(function).__name__ == "vectorize":
        return "call the plain function that it was made from"
    hints = [_MODULES.get(part.lstrip("_")) for part in module.split(".")]
    if hint := next(filter(None, hints), None) or _CALLS.get(name) or suggest(name, ()):
        return hint
    if on_constants:
        return "call it before the launch, and pass the result as an argument"
    if isinstance(owner, str | bytes) or name in ("hex", "bin", "oct", "chr"):
        return "to show a run-time number, write an f-string"
    return "write it as a plain Python function, which a kernel can call"
