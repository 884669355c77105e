"""What every test folder shares: the markers, a private disk cache, the device's name."""

from __future__ import annotations

import gc
import importlib.util
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import hypothesis
import pytest

collect_ignore = ["tests/benchmarks"]

# An example that compiles a kernel takes far longer than one that finds it compiled.
hypothesis.settings.register_profile("oxide", deadline=None)
hypothesis.settings.load_profile("oxide")


def pytest_configure(config: pytest.Config) -> None:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # JAX would fill the GPU.
    # xdist's workers inherit the variable, so a run shares one cache.
    if not os.environ.get("OXIDE_CACHE_DIR"):
        cache = tempfile.TemporaryDirectory(prefix="oxide-cache-", ignore_cleanup_errors=True)
        os.environ["OXIDE_CACHE_DIR"] = cache.name
        config.add_cleanup(cache.cleanup)


def pytest_report_header() -> str:
    try:
        device = _default_device()
    except Exception as error:  # Tests that need no device still run, and the others fail.
        if isinstance(error, ModuleNotFoundError) and error.name == "oxide.runtime":
            return "oxide device: none, which oxide-ir's tests do not need"
        return f"oxide device: none ({type(error).__name__}: {error})"
    return f"oxide device: {device.name} ({device.arch})"


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item: pytest.Item) -> None:
    # A skip marker is reported at the test's own file, and pytest.skip() would be at this one.
    if item.get_closest_marker("gpu") and not _default_device().is_gpu:
        item.add_marker(pytest.mark.skip(reason="needs a GPU"))
    if item.get_closest_marker("torch") and importlib.util.find_spec("torch") is None:
        item.add_marker(pytest.mark.skip(reason="needs PyTorch"))
    for marker in item.iter_markers("needs"):
        for feature in (*marker.args, *marker.kwargs.values()):
            if not _default_device().has(feature):
                item.add_marker(pytest.mark.skip(reason=f"needs a device with {feature}"))


@pytest.fixture(autouse=True)
def _own_warm_starts() -> Iterator[None]:
    """A test may patch the compiler, which a warm start would skip. Every `OXIDE_` variable is part
    of a stored key, so with this one a test finds only its own builds."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OXIDE_TEST", os.environ.get("OXIDE_TEST") or os.urandom(8).hex())
        yield


@pytest.fixture(scope="module", autouse=True)
def _set_survivors_aside() -> None:
    """Compiled kernels live to the end, and would make each full collection take a second."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def much_gpu_memory(request: pytest.FixtureRequest) -> Iterator[None]:
    """Lets only one of xdist's workers at a time run a GPU test that takes gigabytes."""
    if not request.node.get_closest_marker("gpu"):
        yield
        return
    import oxide.runtime as rt

    fcntl = pytest.importorskip("fcntl")
    folder = Path(os.environ["OXIDE_CACHE_DIR"])
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "gpu-memory.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield
        gc.collect()  # An exception's traceback holds the test's arrays.
        rt.release_memory()


def _default_device() -> Any:
    # Imported late, because oxide-ir's tests run without the runtime.
    import oxide.runtime as rt

    return rt.default_device()
