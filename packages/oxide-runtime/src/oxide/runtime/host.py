"""The interface for kernel providers, such as a JIT compiler.

A provider subclasses `Launchable`. Its `_describe` reads a call's arguments, using `try_view` for
arrays, and its `_select` returns an `oxide.runtime.abi.KernelImage` for the device that the runtime
chose. The runtime then checks, lends, packs and launches.

This joins Oxide's own packages, and may change in any minor release.
"""

from oxide.runtime.commands import Geometry
from oxide.runtime.interop.adapters import try_view
from oxide.runtime.interop.dynamo import as_written
from oxide.runtime.launching.launchable import Launchable
from oxide.runtime.launching.quick.repeater import Repeat
from oxide.runtime.views import ArrayView

__all__ = ["ArrayView", "Geometry", "Launchable", "Repeat", "as_written", "try_view"]
