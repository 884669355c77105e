"""The back end for the race checker: the CPU's, with every access and barrier tracked.

`tracking/` is the checker itself, in the kernel language, and `native/` compiles that into a
library. `lowering` makes a kernel call the library, and `hooks` lets a hardware model call it.
"""

from oxide.codegen.checker.analysis import with_plain_spins_polling
from oxide.codegen.checker.emit import emit, instrumentation
from oxide.codegen.cpu import identity

__all__ = ["emit", "identity", "instrumentation", "with_plain_spins_polling"]
