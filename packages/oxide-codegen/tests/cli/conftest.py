import sys

import pytest


@pytest.fixture
def terminal(capsys, monkeypatch):
    """A function that makes the captured `stdout` or `stderr` pass for a colour terminal."""
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)
    return lambda name: monkeypatch.setattr(getattr(sys, name), "isatty", lambda: True)
