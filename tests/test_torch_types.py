"""PyTorch's dtypes and devices stand wherever Oxide's do, and so do its plain subclasses."""

import numpy as np
import pytest

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt

pytestmark = pytest.mark.torch
torch = pytest.importorskip("torch")


@pytest.fixture
def place():
    return torch.device("cuda" if rt.default_device().is_gpu else "cpu")


@pytest.mark.parametrize(
    ("theirs", "ours"), [("bfloat16", ox.bf16), ("float8_e5m2", ox.f8e5m2), ("bool", bool)]
)
def test_dtypes_on_the_host(theirs, ours):
    theirs, model = getattr(torch, theirs), rt.zeros(1)
    arrays = [make(2, theirs) for make in (rt.empty, rt.zeros, rt.empty_pinned, rt.empty_managed)]
    arrays += [make(model, dtype=theirs) for make in (rt.empty_like, rt.zeros_like)]
    arrays += rt.full(2, 1, theirs), rt.Routine([model]).empty(2, theirs)
    arrays += ox.ConstantTable([1], theirs), ok.random.bernoulli(2, seed=0, dtype=theirs)
    assert {array.dtype for array in arrays} == {np.dtype(ours)}
    assert ox.spec(theirs) == ox.spec(ours)


def test_a_dtype_that_kernels_lack_is_refused():
    with pytest.raises(TypeError, match="qint8"):
        rt.empty(2, torch.qint8)


@ox.kernel
def narrow(x: ox.Array, out: ox.Mut, passed, constant: ox.Const):
    for at, dtype in enumerate((torch.float16, passed, constant)):
        room = ox.shared(1, dtype) if at else np.zeros(1, dtype)
        room[0] = x[0]
        out[at] = room[0]


def test_dtypes_in_a_kernel_and_a_bundle(tmp_path):
    x, target = np.array([1.001]), rt.default_device().target
    signature = x, x, torch.bfloat16, torch.float32
    ox.build(tmp_path / "k.oxk", {narrow: [signature]}, targets=[target])
    for kernel in narrow, rt.load(tmp_path / "k.oxk").narrow:
        out = np.zeros(3)
        kernel[1, 1](x, out, torch.bfloat16, torch.float32)
        assert out.tolist() == [float(np.float16(1.001)), 1, float(np.float32(1.001))]


HALVES = {torch.float16, torch.bfloat16}
WIDTHS = {torch.float16: 16}


def test_a_kernel_compares_a_tensors_dtype_as_the_host_does(place):
    def facts(x, widths):
        return (
            *(x.dtype == torch.float16, x.dtype != torch.float32, x.dtype in HALVES),
            *(WIDTHS.get(x.dtype, 0), widths.get(x.dtype, 0)),
        )

    @ox.kernel
    def report(x: ox.Array[torch.float16], widths, out: ox.Mut):
        ox.store_vector(out, 0, facts(x, widths))

    x, out = torch.ones(1, dtype=torch.float16, device=place), np.zeros(5, int)
    report[1, 1](x, WIDTHS, out)
    assert out.tolist() == list(facts(x, WIDTHS))
    with pytest.raises(TypeError, match="float16"):
        report[1, 1](x.float(), WIDTHS, out)


def test_an_epilogue_captures_a_dtype():
    x, dtype = np.full((1, 1), 1.001, np.float32), torch.bfloat16
    assert ok.matmul(x, x, epilogue=lambda v, row, col: np.dtype(dtype).type(v)).item() == 1


def test_devices(place):
    device = rt.device(place.type)
    for given in place, torch.ones(1, device=place).device:
        assert rt.device(given) is rt.Stream(given).device is device
        assert rt.zeros(1, device=given).device is rt.asarray([1], given).device is device
        assert ok.random.uniform(2, seed=0, device=given).device is device
        assert str(device) in repr(narrow.configure(1, 1, device=given))
        rt.synchronize(given)
    with pytest.raises(rt.DeviceError, match="meta"):
        rt.device(torch.device("meta"))


def test_a_subclass_is_taken_only_if_its_memory_is_its_values(place):
    class Tagged(torch.Tensor):
        @classmethod
        def __torch_function__(cls, *args, **kwargs):
            return super().__torch_function__(*args, **kwargs)

    class OneBased(torch.Tensor):
        def __getitem__(self, at):
            return super().__getitem__(at - 1)

    class Doubled(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
            return NotImplemented

    x = torch.ones(3, device=place)
    assert ok.sum(x.as_subclass(Tagged)).item() == 3
    assert ok.sum(torch.nn.Parameter(x, requires_grad=False)).item() == 3
    with pytest.raises(TypeError, match="__getitem__"):
        ok.sum(x.as_subclass(OneBased))
    with pytest.raises(TypeError, match="__torch_dispatch__"):
        ok.sum(torch.Tensor._make_subclass(Doubled, x))
    with pytest.raises(TypeError, match="nested"):
        ok.sum(torch.nested.nested_tensor([x, x[:1]], layout=torch.jagged))


@pytest.mark.parametrize(
    "read",
    [
        lambda x, at, by: x[at[0] - by],
        lambda x, at, by: x[at[0] // (1 + by)],
        lambda x, at, by: x[at] * 2 if by else x[at],
    ],
    ids=["shifted", "repeated", "scaled"],
)
def test_indexing_redefined_by_torch_function_is_refused(place, read):
    class Indexed(torch.Tensor):
        by = 0

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.__getitem__:
                return read(args[0].as_subclass(torch.Tensor), args[1], args[0].by)
            return super().__torch_function__(function, types, args, kwargs)

    @ox.kernel
    def last(x: ox.Array, out: ox.Mut):
        out[0] = x[2]

    x = torch.arange(3.0, device=place).as_subclass(Indexed)
    out = torch.zeros(1, device=place).as_subclass(Indexed)
    for _ in range(3):
        last[1, 1](x, out)
        assert out.item() == 2
        assert ok.sum(x).item() == 3
    x.by = 1
    with pytest.raises(TypeError, match="__torch_function__"):
        last[1, 1](x, out)
    with pytest.raises(TypeError, match="__torch_function__"):
        ok.sum(x)
