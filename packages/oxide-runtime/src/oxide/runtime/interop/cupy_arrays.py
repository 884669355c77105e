"""CuPy arrays."""

import sys
from functools import cache
from typing import Any

import numpy as np

from oxide.runtime import discovery
from oxide.runtime.backend import Queue
from oxide.runtime.interop.foreign import require_native
from oxide.runtime.layout import Shape, layout_of
from oxide.runtime.storage import Storage
from oxide.runtime.views import ArrayView


class _CupyStorage(Storage):
    has_current_stream = True

    def __init__(self, ordinal: int) -> None:
        device = discovery.gpu(ordinal)
        super().__init__(device)
        self._cupy: Any = sys.modules["cupy"]
        self._ordinal = ordinal
        self._backend = device._backend
        current_stream = self._cupy.cuda.get_current_stream
        self.current_handle = lambda: current_stream(ordinal).ptr
        self._backend.libraries += (self.library_queue,)

    def library_queue(self) -> Queue:
        return self._backend.queue_for(self.current_handle())

    def record_stream(self, owner: Any, queue: Queue) -> bool:
        # CuPy's pool reuses memory on the stream that allocated it, and has no `record_stream`.
        return self.library_queue() is self._backend.default_queue

    def factory(self, shape: Shape, dtype: np.dtype[Any], zeroed: bool) -> Any:
        def make() -> Any:
            with self._cupy.cuda.Device(self._ordinal):
                return (self._cupy.zeros if zeroed else self._cupy.empty)(shape, dtype)

        return make


_storage = cache(_CupyStorage)


def view_of(array: Any) -> ArrayView:
    pointer = array.data
    layout = layout_of(array.dtype, array.shape, array.strides)
    require_native(pointer.ptr, layout)
    # An empty array's null pointer belongs to no device.
    ordinal = pointer.device_id if pointer.ptr else sys.modules["cupy"].cuda.runtime.getDevice()
    return ArrayView(pointer.ptr, layout, _storage(ordinal), array)
