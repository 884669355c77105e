"""`oxide profile` counts every way to launch, and leaves the script's behaviour alone."""

import json
import re
from textwrap import dedent

import pytest

import oxide.runtime as rt
from oxide.codegen.cli import main

PRELUDE = """\
import os, sys
import numpy as np, oxide.lang as ox, oxide.runtime as rt

@ox.kernel
def add(x, y, out: ox.Disjoint):
    for i in ox.grid_stride(len(out)):
        out[i] = x[i] + y[i]

x, out = rt.zeros(1000, "f4"), rt.zeros(1000, "f4")
"""


@pytest.fixture
def profile(tmp_path, capfd):
    def run(body, *options, arguments=()):
        (tmp_path / "main.py").write_text(PRELUDE + dedent(body))
        status = main(["profile", *options, str(tmp_path / "main.py"), *arguments])
        return status, *capfd.readouterr()

    return run


def rows_of(text):
    return {row["name"]: row for row in json.loads(text)["kernels"]}


def test_every_kind_of_launch_is_counted_and_timed(profile):
    body = """
        @ox.kernel
        def wait(flag: ox.Mut):
            end = ox.global_timer() + 30_000_000
            while ox.global_timer() < end:
                pass

        for _ in range(100):
            add.over(1000)(x, x, out)
        add.over(1000).bind(x, x, out)()
        with rt.capture() as graph:
            add.over(1000)(x, x, out)
        for _ in range(3):
            graph.replay()
        add.over(1000)(x, rt.view(x[:1]).broadcast_to(1000), out)
        print("the script's")
        wait[1, 1, rt.Stream()](x)  # Nothing waits for this one.
    """
    status, out, err = profile(body, "--json")
    assert (status, err) == (0, "the script's\n")
    add, wait = rows_of(out)["add"], rows_of(out)["wait"]
    assert (add["calls"], add["timed_calls"], add["bytes"]) == (105, 105, 105 * 8000 + 4)
    assert (add["source"], add["device"]) == ("main.py:4", str(rt.default_device()).split(":")[0])
    assert min(add["seconds"], add["compile_seconds"]) > 0
    assert 0.029 < wait["seconds"] < json.loads(out)["seconds"]


def test_the_scripts_arguments_output_and_status_are_kept(profile):
    body = """
        add.over(1000)(x, x, out)
        print(sys.argv[1:])
        sys.exit(7)
    """
    status, out, err = profile(body, arguments=["--json", "a b"])
    assert (status, out) == (7, "['--json', 'a b']\n")
    time = r"[\d.,]+ [mu]?s"
    assert re.search(rf"^add +\w+ +1 +{time} +100% +{time} +{time} +[\d.,]+  main.py:4$", err, re.M)
    assert "GB/s counts each element of each array argument once" in err


def test_a_script_with_no_launch(profile):
    assert profile("") == (0, "", "oxide: the script compiled and launched no kernel\n")


@pytest.mark.slow
def test_the_library_is_listed_and_a_tuners_trials_are_not(profile):
    pytest.importorskip("oxide.kernels")
    body = """
        import oxide.kernels as ok

        @ox.autotune([{"step": 1}, {"step": 2}])
        @ox.kernel
        def tuned(out: ox.Mut, step: ox.Const):
            out[0] = step

        for _ in range(4):
            ok.map(lambda a: a + 1, x)
            tuned[1, 1](out)
    """
    status, out, err = profile(body, "--json")
    assert status == 0, err
    rows = rows_of(out)
    assert rows.pop("tuned")["calls"] == 4
    (mapping,) = [row for row in rows.values() if row["calls"]]
    assert (mapping["calls"], mapping["bytes"]) == (4, 4 * 8000)
    assert mapping["source"].startswith("oxide.kernels.")


@pytest.mark.slow
def test_children_and_killed_processes_are_counted(profile, monkeypatch):
    monkeypatch.setenv("OXIDE_DEVICE", "cpu")  # A forked child cannot use a GPU.
    body = """
        add.over(1000)(x, x, out)
        if child := os.fork():
            os.waitpid(child, 0)
        add.over(1000)(x, x, out)
        os.kill(os.getpid(), 9)
    """
    status, out, _ = profile(body, "--json")
    assert (status, rows_of(out)["add"]["timed_calls"]) == (128 + 9, 3)
