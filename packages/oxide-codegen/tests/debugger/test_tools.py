"""pdb, trace functions, coverage.py and Ctrl-C, each on a kernel whose threads wait."""

import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

SCRIPT = """\
import atexit, sys, threading
import numpy as np
import oxide.lang as ox

def mirrored(rank):
    return 3 - rank

@ox.kernel(block=4)
def reverse(x: ox.Disjoint, stop_at: int):
    i, rank, tile = ox.index(), ox.block.rank, ox.shared(4, x.dtype)
    if i == stop_at:
        breakpoint()
    tile[rank] = x[i]
    ox.block.sync()
    x[i] = tile[mirrored(rank)]
    if x[i] > 100:
        x[i] = 0

atexit.register(lambda: print("threads left:", threading.active_count()))
x = np.arange(8)
reverse.over(8)(x, int(sys.argv[1]))
print("result", x)
"""


@pytest.fixture
def run(tmp_path):
    def run(*command, typed=(), script=SCRIPT, debug="1"):
        (tmp_path / "main.py").write_text(script)
        done = subprocess.run(
            [sys.executable, *command],
            input="".join(f"{line}\n" for line in typed),
            cwd=tmp_path,
            env=os.environ | {"OXIDE_DEBUG": debug, "PYTHONBREAKPOINT": "", "HOME": str(tmp_path)},
            capture_output=True,
            text=True,
            timeout=100,
        )
        done.stops = [int(line) for line in re.findall(r"> \S*main\.py\((\d+)\)", done.stdout)]
        done.elsewhere = re.findall(r"(?<!-)> (?!\S*main\.py)\S+\(\d+\)", done.stdout)
        return done

    return run


# From Python 3.13, pdb stops on the line of `breakpoint()`, and not on the next.
TO_NEXT_LINE = ["next"] * (sys.version_info >= (3, 13))
FIRST_STOP = [12] * len(TO_NEXT_LINE)


def test_steps_stay_in_one_thread_and_out_of_oxides_code(run):
    typed = ["step", "p tile", "next", "p tile, ox.index(), ox.block.rank", "step", "step"]
    typed += ["p 'rank', rank", "up", "!tile[2] = 77", "up", "continue"]
    command = "-m", "oxide.codegen.cli", "debug", "main.py", "5"
    done = run(*command, typed=[*TO_NEXT_LINE, *typed], debug="")
    assert (done.stops, done.elsewhere) == ([*FIRST_STOP, 13, 14, 15, 5, 6, 15, 21], [])
    assert "array([ 4,  5, -1, -1])" in done.stdout
    assert "(array([4, 5, 6, 7]), 5, 1)" in done.stdout
    assert "('rank', 1)" in done.stdout
    assert "result [ 3  2  1  0  7 77  5  4]\nthreads left: 1" in done.stdout


@pytest.mark.slow
def test_a_step_over_a_barrier_and_beyond_the_last_thread(run):
    typed = ["step", "step", "p 'in', i", "next", "next", "next", "p 'out', x[0]", "continue"]
    done = run("main.py", "7", typed=[*TO_NEXT_LINE, *typed])
    assert (done.stops, done.elsewhere) == ([*FIRST_STOP, 13, 14, 15, 16, 16, 22], [])
    assert "('in', 7)" in done.stdout
    assert "('out', np.int64(3))" in done.stdout


@pytest.mark.slow
def test_a_breakpoint_that_is_set_at_the_prompt_stops_threads_that_already_wait(run):
    typed = ["break 15, ox.index() % 4 == 0", "continue", "p 'at', i", "continue", "p 'at', i"]
    done = run("main.py", "2", typed=[*typed, "break 22", "continue", "continue"])
    assert re.findall(r"'at', (\d)", done.stdout) == ["0", "4"]
    assert done.stops[1:] == [15, 15, 22]


@pytest.mark.slow
def test_pdb_as_the_main_program_and_after_a_fault(run):
    script = SCRIPT.replace("3 - rank", "6 - rank + 1 if ox.index() == 6 else 0")
    typed = ["break 20", "continue", "break mirrored, rank == 2", "continue", "up", "p 'at', i"]
    typed += ["clear 2", "continue", "p 'failed', i", "quit"]
    done = run("-m", "pdb", "main.py", "-1", typed=[*typed, "quit"], script=script)
    assert "('at', 2)" in done.stdout
    assert "('failed', 6)" in done.stdout


@pytest.mark.slow
def test_quit_ends_the_launch_and_leaves_no_thread(run):
    done = run("main.py", "2", typed=["quit", "y"])
    assert done.returncode == 1
    assert done.stdout.endswith("threads left: 1\n")
    assert "result" not in done.stdout
    assert "Exception in thread" not in done.stderr


ENDLESS = """\
import signal
import threading
import numpy as np
import oxide.lang as ox

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts with it ignored.

@ox.kernel
def spin(x: ox.Mut, waits: ox.Const[bool]):
    if ox.index() == 2:
        print("spinning", flush=True)
        while x[0] >= 0:
            x[0] = (x[0] + 1) % 5
    if waits:
        ox.block.sync()

for waits in (False, True):
    try:
        spin[1, 4](np.zeros(1), waits)
    except KeyboardInterrupt:
        print("threads left:", threading.active_count(), flush=True)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs signals")
def test_ctrl_c_ends_the_launch_and_leaves_no_thread(tmp_path):
    (script := tmp_path / "main.py").write_text(ENDLESS)
    options = {"stdout": subprocess.PIPE, "text": True, "env": os.environ | {"OXIDE_DEBUG": "1"}}
    with subprocess.Popen([sys.executable, script], **options) as child:
        try:
            for _ in range(2):
                assert child.stdout.readline() == "spinning\n"
                child.send_signal(signal.SIGINT)
                assert child.stdout.readline() == "threads left: 1\n"
        finally:
            child.kill()


@pytest.mark.slow
@pytest.mark.tools
def test_coverage_sees_the_lines_that_threads_run(run, tmp_path):
    pytest.importorskip("coverage")
    done = run("-m", "coverage", "run", "--branch", "--include=main.py", "main.py", "-1")
    assert (done.returncode, done.stderr) == (0, "")
    run("-m", "coverage", "json")
    report = json.loads((tmp_path / "coverage.json").read_text())["files"]["main.py"]
    assert report["missing_lines"] == [12, 17]
    assert report["missing_branches"] == [[11, 12], [16, 17]]


def test_a_trace_function_of_the_caller_sees_every_thread():
    @ox.kernel
    def swap(x: ox.Mut):
        value = x[1 - ox.index()]
        ox.block.sync()
        x[ox.index()] = value

    code, seen = swap.__wrapped__.__code__, []

    def trace(frame, event, arg):
        if frame.f_code is code:
            seen.extend([(ox.index(), frame.f_lineno - code.co_firstlineno)] * (event == "line"))
            return trace

    x, before = np.arange(2), sys.gettrace()
    with rt.debug():
        swap[1, 2](x)
        sys.settrace(trace)
        try:
            swap[1, 2](x)
        finally:
            sys.settrace(before)
    assert seen == [(0, 2), (0, 3), (1, 2), (1, 3), (0, 4), (1, 4)]
