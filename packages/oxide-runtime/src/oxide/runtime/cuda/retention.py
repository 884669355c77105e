"""How much freed memory a pool keeps from other libraries and processes.

The driver shrinks a pool to its *release threshold* whenever the program synchronises. We keep that
threshold a little above the memory in use. Mapping memory again is slow, so when a program
allocates again what it has just freed, the threshold stays at that level for a while.

A program may never synchronise again, so a thread also trims the pool after large frees.
"""

import threading
import time
from contextlib import suppress
from queue import SimpleQueue
from typing import Any

from oxide.runtime.cuda.driver import Context, cu
from oxide.runtime.cuda.queue import CudaMarker
from oxide.runtime.errors import DeviceError

_STEP_BYTES = 64 << 20
"""A smaller change of the memory in use is only counted, so that small arrays stay cheap."""
_SPARE_BYTES = 3 * _STEP_BYTES
"""What the threshold always allows for, beyond the memory in use."""
_MAX_UNUSED_SHARE = 4
"""A loop's freed memory is kept up to the GPU's capacity divided by this."""
_PERIOD_SECONDS = 0.5


class Retention:
    """Sets one pool's release threshold, and trims the pool.

    Finalizers call it, so it takes no lock. A race can only misplace the threshold until the next
    period.
    """

    def __init__(self, context: Context, pool: Any, capacity: int) -> None:
        self._context, self._pool = context, pool
        self._max_unused_bytes = capacity // _MAX_UNUSED_SHARE
        self._used = 0
        self._level = 0
        """What `_used` was when it last moved by a step."""
        self._peak = 0
        """The highest level from which it has fallen since the thread was last idle."""
        self._regained = [0, 0]
        """The highest levels that it rose back to, in this period and in the last."""
        self._threshold = 0
        self._frees: dict[int, CudaMarker] = {}
        """For each stream, the point after its last large free."""
        self._wakeups: SimpleQueue[None] | None = None
        self._is_awake = False
        self._set_threshold()

    def allocated(self, nbytes: int) -> None:
        """Count an allocation from the pool."""
        self._used += nbytes
        if self._used - self._level >= _STEP_BYTES:
            self._level = self._used
            self._regained[0] = max(self._regained[0], min(self._level, self._peak))
            self._set_threshold()
            if self._wakeups is None:
                self._start_thread()

    def freed(self, nbytes: int, stream: Any) -> None:
        """Count a free that has just been given to `stream`."""
        self._used -= nbytes
        if self._level - self._used >= _STEP_BYTES:
            self._peak, self._level = max(self._peak, self._level), self._used
            self._set_threshold()
            if marker := self._frees.get(int(stream)):
                marker.record(stream)
            else:
                self._frees[int(stream)] = CudaMarker(self._context, stream, timed=False)
            if self._wakeups is not None and not self._is_awake:
                self._is_awake = True
                self._wakeups.put(None)

    def _set_threshold(self) -> None:
        wanted = min(max(self._level, *self._regained), self._level + self._max_unused_bytes)
        if wanted + _SPARE_BYTES != self._threshold:
            self._threshold = wanted + _SPARE_BYTES
            attribute = cu.CUmemPool_attribute.CU_MEMPOOL_ATTR_RELEASE_THRESHOLD
            self._context.call_beside_capture(
                cu.cuMemPoolSetAttribute, self._pool, attribute, cu.cuuint64_t(self._threshold)
            )

    def _start_thread(self) -> None:
        self._wakeups = SimpleQueue()
        work = threading.Thread(None, self._work, "oxide pool", [self._wakeups], daemon=True)
        with suppress(RuntimeError):  # No thread can be had, as when the interpreter is exiting.
            work.start()

    def _work(self, wakeups: SimpleQueue[None]) -> None:
        with suppress(DeviceError):  # The context is lost, and its memory with it.
            while True:
                wakeups.get()
                while True:
                    time.sleep(_PERIOD_SECONDS)
                    # Cleared first, so that a free during the trim wakes this again.
                    self._is_awake = False
                    if self._trim():
                        break
                    self._is_awake = True
                self._peak = 0

    def _trim(self) -> bool:
        """End a period. Say whether nothing is left to release later."""
        call = self._context.call_beside_capture
        self._regained = [0, self._regained[0]]
        self._set_threshold()
        markers = list(self._frees.values())
        finished = [marker for marker in markers if marker.reached()]
        # The driver releases memory only once the host has synchronised with its free.
        for marker in finished:
            call(cu.cuEventSynchronize, marker.handle)
        call(cu.cuMemPoolTrimTo, self._pool, self._threshold)
        return len(finished) == len(markers) and not any(self._regained)
