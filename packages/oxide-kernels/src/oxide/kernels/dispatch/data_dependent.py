"""Results whose size depends on the data: the only calls that wait for the device.

Such a function is a few `call`s under `waiting`. One measures, the host `read`s what it found, and
a later one is given that as its `length`, which is no part of its plan.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

import oxide.lang as ox
import oxide.runtime as rt
from oxide.kernels.dispatch.dtypes import DTypeCheck, require_real
from oxide.kernels.dispatch.frame import is_dry_run, on_device
from oxide.kernels.dispatch.operands import operand

SPARE_SHARE = 8
"""A result may keep unused memory of up to its own size divided by this."""
SPARE_ELEMENTS = 64
"""Or so many elements, which an allocator's rounding would waste in any case."""


def waiting(
    name: str,
    steps: Callable[..., Any],
    arrays: Mapping[str, Any],
    require: DTypeCheck = require_real,
) -> Any:
    """`steps(*arrays)`, which may `read`, and gives a new array or a tuple of them.

    Host arrays cross to a GPU once, however many calls read them.

    Args:
        name: Of the public function, for error messages.
        arrays: The inputs, by the names that error messages give them.

    Raises:
        CaptureError: A graph is being captured.
        CompileError: `ox.build` or `ox.precompile` is tracing the caller.
    """
    if rt.symbolic.is_tracing():
        raise ox.CompileError(
            f"`ok.{name}` cannot be compiled ahead of time: its result depends on values that the"
            " host must read",
            "call it outside the function, and pass its result",
        )
    if rt.is_capturing():
        raise rt.CaptureError(
            f"cannot call `ok.{name}` inside `rt.capture()`, where nothing runs: its result depends"
            " on values that the host must read; call it before the capture or after a replay"
        )
    views = [operand(array, each, require) for each, array in arrays.items()]
    given = [x if v.owner is x else v for x, v in zip(arrays.values(), views, strict=True)]
    if is_dry_run() or all(view.device for view in views):
        return steps(*given)
    device = next(filter(None, (view.device for view in views)), None) or rt.current_device()
    if not device.is_gpu:
        return steps(*given)
    pairs = zip(given, views, strict=True)
    result = steps(*(x if view.device else on_device(view, device, True) for x, view in pairs))
    if views[0].device:
        return result
    if isinstance(result, tuple):
        return tuple(_copy_like(views[0], each) for each in result)
    return _copy_like(views[0], result)


def read(array: Any, assumed: Any) -> NDArray[Any]:
    """Wait for a call's small output, and give its values. Raises what a kernel has raised.

    Under `plan_call`, where nothing has run, the values are `assumed`.
    """
    view = rt.view(np.asarray(array) if isinstance(array, np.generic) else array)
    values = np.empty(view.shape, view.dtype)
    if is_dry_run():
        values[...] = assumed
    else:
        rt.copy(values, view)
    return values


def trimmed(array: Any, length: int) -> Any:
    """The start of a 1-d output: a view if that keeps little other memory alive, else a copy."""
    if (spare := len(array) - length) == 0:
        return array
    if spare <= max(length // SPARE_SHARE, SPARE_ELEMENTS) or is_dry_run():
        return array[:length]
    whole = rt.view(array)
    return _copy_like(whole, whole[:length])


def _copy_like(model: rt.ArrayView, array: Any) -> Any:
    """A copy of `array`, of the library and on the device of `model`."""
    source = rt.view(array)
    rt.copy(copy := rt.empty_like(model, source.shape, source.dtype), source)
    return rt.as_result(copy, model)
