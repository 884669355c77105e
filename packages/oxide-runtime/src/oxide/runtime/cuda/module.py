"""Loading PTX and cubins."""

import re
import threading

from oxide.runtime.abi import KernelImage
from oxide.runtime.cuda import driver
from oxide.runtime.cuda.driver import Context, DriverError, cu
from oxide.runtime.errors import DeviceError, LaunchError

_LOG_BYTES = 16384
_DEFAULT_SHARED_LIMIT = 48 * 1024


class Function:
    """The entry point of a loaded module.

    Modules are never unloaded: a graph captured by another library may refer to one.

    Attributes:
        handle: The driver's `CUfunction`.
        max_threads: The largest block that the function's registers allow.
    """

    def __init__(self, context: Context, image: KernelImage) -> None:
        self._context, self._name = context, image.name
        # Linked C++ may have shared memory of its own, which comes out of the default.
        self._shared_limit = 0 if image.format == "cubin" else _DEFAULT_SHARED_LIMIT
        self._lock = threading.Lock()
        call = context.call_beside_capture
        self.handle = call(cu.cuModuleGetFunction, _load(context, image), image.symbol.encode())
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        self.max_threads = int(call(cu.cuFuncGetAttribute, attribute, self.handle))

    def allow_shared(self, nbytes: int) -> None:
        """Let launches use this much dynamic shared memory. Raises `LaunchError` if none can."""
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._lock:
            if nbytes <= self._shared_limit:
                return
            try:
                self._context.call_beside_capture(
                    cu.cuFuncSetAttribute, self.handle, attribute, nbytes
                )
            except DriverError as error:
                if error.status != cu.CUresult.CUDA_ERROR_INVALID_VALUE:
                    raise
                raise LaunchError(
                    f"kernel {self._name} needs {nbytes} bytes of shared memory, which with that "
                    "of any C++ that it calls is more than a block can have"
                ) from None
            self._shared_limit = nbytes


def _load(context: Context, image: KernelImage) -> object:
    if image.format == "object":
        raise DeviceError(f"kernel {image.name} is a CPU image, which a GPU cannot run")
    log = bytearray(_LOG_BYTES)
    options = [
        cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER,
        cu.CUjit_option.CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES,
        cu.CUjit_option.CU_JIT_GENERATE_LINE_INFO,
    ]
    try:
        return context.call_beside_capture(
            cu.cuModuleLoadDataEx, image.code + b"\0", len(options), options, [log, len(log), 1]
        )
    except DriverError as error:
        text = log.partition(b"\0")[0].decode(errors="replace")
        is_invalid = error.status == cu.CUresult.CUDA_ERROR_INVALID_PTX
        if is_invalid and image.explain and (mistake := image.explain(text)):
            raise mistake from None
        lines = [f"cannot load kernel {image.name}: {error}", *text.splitlines()]
        declared = re.search(rb"\.version\s+([0-9.]+)", image.code)
        if declared and error.status == cu.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION:
            lines.append(
                f"The kernel is PTX {declared[1].decode()}, which is too new for this driver "
                f"(CUDA {driver.version()}); update the NVIDIA driver."
            )
        if image.format == "cubin" and error.status == cu.CUresult.CUDA_ERROR_NO_BINARY_FOR_GPU:
            lines.append(
                "A kernel that calls C++ is linked for one of the chips that Oxide knows, and does "
                "not run on a GPU of a later generation."
            )
        if image.format == "cubin" and driver.version().startswith("12."):
            lines.append(
                f"The driver supports CUDA {driver.version()}, and cannot load what the tools of "
                "CUDA 13 have linked or assembled; update the NVIDIA driver."
            )
        raise DeviceError("\n".join(lines)) from None
