"""What to write in place of a name that does not exist."""

import difflib
import math
from collections.abc import Iterable

_HABITS = {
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
_WHOLE_ARRAY = {
    **{name: f"{name}(a)" for name in ("sum", "min", "max", "any", "all")},
    "mean": "sum(a) / len(a)",
    "dot": "sum(p * q for p, q in zip(a, b))",
    "norm": "math.sqrt(sum(p * p for p in a))",
}


def suggest(name: str, known: Iterable[str]) -> str:
    """A hint for `name`, given the names that do exist; empty if there is none."""
    if habit := _HABITS.get(name.lstrip("_")):
        return f"in Oxide this is `{habit}`"
    if spelling := _WHOLE_ARRAY.get(name):
        return f"a kernel works on elements: write `{spelling}`"
    if len(name) > 2 and not name.startswith("_") and hasattr(math, name):
        return f"did you mean `math.{name}`?"
    close = difflib.get_close_matches(name, [n for n in known if not n.startswith("_")], n=1)
    return f"did you mean `{close[0]}`?" if close else ""
