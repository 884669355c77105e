"""Version 2's functions: the stored fixture, and its programs with wrong entries."""

import hashlib
import json
import random
import zlib
from pathlib import Path

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.bundles import container, execution

PATH = Path(__file__).with_name("functions.oxk")
W = np.arange(64, dtype=np.float32).reshape(8, 8)


def rows(count):
    return np.arange(count * 8, dtype=np.float32).reshape(count, 8)


def test_the_file_is_the_original():
    digest = hashlib.sha256(PATH.read_bytes()).hexdigest()
    assert digest == "23f17900dcc505f2203498d383dc909114d1c056cae4e9937250b5d0c119d27d"


@pytest.mark.parametrize("count", [2, 5, 19])
def test_it_runs(runnable, count):
    scores, product = rt.load(PATH).scores, rows(count) @ W.T
    for gain in 1, 2, 0.5:
        found = scores(rt.asarray(rows(count)), rt.asarray(W), gain)
        np.testing.assert_array_equal(found["y"], gain * product[:, 0] + np.arange(count) % 4)
        np.testing.assert_array_equal(found["second"], product[:, 1])
        assert found["pairs"] == count // 2
    with pytest.raises(ValueError, match="13 rows are unlucky"):
        scores(rows(13), W, 1)
    with pytest.raises(TypeError, match=r"range\(2, 20\)"):
        scores(rows(20), W, 1)


def program_of(sections):
    name = f"scores/0/{'sm_75' if rt.default_device().is_gpu else 'cpu:sm_75'}"
    return name, zlib.decompress(sections[name]).decode().split("\n")


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: b"x" + data])
def test_a_damaged_program_with_a_good_checksum(runnable, damage):
    sections = container.unpack(PATH.read_bytes())
    name, _ = program_of(sections)
    with pytest.raises(rt.BundleError, match="a section is"):
        rt.Bundle(container.pack(sections | {name: damage(sections[name])})).scores(rows(5), W, 1)


JUNK = [None, True, -1, -9, 0, 1, 2**70, 0.5, "", "pow", "\ud800", [], {}, [[]], [0]]


def places(node):
    """Each list and position in an entry, but those of a kernel's image, which is fuzzed apart."""
    for at, child in enumerate(node):
        yield node, at
        if isinstance(child, list):
            yield from places(child)


@pytest.mark.slow
def test_fuzzing_a_program(runnable, monkeypatch):
    """A wrong entry is refused, or gives launches that stay within the call's arrays."""

    def check(self, arrays, numbers):
        for step in self.schedule.steps:
            for buffer, offset, layout in (x for x in step.operands if type(x) is execution.Region):
                inside = 0 <= offset + layout.low <= offset + layout.high <= buffer.layout.nbytes
                assert inside or not layout.size

    monkeypatch.setattr(execution.Execution, "run", check)
    sections, rng, outcomes = container.unpack(PATH.read_bytes()), random.Random(0), []
    name, lines = program_of(sections)
    kinds = [json.loads(line)[0] for line in lines]
    for number, line in enumerate(lines):
        entry = json.loads(line)
        for holder, at in list(places(entry)):
            for value in (*rng.sample(JUNK, 2), rng.randrange(len(lines)), rng.choice(kinds)):
                holder[at], original = value, holder[at]
                text = "\n".join([*lines[:number], json.dumps(entry), *lines[number + 1 :]])
                holder[at] = original
                data = container.pack(sections | {name: zlib.compress(text.encode())})
                try:
                    rt.Bundle(data).scores(rows(5), W, 1.0)
                except rt.BundleError:
                    outcomes.append("refused")
                except (rt.LaunchError, TypeError, ArithmeticError, MemoryError):
                    outcomes.append("another function")
                except ValueError as error:
                    outcomes.append("another function")
                    assert "unlucky" in str(error)  # noqa: PT017
                else:
                    outcomes.append("planned")
    assert outcomes.count("refused") > 300
    assert outcomes.count("planned") > 100
