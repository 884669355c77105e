"""Refuses a launch from inside a kernel."""

from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.intrinsics import substitute


def refuse_in_kernels(cls: type) -> None:
    """Make each way to call or launch a kernel of this class a `CompileError` inside another."""
    for name in ("__call__", "__getitem__", "over", "configure"):
        substitute(getattr(cls, name), _refuse)


def _refuse(*args: Any, **kwargs: Any) -> None:
    raise CompileError(
        "a kernel cannot call or launch another kernel",
        "move the shared code to a plain function, with no decorator",
    )
