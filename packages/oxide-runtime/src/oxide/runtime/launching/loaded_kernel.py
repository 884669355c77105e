"""An image that is loaded on a device, with its argument checks and its parameter packing."""

import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from oxide.runtime.abi import ArrayParam, KernelImage, ListParam, Param
from oxide.runtime.backend import PROFILE_FOLDER, Device, Program, Queue
from oxide.runtime.bounded_cache import BoundedCache
from oxide.runtime.commands import Geometry, ParameterBuffer
from oxide.runtime.errors import AliasError, LaunchError
from oxide.runtime.launching.geometry import check_geometry, physical_geometry
from oxide.runtime.launching.packing import Packer, geometry_bytes, tensor_map_fields
from oxide.runtime.layout import Layout
from oxide.runtime.storage import Storage
from oxide.runtime.transfer import overlap_groups
from oxide.runtime.views import ArrayView

_CACHE_ENTRIES = 1024
_LIST_LENGTHS = 32
_MANY_ARRAYS = 32

LOADED: dict[tuple[int, Device], "LoadedKernel"] = {}
"""By the image's identity. An entry is dropped with its image, and so must not refer to it."""


def load_kernel(image: KernelImage, device: Device) -> "LoadedKernel":
    """Load an image on a device, unless it is there already."""
    key = (id(image), device)
    if (kernel := LOADED.get(key)) is None:
        kernel = LOADED[key] = LoadedKernel(image, device)
        weakref.finalize(image, LOADED.pop, key, None).atexit = False
    return kernel


def start_loading(image: KernelImage, device: Device) -> None:
    """Have a GPU's driver assemble a new image on another core, while the caller goes on."""
    device._backend.start_loading(image)


def _load(image: KernelImage, device: Device) -> Program:
    if not PROFILE_FOLDER:
        return device._backend.load(image, device)
    from oxide.runtime.profiling import ProfiledProgram

    return ProfiledProgram(image, device)


class Config(NamedTuple):
    """All about one geometry of one kernel that can be worked out once."""

    native: Any
    """What the device takes, for the physical geometry."""
    logical: bytes
    """For coarsened code, the hidden parameters that hold the caller's geometry; else empty."""


class LoadedKernel:
    """All about launching one image on one device that can be worked out once.

    Attributes:
        arrays: The positions of the array parameters.
        written: The positions of those that the kernel writes.
        disjoint: The positions of those that may overlap nothing.
        lists: The lists of arrays that are passed as tables, by position.
        by_lengths: For each tuple of their lengths, a `tables.ListKernel`.
        computed: The hidden parameters that depend on the leaves.
        encoded_maps: The TMA descriptors that `encode_map` has made.
        view_launchers: The fast path that launches on views of any layout, for each library
            whose arrays have been passed, and under `None` for Oxide's own.
    """

    def __init__(self, image: KernelImage, device: Device) -> None:
        self.name = image.name
        self.print_log = image.print_log
        self.tensor_maps = image.tensor_maps
        self.tiling = image.contract.tiling
        self.device = device
        self.program = _load(image, device)

        self._set_params(image.params)
        self.lists = {i: p for i, p in enumerate(image.params) if isinstance(p, ListParam)}
        self.by_lengths = BoundedCache[tuple[int, ...], Any](_LIST_LENGTHS)
        self.encoded_maps = BoundedCache[tuple[int, int, Layout], bytes](_CACHE_ENTRIES)
        self.view_launchers: dict[Storage | None, Callable[..., bool | None]] = {}
        self._contract = image.contract
        self._configs = BoundedCache[Geometry, Config](_CACHE_ENTRIES)
        self._packer = Packer(image, device._backend.spare_address)
        self.pack_into, self.computed = self._packer.pack_into, self._packer.computed
        # The driver reads the buffer without the GIL, so threads cannot share one.
        self._local = threading.local()

    def _set_params(self, params: Sequence[Param]) -> None:
        self.params = params
        arrays = {i: p for i, p in enumerate(params) if isinstance(p, ArrayParam)}
        self.arrays = tuple(arrays)
        self.written = tuple(i for i, param in arrays.items() if param.written)
        self.disjoint = tuple(i for i, param in arrays.items() if param.access == "disjoint")
        self._uses = [(i, param.written) for i, param in arrays.items()]

    def subject(self, position: int) -> str:
        """Name a parameter, for a message."""
        return f"argument '{self.params[position].name}' of kernel {self.name}"

    def configure(self, geometry: Geometry) -> Config:
        """Check a geometry, and return the configuration of its launches."""
        if (config := self._configs.get(geometry)) is None:
            check_geometry(geometry, self._contract, self.device, self.name)
            shared_bytes = self._contract.shared_bytes + geometry.shared_bytes
            physical, logical = geometry, b""
            if self.tiling is not None:
                physical = physical_geometry(geometry, self.tiling, self.name)
                logical = geometry_bytes(geometry)
            native = self.program.configure(physical, shared_bytes)
            config = self._configs.put(geometry, Config(native, logical))
        return config

    def uses(self, leaves: Sequence[Any]) -> list[tuple[ArrayView, bool]]:
        """Return a launch's arrays, and whether it writes each."""
        return [(leaves[position], written) for position, written in self._uses]

    def check_access(self, leaves: Sequence[Any]) -> None:
        """Refuse a write to a read-only array, and a `Disjoint` that overlaps anything."""
        for position in self.written:
            if leaves[position]._storage.readonly:
                raise LaunchError(f"{self.subject(position)} is written, but is read-only")
        near: dict[int, list[int]] = {}
        if self.disjoint and len(self.arrays) > _MANY_ARRAYS:  # Too many to test each pair.
            near = {at: group for group in overlap_groups(leaves, self.arrays) for at in group}
        for position in self.disjoint:
            view = leaves[position]
            layout = view._layout
            if layout.overlaps_itself is not False and view.overlaps_itself:
                raise AliasError(
                    f"{self.subject(position)} is Disjoint, but its elements overlap one another "
                    f"(shape {view.shape}, strides {view.strides})"
                )
            low, high = view.address + layout.low, view.address + layout.high
            for index in near.get(position, self.arrays):
                other = leaves[index]
                if (
                    index != position
                    and other.address + other._layout.low < high
                    and other.address + other._layout.high > low
                    and view.overlaps(other)
                ):
                    raise AliasError(
                        f"{self.subject(position)} is Disjoint, "
                        f"but overlaps argument '{self.params[index].name}'"
                    )

    def enqueue(self, config: Config, leaves: Sequence[Any], queue: Queue) -> None:
        """Give a queue the launch, with no checks and no ordering."""
        self.program.launch(config.native, queue, self.pack(config, leaves, queue))

    def pack(
        self,
        config: Config,
        leaves: Sequence[Any],
        queue: Queue,
        buffer: ParameterBuffer | None = None,
    ) -> ParameterBuffer:
        """Pack the parameters of a launch on `queue`, by default into this thread's buffer."""
        buffer = buffer or self.thread_buffer()
        values: list[Any] = []
        for index, request in enumerate(self.tensor_maps):
            view = leaves[request.source]
            key = (index, view.address, view._layout)
            values.append(self.encoded_maps.get(key) or self.encode_map(key))
        values.append(self.program.fault_flag_address(queue))
        self._packer.pack(buffer, values, leaves, config.logical)
        return buffer

    def new_buffer(self) -> ParameterBuffer:
        """Return a parameter buffer that nothing else uses."""
        return ParameterBuffer(self._packer.slots)

    def thread_buffer(self) -> ParameterBuffer:
        try:
            buffer: ParameterBuffer = self._local.buffer
        except AttributeError:
            buffer = self._local.buffer = self.new_buffer()
        return buffer

    def encode_map(self, key: tuple[int, int, Layout]) -> bytes:
        """Make the TMA descriptor with this index, for an address and a layout, and cache it."""
        index, address, layout = key
        request = self.tensor_maps[index]
        tiling = tensor_map_fields(request, address, layout, self.subject(request.source))
        return self.encoded_maps.put(key, self.program.encode(tiling))
