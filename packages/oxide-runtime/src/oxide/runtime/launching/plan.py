"""Everything about launching one image on one device that can be worked out once."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

from oxide.runtime.abi import ArrayParam, KernelImage
from oxide.runtime.backend import Device, Queue
from oxide.runtime.commands import Geometry, ParameterBuffer
from oxide.runtime.errors import AliasError, LaunchError
from oxide.runtime.launching.geometry import check_geometry
from oxide.runtime.launching.packing import Packer, scalar_bytes
from oxide.runtime.launching.quick.shortcut import make_shortcut
from oxide.runtime.launching.tensor_maps import tensor_map_fields
from oxide.runtime.layout import Layout

_CACHE_ENTRIES = 1024

PLANS: dict[tuple[int, Device], "Plan"] = {}
"""By the image's identity. A plan goes when its image does, so it must not refer to it."""


def make_plan(image: KernelImage, device: Device) -> "Plan":
    """Load an image on a device, and remember the result in `PLANS`."""
    key = (id(image), device)
    plan = PLANS[key] = Plan(image, device)
    weakref.finalize(image, PLANS.pop, key, None).atexit = False
    return plan


class Plan:
    """A loaded image, with its checks and its packing.

    Attributes:
        arrays: The positions of the array parameters.
        written: The positions of those that the kernel writes.
        disjoint: The positions of those that may overlap nothing.
        configs: What `configure` returned for each geometry so far.
        shortcut: Checks, packs and launches in one step, if the arrays allow.
    """

    def __init__(self, image: KernelImage, device: Device) -> None:
        self.name = image.name
        self.params = image.params
        self.print_log = image.print_log
        self.device = device
        self.program = device._backend.load(image, device)
        self.configs: dict[Geometry, Any] = {}

        arrays = {i: p for i, p in enumerate(image.params) if isinstance(p, ArrayParam)}
        self.arrays = tuple(arrays)
        self.written = tuple(i for i, param in arrays.items() if param.written)
        self._disjoint = [
            (i, [other for other in arrays if other != i])
            for i, param in arrays.items()
            if param.access == "disjoint"
        ]
        self.disjoint = tuple(i for i, _ in self._disjoint)
        self._contract = image.contract
        self.tensor_maps = image.tensor_maps
        self._map_sources = [(i, request.source) for i, request in enumerate(image.tensor_maps)]
        self.encoded: dict[tuple[int, int, Layout], bytes] = {}
        self._packer = Packer(image.params, len(image.tensor_maps), device._backend.spare_address)
        self.pack_into = self._packer.pack_into
        self._uses = [(i, param.written) for i, param in arrays.items()]
        # The driver reads the buffer without the GIL, so threads cannot share one.
        self._local = threading.local()
        self.shortcut = make_shortcut(
            image,
            device=device,
            encoded=self.encoded,
            encode=self.encode,
            fault_flag_address=self.program.fault_flag_address,
            scalar_bytes=scalar_bytes,
            thread_buffer=self.thread_buffer,
            pack_into=self.pack_into,
            launch=self.program.launch,
        )

    def subject(self, position: int) -> str:
        """Name a parameter, for a message."""
        return f"argument '{self.params[position].name}' of kernel {self.name}"

    def configure(self, geometry: Geometry) -> Any:
        """Check a geometry, and return the device's form of it."""
        check_geometry(geometry, self._contract, self.device, self.name)
        shared_bytes = self._contract.shared_bytes + geometry.shared_bytes
        if len(self.configs) >= _CACHE_ENTRIES:
            self.configs.clear()
        config = self.configs[geometry] = self.program.configure(geometry, shared_bytes)
        return config

    def uses(self, leaves: Sequence[Any]) -> list[tuple[Any, bool]]:
        """Return a launch's arrays, and whether it writes each."""
        return [(leaves[position], written) for position, written in self._uses]

    def check_access(self, leaves: Sequence[Any]) -> None:
        """Refuse a write to a read-only array, and a `Disjoint` that overlaps anything."""
        for position in self.written:
            if leaves[position]._storage.readonly:
                raise LaunchError(f"{self.subject(position)} is written, but is read-only")
        for position, others in self._disjoint:
            view = leaves[position]
            layout = view._layout
            if layout.overlaps_itself is not False and view.overlaps_itself:
                raise AliasError(
                    f"{self.subject(position)} is Disjoint, but its elements overlap one another "
                    f"(shape {view.shape}, strides {view.strides})"
                )
            low, high = view.address + layout.low, view.address + layout.high
            for index in others:
                other = leaves[index]
                if (
                    other.address + other._layout.low < high
                    and other.address + other._layout.high > low
                    and view.overlaps(other)
                ):
                    raise AliasError(
                        f"{self.subject(position)} is Disjoint, "
                        f"but overlaps argument '{self.params[index].name}'"
                    )

    def pack(
        self, leaves: Sequence[Any], queue: Queue, buffer: ParameterBuffer | None = None
    ) -> ParameterBuffer:
        """Pack the parameters of a launch on `queue`, by default into this thread's buffer."""
        buffer = buffer or self.thread_buffer()
        values: list[Any] = []
        for index, source in self._map_sources:
            view = leaves[source]
            key = (index, view.address, view._layout)
            values.append(self.encoded.get(key) or self.encode(key))
        values.append(self.program.fault_flag_address(queue))
        self._packer.pack(buffer, values, leaves)
        return buffer

    def new_buffer(self) -> ParameterBuffer:
        """Return a buffer of the right size that nothing else uses."""
        return ParameterBuffer(self._packer.slots)

    def thread_buffer(self) -> ParameterBuffer:
        """Return this thread's buffer."""
        try:
            buffer: ParameterBuffer = self._local.buffer
        except AttributeError:
            buffer = self._local.buffer = self.new_buffer()
        return buffer

    def encode(self, key: tuple[int, int, Layout]) -> bytes:
        """Make a tensor map for an address and a layout, and keep it in `encoded`."""
        index, address, layout = key
        request = self.tensor_maps[index]
        tiling = tensor_map_fields(request, address, layout, self.subject(request.source))
        if len(self.encoded) >= _CACHE_ENTRIES:
            self.encoded.clear()
        encoded = self.encoded[key] = self.program.encode(tiling)
        return encoded
