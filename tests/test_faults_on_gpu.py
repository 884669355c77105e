"""After a fault nothing hangs, and the process goes on. The CPU device meets the same faults."""

import functools
import os
import subprocess
import sys

import pytest

import oxide.runtime as rt

from . import fault_scenarios
from .fault_scenarios import SCENARIOS

TIMEOUT_SECONDS = 40
MAX_PROCESSES = 4


def run_child(device, names):
    """Its output and its errors, even if it had to be killed."""
    command = [sys.executable, fault_scenarios.__file__, *names]
    environment = os.environ | {"OXIDE_DEVICE": device}
    try:
        done = subprocess.run(
            command, env=environment, capture_output=True, timeout=TIMEOUT_SECONDS, check=False
        )
    except subprocess.TimeoutExpired as expired:
        return (expired.stdout or b"").decode(), None
    return done.stdout.decode(), done.stderr.decode()


@functools.cache
def outcomes(device):
    """A process that hangs or loses its context is replaced, so one failure hides no other."""
    found = {}
    names = [n for n, (_, needs) in SCENARIOS.items() if not needs or rt.device(device).has(needs)]
    for _ in range(MAX_PROCESSES):
        if names:
            output, errors = run_child(device, names)
            print(output)
            found |= dict(line.split("\t")[:2] for line in output.splitlines() if "\t" in line)
            names = [name for name in names if name not in found]
            # One that only ran out of time is not to blame: the scenarios have their own watchdog.
            if names and errors is not None:
                found[names.pop(0)] = errors[-3000:]
    return found


def cases():
    for name, (_, needs) in SCENARIOS.items():
        yield pytest.param("cpu", name)
        marks = [pytest.mark.gpu, *([pytest.mark.needs(needs)] if needs else [])]
        yield pytest.param("cuda", name, marks=marks)


@pytest.mark.parametrize(("device", "name"), list(cases()))
def test_the_fault_is_raised_and_the_device_goes_on(device, name):
    outcome = outcomes(device).get(name, "not reached")
    assert outcome == "ok", outcome
