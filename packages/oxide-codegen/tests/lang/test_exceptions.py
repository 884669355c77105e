"""An exception in a kernel arrives as Python would have made it, with its place added."""

import enum
import pickle
from dataclasses import dataclass

import numpy as np
import pytest

import oxide.lang as ox

PLACE = r" \(kernel fail, .*test_exceptions\.py:\d+ in .*, block \(1, 0, 0\), thread \(5, 0, 0\)\)$"


class Phase(enum.Enum):
    SOLVE = 1


class Plain(Exception):
    pass


class Diverged(ArithmeticError):
    def __init__(self, cell, *, residual, phase=None):
        super().__init__(f"cell {cell} diverged in {phase and phase.name} by {residual:.1e}")
        self.cell, self.residual = cell, residual


class Shown(Exception):
    def __str__(self):
        return " and ".join(map(repr, self.args))


@dataclass
class Collision(Exception):
    pair: tuple
    label: str

    def __str__(self):
        return f"{self.label}: {self.pair[0]} hit {self.pair[1]}"


class Broken(OSError):
    def __init__(self, number):
        raise RuntimeError


READY_MADE = Diverged(3, residual=2.0)


def raised_by(make, cls, message):
    @ox.kernel
    def fail(x):
        i = ox.index()
        if i == 37:
            raise make(i, x[0])

    with pytest.raises(cls, match=f"^{message}{PLACE}") as caught:
        fail[2, 32](np.full(1, 0.25, np.float32))
    return caught.value


def test_a_plain_class_gets_the_message():
    error = raised_by(lambda i, v: Plain(f"{i:04d} {v:.3f} {i > 3}"), Plain, r"0037 0\.250 True")
    assert type(error) is Plain


def test_several_arguments_show_as_pythons_do():
    raised_by(lambda i, v: ValueError("at", i, i / 2), ValueError, r"\('at', 37, 18\.5\)")


def test_a_constructor_gets_the_numbers_and_the_constants():
    error = raised_by(
        lambda i, v: Diverged(i, residual=v, phase=Phase.SOLVE),
        Diverged,
        r"cell 37 diverged in SOLVE by 2\.5e-01",
    )
    assert (type(error), type(error.cell), type(error.residual)) == (Diverged, int, np.float32)
    assert (error.cell, error.residual) == (37, 0.25)


def test_a_class_that_shows_itself_keeps_its_arguments():
    error = raised_by(
        lambda i, v: Shown(i, f"{{{v}}}", None), Shown, r"37 and '\{0\.25\}' and None"
    )
    assert error.args == (37, "{0.25}", None)
    copy = pickle.loads(pickle.dumps(error))
    assert (isinstance(copy, Shown), copy.args, str(copy)) == (True, error.args, str(error))


def test_a_dataclass_keeps_its_fields():
    error = raised_by(lambda i, v: Collision((i, i + 1), label="p"), Collision, "p: 37 hit 38")
    assert (error.pair, error.label, type(error).__name__) == ((37, 38), "p", "Collision")


def test_an_instance_made_on_the_host_keeps_its_text():
    raised_by(lambda i, v: READY_MADE, Diverged, r"cell 3 diverged in None by 2\.0e\+00")


def test_a_constructor_that_fails_does_not_hide_the_fault():
    raised_by(lambda i, v: Broken(i), Broken, "37")


def test_a_builtin_takes_no_keywords():
    with pytest.raises(ox.CompileError, match="takes no keyword"):
        raised_by(lambda i, v: ValueError(at=i), ValueError, "")


@pytest.mark.parametrize("axis", range(3))
@pytest.mark.parametrize("space", ["global", "shared", "local"])
def test_each_axis_is_checked_though_the_offset_is_inside_the_array(space, axis):
    @ox.kernel
    def touch(x, at):
        make = {"global": lambda *_: x, "shared": ox.shared, "local": np.zeros}[space]
        make((3, 4, 5), ox.f64)[at] = 1

    x = np.zeros((3, 4, 5))
    for bad in (x.shape[axis], -x.shape[axis] - 1):
        at = tuple(bad if n == axis else 1 for n in range(3))
        with pytest.raises(IndexError, match=f"{bad} is .* axis {axis} with length {axis + 3} "):
            touch[1, 1](x, at)
    assert not x.any()
