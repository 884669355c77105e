import threading
from concurrent.futures import ThreadPoolExecutor
from textwrap import dedent

import numpy as np
import pytest

import oxide.runtime as rt

FORK = """
    import os, oxide.runtime as rt
    {before}
    if os.fork() == 0:
        try:
            print(rt.zeros(2).to_numpy(), flush=True)
        except rt.DeviceError as error:
            print(error, flush=True)
        os._exit(0)
    os.wait()
"""


def test_import_loads_no_driver_or_heavy_library(run_python):
    result = run_python("""
        import sys, oxide.runtime, oxide.runtime.host
        print([m for m in ("cuda.bindings", "cuda.core", "llvmlite", "ml_dtypes", "torch", "cupy")
               if m in sys.modules])
    """)
    assert result.stdout == "[]\n"


def test_works_without_the_cuda_packages(run_python):
    script = """
        import sys
        sys.modules["cuda"] = sys.modules["cuda.bindings"] = None
        import oxide.runtime as rt
        print(rt.zeros(1).device)
    """
    assert run_python(script, OXIDE_DEVICE="").stdout == "cpu\n"


def test_unusable_gpu_warns_with_the_reason(run_python):
    pytest.importorskip("cuda.bindings")
    script = """
        from cuda.bindings import driver
        driver.cuInit = lambda flags: (driver.CUresult.CUDA_ERROR_SYSTEM_DRIVER_MISMATCH,)
        driver.cuGetErrorString = lambda status: (0, b"mismatch")
        import oxide.runtime as rt
        print(rt.default_device())
    """
    result = run_python(script, OXIDE_DEVICE="")
    assert result.stdout == "cpu\n"
    assert "SYSTEM_DRIVER_MISMATCH" in result.stderr


def test_exit_is_silent(run_python):
    result = run_python("""
        import oxide.runtime as rt
        stream, array, event = rt.Stream(), rt.zeros(8, "i4"), rt.Event().record()
        bound = kernels.increment("mut").over(8, stream=stream).bind(array, array)
        bound()
        capsule = array.__dlpack__()
    """)
    assert (result.returncode, result.stderr) == (0, "")


def test_fork_after_import_works(run_python):
    assert run_python(FORK.format(before="")).stdout == "[0. 0.]\n"


@pytest.mark.gpu
def test_fork_after_the_driver_started_advises_spawn(run_python):
    assert "'spawn'" in run_python(FORK.format(before="rt.zeros(1)")).stdout


@pytest.mark.gpu
def test_uncollected_fault_is_printed_at_exit(run_python):
    result = run_python("kernels.fail()[1, 4](3)")
    assert result.stderr.count("IndexError: index 3 is out of range") == 1


FAKE_DRIVER = """
    import os, threading, types
    from cuda.bindings import driver as cu
    OK = cu.CUresult.CUDA_SUCCESS
    cu.cuInit = lambda flags: (OK,)
    cu.cuGetErrorString = lambda status: (OK, b"failed")
    cu.cuDriverGetVersion = lambda: (OK, cu.CUDA_VERSION)
    cu.cuDeviceGetCount = lambda: (OK, len(os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
    cu.cuDeviceGet = lambda ordinal: (OK, ordinal)
    cu.cuDeviceGetName = lambda length, device: (OK, b"Fake")
    cu.cuDeviceGetAttribute = lambda attribute, device: (OK, 8)
"""


@pytest.fixture
def with_fake_gpus(run_python):
    """Runs a script where the driver lists the GPUs of `CUDA_VISIBLE_DEVICES`, at first eight."""
    pytest.importorskip("cuda.bindings")
    environment = {
        "OXIDE_DEVICE": "",
        "OXIDE_CUDA_ARCH": "",
        "CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7",
    }
    return lambda script: run_python(dedent(FAKE_DRIVER) + dedent(script), **environment)


def test_gpus_can_be_hidden_after_the_import(with_fake_gpus):
    result = with_fake_gpus("""
        import oxide.runtime as rt
        os.environ["CUDA_VISIBLE_DEVICES"] = "5"
        print(*rt.devices())
    """)
    assert result.stdout == "cuda:0 cpu\n", result.stderr


def test_fork_while_a_thread_starts_the_driver_advises_spawn(with_fake_gpus):
    starting = """
    import signal
    started, forking = threading.Event(), threading.Event()
    os.register_at_fork(before=forking.set, after_in_child=lambda: signal.alarm(60))
    cu.cuInit = lambda flags: (started.set(), forking.wait(), (OK,))[-1]
    threading.Thread(target=rt.devices).start()
    started.wait()
    """
    result = with_fake_gpus(FORK.format(before=starting))
    assert "'spawn'" in result.stdout, result.stderr


def test_ptx_too_new_for_the_driver_names_both_versions_and_the_remedy(with_fake_gpus):
    result = with_fake_gpus("""
        from oxide.runtime.cuda import driver, program
        cu.cuDriverGetVersion = lambda: (OK, 12040)
        cu.cuModuleLoadDataEx = lambda *args: (cu.CUresult.CUDA_ERROR_UNSUPPORTED_PTX_VERSION, None)
        context = types.SimpleNamespace(call_relaxed=driver.checked)
        image = types.SimpleNamespace(name="k", format="ptx", code=b".version 8.5")
        program.Function(context, image)
    """)
    assert "DeviceError: cannot load kernel k" in result.stderr
    assert "PTX 8.5, which is too new for this driver (CUDA 12.4); update the" in result.stderr


def test_launch_from_a_fresh_thread(kernels):
    kernel, x = kernels.increment("mut"), rt.zeros(4, "i4")
    kernel.over(4)(x, x)
    thread = threading.Thread(target=kernel.over(4), args=(x, x))
    thread.start()
    thread.join()
    assert x.to_numpy().tolist() == [2] * 4


def test_threads_do_not_mix_their_arguments(kernels):
    launch = kernels.increment("mut").over(4)

    def count(start):
        x = rt.full(4, start, np.int32)
        with rt.Stream():
            for _ in range(200):
                launch(x, x)
        return x[0].item()

    count(0)
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(count, range(8))) == [200 + start for start in range(8)]
