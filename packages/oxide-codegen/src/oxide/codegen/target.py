"""`Target`: the architecture that a kernel is compiled for, and the back end that compiles it."""

from dataclasses import dataclass

from oxide import ir
from oxide.runtime.abi import ARCHITECTURES, Architecture

FEATURES = frozenset[str]().union(*(chip.features for chip in ARCHITECTURES.values()))

MAX_CONSTANT_BYTES = 64 * 1024
HARDWARE_BARRIERS = 16
"""The barrier ids of a block. Id 0 is that of `gpu.barrier`."""


def address_bits(pointer: ir.Type) -> int:
    """The width of the register in which PTX takes such an address."""
    return 32 if pointer in (ir.SHARED, ir.CLUSTER) else 64


@dataclass(frozen=True)
class Target:
    """A GPU architecture, or the CPU device's model of one."""

    architecture: Architecture
    is_gpu: bool
    is_checked: bool = False
    """The code runs on the CPU device, instrumented for the race checker."""
    is_portable: bool = False
    """The CPU code uses only baseline instructions, so any such processor runs it."""

    @classmethod
    def named(cls, name: str) -> "Target":
        """The target called `sm_90a`, `cpu`, `cpu:sm_80` or `check:sm_80`. Raises `ValueError`.

        `portable:sm_80` is `cpu:sm_80` as a bundle holds it.
        """
        if (
            name.startswith("portable:")
            and (chip := name.removeprefix("portable:")) in ARCHITECTURES
        ):
            return cls(ARCHITECTURES[chip], is_gpu=False, is_portable=True)
        is_checked = name.startswith("check:")
        chip = "sm_90a" if name == "cpu" else name.removeprefix("check:" if is_checked else "cpu:")
        if chip not in ARCHITECTURES:
            choices = ", ".join(ARCHITECTURES)
            raise ValueError(
                f"unknown target {name!r}; choose from {choices}, cpu, or cpu: and one of those"
            )
        return cls(ARCHITECTURES[chip], is_gpu=chip == name, is_checked=is_checked)

    @property
    def name(self) -> str:
        if self.is_gpu:
            return self.architecture.name
        return f"{'check' if self.is_checked else 'cpu'}:{self.architecture.name}"
