import itertools

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime.abi import FaultSite

FIRST_ARRAY = """
    %slot = getelementptr i8, ptr %parameters, i64 8
    %array = load ptr, ptr %slot
"""

# Appends `first`, `count` and `resident` to an array whose first word counts the calls.
LOG_CALL = f"""{FIRST_ARRAY}
    %calls = load i64, ptr %array
    %next = add i64 %calls, 1
    store i64 %next, ptr %array
    %row = getelementptr [3 x i64], ptr %array, i64 %next
    %fields = load [3 x i64], ptr %launch.first
    store [3 x i64] %fields, ptr %row
    ret i32 0
"""


def calls(kernel, *geometry):
    log = np.zeros((256, 3), "i8")
    kernel.configure(*geometry, device="cpu")(log)
    return log[1:][: log[0, 0]].tolist()


@pytest.mark.parametrize(("cluster", "period"), [(1, 1), (2, 2), ((1, 2), 2), ((2, 1, 2), 4)])
def test_slices_cover_the_grid_in_whole_clusters(kernels, cluster, period):
    firsts, counts, _ = zip(*calls(kernels.native(LOG_CALL), (6, 4, 4), 1, cluster), strict=True)
    assert len(counts) > 1
    assert [*firsts, 96] == [0, *itertools.accumulate(counts)]
    assert all(count % period == 0 for count in counts)


def test_cooperative_launch_is_one_call(kernels):
    kernel = kernels.native(LOG_CALL, cooperative=True)
    assert calls(kernel, 8, 1024) == [[0, 8, 8]]
    with pytest.raises(rt.LaunchError, match="is 8"):
        calls(kernel, 9, 1024)


def test_deadlock_lists_where_threads_wait(kernels):
    body = """
        %waiting = load ptr, ptr %launch.waiting
        store [3 x i32] [i32 31, i32 0, i32 1], ptr %waiting
        ret i32 2
    """
    sites = tuple(FaultSite("sync.py", line, "step") for line in (4, 5, 6))
    with pytest.raises(rt.DeadlockError) as caught:
        kernels.native(body, sites=sites).over(32, device="cpu")()
    assert str(caught.value).splitlines()[1:] == [
        "  sync.py:4 in step: 31 threads",
        "  sync.py:6 in step: 1 thread",
    ]


def test_scheduler_out_of_memory(kernels):
    with pytest.raises(MemoryError):
        kernels.native("ret i32 3").over(1, device="cpu")()


def test_math_library_resolves(kernels):
    body = f"""{FIRST_ARRAY}
        %x = load double, ptr %array
        %y = call double @erf(double %x)
        store double %y, ptr %array
        ret i32 0
    """
    x = np.ones(1)
    kernels.native(body, "declare double @erf(double)\n").over(1, device="cpu")(x)
    assert x[0] == pytest.approx(0.8427007929)


def test_missing_symbol_is_a_device_error(kernels):
    kernel = kernels.native("call void @absent()\nret i32 0", "declare void @absent()\n")
    with pytest.raises(rt.DeviceError, match="cannot load kernel sample"):
        kernel.over(1, device="cpu")()
