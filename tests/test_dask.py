"""Kernels on a real cluster of processes, which listens on this machine only."""

import os
import re
import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.lang as ox

da = pytest.importorskip("dask.array")
distributed = pytest.importorskip("distributed")
psutil = pytest.importorskip("psutil")
tokenize = pytest.importorskip("dask.tokenize").tokenize


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    cluster = distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=2,
        processes=True,
        host="127.0.0.1",
        dashboard_address=None,
        local_directory=tmp_path_factory.mktemp("dask"),
    )
    with cluster, distributed.Client(cluster) as client:
        processes = [psutil.Process(pid) for pid in (os.getpid(), *client.run(os.getpid).values())]
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {socket.laddr.ip for socket in sockets if socket.status == "LISTEN"} == {"127.0.0.1"}
        yield client


@pytest.fixture
def example(tmp_path):
    """The globals of the script in the docs, whose file no worker can read."""
    page = (Path(__file__).parent.parent / "docs/processes.md").read_text("utf-8")
    script = tmp_path / "example.py"
    script.write_text(re.findall(r"^```python\n(.*?)^```$", page, re.S | re.M)[0], "utf-8")
    names = runpy.run_path(str(script))
    script.unlink()
    return names


def test_a_kernel_with_a_closure_maps_over_an_array(client, example):
    x = da.arange(1000.0, chunks=100)
    for factor in (2.5, -1.0):
        assert_array_equal(example["scale"](x, factor).compute(), np.arange(1000.0) * factor)


def make_kernel(offset):
    @dataclass(frozen=True)
    class Shift:
        by: int

        def __call__(self, v):
            return v + self.by

    @ox.kernel
    def shift(f, x: ox.Array, out: ox.Disjoint):
        if (i := ox.index()) < len(out):
            out[i] = Shift(offset)(f(x[i]))

    return shift


def test_each_worker_compiles_once_for_all_its_tasks(client):
    kernel = make_kernel(100)

    def task(factor):
        x, out = np.arange(4), np.zeros(4, int)
        kernel.over(4)(lambda v: v * factor, x, out)
        return os.getpid(), id(kernel.specializations[0]._image), out.tolist()

    workers = list(client.nthreads())
    tasks = [client.submit(task, n, workers=workers[n % 2]) for n in range(12)]
    results = client.gather(tasks)
    assert [out for *_, out in results] == [[100 + n * v for v in range(4)] for n in range(12)]
    assert len({pid for pid, *_ in results} - {os.getpid()}) == 2
    assert len({(pid, image) for pid, image, _ in results}) == 2


def test_errors_reach_the_client_whole(client):
    class Diverged(Exception):
        def __init__(self, cell, *, step):
            self.cell, self.step = cell, step

        def __str__(self):
            return f"cell {self.cell}"

    @ox.kernel
    def fail(x: ox.Array, writes: ox.Const[bool]):
        if writes:
            x[0] = 1
        raise Diverged(len(x), step=7)

    def task(writes):
        fail[1, 1](np.zeros(3), writes)

    with pytest.raises(Diverged, match=r"cell 3 \(kernel fail, .*test_dask\.py:\d+") as caught:
        client.submit(task, False).result()
    assert (caught.value.cell, caught.value.step) == (3, 7)
    with pytest.raises(ox.CompileError, match=r"test_dask\.py:\d+, in fail\n +x\[0\] = 1"):
        client.submit(task, True).result()


def test_tokens_are_deterministic(example):
    def token(value):
        return tokenize(value, ensure_deterministic=True)

    def make(offset, **settings):
        @ox.kernel(**settings)
        def fill(out):
            out[0] = offset

        return fill

    kernel, scale = make(1), example["scale"]
    before = token(kernel), token(scale)
    kernel[1, 1](np.zeros(1))
    assert len({before[0], token(make(2)), token(make(1, checks=False))}) == 3
    assert (token(kernel), token(scale)) == before
    assert token(make(1)) == before[0]
