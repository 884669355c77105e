"""Which launches are checked, and what becomes of their arrays."""

import asyncio
import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.cli import main
from oxide.codegen.frontend.primitives import asm
from oxide.runtime import checking
from oxide.runtime.cpu.backend import CPU_DEVICES
from oxide.runtime.host import Launchable

STEP = 1
TABLE = np.arange(64)


@ox.kernel
def add_step(x: ox.Array, out: ox.Mut, spread: int):
    i = ox.index()
    out[i * spread] = x[i] + TABLE[i % 64] + STEP


def is_checked(call=None):
    try:
        (call or add_step[1, 64].bind(np.zeros(64), np.zeros(64), 0))()
    except rt.RaceError:
        return True
    return False


def test_only_launches_inside_the_block_are_checked():
    assert not is_checked()
    with rt.check():
        with rt.check():
            assert is_checked()
        assert is_checked()
    assert not is_checked()
    assert issubclass(rt.RaceError, rt.OxideError)


def test_other_threads_and_tasks_are_not_checked():
    seen = []

    async def inside():
        with rt.check():
            await asyncio.sleep(0)
            thread = threading.Thread(target=lambda: seen.append(is_checked()))
            thread.start()
            thread.join()
            return is_checked()

    async def outside():
        return is_checked()

    async def both():
        return await asyncio.gather(inside(), outside())

    assert (asyncio.run(both()), seen) == ([True, False], [False])


@pytest.mark.parametrize("made_inside", [False, True])
def test_a_bound_or_prepared_launch_is_checked_where_it_is_called(made_inside):
    x, out = rt.zeros(64), rt.zeros(64)

    def make():
        prepared = add_step[1, 64].prepare(x, out, 0)
        return add_step[1, 64].bind(x, out, 0), lambda: prepared(rt.view(x), rt.view(out))

    for call in (rt.check()(make) if made_inside else make)():
        assert not is_checked(call)
        with rt.check():
            assert is_checked(call)
        assert not is_checked(call)


def test_a_bound_launch_keeps_its_snapshot_or_is_refused(monkeypatch):
    out = np.zeros(64)
    outside = add_step[1, 64].bind(np.zeros(64), out, 1)
    with rt.check():
        inside = add_step[1, 64].bind(np.zeros(64), out, 1)
        monkeypatch.setitem(globals(), "STEP", 100)
        inside()
        assert out.tolist() == (TABLE + 1).tolist()
        with pytest.raises(rt.LaunchError, match="has changed since this launch was bound"):
            outside()


class Prebuilt(Launchable):
    name = "prebuilt"
    describe_call = staticmethod(add_step.describe_call)
    select_image = staticmethod(add_step.select_image)


def test_a_prebuilt_kernel_is_refused():
    out = np.zeros(64)
    bound = Prebuilt()[1, 64].bind(np.zeros(64), out, 1)
    with rt.check():
        with pytest.raises(rt.LaunchError, match="cannot see into kernel prebuilt"):
            Prebuilt()[1, 64](np.zeros(64), out, 1)
        with pytest.raises(rt.LaunchError, match="cannot see into kernel prebuilt"):
            bound()
    assert not out.any()
    bound()
    assert out.all()


def test_raw_ptx_is_refused():
    @ox.kernel
    def raw():
        asm("membar.gl;")

    with rt.check(), pytest.raises(ox.CompileError, match="the checker cannot see into raw PTX"):
        raw[1, 1]()


def test_a_checked_kernel_prints_faults_and_deadlocks_as_usual(capsys):
    @ox.kernel(block=2)
    def troubled(out: ox.Mut):
        print(ox.index())
        out[ox.index()] = 1
        ox.MBarriers(1)[0].wait(0)

    with rt.Stream("cpu"), rt.check():
        with pytest.raises(IndexError):
            troubled[1, 2](np.zeros(1))
        with pytest.raises(rt.DeadlockError):
            troubled[1, 2](np.zeros(2))
    assert capsys.readouterr().out.split() == ["0", "1", "0", "1"]


def test_indices_are_checked_even_where_checks_are_off():
    @ox.kernel(checks=False)
    def unguarded(at: int):
        ox.shared(4, ox.i32)[at] = 1

    with rt.check():
        unguarded[1, 1](3)
        with pytest.raises(IndexError):
            unguarded[1, 1](4)


@pytest.fixture(params=["mock", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    if request.param == "real":
        return rt.default_device()
    facts = {"arch": "sm_80", "ordinal": 99, "sm_count": 20, "max_shared_bytes": 1 << 16}
    backend = type(CPU_DEVICES["cpu"]._backend)()
    return rt.Device("cuda:99", name="mock", open_backend=lambda: backend, **facts)


def test_a_gpus_arrays_go_to_the_host_and_back(gpu):
    both, host = rt.asarray(np.arange(129.0), gpu), np.zeros(64)
    expected = np.arange(129.0)
    expected[128:0:-2] = expected[1::2] + TABLE + 1
    with rt.check():
        add_step[1, 64](both[1::2], both[128:0:-2], 1)
        add_step[1, 64](both[1::2], host, 1)
        assert both.to_numpy().tolist() == expected.tolist()
        assert host.tolist() == expected[128:0:-2].tolist()
        with pytest.raises(rt.RaceError, match=r"which is also out\[1\]"):
            add_step[1, 64](both[1:], both, 1)
        with pytest.raises(rt.LaunchError, match="but the launch is on"):
            add_step[1, 64](both, rt.zeros(64, device="cpu"), 1)


def test_the_model_of_a_gpu_has_its_chip_and_as_many_multiprocessors(gpu):
    @ox.kernel(block=1024)
    def resident(out: ox.Mut, arch: ox.Const[str]):
        ox.grid.require_resident()
        ox.atomic.add(out, 0, ox.target.arch == arch and not ox.target.is_gpu)

    out = rt.zeros(1, int, gpu)
    with rt.check():
        resident.configure(gpu.sm_count)(out, gpu.arch)
    assert out.item() == 1024 * gpu.sm_count


@pytest.mark.gpu
@pytest.mark.torch
def test_a_tensor_on_a_side_stream_is_checked():
    torch = pytest.importorskip("torch")
    with torch.cuda.stream(torch.cuda.Stream()):
        x = torch.ones(4096, 4096, device="cuda")
        x, out = (x @ x)[0, :64], torch.zeros(64, device="cuda")
        bound = add_step[1, 64].bind(x, out, 0)
        with rt.check():
            add_step[1, 64](x, out, 1)
            assert out.tolist() == (TABLE + 4097).tolist()
            assert is_checked(bound)


@ox.kernel
def hammer(bins: ox.Mut, passes: int):
    for n in range(passes):
        ox.atomic.add(bins, n * ox.index() % len(bins), 1)
        ox.atomic.add(bins, ox.atomic.load(bins, 0) % 2, 0, "acq_rel")
        ox.warp.sync()


def test_memory_follows_the_bytes_touched_and_not_the_accesses(monkeypatch):
    monkeypatch.setattr(checking, "_MAX_ARENA_BYTES", 4 << 20)
    monkeypatch.setattr(checking, "_MIN_ARENA_BYTES", 4 << 20)
    bins, large = np.zeros(64, np.int32), np.zeros(1 << 22, np.float32)
    with rt.Stream("cpu"), rt.check():
        hammer[1, 256](bins, 2000)
        hammer[200, 256](bins, 10)
        add_step[1, 64](large[:64], large[64:], 1 << 15)
        with pytest.raises(MemoryError, match="too large a launch to check"):
            add_step.over(len(large))(large, large, 1)
    assert bins.sum() == 256 * 4000


SCRIPT = """
import sys
import numpy as np
import oxide.lang as ox

@ox.kernel
def fill(out, spread):
    out[ox.index() * spread] = 1

fill[1, 32](np.zeros(32), int(sys.argv[2]))
print("ended", sys.argv[1])
"""


def test_the_command_checks_a_script_and_gives_its_status(tmp_path, capfd):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    assert main(["check", str(script), "--spread", "1"]) == 0
    assert capfd.readouterr().out == "ended --spread\n"
    assert main(["check", str(script), "--spread", "0"]) == 1
    assert "RaceError: data race on out[0]" in capfd.readouterr().err


def test_the_variable_set_to_zero_checks_nothing(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(SCRIPT)
    command, environment = [sys.executable, script, "", "0"], os.environ | {"OXIDE_CHECK": "0"}
    assert subprocess.check_output(command, env=environment, text=True) == "ended \n"
