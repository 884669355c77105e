"""Times GPU calls against each other.

A card's rate drifts by about 10% as it warms, so only calls interleaved in one run are comparable.
"""

import gc
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

Call = Callable[[], object]

SAMPLE_SECONDS = 0.004
WARM_UP_SECONDS = 0.3
ROUNDS = 120
# Slow contenders get fewer rounds, so that a regression cannot make a run take minutes.
BUDGET_SECONDS = 3.0
# The driver blocks the host once its launch queue is full, which would count as host time.
MAX_BATCH = 256


@dataclass(frozen=True)
class Timing:
    """One contender's samples, in seconds per call."""

    device_samples: tuple[float, ...]
    host_samples: tuple[float, ...]

    @property
    def seconds(self) -> float:
        """The median time of a call on the stream, with any gap that the host leaves."""
        return statistics.median(self.device_samples)

    @property
    def host_seconds(self) -> float:
        """The median time that a call takes to return."""
        return statistics.median(self.host_samples)

    @property
    def spread(self) -> float:
        """The interquartile range over the median."""
        low, _, high = statistics.quantiles(self.device_samples, n=4)
        return (high - low) / self.seconds


def interleave(calls: Sequence[Call], rounds: int = ROUNDS) -> list[Timing]:
    """Time each call, all of which queue their work on PyTorch's current stream."""
    batches = [_batch_size(call) for call in calls]
    warm_at = time.perf_counter() + WARM_UP_SECONDS
    while time.perf_counter() < warm_at:
        for call, batch in zip(calls, batches, strict=True):
            _sample(call, batch)

    samples = [[] for _ in calls]
    deadline = time.perf_counter() + BUDGET_SECONDS
    gc.disable()
    try:
        for round_ in range(rounds):
            first = round_ % len(calls)
            if first == 0 and round_ > 1 and time.perf_counter() > deadline:
                break
            for i in (*range(first, len(calls)), *range(first)):
                samples[i].append(_sample(calls[i], batches[i]))
    finally:
        gc.enable()
    return [Timing(*zip(*pairs, strict=True)) for pairs in samples]


def _batch_size(call: Call) -> int:
    seconds = min(_sample(call, 2)[0] for _ in range(3))
    return max(1, min(MAX_BATCH, round(SAMPLE_SECONDS / seconds)))


def _sample(call: Call, batch: int) -> tuple[float, float]:
    """The device's and the host's seconds per call, over one batch of back-to-back calls."""
    stream = torch.cuda.current_stream()
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    # An untimed call keeps the GPU busy while the first timed one is being launched.
    call()
    start.record(stream)
    began = time.perf_counter()
    for _ in range(batch):
        call()
    host_seconds = time.perf_counter() - began
    end.record(stream)
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / batch, host_seconds / batch
