"""What the runtime asks of the driver, on machines that `mock_driver` describes."""

from pathlib import Path
from textwrap import dedent

import pytest

from oxide.runtime import profiling

PRELUDE = f"""
import runpy, threading, time, types
globals().update(runpy.run_path({str(Path(__file__).with_name("mock_driver.py"))!r}))
import numpy as np, oxide.runtime as rt

def refusal(function, *args, **options):
    try:
        function(*args, **options)
    except rt.OxideError as error:
        return str(error)
    raise AssertionError("it was not refused")

def in_thread(name, function):
    results = []
    thread = threading.Thread(target=lambda: results.append(function()), name=name)
    thread.start()
    thread.join()
    return results[0]
"""


@pytest.fixture
def mocked(run_python):
    """Runs a script, whose assertions must hold."""
    pytest.importorskip("cuda.bindings")

    def run(script, arch=""):
        environment = {"OXIDE_DEVICE": "", "OXIDE_CHECK": "", "OXIDE_CUDA_ARCH": arch}
        result = run_python(PRELUDE + dedent(script), **environment)
        assert (result.returncode, result.stderr) == (0, ""), result.stderr

    return run


def test_unlisted_chips_get_a_plain_target_and_its_limits(mocked):
    mocked("""
        chips = [((8, 7), 163), ((10, 0), 227), ((10, 3), 227), ((11, 0), 227), ((13, 0), 227)]
        MockDriver(*(Gpu(*chip) for chip in chips), Gpu((12, 1), 64))
        assert [(d.arch, d.max_shared_bytes >> 10, d.has("tma")) for d in rt.devices()[:-1]] == [
            ("sm_86", 99, False), ("sm_100a", 227, True), ("sm_100", 227, True),
            ("sm_100", 227, True), ("sm_120", 99, True), ("sm_120", 64, True),
        ]
    """)


def test_a_gpu_acts_as_an_older_chip(mocked):
    script = """
        MockDriver(Gpu(multiprocessors=10), Gpu((7, 0)))
        gpu = rt.default_device()
        assert gpu is rt.device("cuda") is rt.zeros(1).device
        assert (gpu.target, gpu.max_shared_bytes, gpu.has("bf16")) == ("sm_75", 65536, False)
        meeting = kernels.echo(cooperative=True)
        meeting[10, 1024](rt.empty(1))
        assert refusal(meeting[11, 1024], rt.empty(1)).endswith("on cuda:0 is 10")
    """
    mocked(script, arch="sm_75")


def test_a_gpu_cannot_act_as_a_newer_chip(mocked):
    script = """
        MockDriver(Gpu((8, 0)))
        assert refusal(rt.device, "cuda").endswith("=sm_86, but Mock runs only sm_75, sm_80")
    """
    mocked(script, arch="sm_86")


@pytest.mark.parametrize("version", [12000, 12080])
def test_a_cuda_12_driver_works(mocked, version):
    mocked(f"""
        driver = MockDriver(Gpu((8, 9)), version={version})
        start = rt.Event().record()
        kernels.echo(cooperative=True)[1, 1](rt.zeros(1))
        assert start.elapsed_time(rt.Event().record()) == 2.5
        assert len(driver.did("launch")) == 1
    """)


def test_a_copy_between_gpus_is_ordered_with_both(mocked):
    mocked("""
        driver = MockDriver(Gpu(), Gpu())
        legacy = [Stream(context, "legacy") for context in driver.primaries]
        own = [rt.Stream("cuda:0"), rt.Stream("cuda:1")]
        made = [driver._stream(stream._queue.stream) for stream in own]

        def steps(here, there):
            source, target = rt.empty(8, "f4", "cuda:0"), rt.empty(8, "f4", "cuda:1")
            driver.work.clear()
            rt.copy(target, source)
            copy = ("copy", here, rt.view(target).address)
            assert driver.work == [("wait", here, there), copy, ("wait", there, here)]

        steps(legacy[1], legacy[0])
        with own[1]:
            steps(made[1], legacy[0])
            with own[0]:
                steps(made[1], made[0])
        own[0].wait(own[1])
        assert driver.work[-1] == ("wait", made[0], made[1])

        elsewhere, x = driver.foreign_stream(driver.primaries[0]), rt.empty(8, "f4", "cuda:1")
        assert refusal(rt.copy, x[:4], x[4:], stream=elsewhere).endswith("stream is on cuda:0")
    """)


def test_another_librarys_stream_for_an_array_may_be_on_another_gpu(mocked):
    mocked("""
        driver = MockDriver(Gpu(), Gpu())
        x = rt.empty(8, "f4", "cuda:1")
        handle = driver.foreign_stream(driver.primaries[0]).cuda_stream
        theirs, ours = Stream(driver.primaries[0], handle), Stream(driver.primaries[1], "legacy")
        interface = x.__cuda_array_interface__ | {"stream": handle}
        out = rt.empty_like(x)
        driver.work.clear()
        rt.copy(out, types.SimpleNamespace(__cuda_array_interface__=interface))
        x.__dlpack__(stream=handle)
        assert driver.did("wait") == [("wait", ours, theirs), *[("wait", theirs, ours)] * 2]
    """)


def test_the_array_interface_needs_only_the_arrays_gpu(mocked):
    mocked("""
        MockDriver(Gpu((7, 0)), Gpu(), Gpu())
        for length, device in [(8, "cuda:2"), (0, "cuda:1")]:
            x = rt.empty(length, "f4", device)
            foreign = types.SimpleNamespace(__cuda_array_interface__=x.__cuda_array_interface__)
            assert rt.view(foreign).device is x.device
    """)


def test_managed_memory_is_pinned_where_the_host_could_not_share_it(mocked):
    mocked("""
        driver = MockDriver(Gpu(), Gpu(shares_managed=False))
        for device, function in [("cuda:0", "cuMemAllocManaged"), ("cuda:1", "cuMemHostAlloc")]:
            rt.empty(1, device=device)
            driver.calls.clear()
            x = rt.empty_managed(4, "i4", device)
            assert [name for name in driver.calls if "Alloc" in name] == [function]
        assert x.as_numpy().ctypes.data == rt.view(x).address
    """)


@pytest.mark.parametrize("version", [12080, 13000])
def test_a_green_contexts_stream_has_its_multiprocessors(mocked, version):
    mocked(f"""
        driver = MockDriver(version={version})
        x, meeting = rt.empty(1), kernels.echo(cooperative=True)
        whole = driver.foreign_stream(driver.primaries[0])
        part = driver.foreign_stream(driver.green_context(16))
        assert [rt.multiprocessors(stream=s) for s in (None, whole, part)] == [132, 132, 16]
        meeting[32, 1024, part](x)
        meeting[33, 1024, whole](x)
        problem = refusal(meeting[33, 1024, part], x)
        assert problem.endswith("which has 16 of the multiprocessors of cuda:0, is 32")

        successor = driver.foreign_stream(driver.green_context(8), part.cuda_stream)
        assert rt.multiprocessors(stream=successor) == 8
    """)


def test_all_work_goes_to_the_default_stream_of_a_current_green_context(mocked):
    mocked("""
        driver = MockDriver()
        rt.empty(1)
        cu.cuCtxPushCurrent(green := driver.green_context(16))
        driver.work.clear()
        x = rt.zeros(4, "i4")
        kernels.increment("mut").over(4)(x, x)
        x.to_numpy()
        assert driver.did("fill") and driver.did("launch") and driver.did("synchronize")
        assert {stream for _, stream, _ in driver.work} == {Stream(green, "legacy")}
        assert (rt.multiprocessors(), rt.Stream().multiprocessors) == (16, 132)
    """)


def test_each_threads_default_stream_has_its_own_claim_and_graph(mocked):
    mocked("""
        driver = MockDriver()
        own, x = driver.foreign_stream(handle=PER_THREAD), rt.empty(1)
        meeting = kernels.echo(cooperative=True, grid_barrier=True)[1, 1, own]
        bound = kernels.fail()[1, 1, own].bind(1)
        with rt.capture() as graph:
            meeting(x)

        def work():
            driver.work.clear()
            meeting(x), bound(), bound(), graph.replay(own)
            first, second, third, *_ = (flag for _, _, flag in driver.did("launch"))
            assert second == third
            return first, second, driver.did("graph")[0][2]

        driver.is_busy = True
        found = [work(), *(in_thread(f"thread {n}", work) for n in range(9))]
        assert work() == found[0]
        assert [len(set(each)) for each in zip(*found)] == [10, 10, 10]

        # Those of threads that have ended serve again, once their work is done.
        driver.is_busy = False
        assert {in_thread("later", work) for _ in range(20)} <= set(found[1:])
    """)


def test_another_thread_reaches_a_threads_default_stream_through_the_legacy_one(mocked):
    mocked("""
        driver = MockDriver()
        x, out, stream = rt.empty(4, "i4"), rt.empty(4, "i4"), rt.Stream()
        interface = x.__cuda_array_interface__ | {"stream": PER_THREAD}
        foreign = rt.asarray(types.SimpleNamespace(__cuda_array_interface__=interface))

        def followed():
            driver.work.clear()
            rt.copy(out, foreign, stream=stream)
            return driver.work[[kind for kind, *_ in driver.work].index("copy") - 1][2].name

        assert (followed(), in_thread("other", followed)) == ("MainThread", "legacy")
    """)


def test_freed_memory_goes_back_to_the_driver(mocked):
    mocked("""
        driver = MockDriver()
        kept = rt.empty(1 << 30, "u1")
        pool = driver.pools[0]

        def unused():
            return pool.reserved - kept.size

        def settles():
            deadline = time.monotonic() + 60
            while unused() > 1 << 28 and time.monotonic() < deadline:
                time.sleep(0.01)
            return unused() <= 1 << 28

        rt.empty(8 << 30, "u1")
        rt.synchronize()
        assert unused() <= 1 << 28

        # With no wait at all, also for an array that another library was given.
        for _ in range(3):
            rt.empty(8 << 30, "u1")
        assert unused() == 8 << 30
        assert settles()
        rt.empty(8 << 30, "u1").__cuda_array_interface__
        assert settles()

        rt.empty(1 << 20, "u1").__cuda_array_interface__
        rt.release_memory("cpu")
        assert unused() > 0
        rt.release_memory()
        assert unused() == 0
    """)


def test_a_loop_keeps_its_memory_up_to_a_quarter_of_the_gpus(mocked):
    mocked("""
        driver = MockDriver()
        import oxide.runtime.cuda.pool
        oxide.runtime.cuda.pool._PERIOD_SECONDS = 3600

        def loop(nbytes):
            for n in range(10):
                if n == 2:
                    driver.calls.clear()
                    before = driver.pools[0].mappings
                rt.empty(nbytes, "u1")
                rt.synchronize()
            return driver.pools[0].mappings - before, driver.calls.count("cuMemPoolSetAttribute")

        assert loop(1 << 20) == loop(100 << 20) == loop(8 << 30) == (0, 0)
        loop(60 << 30)
        assert 20 << 30 <= driver.pools[0].reserved < 21 << 30
    """)


LIBRARY = """
import ctypes, operator
from oxide.runtime import abi
from oxide.runtime.interop import adapters
from oxide.runtime.interop.layout_guards import LayoutGuard, comparing
from oxide.runtime.launching import submission
from oxide.runtime.storage import Storage

class Recording(MockDriver):
    words, refuses, is_recording_graph = 1, False, False

    def cuStreamBeginCapture(self, *_):
        self.is_recording_graph = True

    def cuStreamEndCapture(self, _):
        self.is_recording_graph = False
        return self._new_handle()

    def cuGraphLaunch(self, graph, stream):
        if self.refuses:
            raise RefusedError("LAUNCH_OUT_OF_RESOURCES")
        self._submit("launch", stream)

    def cuLaunchKernel(self, function, *rest):
        if self.refuses:
            raise RefusedError("LAUNCH_OUT_OF_RESOURCES")
        if self.is_recording_graph:
            return
        super().cuLaunchKernel(function, *rest)
        first = ctypes.c_void_p.from_address(rest[-2]).value
        self.packed = struct.unpack(f"{self.words}q", ctypes.string_at(first, 8 * self.words))

class Library(Storage):
    has_current_stream, handle, can_record, events = True, 0, True, []
    current_handle = lambda self: self.handle
    library_queue = lambda self: self.device._backend.queue_for(self.handle)
    mark_written = lambda self, owner: self.events.append(("write", owner))
    write_marker = lambda self, _: lambda owners: [*map(self.mark_written, owners)]

    def record_stream(self, owner, queue):
        if self.handle:
            self.events.append(("record", owner))
        return self.can_record or not self.handle

class Tensor:
    def __init__(self):
        self.memory = rt.view(rt.empty(4, "i4"))
        self.address = self.memory.address

def view_of(x):
    return rt.ArrayView(x.address, x.memory._layout, library, x)

driver = Recording()
library = Library(rt.default_device())
adapters._adapters[Tensor] = view_of
same_layouts = comparing(operator.attrgetter("memory._layout"))
adapters._LAYOUT_GUARDS[view_of] = LayoutGuard(".address", same_layouts, True)
general, submit = [], submission.submit
submission.submit = lambda *args: general.append(1) or submit(*args)

def ways(kernel, *arrays):
    routine = rt.Routine(arrays)
    routine.launch(kernel[1, 4], *routine.views)
    routine.finish()
    prepared = kernel[1, 4].prepare(*arrays)
    with rt.capture() as graph:
        kernel[1, 4](*arrays)
    return {
        "graph": graph.replay,
        "call": lambda: kernel[1, 4](*arrays),
        "prepare": lambda: prepared(*map(rt.view, arrays)),
        "routine": lambda: routine.repeat_if_usual(arrays) is None and routine.repeat(arrays),
        "bind": kernel[1, 4].bind(*arrays),
    }
"""
WAYS = ["call", "prepare", "routine", "bind", "graph"]


def test_fast_paths_pack_what_the_general_path_does(mocked):
    script = """
        echo, driver.words = kernels.echo(), 8
        for make in Tensor, lambda: rt.empty(4, "i4"):
            for number in range(4):
                out, x = make(), make()
                echo[1, 4, 0](out, number, x)  # An explicit stream takes the general path.
                expected, driver.packed, general[:] = driver.packed, None, []
                addresses = rt.view(out).address, rt.view(x).address
                assert expected[1:] == (addresses[0], 4, 4, number, addresses[1], 4, 4)
                echo[1, 4](out, number, x)
                assert (driver.packed, general) == (expected, [])
        assert [len(plans) for plans in echo._plans.values()] == [2]
        echo.describe_call = None
        echo[1, 4](x, -5, out)
        assert driver.packed[4] == -5
    """
    mocked(LIBRARY + dedent(script))


@pytest.mark.parametrize("way", WAYS)
def test_fast_paths_follow_the_current_stream_of_a_library(mocked, way):
    script = f"""
        x, out = Tensor(), Tensor()
        run = ways(kernels.increment(), x, out)[{way!r}]
        run(), run()
        for handle in 0, driver.foreign_stream(driver.primaries[0]).cuda_stream, 0:
            library.handle, library.events[:], driver.work[:], general[:] = handle, [], [], []
            run()
            recorded = [("record", x), ("record", out)] if handle else []
            assert library.events == [*recorded, ("write", out)]
            ((_, stream, _),) = driver.did("launch", "wait")
            assert (stream.name, general) == (handle or "legacy", [])
        in_thread("new", run)  # It has no current context yet.
        assert len(driver.did("launch")) == 2

        driver.work[:] = []
        with rt.Stream():
            run()
        kinds = [kind for kind, *_ in driver.did("launch", "wait")]
        assert kinds == ["wait", "launch", "wait"], kinds
        with rt.capture() as graph:
            run()
            assert len(driver.did("launch")) == 1
        assert "1 step" in repr(graph)

        driver.refuses = True
        assert "OUT_OF_RESOURCES" in refusal(run)
    """
    mocked(LIBRARY + dedent(script))


@pytest.mark.parametrize("way", WAYS)
def test_fast_paths_never_skip_a_wait(mocked, way):
    script = f"""
        x, out, side = rt.empty(4, "i4"), rt.empty(4, "i4"), rt.Stream()
        run = ways(kernels.increment(), x, out)[{way!r}]
        run(), run()
        for scope, waits in (side, 2), (side, 0), (contextlib.nullcontext(), 1), (side, 1):
            driver.work[:] = []
            with scope:
                run()
            kinds = [kind for kind, *_ in driver.did("launch", "wait")]
            assert kinds == ["wait"] * waits + ["launch"], kinds
    """
    mocked(LIBRARY + "import contextlib\n" + dedent(script))


def test_a_repeated_launch_encodes_each_tma_descriptor_once(mocked):
    script = """
        encoded = []
        def encode(dtype, rank, address, *rest):
            encoded.append(ctypes.create_string_buffer(struct.pack("q", address), 128))
            return types.SimpleNamespace(getPtr=lambda: ctypes.addressof(encoded[-1]))
        driver.cuTensorMapEncodeTiled = encode
        maps = (abi.TensorMapParam(0, (0,), (4,), 0),)
        kernel, arrays = kernels.provider(lambda *_: b"", ["mut"], maps=maps), [Tensor(), Tensor()]
        for x in arrays * 3:
            kernel[1, 4](x)
            assert driver.packed == (x.address,)
        assert (len(encoded), len(kernel._plans)) == (2, 1)
    """
    mocked(LIBRARY + dedent(script))


def test_a_profile_times_launches_and_graphs_with_no_wait(mocked, tmp_path, monkeypatch):
    monkeypatch.setenv("OXIDE_PROFILE", str(tmp_path))
    mocked("""
        driver = MockDriver()
        x, launch = rt.empty(10, "f4"), kernels.echo()[1, 1]
        with rt.capture() as graph:
            launch(x)
        launch(x)
        driver.calls.clear()
        for _ in range(100):
            launch(x)
            graph.replay()
        work = [call for call in driver.calls if call in ("cuEventRecord", "cuLaunchKernel")]
        assert work == ["cuEventRecord", "cuLaunchKernel", "cuEventRecord"] * 200
        assert not [call for call in driver.calls if "Synchronize" in call]
        assert driver.calls.count("cuEventCreate") < 140
        driver.cuStreamIsCapturing = lambda stream: 1
        kernels.echo()[1, 1, rt.Stream()](x)
        del driver.cuStreamIsCapturing
    """)
    (totals,) = profiling.read_totals(tmp_path).values()
    assert totals[: profiling.COMPILE_SECONDS] == pytest.approx([202, 201, 201 * 2.5e-3, 201 * 40])
