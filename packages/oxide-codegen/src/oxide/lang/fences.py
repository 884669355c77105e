"""Orders a thread's memory accesses as others see them."""

from oxide.codegen.checker import hooks
from oxide.codegen.frontend import primitives
from oxide.lang.atomic import Order, Scope
from oxide.lang.hardware import target


def fence(order: Order = "seq_cst", scope: Scope = "device") -> None:
    """Keep this thread's earlier accesses before its later ones, for the threads of `scope`.

    Raises `CompileError` for the order "relaxed", and for a scope that the chip lacks.
    """
    primitives.fence(order, scope)


def fence_async() -> None:
    """Make this thread's writes to shared memory visible to TMA and the tensor cores.

    Each thread that wrote calls it, before the barrier that precedes their use of the data.
    Raises `CompileError` on a chip without the feature "tma".
    """
    target.require("tma")
    if target.is_gpu:
        primitives.asm("fence.proxy.async.shared::cta;")
    else:
        hooks.fenced_proxy()
