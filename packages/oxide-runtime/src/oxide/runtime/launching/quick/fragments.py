"""The source that `repeater` and `unrolling` both write, and what that source calls.

In it, `x0` is an argument, `at0` its address, and `stream` a queue or a library's handle.
`mark` is the library's `write_marker`.
"""

import threading
from collections.abc import Container, Sequence
from typing import Any

from oxide.runtime.abi import VECTOR_BYTES
from oxide.runtime.backend import Device
from oxide.runtime.interop.layout_guards import LayoutGuard
from oxide.runtime.launching.plan import Plan
from oxide.runtime.scope import SCOPE, current_queue
from oxide.runtime.views import ArrayView

GLOBALS = {"scope": SCOPE.get, "current_queue": current_queue, "thread": threading.get_ident}

_MAX_STARTERS = 64


def is_usual(view: ArrayView, guard: LayoutGuard, device: Device | None) -> bool:
    """Say whether an array has elements, is on `device`, and is ordered as `guard` expects."""
    storage = view._storage
    return (
        view.size > 0
        and storage.device is device
        and storage.has_current_stream == guard.has_current_stream
    )


def alignment_test(i: int, offset: str) -> str:
    """Source that is true if array `i` has memory, and starts `offset` bytes into a vector."""
    return f"at{i} and at{i} & {VECTOR_BYTES - 1} == {offset}"


def overlap_bounds(own: ArrayView, other: ArrayView) -> tuple[int, int]:
    """Spans like these intersect if the distance from `own` to `other` is strictly within these."""
    return own._layout.low - other._layout.high, own._layout.high - other._layout.low


def apart_test(i: int, j: int, below: str, above: str) -> str:
    """Source that is true if arrays `i` and `j` are apart, given their `overlap_bounds`."""
    return f"not {below} < at{j} - at{i} < {above}"


def stream_lines(
    guard: LayoutGuard, arrays: Sequence[int], written: Container[int], refusal: str
) -> tuple[list[str], list[str]]:
    """Source that sets `stream`, or refuses if the work needs ordering; and what ends the work."""
    if guard.has_current_stream:
        protected = " and ".join(f"library.record_stream(x{i}, None)" for i in arrays)
        unusual = ["scope() is not None", *guard.unusual, f"(stream and not ({protected}))"]
        targets = "".join(f"x{i}, " for i in arrays if i in written)
        return (
            ["stream = current_handle()", f"if {' or '.join(unusual)}: return {refusal}"],
            [f"if mark: mark(({targets}))"] if targets else [],
        )
    uses = [f"x{i}._view._storage.{{}}(stream, {i in written})" for i in arrays]
    settled = " and ".join(use.format("is_ordered_on") for use in uses)
    return [
        "block = scope()",
        "stream = default_queue if block is None else current_queue(device)",
        f"if (block is not None and block.graph is not None) or not ({settled}): return {refusal}",
    ], [f"if not ({settled}): {'; '.join(use.format('end_use') for use in uses)}"]


def add_starter(
    plan: Plan, config: Any, by_handle: bool, starters: dict[Any, Any], key: tuple[int, Any]
) -> tuple[Any, ...]:
    """Add what a launch needs for a thread and a stream: a buffer, the claim and the starter."""
    if len(starters) >= _MAX_STARTERS:
        starters.clear()
    queue = plan.device._backend.queue_for(key[1]) if by_handle else key[1]
    program, buffer = plan.program, plan.thread_buffer()
    found = buffer.data, program.fault_flag_address(queue), program.bind(config, queue, buffer)
    starters[key] = found
    return found
