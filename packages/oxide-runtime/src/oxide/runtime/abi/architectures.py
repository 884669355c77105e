"""The GPU architectures that Oxide targets: their features, limits and shared-memory swizzle."""

from typing import NamedTuple

_KIB = 1024
_WARP_SIZE = 32


class Multiprocessor(NamedTuple):
    """The occupancy limits of one multiprocessor (SM)."""

    threads: int
    blocks: int
    reserved_shared_bytes: int = _KIB
    """The shared memory that CUDA reserves for each resident block."""


class Architecture(NamedTuple):
    """A GPU generation: its features, and the most shared memory that one block may use."""

    name: str
    capability: tuple[int, int]
    max_shared_bytes: int
    features: frozenset[str]
    multiprocessor: Multiprocessor

    @property
    def is_plain(self) -> bool:
        """Whether its PTX is forward-compatible. An `a` target, such as sm_90a, is not."""
        return not self.name.endswith("a")

    def runs_on(self, capability: tuple[int, int]) -> bool:
        """Say whether a chip can run its PTX."""
        return self.capability <= capability if self.is_plain else self.capability == capability

    def resident_blocks(self, threads: int, shared_bytes: int) -> int:
        """Return the occupancy in blocks for each multiprocessor, ignoring the register limit."""
        unit = self.multiprocessor
        by_threads = unit.threads // (threads + -threads % _WARP_SIZE)
        capacity = self.max_shared_bytes + unit.reserved_shared_bytes
        by_shared = capacity // max(shared_bytes + unit.reserved_shared_bytes, 1)
        return min(unit.blocks, by_threads, by_shared)


_TURING = frozenset[str]()
_AMPERE = _TURING | {"async_copy", "bf16", "f64_mma", "mbarrier", "redux", "tf32"}
_HOPPER = _AMPERE | {"cluster", "early_start", "tma", "stmatrix"}

_DATA_CENTRE = Multiprocessor(2048, 32)

ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("sm_75", (7, 5), 64 * _KIB, _TURING, Multiprocessor(1024, 16, 0)),
        Architecture("sm_80", (8, 0), 163 * _KIB, _AMPERE, _DATA_CENTRE),
        Architecture("sm_86", (8, 6), 99 * _KIB, _AMPERE, Multiprocessor(1536, 16)),
        Architecture("sm_89", (8, 9), 99 * _KIB, _AMPERE, Multiprocessor(1536, 24)),
        Architecture("sm_90a", (9, 0), 227 * _KIB, _HOPPER | {"wgmma", "setmaxnreg"}, _DATA_CENTRE),
        Architecture("sm_100", (10, 0), 227 * _KIB, _HOPPER, _DATA_CENTRE),
        Architecture("sm_100a", (10, 0), 227 * _KIB, _HOPPER | {"setmaxnreg"}, _DATA_CENTRE),
        Architecture("sm_120", (12, 0), 99 * _KIB, _HOPPER, Multiprocessor(1536, 24)),
    )
}
"""From the oldest to the newest, with an `a` target after its plain one."""


CHUNK_BYTES = 16
BANK_BYTES = 128
"""The width of shared memory: 32 banks of 4 bytes."""


def swizzled(offset: int, line_bytes: int) -> int:
    """Apply the TMA and wgmma swizzle, a self-inverse permutation of a line's 16-byte chunks."""
    return offset ^ (offset // BANK_BYTES % (line_bytes // CHUNK_BYTES) * CHUNK_BYTES)
