"""Gives each test its own folder of tunings, and times that it dictates."""

import pytest

from oxide.codegen.jit.tuning import timing


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OXIDE_TUNING_DIR", str(tmp_path / "tunings"))
    monkeypatch.setattr(timing, "clock", lambda: 0.0)
    return tmp_path / "tunings"


class Stopwatch:
    """Runs the real trials, then says that the last configuration was the fastest."""

    def __init__(self):
        self.tunings = 0

    def elapsed(self, work):
        work()
        return 1.0

    def compare(self, launches, *others, real=timing.compare):
        self.tunings += 1
        return {at: 1 / (1 + at) for at in real(launches, *others)}


@pytest.fixture
def stopwatch(monkeypatch):
    watch = Stopwatch()
    monkeypatch.setattr(timing, "elapsed", watch.elapsed)
    monkeypatch.setattr(timing, "compare", watch.compare)
    return watch
