"""Loading PTX and cubins, and launching their kernels."""

import ctypes
import math
import re
import struct
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from oxide.runtime.abi import ARCHITECTURES, KernelImage, LaunchContract
from oxide.runtime.abi.parameters import TENSOR_MAP_BYTES
from oxide.runtime.backend import Device, Program
from oxide.runtime.commands import (
    SINGLE,
    SWIZZLES,
    Geometry,
    ParameterBuffer,
    TensorMapFields,
    check_residency,
)
from oxide.runtime.cuda import driver
from oxide.runtime.cuda.driver import Context, DriverError, cu
from oxide.runtime.cuda.queue import CudaQueue
from oxide.runtime.errors import DeviceError, LaunchError

_LOG_BYTES = 16384
_DEFAULT_SHARED_LIMIT = 48 * 1024


class Function:
    """A `CUfunction`'s `handle`, and `max_threads`: the largest block that its registers allow.

    Modules are never unloaded: a graph captured by another library may refer to one.
    """

    def __init__(self, context: Context, image: KernelImage) -> None:
        self._context, self._name = context, image.name
        # Linked C++ may use static shared memory, which reduces the default dynamic limit.
        self._shared_limit = 0 if image.format == "cubin" else _DEFAULT_SHARED_LIMIT
        self._lock = threading.Lock()
        call = context.call_relaxed
        self.handle = call(cu.cuModuleGetFunction, _load(context, image), image.symbol.encode())
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK
        self.max_threads = int(call(cu.cuFuncGetAttribute, attribute, self.handle))

    def allow_shared(self, nbytes: int) -> None:
        """Opt in to this much dynamic shared memory. Raises `LaunchError` if it is too much."""
        attribute = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        with self._lock:
            if nbytes <= self._shared_limit:
                return
            try:
                self._context.call_relaxed(cu.cuFuncSetAttribute, self.handle, attribute, nbytes)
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
        return context.call_relaxed(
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


_Start = Callable[[Any, int, int], tuple[Any]]
"""`cuLaunchKernel` with all but its last arguments bound: the stream, `kernelParams`, `extra`."""

_REDUCED_TYPES = ("int32", "int64", "float16", "bfloat16", "float32")

_REFUSALS = (
    cu.CUresult.CUDA_ERROR_INVALID_VALUE,
    cu.CUresult.CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES,
    cu.CUresult.CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE,
    cu.CUresult.CUDA_ERROR_INVALID_CLUSTER_SIZE,
)


class CudaProgram(Program):
    """A `Function` with one image's contract and site table. Equal code shares the function."""

    def __init__(
        self,
        context: Context,
        function: Function,
        image: KernelImage,
        site_table: int,
        device: Device,
    ) -> None:
        self._context = context
        self._function = function
        self._site_table = site_table
        self._device = device
        self._name = image.name
        self._contract = image.contract
        self._flag_offset = len(image.tensor_maps) * TENSOR_MAP_BYTES

    def configure(self, geometry: Geometry, shared_bytes: int) -> _Start:
        function, threads = self._function, math.prod(geometry.block)
        if threads > function.max_threads:
            raise LaunchError(
                f"block {geometry.block} has {threads} threads; the limit for kernel "
                f"{self._name}, given the registers it uses, is {function.max_threads}"
            )
        function.allow_shared(shared_bytes)
        attributes = _attributes(geometry, self._contract)
        if not attributes:
            shape = (*geometry.grid, *geometry.block)
            return partial(cu.cuLaunchKernel, function.handle, *shape, shared_bytes)
        start = _with_attributes(function.handle, geometry, shared_bytes, attributes)
        if self._contract.cooperative:
            occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
            each = self._context.call_relaxed(occupancy, function.handle, threads, shared_bytes)
            chip = ARCHITECTURES[self._device.arch]
            if chip.capability != self._device._capability:
                each = min(each, chip.resident_blocks(threads, shared_bytes))
            check_residency(geometry, each * self._device.sm_count, self._device, self._name)
            start.residency = geometry, each  # type: ignore[attr-defined]
        return start

    def encode(self, fields: TensorMapFields) -> bytes:
        # Only a TMA reduction interprets the elements. Other dtypes are moved as unsigned ints.
        name, bits = fields.dtype.name, 8 * fields.dtype.itemsize
        element = name.upper() if name in _REDUCED_TYPES else f"UINT{bits}"
        try:
            tensor_map = self._context.call(
                cu.cuTensorMapEncodeTiled,
                getattr(cu.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}"),
                len(fields.lengths),
                fields.address,
                [cu.cuuint64_t(length) for length in fields.lengths],
                # The driver wants a list of strides even for one axis, which has none.
                [cu.cuuint64_t(stride) for stride in fields.strides or (0,)],
                [cu.cuuint32_t(length) for length in fields.box],
                [cu.cuuint32_t(1)] * len(fields.lengths),
                cu.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
                cu.CUtensorMapSwizzle(SWIZZLES.index(fields.swizzle)),
                cu.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
                cu.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
            )
        except DriverError as error:
            raise LaunchError(f"kernel {self._name} cannot use {fields}: {error}") from None
        return ctypes.string_at(tensor_map.getPtr(), TENSOR_MAP_BYTES)

    def fault_flag_address(self, queue: CudaQueue) -> int:
        return queue.fault_flags.get(self._site_table) or queue.add_fault_flag(self._site_table)

    def launch(self, config: _Start, queue: CudaQueue, buffer: ParameterBuffer) -> None:
        if self._contract.cooperative:
            self._check_green_context(config, queue)
        if self._contract.grid_barrier:
            flag = queue.prepare_grid_barrier(self._site_table)
            struct.pack_into("Q", buffer.data, self._flag_offset, flag)
        first = None
        if self._context.may_skip_push:
            (first,) = config(queue.stream, buffer.pointers, 0)
            if not first:
                return

        # Nothing ran. Either this thread has no context yet, or the error will happen again.
        def launch() -> tuple[Any]:
            return config(queue.stream, buffer.pointers, 0)

        try:
            self._context.adopt_thread()
            self._context.submit(launch)
        except DriverError as error:
            kind = LaunchError if error.status in _REFUSALS else DeviceError
            # If the first failure invalidated a capture, the second reports only that.
            earlier = f" (at first with {first.name})" if first and first != error.status else ""
            raise kind(f"kernel {self._name}: {error}{earlier}") from None

    def _check_green_context(self, config: Any, queue: CudaQueue) -> None:
        """A cooperative grid that fits the device may not fit this stream's share of it."""
        count, device = queue.multiprocessors(self._device), self._device
        if count < device.sm_count:
            geometry, each = config.residency
            place = f"this stream, which has {count} of the multiprocessors of {device},"
            check_residency(geometry, each * count, place, self._name)

    def bind(
        self, config: _Start, queue: CudaQueue, buffer: ParameterBuffer
    ) -> Callable[[], tuple[int]]:
        if self._contract.grid_barrier or not self._context.may_skip_push:
            return super().bind(config, queue, buffer)
        start = partial(config, queue.stream, buffer.pointers, 0)
        start.buffer = buffer  # type: ignore[attr-defined]  # Keeps `pointers` valid.
        return start


def _attributes(geometry: Geometry, contract: LaunchContract) -> list[Any]:
    attributes = []
    if contract.early_start and not contract.cooperative:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attribute.value.programmaticStreamSerializationAllowed = 1
        attributes.append(attribute)
    if contract.cooperative:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE
        attribute.value.cooperative = 1
        attributes.append(attribute)
    if geometry.cluster != SINGLE:
        attribute = cu.CUlaunchAttribute()
        attribute.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = geometry.cluster
        attributes.append(attribute)
    return attributes


def _with_attributes(
    function: Any, geometry: Geometry, shared_bytes: int, attributes: list[Any]
) -> _Start:
    # The stream is a field of `CUlaunchConfig`, so each stream has its own.
    configs: dict[int, Any] = {}

    def start(stream: Any, parameters: int, extra: int) -> tuple[Any]:
        config = configs.get(int(stream))
        if config is None:
            config = cu.CUlaunchConfig()
            config.gridDimX, config.gridDimY, config.gridDimZ = geometry.grid
            config.blockDimX, config.blockDimY, config.blockDimZ = geometry.block
            config.sharedMemBytes, config.hStream = shared_bytes, stream
            config.attrs, config.numAttrs = attributes, len(attributes)
            configs[int(stream)] = config
        status: tuple[Any] = cu.cuLaunchKernelEx(config, function, parameters, extra)
        return status

    return start
