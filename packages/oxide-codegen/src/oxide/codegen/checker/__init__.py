"""The race checker's back end: the CPU back end, with every access and barrier instrumented.

The files, in the order that a kernel meets them:
- `hooks`: what the CPU model of a hardware feature calls, to describe its ordering.
- `analysis`: numbers the kernel's access sites, and finds what the host needs to know.
- `lowering`, `iterations`: insert a call at each access, atomic, fence and barrier.
- `tracking/`: the happens-before race detector that those calls reach.
- `routines`, `emit`: compile that detector, which is in the kernel language, to a native library.
"""

from oxide.codegen.checker.analysis import with_plain_spins_polling
from oxide.codegen.checker.emit import emit, instrumentation
from oxide.codegen.cpu import identity

__all__ = ["emit", "identity", "instrumentation", "with_plain_spins_polling"]
