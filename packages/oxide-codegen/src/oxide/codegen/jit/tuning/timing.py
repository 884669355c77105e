"""Times launches against one another, on the current stream."""

import statistics
from collections.abc import Callable, Mapping

import oxide.runtime as rt
from oxide.codegen.jit.tuning.progress import Progress

Work = Callable[[], None]

_BATCH_SECONDS = 1e-3
_LARGEST_BATCH = 100
_WORTH_GROWING = 1.5
_ROUNDS, _FEWEST_ROUNDS = 9, 3
_SECONDS_EACH = 0.1
"""Launches that are slower than this allows get fewer rounds."""


def elapsed(work: Work) -> float:
    """The seconds that the device spends on the work. Raises a kernel's fault."""
    start = rt.Event().record()
    work()
    return start.elapsed_time(rt.Event().record()) / 1e3


class _Batch:
    """A graph that repeats some work for about a millisecond, so the host's speed cannot show."""

    def __init__(self, work: Work) -> None:
        self._count, wanted = 0, 1
        # The time of one short launch is mostly the host's, so a longer batch is sized again.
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

    # A card's speed drifts as it warms, so the contenders take turns, forwards and then backwards.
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
