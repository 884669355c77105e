"""The general path, which launches on any mixture of arrays and any stream, and prints."""

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from oxide.runtime.abi import LOG_WORDS, PrintLog
from oxide.runtime.arrays.creation import zeros
from oxide.runtime.backend import Device, Queue
from oxide.runtime.errors import LaunchError
from oxide.runtime.interop.adapters import view
from oxide.runtime.launching.fast_path import compile_plan
from oxide.runtime.launching.loaded_kernel import Config, LoadedKernel
from oxide.runtime.launching.plan import plan_views
from oxide.runtime.launching.staging import HostStaging
from oxide.runtime.ordering import choose_queue, in_order


def launch_leaves(kernel: LoadedKernel, config: Config, leaves: Sequence[Any], stream: Any) -> None:
    """Launch a call that has been described: by the kernel's plan for views, if that takes it."""
    if stream is None and kernel.arrays and kernel.print_log is None and not kernel.lists:
        storage = leaves[kernel.arrays[0]]._storage
        if storage.device is kernel.device and not storage.readonly:
            library, launchers = (
                storage if storage.has_current_stream else None,
                kernel.view_launchers,
            )
            if library not in launchers:
                launchers[library] = compile_plan(plan_views(kernel, library))
            if launchers[library](leaves, config):
                return
    launch_general(kernel, config, leaves, stream)


def launch_general(
    kernel: LoadedKernel, config: Config, leaves: Sequence[Any], stream: Any
) -> None:
    """Check the arrays, launch, and write out what the kernel prints."""

    def launch(leaves: Sequence[Any]) -> None:
        whole, leaves = with_lists(kernel, leaves)
        whole.check_access(leaves)
        submit(whole, config, leaves, stream, find_lent(whole, leaves, kernel.device))

    launch_and_print(kernel.print_log, kernel.device, leaves, launch)


def with_lists(kernel: LoadedKernel, leaves: Sequence[Any]) -> tuple[LoadedKernel, Sequence[Any]]:
    """The kernel and its leaves, with the members of any lists as further arguments."""
    if not kernel.lists:
        return kernel, leaves
    from oxide.runtime.launching.tables import expanded

    return expanded(kernel, leaves)


def find_lent(kernel: LoadedKernel, leaves: Sequence[Any], device: Device) -> list[int]:
    """Return the positions of the host arrays. Raise `LaunchError` for one on another device."""
    lent = []
    for position in kernel.arrays:
        home = leaves[position]._storage.device
        if home is None:
            lent.append(position)
        elif home is not device and not home._shares_memory_with(device):
            raise LaunchError(
                f"{kernel.subject(position)} is on {home}, but the launch is on {device}; "
                f"move it with rt.asarray(x, device='{device}')"
            )
    return lent


def submit(
    kernel: LoadedKernel,
    config: Config,
    leaves: Sequence[Any],
    stream: Any,
    lent: Sequence[int],
    enqueue: Callable[[Config, Sequence[Any], Queue], None] | None = None,
) -> None:
    """Launch with arrays that have been checked. If some are on the host, wait and copy back.

    Any `enqueue` runs in place of the kernel's own.
    """
    enqueue = enqueue or kernel.enqueue
    uses = kernel.uses(leaves)
    queue = choose_queue(kernel.device, uses, stream)
    for position in kernel.written:
        leaves[position]._mark_written()
    if not lent:
        in_order(queue, uses, partial(enqueue, config, leaves))
        return
    staging = None
    try:
        staging = HostStaging(kernel, leaves, lent, queue)
        in_order(queue, kernel.uses(staging.leaves), partial(enqueue, config, staging.leaves))
        queue.drain()
    except BaseException:
        # The queue may still be using the caller's memory, and this wait may be interrupted too.
        queue.keep_alive((leaves, staging))
        queue.drain()
        raise
    staging.copy_back()


def launch_and_print(
    log: PrintLog | None,
    device: Device,
    leaves: Sequence[Any],
    launch: Callable[[Sequence[Any]], None],
) -> None:
    """Call `launch`. If the kernel prints, add its log to the leaves, wait, and write the log out.

    What the kernel printed before a fault is written out before the fault is raised.
    """
    if log is None:
        launch(leaves)
        return
    from oxide.runtime.launching.print_log import write_log

    words = zeros(LOG_WORDS, np.uint64, device)
    try:
        launch([*leaves[: log.position], view(words), *leaves[log.position :]])
        words[:1].to_numpy()
    finally:
        asked = int(words[0].item())
        write_log(log, words[: 1 + asked].to_numpy())
        if asked >= LOG_WORDS:
            print(f"oxide: output beyond {LOG_WORDS} words was dropped", file=sys.stderr)
