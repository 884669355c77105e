import pytest

import oxide.runtime as rt


@pytest.fixture
def sm_count():
    return rt.default_device().sm_count


@pytest.fixture
def on_ampere():
    """Puts an array on the CPU device that models a chip with no TMA and no wgmma."""
    return lambda x: rt.asarray(x, device=rt.device("cpu:sm_80"))
