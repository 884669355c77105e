"""One interpreted launch: runs its threads, holds their memory, and reports their faults."""

import bdb
import math
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import numpy as np

from oxide.codegen.debugger.arrays import KernelArray, NDArray, array_class, view_at
from oxide.codegen.debugger.coroutines import Coroutines
from oxide.codegen.debugger.deadlocks import Rounds
from oxide.codegen.debugger.stepping import Stepping
from oxide.codegen.debugger.survey import Site, Survey, column_of, line_of
from oxide.codegen.debugger.threads import SHARED_BYTES, Thread, always, resident_threads
from oxide.codegen.frontend.data import records
from oxide.codegen.frontend.intrinsics import INTERPRETER
from oxide.runtime.abi import VECTOR_BYTES, FaultSite, KernelImage
from oxide.runtime.errors import LaunchError
from oxide.runtime.faults import place_of, with_place
from oxide.runtime.host import Geometry
from oxide.runtime.scope import launch_mode

MAX_WAITING = 8192
"""The most threads that may wait at one time, since each needs an OS thread."""

_HUGE_INDEX = ("only integers, slices", "cannot fit 'int'")
"""What NumPy and Python say. In a kernel that compiles, the index can only be beyond 64 bits."""
_IEEE_NOTE = (
    "The compiled kernel has no such check on this line. Where Python raises for a `float`, a"
    " kernel gives an infinity or a NaN, as an `ox.f64` does under the debugger too."
)


def _is_float_error(error: Exception) -> bool:
    return type(error) is ZeroDivisionError or (type(error), len(error.args)) == (OverflowError, 2)


class Launch:
    """What the primitives of an interpreted thread work on.

    Attributes:
        thread: The one that is running.
    """

    thread: Thread

    def __init__(
        self, image: KernelImage, survey: Survey, geometry: Geometry, written: Sequence[NDArray]
    ) -> None:
        self.image, self.survey, self.geometry, self.cx = image, survey, geometry, survey.cx
        self.rounds = Rounds(image.name, survey, written)
        self._checks = {(site.file, site.line, site.exception) for site in image.sites}
        self._offsets: dict[Hashable, int] = {}
        self._tops = {"shared": geometry.shared_bytes, "state": SHARED_BYTES}
        self._limits = {"shared": SHARED_BYTES, "state": SHARED_BYTES + survey.state_bytes}
        self._dtypes: dict[type, np.dtype[Any]] = {}
        self._coroutines: Coroutines | None = None

    def run(self, call: Callable[[], object]) -> None:
        """Make `call` once for each thread. Raises the first fault."""
        geometry, is_cooperative = self.geometry, self.image.contract.cooperative
        together = math.prod(
            (*geometry.block, *(geometry.grid if is_cooperative else geometry.cluster))
        )
        if self.survey.may_wait and together > MAX_WAITING:
            raise LaunchError(
                f"kernel {self.image.name} has {together} threads that wait for one another, and"
                f" the debugger runs at most {MAX_WAITING}; launch fewer blocks"
            )
        self._call = call
        groups = resident_threads(geometry, is_cooperative, self.survey.state_bytes)
        stepping = Stepping(self.survey, lambda: vars(self).get("thread"))
        faults = np.errstate(all="ignore", divide="log", invalid="log", call=self)
        token = INTERPRETER.set(self)
        try:
            # A debugger's prompt may launch other kernels.
            with stepping.installed(), launch_mode(None), faults:
                if not self.survey.may_wait:
                    for threads in groups:
                        for thread in threads:
                            self._run_thread(thread)
                    return
                turns = (thread for threads in groups for thread in self.rounds.turns(threads))
                self._coroutines = Coroutines(turns, self._run_thread, stepping)
                self._coroutines.run()
        finally:
            INTERPRETER.reset(token)
            vars(self).clear()  # It is in cycles, which would keep the arrays alive.

    def _run_thread(self, thread: Thread) -> None:
        self.thread, thread.root = thread, sys._getframe()
        try:
            self._call()
        except bdb.BdbQuit:
            raise
        except Exception as error:
            if type(error) is IndexError and str(error).startswith(_HUGE_INDEX):
                overflow = OverflowError("an int overflowed while this index was computed")
                raise self._explained(
                    overflow.with_traceback(error.__traceback__), thread
                ) from None
            self._explained(error, thread)
            raise
        finally:
            del thread.root  # It refers to the thread.
        if self._coroutines is None:
            thread.is_released = None
        else:
            thread.block.retire(thread)

    def _explained(self, error: Exception, thread: Thread) -> BaseException:
        """Name the thread as a device does, and end the traceback in the user's code."""
        last, entry = None, error.__traceback__
        while entry is not None:
            last, entry = entry if self.survey.is_users(entry.tb_frame) else last, entry.tb_next
        if last is None:
            return error
        code = last.tb_frame.f_code
        site = FaultSite(code.co_filename, last.tb_lineno, code.co_name)
        is_checked = (site.file, site.line, type(error)) in self._checks
        if type(error) is IndexError:  # NumPy's wording, as a device has it.
            error.args = (str(error).replace(" with size ", " with length "),)
        elif _is_float_error(error) and not (is_checked or last.tb_next):
            error.add_note(_IEEE_NOTE)
        if is_checked or not isinstance(error, TypeError | AttributeError):
            last.tb_next = None
        return with_place(error, place_of(self.image.name, site, thread.block.index, thread.index))

    def write(self, message: str) -> None:
        """NumPy calls this where it would warn. A kernel raises for integers, but not floats."""
        if "divide by zero" in message:
            raised: Exception = ZeroDivisionError("integer division or modulo by zero")
            if not message.rstrip().endswith(("floor_divide", "remainder", "divmod", "fmod")):
                return
        elif message.rstrip().endswith(" cast"):
            raised = ValueError(
                "cannot convert a NaN to an integer; nor a float that is out of range, in the"
                " debugger, unless the cast is spelled as `ox.i32(x)` is"
            )
        else:
            return
        frame = self.survey.users_frame()
        if (*line_of(frame), column_of(frame), type(raised)) in self.survey.checks:
            raise raised

    def wait(self, is_released: Callable[[], bool] = always) -> None:
        """Let the other threads run, at least once and until `is_released`."""
        if self._coroutines is None:
            raise LaunchError("this waits for other threads, and the kernel itself never does")
        thread = self.thread
        thread.is_released, thread.frame = is_released, sys._getframe(1)
        try:
            self._coroutines.switch(thread)
        finally:
            self.thread = thread
            del thread.frame

    def site(self) -> Site:
        return self.survey.site(self.thread.root)

    def visit(self) -> tuple[Site, int]:
        """The calling site, and how often this thread has been there before."""
        site, calls = self.site(), self.thread.calls
        earlier = calls[site.number] = calls.get(site.number, -1) + 1
        return site, earlier

    def allocation(self) -> Hashable:
        """What the calling site allocates. A thread takes the copies of an unrolled one in turn."""
        site, earlier = self.visit()
        return site.number, earlier % site.copies

    def allocate(
        self, region: str, key: Hashable, shape: Any, dtype: Any, align: int = VECTOR_BYTES
    ) -> KernelArray:
        """This block's array for `key`, in the "shared" or the "state" region of its memory."""
        shape = tuple(map(int, shape if isinstance(shape, tuple | list) else (shape,)))
        dtype = self.dtype(dtype)
        nbytes = math.prod(shape) * dtype.itemsize
        if (key := (region, key, nbytes)) not in self._offsets:
            start = self._tops[region] + -self._tops[region] % max(align, dtype.alignment)
            if start + nbytes > self._limits[region]:
                raise LaunchError(
                    "the debugger cannot run shared memory or collectives in a function that"
                    " recurses this deep"
                )
            self._offsets[key], self._tops[region] = start, start + nbytes
        return self.view(self.thread.block.memory, self._offsets[key], shape, dtype)

    def view(self, memory: NDArray, offset: Any, shape: tuple[int, ...], dtype: Any) -> KernelArray:
        dtype = self.dtype(dtype)
        cls = array_class(dtype, self.cx.options.negative_indices)
        return view_at(memory, int(offset), shape, dtype, cls)

    def adopt(self, array: NDArray) -> KernelArray:
        return array.view(array_class(array.dtype, self.cx.options.negative_indices))

    def dtype(self, spelling: Any) -> np.dtype[Any]:
        if not isinstance(spelling, type):
            return cast(np.dtype[Any], np.dtype(spelling))
        if spelling not in self._dtypes:
            is_record = records.is_record_class(spelling)
            found = records.dtype_for(self.cx, spelling) if is_record else np.dtype(spelling)
            self._dtypes[spelling] = found
        return self._dtypes[spelling]
