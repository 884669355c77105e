"""`datetime64` and `timedelta64` in kernels, against NumPy."""

import datetime
import itertools
import operator
import warnings

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

from .oracle import refusal

NAT = np.iinfo(np.int64).min
DAY = datetime.date(2020, 1, 2)
TICKS = np.array([0, 1, -1, 7, -7, 59, -365, 366, 11_016, -25_508, 47_541, -135_081, NAT])
COMPARISONS = (operator.eq, operator.ne, operator.lt, operator.le, operator.gt, operator.ge)


@ox.kernel
def apply(function, inputs, outputs):
    i = ox.index()
    if i < len(inputs[0]):
        for out, value in zip(outputs, function(*[x[i] for x in inputs]), strict=True):
            assert isinstance(value, np.generic)
            assert value.dtype == out.dtype
            out[i] = value


def agrees(function, *columns):
    """On every combination of the columns' elements, the kernel gives NumPy's dtypes and bits."""
    inputs = tuple(grid.ravel() for grid in np.meshgrid(*columns))
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        rows = [function(*row) for row in zip(*inputs, strict=True)]
    expected = [np.array(column) for column in zip(*rows, strict=True)]
    outputs = tuple(map(np.zeros_like, expected))
    apply.over(len(inputs[0]))(function, inputs, outputs)
    for at, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        np.testing.assert_array_equal(actual, wanted, f"result {at}", strict=True)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def dates(unit):
    return TICKS.view(f"M8[{unit}]")


def spans(unit):
    return TICKS.view(f"m8[{unit}]")


def compared(a, b):
    return tuple(holds(a, b) for holds in COMPARISONS)


@pytest.mark.parametrize(("left", "right"), [slow("s", "s"), ("D", "15m"), slow("Y", "M")])
def test_two_timedeltas(left, right):
    def function(a, b):
        return a + b, a - b, a / b, a // b, a % b, *divmod(a, b), *compared(a, b)

    agrees(function, spans(left), spans(right))


@pytest.mark.parametrize(("left", "right"), [slow("D", "h"), ("M", "D"), slow("W", "Y")])
def test_two_datetimes(left, right):
    agrees(lambda a, b: (a - b, *compared(a, b)), dates(left), dates(right))


@pytest.mark.parametrize(("left", "right"), [("D", "ms"), slow("Y", "D"), slow("Y", "M")])
def test_a_datetime_and_a_timedelta(left, right):
    agrees(lambda t, d: (t + d, d + t, t - d), dates(left), spans(right))


@pytest.mark.slow
def test_times_and_numbers(assembled):
    def function(d, n, x):
        scaled = d * n, n * d, d / n, d // n, d * x, x * d, d / x, d // x, d * 2, d / 2.5
        shifted = d + n, n - d, np.datetime64("2020-02-28") + n, d < n, d == 0
        return *scaled, *shifted, -d, +d, abs(d), np.isnat(d), np.bool_(bool(d))

    reals = np.array([0, 1.5, -0.3, np.nan, np.inf], np.float32)
    agrees(function, spans("s"), np.array([0, 2, -3], np.int32), reals)


def test_ufuncs():
    def function(a, b):
        extremes = np.minimum(a, b), np.maximum(a, b), np.fmin(a, b), np.fmax(a, b)
        others = np.add(a, b), np.multiply(a, 3), np.divide(a, b), np.less(a, b), np.abs(a)
        return *extremes, *others, np.clip(a, -b, b), np.array(np.where(a < b, a, b))[()]

    agrees(function, spans("h"), spans("m"))


@pytest.mark.slow
def test_small_arrays_of_times():
    def function(t, d):
        marks = np.array([t, t + d, np.datetime64("2020-01")])
        gaps = (marks[1:] - marks[:2]) * 2
        gaps += np.timedelta64(1, "D")
        return (
            *(d + marks),
            *gaps,
            *(marks < t),
            *np.isnat(gaps),
            np.full(2, t)[1],
            *marks.astype("M8[Y]"),
        )

    agrees(function, dates("D"), spans("h"))


UNITS = ("Y", "3M", "W", "D", "h", "10s", "us")


@pytest.mark.parametrize("unit", ["3M", *map(slow, "YWDh")])
def test_conversions_round_down(unit):
    def function(t):
        d = t.view(f"m8[{unit}]")
        converted = [x.astype(f"{x.dtype.char}8[{new}]") for x in (t, d) for new in UNITS]
        return *converted, t.astype(np.int64), d.view(np.int64), d.astype(ox.f64)

    agrees(function, dates(unit))


def test_every_day_of_four_centuries_has_its_month():
    days = np.arange("1799-12-01", "2200-04-01", dtype="M8[D]")
    months, firsts = np.zeros(len(days), "M8[M]"), np.zeros_like(days)

    @ox.kernel
    def floor(days: ox.Array, months: ox.Disjoint, firsts: ox.Disjoint):
        for i in ox.grid_stride(len(days)):
            months[i] = days[i]
            firsts[i] = months[i]

    floor.over(256)(days, months, firsts)
    np.testing.assert_array_equal(months, days.astype("M8[M]"))
    np.testing.assert_array_equal(firsts, months.astype("M8[D]"))


@pytest.mark.parametrize("unit", ["3M", "us"])
def test_times_print_as_numpys_do(unit, capsys):
    @ox.kernel
    def show(times, spans):
        for t, d in zip(times, spans, strict=True):
            print(t, f"{d}", (t, d))

    show[1, 1](dates(unit), spans(unit))
    printed = capsys.readouterr().out
    show.__wrapped__(dates(unit), spans(unit))
    assert printed == capsys.readouterr().out


def test_constructors_and_constants():
    epoch = np.datetime64("2001-01-01T12")

    def function(n):
        n = int(n)
        t = np.datetime64(n, "D")
        made = np.timedelta64(n, "m"), np.timedelta64(n, ("s", 5)), np.datetime64(t, "M")
        constants = epoch + 1, np.datetime64(DAY)
        return *made, t - epoch, *constants, np.timedelta64(1, "D") / np.timedelta64(1, "h")

    agrees(function, TICKS)


def test_a_loop_carries_a_time_whose_unit_changes():
    @ox.kernel
    def summary(times: ox.Array, total: ox.Mut, marks: ox.Mut):
        elapsed, latest, recent = np.timedelta64(0), times[0], np.zeros(2, times.dtype)
        for j in range(1, len(times)):
            elapsed += abs(times[j] - times[j - 1])
            latest = max(latest, times[j])
            recent[j % 2] = times[j]
        total[0], marks[0], marks[1], marks[2] = elapsed, latest, recent[1], "NaT"
        marks[3] = "1999-12"

    times = np.array(["2020-03-01", "2021-01-01", "2019-05-05"], "M8[D]")
    total, marks = rt.zeros(1, "m8[h]"), rt.zeros(4, "M8[s]")
    summary[1, 1](rt.asarray(times), total, marks)
    assert total.to_numpy()[0] == abs(np.diff(times)).sum()
    expected = np.array([times[1], times[1], "NaT", "1999-12"], "M8[s]")
    np.testing.assert_array_equal(marks.to_numpy(), expected, strict=True)


@ox.kernel
def shift(times: ox.Mut, by):
    times[ox.index()] += by


def test_an_argument_is_a_run_time_value_and_its_unit_a_constant():
    times, expected = rt.asarray(dates("s")), dates("s").copy()
    for unit, count in itertools.product("shs", [1, 2, 3, -4]):
        shift[1, len(TICKS)](times, np.timedelta64(count, unit))
        expected += np.timedelta64(count, unit)
    np.testing.assert_array_equal(times.to_numpy(), expected)
    assert len(shift.specializations) == 2


def test_constants_of_one_count_and_two_units_differ():
    @ox.kernel
    def put(out, value: ox.Const[object]):
        out[0] = value

    out = np.zeros(1, "m8[s]")
    for unit, seconds in ("s", 1), ("m", 60):
        put[1, 1](out, np.timedelta64(1, unit))
        assert out.view(np.int64)[0] == seconds


def test_a_field_of_a_record_may_be_a_time():
    @ox.kernel
    def age(events: ox.Disjoint, now):
        event = events[ox.index()]
        event.age = now - event.when

    events = np.zeros(3, [("flag", "u1"), ("when", "M8[D]"), ("age", "m8[h]")])
    events["when"] = ["2020-01-01", "NaT", "2024-02-29"]
    age[1, 3](events, now := np.datetime64("2025-01-01T06"))
    np.testing.assert_array_equal(events["age"], now - events["when"])


def test_a_bundle_takes_times(tmp_path):
    device = rt.default_device()
    signature = ox.spec("M8[s]"), np.timedelta64(1, "h")
    ox.build(tmp_path / "times.oxk", {shift: [signature]}, targets=[device.target])
    times = np.zeros(2, "M8[s]")
    rt.load(tmp_path / "times.oxk").shift[1, 2](times, np.timedelta64(3, "h"))
    assert times.view(np.int64).tolist() == [10_800] * 2


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda t, d: t + t, "not defined for datetime64[D] and datetime64[D]"),
        (lambda t, d: t * 2, "not defined for datetime64[D] and int64"),
        (lambda t, d: d + 1.5, "not defined for timedelta64[M] and float64"),
        (lambda t, d: t + d, "not defined for datetime64[D] and timedelta64[M]"),
        (lambda t, d: -t, "`neg` is not defined for datetime64"),
        (lambda t, d: t < "2020", "cannot combine datetime64 and str"),
        (lambda t, d: t.item(), "`.item` of a datetime64[D] is not available"),
        (lambda t, d: np.datetime64("now"), "would keep 'now'"),
        (lambda t, d: np.sqrt(d), "timedelta64"),
        (lambda t, d: np.gcd(d, d), "timedelta64"),
    ],
)
def test_what_is_refused(function, problem):
    assert problem in refusal(function, np.datetime64(1, "D"), np.timedelta64(1, "M")).problem
