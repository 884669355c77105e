"""The timing's method, on a pretended device whose clock the launches move."""

import contextlib
import types

import pytest

import oxide.runtime as rt
from oxide.codegen.jit.tuning import timing
from oxide.codegen.jit.tuning.timing import Progress


class Chip:
    """Each timing costs 20 us more than its work, and work slows by `drift` with every timing."""

    def __init__(self, drift, pause_at):
        self.now, self.slowness, self.drift, self.recording = 0.0, 1.0, drift, None
        self.timings, self.pause_at = 0, pause_at

    def work(self, seconds):
        return lambda: self.recording.append(seconds)

    @contextlib.contextmanager
    def capture(self):
        steps = self.recording = []

        def replay():
            self.now += sum(steps) * self.slowness

        yield types.SimpleNamespace(replay=replay)

    def elapsed(self, work):
        start = self.now
        work()
        self.slowness += self.drift
        self.timings += 1
        self.now += 0.2 if self.timings == self.pause_at else 0  # As for a garbage collection.
        return self.now - start + 20e-6


def compare(monkeypatch, times, restore=None, drift=0.0, pause_at=None):
    chip = Chip(drift, pause_at)
    monkeypatch.setattr(rt, "capture", chip.capture)
    monkeypatch.setattr(timing, "elapsed", chip.elapsed)
    launches = dict(enumerate(map(chip.work, times)))
    return list(timing.compare(launches, restore and chip.work(restore), Progress("k")).values())


def test_the_cost_of_launching_does_not_hide_short_kernels(monkeypatch):
    assert compare(monkeypatch, [2e-6, 3e-6]) == pytest.approx([2e-6, 3e-6], abs=0.25e-6)


@pytest.mark.parametrize("timing", range(1, 16))
def test_one_pause_of_the_host_changes_nothing(timing, monkeypatch):
    times = compare(monkeypatch, [2e-6, 3e-6], pause_at=timing)
    assert times == pytest.approx([2e-6, 3e-6], abs=0.25e-6)


def test_restoring_is_not_counted(monkeypatch):
    assert compare(monkeypatch, [0.01, 0.02], restore=0.5) == pytest.approx([0.01, 0.02])


def test_a_chip_that_slows_does_not_favour_the_first(monkeypatch):
    first, last = compare(monkeypatch, [0.0050, 0.0048], drift=0.02)
    assert last < first
