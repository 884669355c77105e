"""What the frontend keeps for each call that it is inlining."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn

from oxide import ir
from oxide.codegen.frontend.values import Closure, Consumer, Slot


@dataclass(eq=False)
class Frame:
    """One inlined call."""

    function: Closure
    variables: dict[str, Slot]
    caller: ir.Location | None
    parent: "Frame | None"
    depth: int
    jumps: dict[str, Callable[[Any], NoReturn]] = field(default_factory=dict)
    """What `return`, `break` and `continue` do here."""
    consumer: Consumer | None = None
    """In a generator, what is done with each value that it yields."""
    unrolled: bool = False
    """The consumer needs each value at compile time, so loops that yield are unrolled."""
    recursion: Any = None
    """The `Recursion` whose body this is."""
    recursive_calls: int = 0
    """The calls of the same function that have been inlined inside this one."""
    manages_context: bool = False
    """The generator is a `contextlib.contextmanager`, and so always runs to its end."""
