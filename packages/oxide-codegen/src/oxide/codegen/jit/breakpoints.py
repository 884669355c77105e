"""`breakpoint()` in a kernel, which compiles to nothing under `rt.debug()`, and is else refused."""

from typing import Any

from oxide.codegen.frontend.context import Context
from oxide.codegen.frontend.intrinsics import handles
from oxide.runtime.scope import LAUNCH_MODE


@handles(breakpoint)
def _breakpoint(cx: Context, /, *args: Any, **kwargs: Any) -> None:
    *_, kernel = cx.frame.stack()
    if str(kernel.function.namespace.get("__name__")).startswith("oxide.kernels."):
        raise cx.error(
            "a library call always runs compiled, so it cannot stop in a debugger",
            "call this function on the host, or from a kernel of your own under `rt.debug()`",
        )
    # Guarded, so that a build which was made for a bound or a tuned launch is not used outside.
    if not cx.guards.read(_is_debugging):
        raise cx.error(
            "a compiled kernel cannot stop in a debugger",
            "launch it inside `with rt.debug():`, or run the script with `oxide debug`",
        )


def _is_debugging() -> bool:
    return LAUNCH_MODE.get() == "debug"
