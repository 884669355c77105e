"""The runtime's one kernel of its own. The driver copies only runs and rows, going upwards."""

import ctypes
import math
from functools import cache
from importlib import resources
from typing import Any

from oxide.runtime.arrays.walk import Walk
from oxide.runtime.cuda.driver import Context, cu

_THREADS = 256
_MAX_BLOCKS = 1 << 16
_SCALARS = 5
_MAX_LOOPS = 64
"""Enough for any array, since only one loop can be shorter than 2."""


def launch_strided_copy(
    context: Context, stream: Any, address: int, source: int, walk: Walk
) -> None:
    """Copy between two arrays on the device, behind the work on `stream`."""
    count = math.prod(walk.lengths)
    loops = list(zip(walk.lengths, walk.steps, walk.source_steps, strict=True))[::-1]
    scalars = address, source, count, walk.unit, len(loops)
    words = (ctypes.c_int64 * (_SCALARS + 3 * _MAX_LOOPS))(*scalars, *sum(loops, ()))
    first = ctypes.addressof(words)
    pointers = (ctypes.c_void_p * (_SCALARS + 1))(*range(first, first + 8 * (_SCALARS + 1), 8))
    shape = min(-(-count // _THREADS), _MAX_BLOCKS), 1, 1, _THREADS, 1, 1
    function = _function(context)
    context.submit(cu.cuLaunchKernel, function, *shape, 0, stream, ctypes.addressof(pointers), 0)


@cache
def _function(context: Context) -> Any:
    code = resources.files(__package__).joinpath("strided_copy.ptx").read_bytes()
    module = context.call_beside_capture(cu.cuModuleLoadData, code + b"\0")
    return context.call_beside_capture(cu.cuModuleGetFunction, module, b"strided_copy")
