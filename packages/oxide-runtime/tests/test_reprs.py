"""A `repr` says what the object is. It is short and never raises. Only an array's waits."""

import re

import numpy as np
import pytest

import oxide.runtime as rt


@pytest.mark.parametrize(
    ("key", "layout"),
    [
        (..., "shape=(2, 3), dtype=float32"),
        (np.s_[None, 1], "shape=(1, 3), dtype=float32"),
        (np.s_[:0, ::2], "shape=(0, 2), dtype=float32"),
        (np.s_[1, 2], "shape=(), dtype=float32"),
        (np.s_[:, ::-2], "shape=(2, 2), dtype=float32, strides=(12, -8)"),
    ],
)
def test_an_array_shows_its_strides_unless_it_is_in_c_order(device, key, layout):
    array = rt.zeros((2, 3), "f4")[key]
    with rt.capture():
        assert repr(array) == f"DeviceArray({layout}, device='{device}')"
    assert repr(rt.view(array)) == f"<ArrayView of DeviceArray: {layout}, on {device}>"


def test_a_read_only_array_says_so(device):
    host = np.frombuffer(b"ab", "u1")
    assert repr(rt.view(host)).endswith("dtype=uint8, on the host, read-only>")
    with rt.lend(host) as lent:
        assert repr(lent).endswith(f"device='{device}', readonly=True)")


def test_a_huge_array_of_huge_records_is_short():
    record = np.zeros((), [(f"field{n}", "f4") for n in range(1000)])
    text = repr(rt.view(record).broadcast_to((2**40, 2**40)))
    assert "shape=(1099511627776, 1099511627776), dtype=[('field0'" in text
    assert len(text) < 200


def test_nothing_waits_for_a_stream_or_takes_its_fault(kernels, device, monkeypatch):
    x, stream = rt.zeros(4, "i4"), rt.Stream()
    kernels.fail()[1, 4, stream](3, x)
    event = rt.Event().record(stream)
    with monkeypatch.context() as patch:
        patch.setattr(stream._queue, "drain", None)
        patch.setattr(event._recorded().marker, "wait", None)
        assert repr(rt.view(x)).endswith(f"shape=(4,), dtype=int32, on {device}>")
        assert repr(event) == f"<Event recorded on {device}>"
        assert re.fullmatch(rf"<Stream \d+ on {device}>", repr(stream))
    with pytest.raises(IndexError):
        stream.synchronize()


def test_streams_and_events():
    assert repr(rt.Stream()) != repr(rt.Stream())
    assert repr(rt.Event()) == "<Event, not recorded>"


def test_devices_are_shown_without_being_opened():
    facts = {"name": "NVIDIA H100", "arch": "sm_90a", "sm_count": 132, "max_shared_bytes": 0}
    gpu = rt.Device("cuda:1", ordinal=1, **facts, open_backend=pytest.fail)
    assert repr(gpu) == "<Device cuda:1: NVIDIA H100, sm_90a, 132 SMs>"
    assert repr(rt.device("cpu:sm_80")) == "<Device cpu:sm_80: CPU model of sm_80, 4 SMs>"


def test_a_graph_shows_how_its_capture_stands(device):
    with rt.capture() as graph:
        assert repr(graph) == "<Graph of 0 steps, capturing>"
        rt.zeros(1)
    assert repr(graph) == f"<Graph of 1 step on {device}>"
    with pytest.raises(rt.CaptureError), rt.capture() as graph:
        rt.synchronize()
    assert repr(graph) == "<Graph of 0 steps, failed>"


def test_a_launch_shows_what_it_was_given(kernels):
    kernel, stream = kernels.echo(), rt.Stream("cpu")
    usual = "<Launch of sample: grid=(4, 1, 1), block=(32, 2, 1)"
    assert repr(kernel[4, (32, 2)]) == f"{usual}>"
    assert repr(kernel[4, (32, 2), 0]) == f"{usual}, stream=0>"
    assert repr(kernel.configure(4, (32, 2), 2, 64, stream)) == (
        f"{usual}, cluster=(2, 1, 1), shared_bytes=64, stream={stream!r}, device='cpu'>"
    )


@pytest.mark.parametrize(
    ("cls", "argument", "text"),
    [(rt.Stream, "tpu", "<Stream on no device>"), (rt.Bundle, b"junk", "<Bundle of no kernels>")],
)
def test_an_object_in_the_traceback_of_its_constructor(cls, argument, text):
    with pytest.raises(rt.OxideError) as caught:
        cls(argument)
    assert repr(caught.traceback[1].locals["self"]) == text
