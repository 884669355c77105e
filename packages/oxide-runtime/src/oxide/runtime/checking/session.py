"""The checker's memory for one launch."""

import contextlib
import math
import mmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from oxide.runtime.abi import KernelImage
from oxide.runtime.abi.checking import BLOCK_BITS, SESSION, SPAN
from oxide.runtime.arrays.raw import address_of
from oxide.runtime.checking.arguments import unpack, watched_spans
from oxide.runtime.checking.reports import Reporter
from oxide.runtime.errors import LaunchError
from oxide.runtime.launching.geometry import Geometry

_MAX_BLOCKS = (1 << BLOCK_BITS) - 1
_MOST_BYTES = 1 << 35
"""The code links its records by 32-bit counts of words."""
_LEAST_BYTES = 1 << 28
_RESERVE_SHARE = 8


class Session:
    """Address space that takes real memory only as the checker uses it, and is freed with this.

    Attributes:
        address: That of the `SESSION` at its start.

    Raises:
        LaunchError: The grid has more blocks than the checker can tell apart.
        MemoryError: The process has no address space left.
    """

    def __init__(
        self, image: KernelImage, geometry: Geometry, parameters: memoryview, claim: NDArray[Any]
    ) -> None:
        code, blocks = image.instrumentation, math.prod(geometry.grid)
        assert code is not None
        if blocks > _MAX_BLOCKS:
            raise LaunchError(f"the grid has {blocks} blocks; the checker's limit is {_MAX_BLOCKS}")
        arguments = unpack(image.params, len(image.tensor_maps), parameters)
        self._reporter = Reporter(image.name, code, geometry, arguments)
        spans = watched_spans(arguments)
        if image.contract.grid_barrier:
            words = claim["grid_barrier"]
            spans.append((address_of(words), address_of(words) + words.nbytes, words.itemsize))
        self._spans = np.array(spans, SPAN)

        memory = np.frombuffer(_reserve(), np.uint8)
        self.address = address_of(memory)
        record: Any = memory[: SESSION.itemsize].view(SESSION)[0]
        record["limit"] = self.address + len(memory) - len(memory) // _RESERVE_SHARE
        record["spans"], record["span_count"] = address_of(self._spans), len(spans)
        record["shared_granule"], record["scopes"] = code.shared_granule, code.scopes
        record["has_acquire_fence"] = code.has_acquire_fence
        self._report = record["report"]

    def raise_report(self) -> None:
        """Raise what the checker has found, if anything."""
        if self._report["problem"]:
            # A traceback keeps this object, and should not keep the memory too.
            report, self._report = self._report.item(), None
            raise self._reporter.error(*report)


def _reserve() -> mmap.mmap:
    options = {"flags": mmap.MAP_PRIVATE} if hasattr(mmap, "MAP_PRIVATE") else {}
    size = _MOST_BYTES
    while size >= _LEAST_BYTES:
        try:
            memory = mmap.mmap(-1, size, **options)
        except OSError:
            size //= 2
            continue
        # Faults on small pages would take longer than the checking.
        with contextlib.suppress(AttributeError, OSError):
            memory.madvise(mmap.MADV_HUGEPAGE)
        return memory
    raise MemoryError(f"the checker cannot reserve {_LEAST_BYTES:,} bytes of address space")
