"""The race checker's back end: the CPU back end, with every access and barrier instrumented.

`analysis` numbers the access sites, and `lowering` and `iterations` insert calls to the race
detector in `tracking/`, which `routines` and `emit` compile to a native library. The CPU models of
hardware features describe their ordering through `hooks`.
"""

from oxide.codegen.checker.analysis import with_plain_spins_polling
from oxide.codegen.checker.emit import emit, instrumentation
from oxide.codegen.cpu import identity

__all__ = ["emit", "identity", "instrumentation", "with_plain_spins_polling"]
