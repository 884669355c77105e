"""Ctrl-C stops whatever runs on the CPU device."""

import _thread
import contextlib
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

FOR_EVER = 2**62


@ox.kernel
def count_up(started: ox.Mut, n: int):
    ox.atomic.store(started, 0, 1)
    while started[1] < n:
        started[1] += 1 + started[2] % 3


@ox.kernel
def one_for(started: ox.Mut, n: int):
    ox.atomic.store(started, 0, 1)
    x = 0.5
    for _ in range(n):
        x = x * x - 1
    started[1] = x < 1


@ox.kernel
def short_fors(started: ox.Mut, n: int):
    ox.atomic.store(started, 0, 1)
    x, side = 0.5, min(n, 500)
    for _a in range(side):
        for _b in range(side):
            for _c in range(side):
                for _d in range(side):
                    for _e in range(side):
                        x = x * x - 1
    started[1] = x < 1


def leaves(depth) -> int:
    return 1 if depth == 0 else leaves(depth - 1) ^ leaves(depth - 1) | 1


@ox.kernel
def recursion(started: ox.Mut, n: int):
    ox.atomic.store(started, 0, 1)
    started[1] = leaves(min(n, 50))


@ox.kernel
def spin(started: ox.Mut, n: int):
    ox.atomic.store(started, 0, 1)
    while ox.atomic.add(started, 1, 1) < n:
        pass


@ox.kernel
def barriers(started: ox.Mut, n: int):
    ox.atomic.store(started, 0, 1)
    for _ in range(n):
        ox.grid.sync()
    ox.atomic.store(started, 1, 1)


def words():
    return rt.zeros(3, np.int64, "cpu")


def is_blocked(thread):
    """In a kernel, or in a wait for one. Anywhere else, Ctrl-C leaves the streams alone."""
    frames = traceback.walk_stack(sys._current_frames()[thread.ident])
    return any(frame.f_code.co_name in ("_run", "_wait_for_all") for frame, _ in frames)


@contextlib.contextmanager
def ctrl_c_once_started(started, raises=KeyboardInterrupt):
    def press(memory):
        while not (memory[0] and is_blocked(threading.main_thread())):
            time.sleep(0.001)
        _thread.interrupt_main()

    def handle(*_):
        raise raises

    usual = signal.signal(signal.SIGINT, handle)
    threading.Thread(target=press, args=(started.as_numpy(),), daemon=True).start()
    try:
        with pytest.raises(raises):
            yield
    finally:
        signal.signal(signal.SIGINT, usual)


@pytest.mark.parametrize("where", ["caller", "stream", "checker"])
@pytest.mark.parametrize("kernel", [count_up, one_for, short_fors, recursion, spin, barriers])
def test_any_loop_stops_and_the_device_goes_on(kernel, where):
    geometry = (2, 4) if kernel in (spin, barriers) else (1, 1)
    launch, started, after = kernel.configure(*geometry, device="cpu"), words(), words()
    context = {"caller": contextlib.nullcontext, "stream": lambda: rt.Stream("cpu")}
    with context.get(where, rt.check)():
        with ctrl_c_once_started(started):
            launch(started, FOR_EVER)
            rt.synchronize("cpu")
        launch(after, 3)
        assert after.to_numpy()[1] > 0


def test_the_exception_of_any_handler_comes_out():
    started = words()
    with ctrl_c_once_started(started, TimeoutError):
        count_up.configure(1, 1, device="cpu")(started, FOR_EVER)


def test_a_handler_that_returns_lets_the_kernel_finish():
    @ox.kernel
    def wait_for_host(flags: ox.Mut):
        while not ox.atomic.load(flags, 0):
            ox.atomic.add(flags, 1, 1)
        flags[2] = 7

    def handle(*_):
        memory[0] = 1

    flags = words()
    memory, launch = flags.as_numpy(), wait_for_host.configure(1, 1, device="cpu")
    launch(np.ones(3, np.int64))
    usual = signal.signal(signal.SIGINT, handle)
    try:
        threading.Timer(0.05, _thread.interrupt_main).start()
        launch(flags)
    finally:
        signal.signal(signal.SIGINT, usual)
    assert memory[2] == 7


def test_a_wait_stops_the_work_that_it_needs_and_no_other():
    first, second, other = (rt.Stream("cpu") for _ in range(3))
    started, queued, apart = words(), words(), words()
    memory = apart.as_numpy()
    with ctrl_c_once_started(started):
        spin.configure(1, 1, stream=other)(apart, FOR_EVER)
        count_up.configure(1, 1, stream=first)(started, FOR_EVER)
        second.wait(first)
        count_up.configure(1, 1, stream=second)(queued, FOR_EVER)
        second.synchronize()
    second.synchronize()
    first.synchronize()
    assert queued.to_numpy().tolist() == [0, 0, 0]
    event = rt.Event().record(other)
    assert not event.done
    while not event.done:
        memory[1] = FOR_EVER
        time.sleep(0.001)


@pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX signals")
def test_a_running_stream_does_not_keep_an_interrupted_program_alive():
    script = f"""
        import runpy, signal, oxide.runtime as rt
        signal.signal(signal.SIGINT, signal.default_int_handler)
        names = runpy.run_path({__file__!r})
        names["count_up"].configure(1, 1, stream=rt.Stream("cpu"))(names["words"](), 2**62)
        signal.raise_signal(signal.SIGINT)
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stderr.splitlines()[-1] == "KeyboardInterrupt"


@ox.kernel
def summarize(start: int, stop: int, step: int, out: ox.Mut):
    count = last = 0
    for i in range(start, stop, step):
        count, last = count + 1, i
        out[2] ^= i
    out[0], out[1] = count, last


def test_a_loop_in_strips_has_the_passes_of_its_range():
    top, lengths = (
        2**63 - 1,
        [0, 1, *(2**14 // cost + d for cost in (8, 16, 32, 64) for d in (-1, 0, 1))],
    )
    ranges = [range(5, 5 + n * step, step) for n in lengths for step in (1, -1, 3)]
    ranges += [range(top - 70_000, top, 7), range(-top, top, 2**50), range(top, -top, -(2**49))]
    ranges += [
        range(-top - 1, top, top),
        range(top, -top - 1, -top - 1),
        range(0, 2**31 - 1, 2**16),
    ]
    for numbers in ranges:
        summarize[1, 1](numbers.start, numbers.stop, numbers.step, out := np.zeros(3, np.int64))
        mixed = np.bitwise_xor.reduce(np.array(list(numbers), np.int64))
        assert out.tolist() == [len(numbers), numbers[-1] if numbers else 0, mixed]
