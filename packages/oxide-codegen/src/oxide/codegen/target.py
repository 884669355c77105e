"""What a kernel is compiled for."""

from dataclasses import dataclass

from oxide.runtime.abi import ARCHITECTURES, Architecture

FEATURES = frozenset[str]().union(*(chip.features for chip in ARCHITECTURES.values()))


@dataclass(frozen=True)
class Target:
    """A GPU architecture, or the CPU device's model of one."""

    architecture: Architecture
    is_gpu: bool

    @classmethod
    def named(cls, name: str) -> "Target":
        """The target called `sm_90a`, `cpu`, `cpu:sm_80` and so on. Raises `ValueError`."""
        chip = "sm_90a" if name == "cpu" else name.removeprefix("cpu:")
        if chip not in ARCHITECTURES:
            choices = ", ".join(ARCHITECTURES)
            raise ValueError(
                f"unknown target {name!r}; choose from {choices}, cpu, or cpu: and one of those"
            )
        return cls(ARCHITECTURES[chip], is_gpu=not name.startswith("cpu"))

    @property
    def name(self) -> str:
        return self.architecture.name if self.is_gpu else f"cpu:{self.architecture.name}"
