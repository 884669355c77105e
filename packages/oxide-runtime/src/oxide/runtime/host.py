"""The interface for kernel providers, such as a JIT compiler. It may change in any minor release.

A provider subclasses `Launchable`, and implements the methods of `KernelProvider`. The runtime then
checks the arguments, stages host arrays, packs the parameters and launches.
"""

from oxide.runtime.calls.guards import ArgumentGuards, Guard, guard_call
from oxide.runtime.commands import Geometry
from oxide.runtime.interop.adapters import try_view
from oxide.runtime.launching.fast_path import compile_shape_guards
from oxide.runtime.launching.geometry import SizeClass, geometry_over, size_class, why_untiled
from oxide.runtime.launching.launch import Launchable
from oxide.runtime.launching.loaded_kernel import start_loading
from oxide.runtime.launching.provider import KernelProvider, Selection
from oxide.runtime.launching.staging import passed_strides
from oxide.runtime.views import ArrayView

__all__ = [
    "ArgumentGuards",
    "ArrayView",
    "Geometry",
    "Guard",
    "KernelProvider",
    "Launchable",
    "Selection",
    "SizeClass",
    "compile_shape_guards",
    "geometry_over",
    "guard_call",
    "passed_strides",
    "size_class",
    "start_loading",
    "try_view",
    "why_untiled",
]
