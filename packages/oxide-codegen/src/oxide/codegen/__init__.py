"""The compiler. Kernel authors import `oxide.lang`; nothing here is public."""

import time

IMPORTED_AT = time.time_ns()
"""A source file that has changed since then may not hold the code that is running."""
