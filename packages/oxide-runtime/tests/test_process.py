import threading
from concurrent.futures import ThreadPoolExecutor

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
