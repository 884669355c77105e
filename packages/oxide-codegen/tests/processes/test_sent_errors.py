import copy
import linecache
import pickle
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt


class Diverged(ArithmeticError):
    def __init__(self, cell, *, residual):
        super().__init__(f"cell {cell} diverged by {residual}")
        self.cell, self.residual = cell, residual


@dataclass(frozen=True)
class Collision(Exception):
    cell: int
    other: int

    def __str__(self):
        return f"{self.cell} hit {self.other}"


class Slotted(Exception):
    __slots__ = ("cell",)

    def __init__(self, cell):
        super().__init__(cell, "slotted")
        self.cell = cell


class Unreadable(OSError):
    def __init__(self, cell):
        super().__init__(5, f"cell {cell}")


FAULTS = [
    lambda i: IndexError(f"at {i}"),
    lambda i: KeyError(i),
    lambda i: ValueError("at", i),
    lambda i: Diverged(i, residual=0.5),
    lambda i: Collision(i, 9),
    lambda i: Slotted(i),
    lambda i: Unreadable(i),
]


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    """`pickle` imports this module's top package, which pytest need not have made."""
    top = __name__.partition(".")[0]
    monkeypatch.setitem(sys.modules, top, sys.modules.get(top, sys.modules[__name__]))


@ox.kernel
def fail(make):
    raise make(ox.index() + 3)


def facts(error):
    return (
        str(error),
        error.args,
        vars(error),
        *(getattr(error, n, None) for n in ("cell", "errno")),
    )


@pytest.mark.parametrize("make", FAULTS, ids=lambda make: type(make(0)).__name__)
def test_a_fault_arrives_whole(make):
    cls = type(make(0))
    try:
        fail[1, 1](make)
        rt.synchronize()
    except cls as caught:
        error = caught
    object.__setattr__(error, "__notes__", ["in task 7"])
    assert "thread (0, 0, 0)" in str(error)
    for arrived in (
        pickle.loads(pickle.dumps(pickle.loads(pickle.dumps(error)))),
        copy.copy(error),
    ):
        assert isinstance(arrived, cls)
        assert facts(arrived) == facts(error)


def test_a_compile_error_keeps_its_excerpt_where_the_file_is_missing(monkeypatch):
    @ox.kernel
    def write(x: ox.Array):
        x[0] = 1

    with pytest.raises(ox.CompileError, match=r"x\[0\] = 1") as caught:
        write[1, 1](np.zeros(1))
    error, text, data = caught.value, str(caught.value), pickle.dumps(caught.value)
    monkeypatch.setattr(linecache, "getline", lambda *args: "")
    arrived = pickle.loads(pickle.dumps(pickle.loads(data)))
    assert (type(arrived), str(arrived)) == (ox.CompileError, text)
    assert (arrived.file, arrived.line, arrived.hint) == (error.file, error.line, error.hint)
