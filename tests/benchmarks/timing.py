"""Times GPU calls against each other, with the host's time left out.

A card's rate drifts by about 10% as it warms, so only calls interleaved in one run are comparable.
"""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]

SECONDS = 0.15
"""How long the contenders of a case are timed, unless it asks for more."""
SAMPLE_SECONDS = 0.002
LEAST_ROUNDS = 6
# The driver blocks the host once its launch queue is full, which would count as host time.
MAX_BATCH = 64
# A GPU that runs slower than this only stalls for longer.
CYCLES_PER_SECOND = 2.5e9


@dataclass(frozen=True)
class Timing:
    """One contender's samples, in seconds per call."""

    device_samples: tuple[float, ...]
    host_samples: tuple[float, ...]

    @property
    def seconds(self) -> float:
        """The median time of a call on the GPU."""
        return statistics.median(self.device_samples)

    @property
    def host_seconds(self) -> float:
        """The median time that a call takes to return."""
        return statistics.median(self.host_samples)

    @property
    def host_bound(self) -> bool:
        """Whether the GPU would wait for the host in a loop of these calls."""
        return self.host_seconds > self.seconds

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        low, _, high = statistics.quantiles(self.device_samples, n=4)
        return (high - low) / self.seconds


def interleave(
    calls: Sequence[Call], seconds: float = SECONDS, prepare: Call = lambda: None
) -> list[Timing]:
    """Time each call, all of which queue their work on PyTorch's current stream.

    `prepare` runs before each sample, and is not timed.
    """
    gc.disable()
    try:
        plans = [_plan(call) for call in calls]
        warm_at = time.perf_counter() + seconds / 3
        while time.perf_counter() < warm_at:
            for call, plan in zip(calls, plans, strict=True):
                _sample(call, *plan)

        samples = [[] for _ in calls]
        deadline = time.perf_counter() + seconds
        while (rounds := len(samples[0])) < LEAST_ROUNDS or time.perf_counter() < deadline:
            first = rounds % len(calls)
            for i in (*range(first, len(calls)), *range(first)):
                prepare()
                samples[i].append(_sample(calls[i], *plans[i]))
    finally:
        gc.enable()
    return [Timing(*zip(*pairs, strict=True)) for pairs in samples]


def _plan(call: Call) -> tuple[int, float]:
    """The calls in a sample, and a stall in which the host can queue them all."""
    device, host = map(min, zip(*(_sample(call, 2, 0.0005) for _ in range(2)), strict=True))
    batch = max(1, min(MAX_BATCH, round(SAMPLE_SECONDS / max(device, host))))
    return batch, 1.5 * (batch + 1) * host


def _sample(call: Call, batch: int, stall: float) -> tuple[float, float]:
    """The device's and the host's seconds per call, over one batch of back-to-back calls."""
    stream = torch.cuda.current_stream()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # The GPU spins while the host queues the batch, and so never waits between the events.
    torch.cuda._sleep(round(stall * CYCLES_PER_SECOND))
    call()  # Untimed, since it follows another contender's work.
    start.record(stream)
    began = time.perf_counter()
    for _ in range(batch):
        call()
    host_seconds = time.perf_counter() - began
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / batch, host_seconds / batch
