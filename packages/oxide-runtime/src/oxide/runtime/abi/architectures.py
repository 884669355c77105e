"""The chips that Oxide compiles for, and that the CPU device can stand in for."""

from typing import NamedTuple

_KIB = 1024


class Architecture(NamedTuple):
    """A GPU generation: what it can do, and the shared memory one block may use."""

    name: str
    capability: tuple[int, int]
    max_shared_bytes: int
    features: frozenset[str]


_TURING = frozenset[str]()
_AMPERE = _TURING | {"async_copy", "bf16", "f64_mma", "mbarrier", "redux", "tf32"}
_HOPPER = _AMPERE | {"cluster", "early_start", "tma", "stmatrix"}

ARCHITECTURES = {
    architecture.name: architecture
    for architecture in (
        Architecture("sm_75", (7, 5), 64 * _KIB, _TURING),
        Architecture("sm_80", (8, 0), 163 * _KIB, _AMPERE),
        Architecture("sm_86", (8, 6), 99 * _KIB, _AMPERE),
        Architecture("sm_89", (8, 9), 99 * _KIB, _AMPERE),
        Architecture("sm_90a", (9, 0), 227 * _KIB, _HOPPER | {"wgmma", "setmaxnreg"}),
        Architecture("sm_100a", (10, 0), 227 * _KIB, _HOPPER | {"setmaxnreg"}),
        Architecture("sm_120", (12, 0), 99 * _KIB, _HOPPER),
    )
}
