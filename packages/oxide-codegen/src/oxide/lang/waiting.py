"""How a GPU thread waits at an mbarrier."""

from typing import Any

from oxide.codegen.frontend.primitives import asm
from oxide.lang.dtypes import low_word
from oxide.lang.hardware import target


def wait_for_phase(barrier: Any, parity: int) -> None:
    test = "try_wait" if target.has("tma") else "test_wait"
    asm(
        f"{{ .reg .pred over; AGAIN: mbarrier.{test}.parity.shared.b64 over, [$0], $1;"
        " @!over bra AGAIN; }",
        barrier,
        low_word(parity & 1),
    )
