"""The public description of a device."""

from collections.abc import Callable
from functools import cached_property
from typing import Any, Final

from oxide.runtime.abi import ARCHITECTURES
from oxide.runtime.backend import Backend

_FEATURES = frozenset[str]().union(*(chip.features for chip in ARCHITECTURES.values()))


class Device:
    """A GPU, or the CPU standing in for one. Get one from `rt.device`; each exists once.

    Attributes:
        name: The GPU's marketing name, or a description of the CPU device.
        arch: The newest architecture whose code the chip runs, such as `"sm_90a"`, unless
            `OXIDE_CUDA_ARCH` names an older one. Its features and limits apply.
        target: What kernels are compiled for: `arch` on a GPU, `"cpu:" + arch` on the CPU.
        is_gpu: False for the CPU device.
        sm_count: The number of multiprocessors.
        max_shared_bytes: The most shared memory that one block may use.
    """

    def __init__(
        self,
        spelling: str,
        *,
        name: str,
        arch: str,
        ordinal: int | None,
        sm_count: int,
        max_shared_bytes: int,
        open_backend: Callable[[], Backend],
        capability: tuple[int, int] | None = None,
    ) -> None:
        self.name: Final = name
        self.arch: Final = arch
        self.is_gpu: Final = ordinal is not None
        self.target: Final = arch if self.is_gpu else f"cpu:{arch}"
        self.sm_count: Final = sm_count
        self.max_shared_bytes: Final = min(max_shared_bytes, ARCHITECTURES[arch].max_shared_bytes)
        # The chip's own, which decides what machine code it runs.
        self._capability = capability or ARCHITECTURES[arch].capability
        self._spelling = spelling
        self._ordinal = ordinal
        self._open_backend = open_backend

    def has(self, feature: str) -> bool:
        """Say whether the chip has a feature, such as `"tma"` or `"wgmma"`.

        Raises:
            ValueError: No architecture has a feature of that name.
        """
        if feature not in _FEATURES:
            raise ValueError(f"unknown feature {feature!r}; choose from {sorted(_FEATURES)}")
        return feature in ARCHITECTURES[self.arch].features

    @cached_property
    def _backend(self) -> Backend:
        # Opened on first use, because a context costs memory on a GPU that is merely listed.
        return self._open_backend()

    def _shares_memory_with(self, other: "Device") -> bool:
        return self._ordinal == other._ordinal

    def __str__(self) -> str:
        return self._spelling

    def __repr__(self) -> str:
        chip = f"{self.name}, {self.arch}" if self.is_gpu else self.name
        return f"<Device {self._spelling}: {chip}, {self.sm_count} SMs>"

    def __reduce__(self) -> tuple[Any, ...]:
        from oxide.runtime.discovery import device

        return device, (self._spelling,)
