"""Compiles the kernels that traces launch, on every core, and chooses a build for each case."""

import contextlib
import gc
import multiprocessing
import os
import sys
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor, as_completed
from functools import partial
from typing import Any, NamedTuple

from oxide.codegen import cache
from oxide.codegen.aot.exploring import Case, Explorer
from oxide.codegen.aot.tracer import TracedLaunch
from oxide.codegen.aot.traces import Trace, reporting_refusals
from oxide.codegen.errors import CompileError
from oxide.codegen.jit.dispatcher import Kernel
from oxide.codegen.jit.examples import Example, example_of
from oxide.codegen.jit.specialization import Specialization, without_frames
from oxide.codegen.target import Target
from oxide.runtime.abi import KernelImage
from oxide.runtime.host import why_untiled

Formats = Callable[[KernelImage, Target], list[KernelImage]]
"""Gives a compiled image in each format that a bundle stores."""
Report = Callable[[str], None]

_MOST_CASES = 4096
_MOST_ROUNDS = 32

_jobs: Sequence[Callable[[], object]] = ()
"""What the workers inherit."""


def compile_all(jobs: Sequence[Callable[[], Any]], report: Report) -> list[Any]:
    """The result of each job, which compiles one kernel.

    The frontend holds the GIL, and a job cannot be pickled. So forked workers do the jobs first,
    and each is then a warm start here. Whatever a worker fails at is simply done again.
    """
    if (workers := min(len(jobs), _cores())) > 1 and cache.is_on():
        with contextlib.suppress(OSError, BrokenExecutor):
            _prefetch(jobs, workers, report)
    results = []
    for job in jobs:
        results.append(job())
        if workers < 2 or not cache.is_on():
            report(f"compiled {len(results)} of {len(jobs)} kernels")
    return results


def _cores() -> int:
    if sys.platform != "linux" or multiprocessing.current_process().daemon:
        return 1
    return len(os.sched_getaffinity(0))


def _prefetch(jobs: Sequence[Callable[[], object]], workers: int, report: Report) -> None:
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start, (jobs,))
    try:
        with warnings.catch_warnings():
            # A fork takes the locks that the compiler needs, so other threads do no harm.
            warnings.simplefilter("ignore")
            futures = [pool.submit(_work, at) for at in range(len(jobs))]
        for done, future in enumerate(as_completed(futures), 1):
            future.result()
            report(f"compiled {done} of {len(jobs)} kernels on {workers} cores")
    finally:
        pool.shutdown(cancel_futures=True)


def _start(jobs: Sequence[Callable[[], object]]) -> None:
    global _jobs
    _jobs = jobs
    gc.freeze()  # The parent's device arrays are not this process's to free.
    warnings.simplefilter("ignore")


def _work(at: int) -> None:
    with contextlib.suppress(Exception):
        _jobs[at]()


class _Request(NamedTuple):
    """The outcome of a case that no build suits yet."""

    kernel: Kernel
    signature: Any
    target: str
    example: Example
    location: Any

    @property
    def key(self) -> Hashable:
        """Of those with one key, the first one's build may suit the rest."""
        is_first = self.kernel._lookup(self.signature, self.target) is None
        return *self[:3], is_first or self.example.size

    def compile(self) -> Specialization:
        kernel, signature, target, example, _ = self
        try:
            return kernel._build(kernel._lookup(signature, target), signature, target, example)
        except CompileError as error:
            refusal = without_frames(error)
            if self.location is not None:
                refusal.add_note(f"launched at {self.location.file}:{self.location.line}")
            refusal.add_note(f"while building {kernel.name} for {target.removeprefix('portable:')}")
            raise refusal from None


def find_builds(traces: Sequence[Trace], report: Report) -> list[Specialization]:
    """Give each launch its `builds`, which are those that a direct call would take or compile."""
    waiting = [(trace, *each) for trace in traces for each in trace.launches()]
    found: dict[Specialization, None] = {}
    for _ in range(_MOST_ROUNDS):
        requests: dict[Hashable, _Request] = {}
        left = []
        for trace, case, launch in waiting:
            choose = partial(_choose, trace.explorer, launch, trace.machine.target)
            with reporting_refusals(), trace.tracer.running(replaces_len=False):
                tree = trace.explorer.explore(Case(case.domain, case.known), choose, _MOST_CASES)
            outcomes = [each.outcome for each in tree.leaves()]
            if missing := [each for each in outcomes if isinstance(each, _Request)]:
                left.append((trace, case, launch))
                for request in missing:
                    known = requests.setdefault(key := request.key, request)
                    requests[key] = max(known, request, key=_size)
            else:
                launch.builds = tree
                found |= dict.fromkeys(outcomes)
        if not (waiting := left):
            return [*found]
        compile_all([request.compile for request in requests.values()], report)
    raise CompileError(
        f"kernel {waiting[0][2].kernel.name} keeps recompiling, because a name that it reads keeps"
        " changing",
        "pass that value as an argument",
        waiting[0][2].location,
    )


def _size(request: _Request) -> int:
    """A build for a large launch is not specialised on axes that only happen to be short."""
    return sum(abs(number).bit_length() for number in request.example.quantities.values())


def _choose(explorer: Explorer, launch: TracedLaunch, target: str) -> Specialization | _Request:
    kernel, signature, geometry = launch.kernel, launch.signature, launch.geometry
    example = example_of(launch.leaves, geometry, kernel._options, launch.any_shape)
    build = kernel._covering(kernel._lookup(signature, target), example)
    if build and build._tiling and (obstacle := why_untiled(geometry, build._tiling)):
        example = example._replace(size=None, obstacle=obstacle)
        build = kernel._covering(kernel._lookup(signature, target), example)
    if build is not None:
        return build
    numbers = {
        name: int(explorer.value(explorer.expression_of(number)))
        for name, number in example.quantities.items()
    }
    return _Request(
        kernel, signature, target, example._replace(quantities=numbers), launch.location
    )


@contextlib.contextmanager
def reporting(activity: str) -> Iterator[Report]:
    """Show progress on a terminal."""
    from oxide.codegen.console import progress

    with progress(activity) as update:
        yield lambda detail: update(f"{activity}: {detail}")
