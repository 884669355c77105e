"""Tunings on disk: when they are used, and that they are treated as the user's data."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen import cache
from oxide.codegen.jit.tuning.results import load

FIXTURE = Path(__file__).with_name("version-1.json")
PAGE = Path(__file__).parents[4] / "docs/tuning.md"

OFFSET = 1


def helper(tag):
    return tag + OFFSET


@ox.kernel
def mark(out, TAG: ox.Const[int]):
    out[0] = helper(TAG)


def tune(tuned=None, **place):
    tuned = tuned or ox.autotune({"TAG": [1, 2]})(mark)
    return tuned.configure(1, 1, **place).tune(np.zeros(1, np.int32))


def test_version_1_opens_whole():
    configs = [{"STEP": 1, "block": 64}, {"STEP": 4, "block": 64}, {"STEP": 4, "block": 2048}]
    tuning = load(FIXTURE, "5d0f1c6e9a7b4c21b3e8f04a6d92c7e1", configs)
    assert (tuning.kernel, tuning.device) == ("row_sums", "NVIDIA H100 80GB HBM3")
    assert tuning.sizes == {"x": (1024, 512), "out": (1024,)}
    assert [trial.seconds for trial in tuning.trials] == [4.1e-05, 2.5e-05, None]
    assert "2048 threads" in tuning.trials[2].skipped
    assert tuning.best == configs[1]


def test_a_saved_tuning_is_used(stopwatch):
    assert tune() == tune()
    assert stopwatch.tunings == 1


def test_other_code_or_another_device_is_tuned_again(stopwatch, monkeypatch):
    tuned = ox.autotune({"TAG": [1, 2]})(mark)
    paths = [tune(tuned).path, tune(tuned, device="cpu:sm_80").path]
    monkeypatch.setitem(globals(), "OFFSET", 2)
    paths.append(tune(tuned).path)
    monkeypatch.setitem(globals(), "helper", lambda tag: tag * 10)
    paths.append(tune(tuned).path)
    assert len(set(paths)) == stopwatch.tunings == 4
    assert [tuning.path for tuning in tuned.tunings] == paths[-1:]


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: "[" * 100_000,
        lambda text: text.replace("0.5", "NaN"),
        lambda text: text.replace("0.5", '"fast"'),
        lambda text: text.replace("TAG=2", "TAG=3"),
        lambda text: text.replace('"seconds"', '"skipped"'),
    ],
)
def test_a_damaged_file_is_replaced(damage, stopwatch):
    path = tune().path
    sound = path.read_text()
    path.write_text(damage(sound))
    assert tune().best == {"TAG": 2}
    assert path.read_text() == sound


def test_a_file_that_an_editor_saved_is_read(stopwatch):
    path = tune().path
    path.write_text(path.read_text().replace("0.5", "7"), "utf-8-sig", newline="\r\n")
    assert tune().best == {"TAG": 1}


def test_a_later_version_is_left_alone(stopwatch):
    path = tune().path
    path.write_text(later := json.dumps({"format": "oxide-tuning", "version": 2}))
    with pytest.warns(RuntimeWarning, match="from a later release"):
        assert tune().best == {"TAG": 2}
    assert path.read_text() == later


def test_a_failed_write_leaves_nothing_and_only_warns(stopwatch, folder, monkeypatch):
    def refuse(*args):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", refuse)
    with pytest.warns(RuntimeWarning, match="not saved.*No space"):
        assert tune().path is None
    assert not list(folder.iterdir())


def test_the_code_cache_does_not_remove_tunings(stopwatch, tmp_path, monkeypatch):
    monkeypatch.delenv("OXIDE_TUNING_DIR")
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "8K")
    path = tune().path
    for key in "abcd":
        cache.cached(key, lambda: bytes(3000))
    assert cache.folder().clear()
    assert list((tmp_path / "oxide-tuning").iterdir()) == [path]


def test_the_sample_runs_and_another_process_finds_its_tuning(tmp_path, folder, stopwatch, capsys):
    sample = re.findall(r"^```python\n(.*?)^```$", PAGE.read_text("utf-8"), re.S | re.M)[0]
    (tmp_path / "sample.py").write_text(sample, "utf-8")
    (tmp_path / "moved.py").write_text(f"# A line more.\n{sample}", "utf-8")
    shown = subprocess.check_output([sys.executable, tmp_path / "sample.py"], text=True)
    assert shown.startswith(f"[ 5. 10. 15.]\nrow_sums on {rt.default_device().name}")
    runpy.run_path(str(tmp_path / "moved.py"))
    assert (capsys.readouterr().out, stopwatch.tunings) == (shown, 0)
    (path,) = folder.iterdir()
    assert json.loads(path.read_text()).keys() == json.loads(FIXTURE.read_text()).keys()
