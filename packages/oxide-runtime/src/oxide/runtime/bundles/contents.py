"""What a bundle holds of one kernel."""

from typing import NamedTuple

from oxide.runtime.abi import Dim3, KernelImage, Param
from oxide.runtime.abi.signature import Node
from oxide.runtime.bundles.snapshots import Snapshot
from oxide.runtime.calls.reader import CallReader


class Variant(NamedTuple):
    """The code for one signature, target and class of layouts."""

    target: str
    """As `Device.target` names it."""
    platform: str | None
    """Where CPU code can run."""
    image: KernelImage
    snapshots: tuple[Snapshot, ...]
    """These follow a call's own leaves."""

    @property
    def params(self) -> list[Param]:
        """All the image's parameters but the print log, which the launch supplies."""
        log = self.image.print_log
        return [p for at, p in enumerate(self.image.params) if log is None or at != log.position]


class Signature(NamedTuple):
    """One combination of arguments."""

    nodes: tuple[Node, ...]
    variants: tuple[Variant, ...]


class StoredKernel(NamedTuple):
    """A kernel's parameters, its declared geometry, and its code."""

    reader: CallReader
    block: Dim3 | None
    cluster: Dim3 | None
    signatures: tuple[Signature, ...]
