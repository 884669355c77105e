"""What all the library's calls share."""

import types
import weakref

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.runtime as rt
from oxide.kernels.dispatch import frame

from .reference import assert_same, integers


def test_a_repeated_call_works_on_its_own_arrays_and_keeps_none():
    for seed in range(3):
        x = integers((3, 30_000), "i4", seed)
        whole = rt.asarray(x)
        assert_same(ok.sum(whole[seed, 4:]).to_numpy(), x[seed, 4:].sum())
        assert_same(ok.cumsum(whole[::-1]).to_numpy(), x[::-1].cumsum())
        alive = weakref.ref(whole)
        del whole
        assert alive() is None


def test_a_repeated_call_tells_one_misalignment_from_another():
    x = integers(200, "f4")
    there = rt.asarray(x)
    for start in (1, 2, 3, 0, 2):
        part = slice(start, start + 102)
        assert_same(ok.sum(there[part][::-1]).to_numpy(), x[part].sum())


def test_a_repeated_call_notices_an_overlap():
    x = integers((3, 8, 8), "f4")
    there = rt.asarray(x)
    for target in (2, 2, 0):
        ok.matmul(there[0], there[1], out=there[target])
        assert_same(there[target].to_numpy(), x[0] @ x[1])


def test_variants_are_listed_and_a_wrong_one_is_refused():
    x = np.ones((4, 4), "f4")
    names = ok.variants(ok.matmul, x, x)
    assert_same(ok.matmul(x, x, variant=names[-1]), x @ x)
    with pytest.raises(ValueError, match=names[0]):
        ok.matmul(x, x, variant="fastest")


def test_jax_gets_its_own_kind_of_array():
    jax = pytest.importorskip("jax")
    result = ok.cumsum(jax.numpy.arange(4.0))
    assert isinstance(result, jax.Array)
    assert result.tolist() == [0, 1, 3, 6]


@pytest.mark.torch
def test_a_parameter_is_taken_only_while_grad_mode_is_off():
    torch = pytest.importorskip("torch")
    x = torch.ones(4, 4, device="cuda" if rt.default_device().is_gpu else "cpu")
    weight = x.clone().requires_grad_()
    for _ in range(3):
        assert ok.matmul(x, x + 1).eq(8).all()
        with torch.no_grad():
            assert ok.matmul(x, weight).eq(4).all()
        with pytest.raises(RuntimeError, match="requires grad"):
            ok.matmul(x, weight)


def test_host_arrays_cross_to_a_gpu_once_and_keep_their_gaps(monkeypatch):
    """With no GPU, the CPU device passes for one while the frame decides what to copy."""
    device, copies, copy = rt.default_device(), [], rt.copy
    launch = frame._Frame._launch

    def launch_as_on_a_gpu(self, selection, _, *rest):
        launch(self, selection, types.SimpleNamespace(is_gpu=True), *rest)

    monkeypatch.setattr(frame._Frame, "_launch", launch_as_on_a_gpu)
    monkeypatch.setattr(rt, "empty", lambda shape, dtype, _: rt.zeros(shape, dtype, device))
    monkeypatch.setattr(rt, "copy", lambda *args: copies.append(copy(*args)))
    x, memory = integers((40, 30), "f4"), np.full((30, 60), 7, "f8")
    ok.matmul(x.T, np.broadcast_to(x[0], x.shape), out=memory[:, ::2])
    assert len(copies) == 3
    assert_same(memory[:, ::2], (x.T @ np.broadcast_to(x[0], x.shape)).astype("f8"))
    assert (memory[:, 1::2] == 7).all()
    expected = x.cumsum(0)
    assert_same(ok.cumsum(x, 0, out=x), expected)
    drawn = ok.random.uniform(seed=1, out=memory[:, ::2])
    assert len(copies) == 6
    assert_same(drawn, ok.random.uniform((30, 30), seed=1, dtype="f8").to_numpy())
