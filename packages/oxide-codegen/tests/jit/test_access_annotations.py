"""An access annotation is honoured or refused, wherever it stands."""

import dataclasses
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Generic, NamedTuple, NewType, Optional, TypedDict, TypeVar

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt

T = TypeVar("T")
READ_ONLY, OWNED = "read-only", "only an owned index opens"


@dataclasses.dataclass
class Box(Generic[T]):
    item: T


class Named(TypedDict):
    x: ox.Array
    out: ox.Disjoint


def compiled(annotation, reach, value):
    def race(holder):
        reach(holder)[0] = 1

    race.__annotations__["holder"] = annotation
    return ox.kernel(race).compile(value, target="cpu")


def itself(x):
    return x


def last(items):
    return items[-1]


X = np.zeros(4)


@pytest.mark.parametrize(
    ("annotation", "reach", "value", "message"),
    [
        (tuple[ox.Mut, ox.Disjoint], last, (X, X), OWNED),
        (tuple[ox.Array, ...], last, (X, X), READ_ONLY),
        (tuple[ox.Mut, *tuple[ox.Array, ...]], last, (X, X, X), READ_ONLY),
        (tuple[ox.Array], last, (X, X), READ_ONLY),
        (list["ox.Disjoint"], last, [X], OWNED),
        (Optional[Sequence[ox.Array]], last, [X], READ_ONLY),  # noqa: UP045
        (list[tuple[ox.Array, ox.Disjoint]], lambda v: v[0][1], [(X, X)], OWNED),
        (Mapping[str, ox.Array], lambda v: v["x"], {"x": X}, READ_ONLY),
        (Named, lambda v: v["out"], {"out": X, "x": X}, OWNED),
        (Box[ox.Array], lambda v: v.item, Box(X), READ_ONLY),
        (Annotated[np.ndarray, ox.Disjoint], itself, X, OWNED),
        (Optional["ox.Array"], itself, X, READ_ONLY),
        (typing.Final[ox.Array], itself, X, READ_ONLY),
        (NewType("Input", ox.Array), itself, X, READ_ONLY),
        (TypeVar("Input", bound=ox.Array), itself, X, READ_ONLY),
        (tuple[ox.Mut[ox.f32]], last, (X,), "array of float32"),
    ],
)
def test_inside_a_kernels_annotation(annotation, reach, value, message):
    with pytest.raises(ox.CompileError, match=message):
        compiled(annotation, reach, value)


def test_each_part_has_its_own_access_and_the_launch_checks_it():
    @ox.kernel
    def add(arrays: tuple[ox.Array, ox.Disjoint, np.ndarray], *more: tuple[ox.Array, ox.Mut]):
        (x, out, flag), i = arrays, ox.index()
        out[i] = x[3 - i] + more[0][0][i]
        flag[0] = more[0][1][0] = 1

    x, out, flags = np.arange(4.0), np.zeros(4), np.zeros(2)
    add[1, 4]((x, out, flags), (x, flags[1:]))
    assert (out.tolist(), flags.tolist()) == ([3] * 4, [1, 1])
    with pytest.raises(rt.AliasError):
        add[1, 4]((out, out, flags), (x, flags))


class OnAttribute:
    def __init__(self, out):
        self.out: ox.Disjoint = out


class OnParameter:
    def __init__(self, target: ox.Disjoint):
        self.count, self.out = len(target), target[:]


class OnSetter:
    def __init__(self, out):
        self.attach(out)

    def attach(self, out: ox.Disjoint):
        self.out = out


class Plain:
    def __init__(self, out):
        self.out = out


class OnSubclass(Plain):
    def __init__(self, target: ox.Disjoint):
        super().__init__(target)


class OnlyForMypy(Plain):
    out: "not_imported.Disjoint | None"  # noqa: F821


@dataclasses.dataclass
class OnInitVar:
    target: dataclasses.InitVar[ox.Disjoint]

    def __post_init__(self, target):
        self.out = target


@pytest.mark.parametrize(
    "cls", [OnAttribute, OnParameter, OnSetter, OnSubclass, OnlyForMypy, OnInitVar]
)
def test_of_an_object_that_is_passed(cls):
    @ox.kernel
    def own(state):
        state.out[ox.index()] = ox.index()

    with pytest.raises(ox.CompileError, match=OWNED):
        compiled(cls, lambda state: state.out, cls(X))
    state = cls(np.zeros(4))
    own[1, 4](state)
    assert state.out.tolist() == [0, 1, 2, 3]


def test_a_parameter_of_init_restricts_only_what_it_is_stored_in():
    class State:
        def __init__(self, x: ox.Array):
            assert x.ndim == 1
            self.x, self.total = x, np.zeros(len(x), x.dtype)
            self.scratch = x.copy()

    @ox.kernel
    def step(state):
        state.total[0] = state.scratch[1] = state.x[0]

    state = State(np.array([5, 6]))
    step[1, 1](state)
    assert (state.total.tolist(), state.scratch.tolist()) == ([5, 0], [5, 5])


def by_parameter(x: ox.Array):
    x[ox.index()] = 1


def by_star(*arrays: "ox.Array"):
    arrays[0][ox.index()] = 1


def by_variable(x):
    y: ox.Array
    y = x
    y[ox.index()] = 1


def by_tuple(x):
    def inner(pair: tuple[ox.Mut, ox.Array]):
        pair[1][ox.index()] = 1

    inner((x, x))


def by_list(x):
    def inner(arrays: list[ox.Array] | None):
        arrays[0][ox.index()] = 1

    inner([x])


class Viewer(Plain):
    @property
    def view(self) -> ox.Array:
        return self.out

    def each(self) -> Iterator[ox.Array]:
        yield self.out


def by_property(x):
    Viewer(x).view[ox.index()] = 1


def by_generator(x):
    for y in Viewer(x).each():
        y[ox.index()] = 1


@dataclasses.dataclass(frozen=True)
class Frozen:
    x: ox.Array


class Pair(NamedTuple):
    x: ox.Array


def by_dataclass(x):
    Frozen(x).x[ox.index()] = 1


def by_named_tuple(x):
    Pair(x)[0][ox.index()] = 1


@ox.kernel
def with_mut(helper: ox.Const, x: ox.Mut):
    helper(x)


@ox.kernel
def with_disjoint(helper: ox.Const, x: ox.Disjoint):
    helper(x)


@pytest.mark.parametrize("kernel", [with_mut, with_disjoint])
@pytest.mark.parametrize(
    "helper",
    [
        *(by_parameter, by_star, by_variable, by_tuple, by_list),
        *(by_property, by_generator, by_dataclass, by_named_tuple),
    ],
)
def test_array_inside_a_kernel_makes_it_read_only(kernel, helper):
    with pytest.raises(ox.CompileError, match="read-only here"):
        kernel.compile(helper, X, target="cpu")


def owning(out: ox.Disjoint):
    out[ox.index()] = 1


def owning_variable(x):
    out: ox.Disjoint = x
    out[ox.index()] = 1


@pytest.mark.parametrize("helper", [owning, owning_variable, lambda x: owning(OnAttribute(x).out)])
def test_disjoint_inside_a_kernel_needs_a_disjoint(helper):
    x = np.zeros(4)
    with_disjoint[1, 4](helper, x)
    assert x.tolist() == [1] * 4
    with pytest.raises(ox.CompileError, match="`x` is not one"):
        with_mut.compile(helper, x, target="cpu")


def test_array_does_not_open_a_disjoint():
    def first(x: ox.Array):
        return x[0]

    with pytest.raises(ox.CompileError, match=OWNED):
        with_disjoint.compile(first, X, target="cpu")


def test_what_the_real_access_satisfies_is_taken():
    def get(x: ox.Array, i: int):
        return x[i]

    def put(out: ox.Mut | ox.Disjoint, i, value):
        out[i] = value

    def fill(part: ox.Disjoint, value):
        part[0] = value

    def total(arrays: list[ox.Array], i):
        return sum(x[i] for x in arrays)

    @ox.kernel
    def step(inputs, mut, out: ox.Disjoint, chunks: ox.Disjoint):
        i, mine = ox.index(), np.zeros(1)
        fill(mine, total(inputs, i))
        put(mut, i, get(mut, i) + mine[0])
        put(out, i, get(out, i) + total([mut], i))
        fill(chunks.chunk(i, 1), out[i])
        inputs[0][i] = 0

    x, mut, out, chunks = (np.full(2, n) for n in (1.0, 2.0, 4.0, 0.0))
    step[1, 2]([x], mut, out, chunks)
    assert [array.tolist() for array in (x, mut, out, chunks)] == [[0, 0], [3, 3], [7, 7], [7, 7]]


def appended(x):
    arrays: list[ox.Array] = []
    arrays.append(x)
    arrays[0][ox.index()] = 1


def inserted_by_a_helper(x):
    def put(items):
        items["x"].insert(0, x)

    arrays: dict[str, list[ox.Array]] = {}
    arrays["x"] = []
    put(arrays)
    arrays["x"][0][ox.index()] = 1


def appended_after_a_branch(x):
    arrays: list[ox.Array]
    if ox.index():  # noqa: SIM108
        arrays = [x]
    else:
        arrays = [x[1:]]
    arrays.append(x)
    arrays[1][ox.index()] = 1


class Gathering:
    def __init__(self):
        self.arrays: list[ox.Array] = []


def appended_to_a_field(x):
    state = Gathering()
    state.arrays.extend([x])
    state.arrays[0][ox.index()] = 1


@pytest.mark.parametrize(
    "helper", [appended, inserted_by_a_helper, appended_after_a_branch, appended_to_a_field]
)
def test_arrays_that_are_added_later(helper):
    with pytest.raises(ox.CompileError, match="read-only here"):
        with_mut.compile(helper, X, target="cpu")


def test_a_parameter_does_not_restrict_what_the_caller_adds_afterwards():
    def count(arrays: list[ox.Array]):
        return len(arrays)

    def helper(x):
        arrays = [x]
        n = count(arrays)
        arrays.append(x)
        arrays[1][0] = n

    with_mut[1, 1](helper, x := np.zeros(1))
    assert x[0] == 1


class HasSource(typing.Protocol):
    source: ox.Array
    target: np.ndarray


def test_a_protocol_and_a_callables_result_are_honoured():
    @ox.kernel
    def copy(p: HasSource, backwards: ox.Const[bool]):
        to, start = (p.source, p.target) if backwards else (p.target, p.source)
        to[0] = start[0]

    @ox.kernel
    def write(get: typing.Callable[[], ox.Array]):
        get()[0] = 5

    pair = types.SimpleNamespace(source=np.ones(1), target=np.zeros(1))
    copy[1, 1](pair, False)
    assert pair.target[0] == 1
    with pytest.raises(ox.CompileError, match="read-only"):
        copy[1, 1](pair, True)
    with pytest.raises(ox.CompileError, match="read-only"):
        write[1, 1](lambda: pair.target)
