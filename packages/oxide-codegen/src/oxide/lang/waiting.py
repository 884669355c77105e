"""How a GPU thread waits at an mbarrier."""

from typing import Any

from oxide.codegen.frontend.primitives import mbarrier_wait
from oxide.lang.dtypes import low_word


def wait_for_phase(barrier: Any, parity: int) -> None:
    """The back end writes the loop, since it must look out for faults."""
    mbarrier_wait(barrier, low_word(parity & 1))
