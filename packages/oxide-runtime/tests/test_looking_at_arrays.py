"""A `DeviceArray` prints as NumPy's does, a 0-d one is a number, and records have fields."""

import operator

import numpy as np
import pytest

import oxide.runtime as rt
from oxide.runtime import transfer

BODY = np.dtype([("id", "i4"), ("age", "i4"), ("at", "f8", (2, 3)), ("pair", "i2, i2")], align=True)


def numbers(shape, dtype="f4"):
    return (np.random.default_rng(0).random(shape) * np.full(shape, 100)).astype(dtype)


def bodies():
    host = np.zeros((4, 2), BODY)
    host["id"], host["age"] = np.arange(8).reshape(4, 2), 30
    host["at"] = numbers((4, 2, 2, 3))
    return host


@pytest.mark.parametrize(
    "shape", [(), (0, 3), 1000, 1001, (7, 200), (6, 200), (9, 2, 70), (4,) * 6]
)
@pytest.mark.parametrize("dtype", ["f4", "i8", "?", "c8", "i2, f8"])
def test_the_text_is_numpys(shape, dtype):
    host = np.asarray(numbers(shape, dtype))
    array = rt.asarray(host)
    assert (str(array), f"{array}", str(array.T)) == (str(host), f"{host}", str(host.T))
    if host.ndim:
        assert str(array[::-1]) == str(host[::-1])
    with np.printoptions(threshold=5, edgeitems=1, precision=2):
        assert str(array) == str(host)


@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn"])
def test_narrow_floats_show_their_values(name):
    host = np.arange(2000).clip(max=12).astype(getattr(pytest.importorskip("ml_dtypes"), name))
    array = rt.asarray(host)
    assert (str(array), f"{array[3]:.2f}") == ("[0 1 2 ... 12 12 12]", "3.00")


def test_a_repr_adds_what_the_values_leave_out(device):
    place = f"device='{device}')"
    assert repr(rt.asarray([1.5, 2])) == f"DeviceArray([1.5, 2. ], dtype=float64, {place}"
    assert repr(rt.full((), 7, "u1")) == f"DeviceArray(7, dtype=uint8, {place}"
    assert repr(rt.zeros((0, 2), "i1")) == f"DeviceArray([], shape=(0, 2), dtype=int8, {place}"
    assert repr(rt.zeros((2, 600), "i1")).splitlines() == [
        "DeviceArray([[0, 0, 0, ..., 0, 0, 0],",
        "             [0, 0, 0, ..., 0, 0, 0]],",
        f"            shape=(2, 600), dtype=int8, {place}",
    ]


def test_only_the_shown_elements_are_copied(monkeypatch):
    sizes, receive = [], transfer.receive
    monkeypatch.setattr(transfer, "receive", lambda *a: (sizes.append(a[1].size), receive(*a)))
    str(rt.zeros((1000, 1000), "f4"))
    assert sizes == [36]


def test_a_capture_shows_no_values_and_records_nothing(device):
    x = rt.zeros(2000, "f4")
    with rt.capture() as graph:
        assert str(x) == f"DeviceArray(shape=(2000,), dtype=float32, device='{device}')"
        assert f"{x[0]}".startswith("DeviceArray(shape=(), ")
        with pytest.raises(rt.CaptureError):
            f"{x[0]:.1f}"
    assert repr(graph) == "<Graph of 0 steps>"


@pytest.mark.parametrize("read", [str, lambda x: np.arange(3)[x[0]], lambda x: f"{x[0]:d}"])
def test_a_fault_outlasts_a_repr_and_is_raised_by_a_read(kernels, read):
    x = rt.zeros(4, "i4")
    kernels.fail()[1, 4, rt.Stream()](3, x)
    assert "a kernel has failed" in repr(x)
    with pytest.raises(IndexError, match="index 3 is out of range for 3"):
        read(x)
    assert str(x) == "[0 0 0 0]"


def test_a_0d_array_is_a_number():
    x, two = rt.asarray([0.25, 0.5, 1 / 3]), rt.full((), 2, "u1")
    assert (f"{x[two]:.3f}", f"{two:>3}", [*range(two)], "abc"[two]) == (
        "0.333",
        "  2",
        [0, 1],
        "c",
    )
    assert (np.arange(5)[two], x[:two].shape, [0] * two) == (2, (2,), [0, 0])
    for bad in (x[0], rt.asarray([1]), rt.asarray(True)):
        with pytest.raises(TypeError, match="only a 0-d array of integers"):
            range(bad)
        with pytest.raises(TypeError, match="only integers"):
            x[bad]
    with pytest.raises(TypeError, match="only a 0-d array takes a format spec"):
        f"{x:.3f}"


@pytest.mark.parametrize(
    "name", ["add", "mul", "truediv", "pow", "matmul", "and_", "lt", "eq", "iadd", "imul"]
)
def test_operators_point_to_map(name):
    x = rt.zeros(3, "i4")
    for operands in ((x, x), (x, 2), (2, x), (x[0], 1.5)):
        with pytest.raises(TypeError, match=r"ok\.map"):
            getattr(operator, name)(*operands)


def test_numpy_may_still_compute_but_not_replace_the_array():
    x = rt.asarray([1, 2])
    assert (x - np.ones(2)).tolist() == (x > np.ones(2)).tolist() == [0, 1]
    for refused in (lambda: -x, lambda: abs(x), lambda: operator.iadd(x, np.ones(2))):
        with pytest.raises(TypeError, match=r"ok\.map"):
            refused()


def test_fields_are_views_as_in_numpy():
    host = bodies()
    array = rt.asarray(host)
    for key in ("age", "at", "pair", ["at", "id"]):
        mine, numpys = array[::-1][key], host[::-1][key]
        assert (mine.dtype, mine.shape, mine.strides) == (
            numpys.dtype,
            numpys.shape,
            numpys.strides,
        )
        np.testing.assert_array_equal(mine.to_numpy(), numpys)
    for x in (host, array):
        x["age"] = 5
        x["at"][1:, :, 0] = [1, 2, 3]
        x[2, 1]["id"] = -1
        x["pair"]["f1"] = np.arange(2)
        x["age"][:2] = x["id"][2:]
    np.testing.assert_array_equal(array.to_numpy(), host)


def test_writing_some_fields_leaves_the_others():
    host = bodies()
    array = rt.asarray(host)
    for x in (host, array):
        x[["id", "at"]][0] = 9, 1.5  # `age` lies where this view's dtype would have padding.
        x[["id", "at"]][1:] = x[["id", "at"]][:-1].copy()
    rt.copy(array[["id", "at"]][3], host[["id", "at"]][3].copy())
    np.testing.assert_array_equal(array.to_numpy(), host)
    array[["id", "age"]] = array[["age", "id"]]
    np.testing.assert_array_equal(array["id"].to_numpy(), host["age"])
    np.testing.assert_array_equal(array["age"].to_numpy(), host["id"])


def test_a_missing_field_is_an_error():
    with pytest.raises(ValueError, match="no field of name mass; the fields are id, age"):
        rt.zeros(1, BODY)["mass"]
    with pytest.raises(IndexError, match="has no fields"):
        rt.zeros(1)["mass"]


def test_a_view_as_another_dtype_shares_memory():
    days = rt.zeros(2, "M8[D]")
    days.view("i8")[1] = 31
    assert str(days) == "['1970-01-01' '1970-02-01']"
