"""Finds the fastest constants and launch shape of a kernel by timing them, and saves the result."""

import sys

from oxide.codegen.jit.tuning.results import Trial, Tuning
from oxide.codegen.jit.tuning.tuned_kernel import TunedKernel, TunedLaunch, autotune
from oxide.runtime import untraced

__all__ = ["Trial", "TunedKernel", "TunedLaunch", "Tuning", "autotune"]

untraced(sys.modules[__name__])
