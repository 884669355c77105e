"""The debugger: `rt.debug()` calls a kernel's own Python function, once for each thread.

The kernel is compiled first, so that what the compiler refuses is refused here too. `oxide.lang`
then runs as plain Python, with its CPU models, over interpreted versions of the primitives.
"""

from oxide.codegen.debugger.interpreter import select_interpreter

__all__ = ["select_interpreter"]
