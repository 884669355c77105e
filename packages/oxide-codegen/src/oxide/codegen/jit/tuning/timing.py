"""Times launches against one another on the current stream, and reports progress meanwhile."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping

import oxide.runtime as rt
from oxide.runtime.backend import PROFILING

_QUIET_SECONDS = 2.0

clock = time.monotonic


class Progress:
    """Writes a line to stderr every two seconds, so a quick tuning shows nothing."""

    def __init__(self, kernel: str) -> None:
        self._kernel, self._last, self._has_printed = kernel, clock(), False

    def step(self, activity: str, done: int, total: int) -> None:
        """Note that one more of `total` steps is about to be taken."""
        if (now := clock()) - self._last >= _QUIET_SECONDS:
            self._last, self._has_printed = now, True
            self._print(f"{activity} {done + 1} of {total}")

    def finish(self, choice: str) -> None:
        """Print the result, if any progress was printed."""
        if self._has_printed:
            self._print(f"chose {choice}")

    def _print(self, text: str) -> None:
        # A missing or closed stderr must not fail a launch.
        with contextlib.suppress(AttributeError, OSError, ValueError):
            sys.stderr.write(f"oxide: tuning {self._kernel}: {text}\n")


Work = Callable[[], None]

_BATCH_SECONDS = 1e-3
_LARGEST_BATCH = 100
_WORTH_GROWING = 1.5
_ROUNDS, _FEWEST_ROUNDS = 9, 3
_SECONDS_EACH = 0.1
"""Launches that are slower than this allows get fewer rounds."""


@contextlib.contextmanager
def unprofiled() -> Iterator[None]:
    """Hide launches from `oxide profile`, whose events would change a result that is stored."""
    token = PROFILING.set(False)
    try:
        yield
    finally:
        PROFILING.reset(token)


def elapsed(work: Work) -> float:
    """The seconds that the device spends on the work. Raises a kernel's fault."""
    start = rt.Event().record()
    work()
    return start.elapsed_time(rt.Event().record()) / 1e3


class _Batch:
    """A graph that repeats some work for about a millisecond, to hide the host's launch time."""

    def __init__(self, work: Work) -> None:
        self._count, wanted = 0, 1
        # A short batch mostly measures the host, so size the batch again after each growth.
        while wanted > self._count * _WORTH_GROWING:
            self._count, self._graph = wanted, _repeated(work, wanted)
            # A pause of the host in a single timing would leave the batch too short for good.
            self.estimate = min(elapsed(self._graph.replay) for _ in range(2)) / wanted
            wanted = int(_BATCH_SECONDS / max(self.estimate, _BATCH_SECONDS / _LARGEST_BATCH))

    def sample(self) -> float:
        if self.estimate < 2 * _BATCH_SECONDS:
            # The device is then still busy while the host submits the timed replay.
            self._graph.replay()
        return elapsed(self._graph.replay) / self._count


def compare(
    launches: Mapping[int, Work], restore: Work | None, progress: Progress
) -> dict[int, float]:
    """The median seconds of each launch. `restore` runs before every one, and is not counted."""
    batches: dict[int | None, _Batch] = {}
    for done, (at, launch) in enumerate(launches.items()):
        progress.step("warming up", done, len(launches))
        batches[at] = _Batch(_after(restore, launch))
    if restore is not None:
        batches[None] = _Batch(restore)
    quickest = min(batches[at].estimate for at in launches)
    rounds = max(_FEWEST_ROUNDS, int(_SECONDS_EACH / max(quickest, _SECONDS_EACH / _ROUNDS)))

    # A GPU's clock drifts as it warms, so interleave the candidates, reversing the order.
    samples: dict[int | None, list[float]] = {at: [] for at in batches}
    turns = [at for n in range(rounds) for at in list(batches)[:: -1 if n % 2 else 1]]
    for done, turn in enumerate(turns):
        progress.step("timing", done, len(turns))
        samples[turn].append(batches[turn].sample())
    medians = {at: statistics.median(times) for at, times in samples.items()}
    overhead = 0.0 if restore is None else min(medians.values())
    return {at: medians[at] - overhead for at in launches}


def _after(restore: Work | None, launch: Work) -> Work:
    def both() -> None:
        if restore is not None:
            restore()
        launch()

    return both


def _repeated(work: Work, count: int) -> rt.Graph:
    with rt.capture() as graph:
        for _ in range(count):
            work()
    graph.replay()  # The first replay builds the driver's graph, and warms the caches.
    return graph
