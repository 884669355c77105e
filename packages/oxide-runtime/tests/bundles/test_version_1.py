"""Version 1 of the format, which every later runtime must load and run."""

import hashlib
import inspect
import pickle
import subprocess
import sys
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import oxide.runtime as rt
from oxide.runtime import abi
from oxide.runtime.abi import cpu_entry, fault_record
from oxide.runtime.abi.parameters import SPARE_BYTES
from oxide.runtime.bundles import container

Window = namedtuple("Window", ["start", "scale"])


@pytest.fixture(scope="module")
def ops(version_1, runnable):
    return rt.load(version_1)


def test_the_file_is_the_original(version_1):
    digest = hashlib.sha256(version_1.read_bytes()).hexdigest()
    assert digest == "befb43b1abba602726fe44e7e3a3d54db0469ab04ab0760b0f406f1cd9a2e42f"


def test_it_lists_what_it_holds(version_1):
    ops = rt.load(version_1)
    assert (list(ops), len(ops), "saxpy" in ops) == (["saxpy", "lookup", "swap_rows"], 3, True)
    assert ops["saxpy"] is ops.saxpy
    assert ops.saxpy.targets == ("sm_75", "sm_90a", "cpu:sm_90a")
    assert ops.lookup.signatures == (
        "lookup(window: Window(start=int, scale=f32), out: float16[:, :], bias: None, sign: -1)",
    )
    with pytest.raises(AttributeError, match="no kernel 'axpy'; it has saxpy, lookup, swap_rows"):
        _ = ops.axpy
    with pytest.raises(KeyError, match="no kernel 'axpy'"):
        ops["axpy"]


def test_reprs(version_1, edited):
    ops = rt.load(version_1)
    assert repr(ops) == "<Bundle of saxpy, lookup, swap_rows>"
    assert repr(ops.saxpy) == "<prebuilt kernel saxpy(a, x, y) for sm_75, sm_90a, cpu:sm_90a>"

    def multiply(manifest):
        manifest["kernels"] = [manifest["kernels"][0] | {"name": name} for name in "abcdefghijk"]

    assert repr(rt.Bundle(edited(multiply))) == "<Bundle of a, b, c, d, e, f, g, h, and 3 more>"


@pytest.mark.parametrize("step", [1, -3], ids=["fast", "general"])
def test_saxpy(ops, step):
    x, y = np.arange(300, dtype=np.float32)[::step], np.ones(300, np.float32)[::step]
    ops.saxpy.over(len(y))(2.0, x, y)
    assert_array_equal(y, 2 * x + 1)


def test_an_index_fault(ops):
    x, y = np.ones(7, np.float32), np.ones(8, np.float32)
    message = r"index 7 .* length 7 \(kernel saxpy, version_1.py:26 .* thread \(7, 0, 0\)\)"
    with pytest.raises(IndexError, match=message):
        ops.saxpy.over(8)(2.0, x, y)


def test_a_snapshot_and_the_print_log(ops, capsys):
    out = np.zeros((2, 2), np.float16)
    ops.lookup[1, 1](Window(3, 0.5), out)
    assert out.tolist() == [[0, -4.5], [0, 0]]
    assert capsys.readouterr().out == "from 3: -4.5\n"


def test_an_exception_whose_module_is_not_imported(ops):
    with pytest.raises(ValueError, match=r"101\.0 is over 100 \(kernel lookup") as caught:
        ops.lookup[1, 1](Window(3, 101), np.zeros((2, 2), np.float16))
    assert type(caught.value).__name__ == "TooLarge"
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), str(copy)) == (type(caught.value), str(caught.value))
    assert "version_1" not in sys.modules


def test_a_tensor_map_and_the_grid_barrier(ops):
    x, out = rt.asarray(np.arange(64, dtype=np.int32).reshape(2, 32)), rt.zeros((2, 32), np.int32)
    for _ in range(2):
        ops.swap_rows.configure(2)(x, out)
    assert_array_equal(out.to_numpy(), x.to_numpy()[::-1])


def test_a_pickled_kernel_runs_in_a_process_with_no_file_and_no_compiler(ops, tmp_path):
    script = """if True:
        import pickle, sys, numpy as np
        sys.modules.update(dict.fromkeys(["oxide.ir", "oxide.codegen", "oxide.lang"]))
        ops, saxpy = pickle.load(sys.stdin.buffer)
        y = np.ones(2, np.float32)
        saxpy.over(2)(3, y.copy(), y)
        print(y, saxpy is ops.saxpy)
    """
    pickled = pickle.dumps((ops, ops.saxpy))
    assert subprocess.check_output([sys.executable, "-c", script], input=pickled) == (
        b"[4. 4.] True\n"
    )


def test_importing_the_runtime_leaves_the_reader_out():
    script = """if True:
        import sys, numpy
        before = set(sys.modules)
        import oxide.runtime
        new = set(sys.modules) - before
        print(sorted(m for m in new if "bundles." in m or m in ("json", "hashlib")))
    """
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed == "['oxide.runtime.bundles.bundle']\n"


def layout(dtype):
    return {name: dtype.fields[name][1] for name in dtype.names}, dtype.itemsize


def test_the_launch_abi_is_that_of_versions_1_and_2():
    """Code in users' files relies on all this. A change needs a new version beside these."""
    assert container.VERSION == 2
    assert layout(fault_record.FAULT_FLAG) == ({"claimed": 0, "record": 8, "grid_barrier": 16}, 32)
    assert layout(fault_record.RECORD) == (
        {"ready": 0, "site": 4, "key": 8, "block": 16, "thread": 28, "values": 40},
        104,
    )
    assert layout(cpu_entry.LAUNCH) == (
        {"grid": 0, "block": 12, "cluster": 24, "shared_bytes": 36, "first": 40, "count": 48}
        | {"resident": 56, "waiting": 64, "session": 72},
        80,
    )
    statuses = [cpu_entry.Status(number).name for number in range(4)]
    assert statuses == ["DONE", "FAULT", "DEADLOCK", "OUT_OF_MEMORY"]
    limits = abi.NARROW, abi.SMALL_GRID, abi.MAX_THREADS, abi.VECTOR_BYTES, abi.LOG_WORDS
    assert limits == (2**31 - 2**24, 2**21 - 1, 1024, 16, 2**20)
    assert SPARE_BYTES == 4096

    matrix = abi.ArrayParam("x", abi.ArraySpec(np.dtype("f4"), 2), "read", False)
    flag, half = abi.ScalarParam("b", np.dtype("?")), abi.ScalarParam("h", np.dtype("f2"))
    assert abi.parameter_slots([flag, half, matrix], 1) == [
        *[("tensor_map", 0, 128), ("fault", 128, 8), ("scalar", 136, 1), ("scalar", 138, 2)],
        *[("address", 144, 8), ("length", 152, 8), ("length", 160, 8)],
        *[("stride", 168, 8), ("stride", 176, 8)],
    ]


def test_the_manifest_knows_every_fact_of_an_image():
    """A field that is added to one of these would be lost on its way through a bundle."""
    known = {
        abi.KernelImage: "name symbol format code params tensor_maps contract sites key hidden"
        " print_log instrumentation explain",
        abi.LaunchContract: "block cluster index_dims max_blocks shared_bytes cooperative"
        " early_start grid_barrier tiling",
        abi.FaultSite: "file line function exception message values arguments",
        abi.ArrayParam: "name spec access written",
        abi.ScalarParam: "name dtype",
        abi.TensorMapParam: "source axes box swizzle",
        abi.PrintLog: "position formats",
        abi.PrintFormat: "template values to_stderr array",
    }
    assert {cls: " ".join(inspect.get_annotations(cls)) for cls in known} == known
    assert abi.ArraySpec._fields == ("dtype", "ndim", "unit_axis", "aligned", "narrow")
