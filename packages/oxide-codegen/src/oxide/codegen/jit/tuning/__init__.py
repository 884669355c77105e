"""Finds the fastest constants and launch shape of a kernel by trial, and remembers them."""

from oxide.codegen.jit.tuning.results import Trial, Tuning
from oxide.codegen.jit.tuning.tuned_kernel import TunedKernel, autotune
from oxide.codegen.jit.tuning.tuned_launch import TunedLaunch

__all__ = ["Trial", "TunedKernel", "TunedLaunch", "Tuning", "autotune"]
