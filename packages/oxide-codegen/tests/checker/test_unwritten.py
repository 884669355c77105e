"""Reads of `rt.empty` and `np.empty` memory that nothing wrote."""

import os
import subprocess
import sys
import threading

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.runtime import poison

from .verdicts import marks, report_of


@ox.kernel
def copy(x, out: ox.Disjoint):
    for i in ox.grid_stride(len(out)):
        out[i] = x[i]  # reads


@ox.kernel
def update(x: ox.Mut, how):
    if how == 0:
        x[1, 2] += 1  # in place
    elif how == 1:
        ox.atomic.add(x, (1, 2), 1)  # atomic
    else:
        x[0, 0] = 1
        ox.atomic.store(x, (0, 1), 2)
        ox.atomic.exchange(x, (0, 2), 3)
        x[1, 0] = x[0, 0] + x[0, 1] + x[0, 2]


@pytest.fixture(autouse=True)
def checked():
    with rt.check():
        yield


def read(x):
    copy.over(256)(x, np.zeros(len(x), x.dtype))


def unwritten_in(x):
    report = report_of(read, x)
    assert marks(copy, report) == ["reads"]
    return report.splitlines()[0].removeprefix("read of unwritten memory, ").split(", in")[0]


@pytest.mark.parametrize("empty", [rt.empty, np.empty, rt.empty_managed, rt.empty_pinned])
@pytest.mark.parametrize("dtype", ["f4", "f2", "i8"])
def test_the_one_element_that_was_left_out_is_named(empty, dtype):
    x = empty(20_001, dtype)
    copy.over(256)(np.ones(20_000, dtype), x[:-1])
    assert unwritten_in(x) == "x[20000]"
    assert unwritten_in(x[19_990::2]) == "x[5]"
    read(x[:-1])


@pytest.mark.parametrize("empty", [rt.empty, np.empty])
def test_an_update_reads_and_a_store_does_not(empty):
    for how, mark in enumerate(["in place", "atomic"]):
        report = report_of(update[1, 1], empty((2, 3), "i4"), how)
        assert report.startswith("read of unwritten memory, x[1, 2], in kernel update")
        assert marks(update, report) == [mark]
    update[1, 1](x := empty((2, 3), "i4"), 2)
    assert int(x[1, 0]) == 6


def test_every_kind_of_write_counts():
    x, host = rt.empty(64, "f4"), np.empty(64, "f4")
    x[:8] = 0
    x[8:16] = np.nan
    x[16:32:2], x[17:32:2] = np.arange(8), rt.zeros(8, "f4")
    rt.copy(x[32:48], rt.empty(16, "f4"))
    assert unwritten_in(x) == "x[48]"
    rt.copy(x[48:], host[:16])
    read(x)
    host.view("u1")[:128] = 7
    memoryview(host)[32:48] = memoryview(np.ones(16, "f4"))
    assert unwritten_in(host) == "x[48]"
    np.sqrt(host[32:48], out=host[48:])
    for written in (host, np.zeros(99, "f4"), rt.zeros(99, "f4"), np.empty(99, "f4").copy()):
        read(written)


@pytest.mark.torch
def test_another_librarys_write_counts():
    import torch

    x = rt.empty(8, "f4")
    torch.from_dlpack(x)[:6] = 1
    assert unwritten_in(x) == "x[6]"


@pytest.mark.parametrize("dtype", ["u1", "f2", "i8"])
def test_data_that_matches_the_pattern_by_chance_is_not_reported(dtype):
    x = np.empty(4096, dtype)
    data, kept = x.view("u1"), x.view("u1")[64:68].copy()
    data[:] = np.random.default_rng(0).integers(256, size=len(data))
    data[64:68] = kept
    read(x)


@pytest.mark.parametrize("dtype", ["u1", "i2"])
def test_a_narrow_element_may_be_written_with_its_part_of_the_pattern(dtype):
    x = np.empty(4096, dtype)
    x[:1000] = 1
    assert unwritten_in(x[999:1100:100]) == "x[1]"
    x[1000::100] = 2
    x[2000] = poison.pattern(x[2000:].ctypes.data, x.itemsize).view(dtype)[0]
    read(x[::100])


def test_a_launch_may_write_the_pattern_itself():
    @ox.kernel
    def echo(x: ox.Mut, value):
        x[0] = value
        x[1] = x[0]

    x = np.empty(2, "i4")
    echo[1, 1](x, value := x[0])
    assert x[1] == value


def test_the_pattern_is_nan_in_floats():
    pattern = poison.pattern(0, poison.PERIOD)
    for dtype in (ox.f16, ox.bf16, ox.f32):
        with np.errstate(invalid="ignore"):
            assert np.isnan(pattern.view(dtype)).all()


def test_the_cpu_devices_arrays_need_not_be_made_under_the_checker():
    made = []
    thread = threading.Thread(target=lambda: made.append(rt.empty(4, "f4", "cpu")))
    thread.start()
    thread.join()
    assert unwritten_in(*made) == "x[0]"


@pytest.mark.slow
@pytest.mark.parametrize("variable", ["", "1"])
def test_numpys_allocator_is_replaced_only_while_checking(variable):
    script = """if True:
        import numpy as np, oxide.runtime as rt
        name = np._core.multiarray.get_handler_name
        with rt.check(), rt.check():
            kept = np.empty(3)
        kept.resize(10**6)
        print(name(kept), name(np.empty(3)))
    """
    environment = os.environ | {"OXIDE_CHECK": variable}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (done.returncode, done.stderr) == (0, b"")
    assert done.stdout.split() == [
        b"oxide_checker",
        b"oxide_checker" if variable else b"default_allocator",
    ]


@pytest.mark.needs("async_copy")
def test_an_asynchronous_copy_reads():
    @ox.kernel(block=32)
    def fetch(x):
        ox.cp_async.load_vector(ox.shared(32, ox.f32), ox.warp.rank, x, ox.warp.rank, 1)  # copy
        ox.cp_async.commit()
        ox.cp_async.wait()

    x = rt.empty(32, "f4")
    x[:31] = 0
    report = report_of(fetch[1, 32], x)
    assert report.startswith("read of unwritten memory, x[31]")
    assert marks(fetch, report) == ["copy"]
