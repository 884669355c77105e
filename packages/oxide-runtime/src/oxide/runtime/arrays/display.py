"""`str` and `repr` of a `DeviceArray`. They copy only the elements that they show."""

import contextlib
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime import transfer
from oxide.runtime.abi.summary import array_text
from oxide.runtime.backend import Device
from oxide.runtime.errors import OxideError
from oxide.runtime.layout import layout_of
from oxide.runtime.scope import capturing, current_queue
from oxide.runtime.symbolic import TRACER
from oxide.runtime.views import ArrayView

FAULT_PENDING = "a kernel has failed, and `rt.synchronize()` raises its exception"
_OPENING = "DeviceArray("


def is_readable(view: ArrayView, device: Device) -> bool:
    """Say whether the array has values now, and a wait for them would disturb no capture."""
    if not view._storage.has_memory or capturing() or TRACER.get():
        return False
    return not any(current().is_capturing() for current in device._backend.libraries)


def has_pending_fault(view: ArrayView, device: Device) -> bool:
    """Wait as a read of the array would, and say whether that would raise a kernel's exception."""
    queues = {view._storage.producer() or current_queue(device), current_queue(device)}
    for queue in queues:
        queue.drain()
    return any(queue.has_fault() for queue in queues)


def as_str(view: ArrayView, device: Device) -> str:
    """Return what `str` gives for the equal NumPy array. Raises as a read of the array does."""
    if not is_readable(view, device):
        return as_repr(view, device)
    return array_text(_download_shown(view, device), view.shape, str)


def as_repr(view: ArrayView, device: Device) -> str:
    """A debugger or a traceback may ask for this at any time, so it raises and collects nothing."""
    place = f"device='{device}'{', readonly=True' * view.readonly})"
    with contextlib.suppress(OxideError, MemoryError):
        if is_readable(view, device):
            if has_pending_fault(view, device):
                return f"{_OPENING}<{FAULT_PENDING}>, {view._layout}, {place}"
            return _with_values(view, _download_shown(view, device), place)
    return f"{_OPENING}{view._layout}, {place}"


def _with_values(view: ArrayView, shown: NDArray[Any], place: str) -> str:
    show = partial(np.array2string, separator=", ", prefix=_OPENING, suffix=",")
    values = _OPENING + array_text(shown, view.shape, show)
    hides_shape = shown.shape != view.shape or (not view.size and view.ndim > 1)
    facts = f"{f'shape={view.shape}, ' * hides_shape}dtype={view.dtype}, {place}"
    fits = len(values.rpartition("\n")[2]) + len(facts) + 2 <= np.get_printoptions()["linewidth"]
    return f"{values}, {facts}" if fits else f"{values},\n{' ' * len(_OPENING)}{facts}"


def _download_shown(view: ArrayView, device: Device) -> NDArray[Any]:
    """Copy the array or, if NumPy would shorten it, the two ends of each long axis."""
    options = np.get_printoptions()
    if view.size <= options["threshold"] or not view.ndim:
        return transfer.download(view._validated(), device)
    edge = max(options["edgeitems"], 1)
    axes: list[tuple[int, int]] = []
    for length, stride in zip(view.shape, view.strides, strict=True):
        is_long = length > 2 * edge
        axes += [(2, (length - edge) * stride), (edge, stride)] if is_long else [(length, stride)]
    lengths, strides = zip(*axes, strict=True)
    ends = view._validated()._with(layout_of(view._layout.stored, lengths, strides))
    return transfer.download(ends, device).reshape([min(n, 2 * edge) for n in view.shape])
