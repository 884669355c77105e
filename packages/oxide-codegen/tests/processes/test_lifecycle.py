"""Imports, threads, forks and exits of a process that compiles."""

import os
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

PRELUDE = """
import atexit, gc, itertools, os, signal, sys, threading, time, warnings
last_words = []
atexit.register(lambda: [say() for say in last_words])  # Runs after any handler of Oxide's.

import numpy as np, oxide.lang as ox, oxide.runtime as rt
from oxide.codegen.jit import dispatcher, specialization

warnings.filterwarnings("ignore", ".*multi-threaded", DeprecationWarning)

@ox.kernel
def fill(value: ox.Const[int], out: ox.Disjoint):
    out[ox.index()] = value

def filled(value, device=None):
    fill.over(1, 1, device=device)(value, out := np.zeros(1, np.int64))
    return out.item()
"""


@pytest.fixture
def run(tmp_path):
    def run(script, **environment):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        command, environment = [sys.executable, tmp_path / "script.py"], os.environ | environment
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_importing_compiling_and_pickling_leave_the_driver_alone(run):
    script = """
        import pickle, oxide.kernels
        pickle.loads(pickle.dumps(fill)).compile(1, ox.spec(ox.i64), target="sm_80")
        print([name for name in sys.modules if name.startswith(("cuda.bindings", "cuda.core"))])
    """
    assert run(script) == "[]\n"


def test_threads_compile_each_variant_once():
    @ox.kernel
    def add(step: ox.Const[int], x: ox.Disjoint):
        x[ox.index()] += step

    together = threading.Barrier(8)

    def work(number):
        x = np.full(32, number)
        together.wait()
        for step in [1, 2, 3][:: 1 if number % 2 else -1] * 5:
            add[1, 32](step, x)
        return x.tolist()

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(work, range(8))) == [[number + 30] * 32 for number in range(8)]
    assert len(add.specializations) == 3


def test_a_fault_goes_to_the_thread_that_caused_it():
    @ox.kernel
    def read(x, at: int):
        x[0] = x[at]

    def work(at):
        with rt.Stream():
            try:
                return read[1, 1](np.zeros(4), at)
            except IndexError as error:
                return int(str(error).split()[1])

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, [1, 7, 2, 9] * 10)) == [None, 7, None, 9] * 10


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_fork_while_another_thread_is_inside_the_compiler(run):
    script = """
        import llvmlite.binding as llvm

        inside, forking = threading.Event(), threading.Event()
        os.register_at_fork(before=forking.set)

        def pause_in(owner, name):
            original = getattr(owner, name)
            def paused(*args, **kwargs):
                setattr(owner, name, original)
                inside.set()
                forking.wait()
                return original(*args, **kwargs)
            setattr(owner, name, paused)

        def hold_llvm(value):
            with llvm.ffi.lib._lock:
                inside.set()
                forking.wait()

        pause_in(dispatcher, "translate")
        for value, work in enumerate([filled, filled, hold_llvm]):
            if value == 1:
                pause_in(llvm.JITLibraryBuilder, "link")
            inside.clear(), forking.clear()
            thread = threading.Thread(target=work, args=[value])
            thread.start()
            inside.wait()
            if os.fork() == 0:
                signal.alarm(100)
                child = threading.Thread(target=lambda: print(filled(10 + value), gc.isenabled()))
                child.start(), child.join()
                sys.exit()
            assert os.wait()[1] == 0
            thread.join()
    """
    assert run(script, OXIDE_DEVICE="cpu") == "10 True\n11 True\n12 True\n"


def test_exit_is_clean_with_daemon_threads_at_work(run):
    script = """
        stream, array = rt.Stream(), rt.zeros(1, np.int64)
        bound = fill.over(1, 1, stream=stream).bind(1, array)

        def for_ever(work):
            busy = threading.Event()
            def loop():
                for count in itertools.count():
                    work(count)
                    busy.set()
            threading.Thread(target=loop, daemon=True).start()
            busy.wait()

        for_ever(lambda count: bound())
        for_ever(lambda count: fill.compile(count, array, target="sm_80"))
        for_ever(filled)

        go = threading.Event()
        late = threading.Thread(target=lambda: go.wait() and print(filled(-5, "cpu")), daemon=True)
        late.start()

        # LLVM aborts now and then if it is torn down under a thread, so the exit must wait.
        def compile_slowly():
            last.wait()
            with specialization.compiling():
                inside.set()
                time.sleep(0.5)
                print("waited for")

        last, inside = threading.Event(), threading.Event()
        threading.Thread(target=compile_slowly, daemon=True).start()
        last_words += [go.set, late.join, last.set, inside.wait]
    """
    assert run(script, OXIDE_CACHE_SIZE="0") == "-5\nwaited for\n"
