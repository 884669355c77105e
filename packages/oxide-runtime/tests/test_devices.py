import pickle

import pytest

import oxide.runtime as rt


def test_cpu_device_models_hopper_by_default():
    cpu = rt.device("cpu")
    assert (str(cpu), cpu.arch, cpu.target) == ("cpu", "sm_90a", "cpu:sm_90a")
    assert (cpu.is_gpu, cpu.sm_count, cpu.max_shared_bytes) == (False, 4, 227 * 1024)
    assert cpu.has("wgmma")
    assert rt.device("cpu:sm_90a") is cpu


def test_cpu_device_models_an_older_chip():
    ampere = rt.device("cpu:sm_80")
    assert (ampere.arch, ampere.target, ampere.has("tma")) == ("sm_80", "cpu:sm_80", False)


def test_every_device_is_found_by_its_spelling():
    for device in [*rt.devices(), rt.device("cpu:sm_80")]:
        assert rt.device(str(device)) is rt.device(device) is device
        assert pickle.loads(pickle.dumps(device)) is device


@pytest.mark.parametrize("name", ["gpu", "cuda:-1", "cuda:4096", "cpu:sm_1", ""])
def test_unknown_device(name):
    with pytest.raises(rt.DeviceError):
        rt.device(name)


def test_misspelt_feature_lists_the_choices():
    with pytest.raises(ValueError, match="wgmma"):
        rt.device("cpu").has("wgma")


def test_environment_chooses_the_default(monkeypatch):
    monkeypatch.setenv("OXIDE_DEVICE", "cpu:sm_80")
    assert rt.zeros(1).device is rt.device("cpu:sm_80")
    monkeypatch.setenv("OXIDE_DEVICE", "tpu")
    with pytest.raises(rt.DeviceError, match="OXIDE_DEVICE=tpu"):
        rt.default_device()


@pytest.mark.gpu
def test_gpu_describes_itself(device):
    assert rt.device("cuda") is rt.devices()[0]
    assert device.target == device.arch
    assert device.name.isprintable()
    assert device.sm_count > 0
