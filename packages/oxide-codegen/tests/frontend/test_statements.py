import contextlib
import dataclasses
import enum

import numpy as np
import pytest

import oxide.lang as ox
from oxide.codegen.frontend.flow import loops

from .oracle import agrees, equal_values, in_kernel


def test_branches_and_early_returns():
    def classify(n):
        if n < 0:
            return -1
        elif n == 0:
            pass
        else:
            if n % 2:
                return 1
            n *= 10
        return n + 100

    agrees(classify, -5, 0, 3, 4)


def test_while_with_break_continue_and_else():
    def search(n, limit):
        steps = 0
        while n != 1:
            steps += 1
            if steps > limit:
                break
            if n % 2 == 0:
                n //= 2
                continue
            n = 3 * n + 1
        else:
            return steps, True
        return n, False

    agrees(search, (1, 5), (27, 5), (27, 500))


def test_for_with_break_continue_and_else():
    def smallest_factor(n):
        for d in range(2, n):
            if d % 2 == 0 and d > 2:
                continue
            if n % d == 0:
                break
        else:
            d = -1
        return d

    agrees(smallest_factor, 0, 2, 4, 35, 37)


def test_range_with_any_step():
    def walk(start, stop, step):
        count = last = 0
        for last in range(start, stop, step):  # noqa: B007
            count += 1
        return count, last, len(range(start, stop, step))

    top = 2**63 - 1
    agrees(walk, (0, 10, 3), (10, 0, -3), (5, 5, 1), (0, 10, -1), (-3, 4, 7), (0, 5, 0))
    agrees(walk, (top - 10, top, 7), (-top + 10, -top, -7))


def test_a_name_first_bound_in_a_loop_is_there_after_it():
    def last(n):
        for _ in range(n):
            value = 1.0
        return value

    agrees(last, 1, 3, 0)


def test_a_name_bound_on_one_path_is_checked():
    def maybe(flag):
        if flag:
            x = 5
        return x

    agrees(maybe, True, False)


def test_variables_swap_and_lag_round_a_loop():
    def fibonacci(n):
        a, b, older = 0, 1, -1
        for _ in range(n):
            older, a, b = a, b, a + b
        return older, a, b

    agrees(fibonacci, 0, 1, 2, 50)


def test_loops_nested_six_deep():
    def count(n):
        total = 0.0
        for a in range(n):
            for b in range(n):
                for c in range(n):
                    for d in range(n):
                        for e in range(n):
                            for f in range(n):
                                total += a + b * c - d * e + f
        return total

    agrees(count, 0, 3)


def test_an_object_that_holds_another_does_not_double_the_work_of_nested_loops(monkeypatch):
    class Tally:
        def __init__(self):
            self.count, self.last = 0, [0]

    def nested(n):
        tally = Tally()
        for a in range(n):
            for b in range(n):
                for c in range(n):
                    for d in range(n):
                        tally.count += 1
                        tally.last[0] += a + b * c + d
        return tally.count, tally.last[0]

    attempts, attempt = [], loops._Loop._attempt
    monkeypatch.setattr(loops._Loop, "_attempt", lambda loop: attempts.append(1) or attempt(loop))
    agrees(nested, 0, 1, 3)
    assert len(attempts) == 2 * 4


def test_a_loop_over_constants_gives_a_constant():
    def ceil_log2(n):
        bits = 0
        while 1 << bits < n:
            bits += 1
        return bits

    agrees(lambda: len(np.zeros(ceil_log2(1000))))


def test_unpacking():
    def unpack(a, b):
        first, *middle, (x, y) = a, b, a + b, (b, a)
        [p, q] = middle
        *none, only = (y,)
        return first, p, q, x, none, only

    agrees(unpack, (1, 2))


def test_walrus_and_chained_comparisons():
    def test(a, b):
        if 0 <= (c := a * b) < 10 != b:
            return c
        return [d := c + 1, d * 2][1]

    agrees(test, (2, 3), (4, 5), (0, 10), (-1, 1))


def test_a_guard_protects_what_follows_it():
    def first_positive(array):
        return array is not None and len(array) > 0 and bool(array[0] > 0)

    agrees(first_positive, None, np.zeros(0), np.ones(2))
    agrees(lambda a, b: b != 0 and a // b > 1, (7, 0), (7, 2))


def test_and_or_give_their_operands():
    agrees(lambda a, b: (a or b, a and b, not a), (0, 5), (3, 5), (3, 0))
    agrees(lambda a: a or None, 0, 4)


class Colour(enum.Enum):
    RED = 1
    GREEN = 2


@dataclasses.dataclass(frozen=True)
class Point:
    x: int
    y: int


def test_match():
    def describe(a, b):
        match a, b:
            case 0, 0:
                return 0
            case (1 | 2) as small, _:
                return small
            case x, y if x > y:
                return x - y
            case [x, *rest]:
                return rest[0] * 100

    agrees(describe, (0, 0), (2, 9), (9, 4), (4, 9))


def test_match_on_classes_enums_and_dicts():
    def describe(n):
        subject = Point(n, 1) if n > 2 else Colour.RED if n else None
        match subject:
            case Point(3, y):
                result = y
            case Point(x=x):
                result = x
            case Colour.RED:
                result = -1
            case None:
                result = -2
        match {"kind": "a", "value": n}:
            case {"kind": "b"}:
                return 0
            case {"value": int(value), **rest}:
                return result, value, len(rest)

    agrees(describe, 0, 1, 3, 7)


class Counted:
    def __init__(self):
        self.entered = self.left = 0

    def __enter__(self):
        self.entered += 1
        return self.entered

    def __exit__(self, *error):
        self.left += 1


def test_with_exits_on_every_jump():
    def inner(manager, n):
        for i in range(n):
            with manager as depth:
                if i == 1:
                    continue
                if i == 3 and n == 4:
                    break
                if i == 5:
                    return depth
        return -1

    def outer(n):
        manager = Counted()
        return inner(manager, n), manager.entered, manager.left

    agrees(outer, 0, 3, 4, 9)


def test_contextmanager_generators():
    @contextlib.contextmanager
    def scaled(box, factor):
        box[0] *= factor
        yield box[0]
        box[0] += 1

    def use(n):
        box = [n]
        with scaled(box, 2) as a, scaled(box, factor=3) as b:
            if n > 1:
                return a, b, box[0]
        return box[0], 0, 0

    agrees(use, 1, 2)


class OutOfStock(Exception):
    pass


def test_raise_keeps_the_class_and_the_values():
    def take(n):
        if n > 3:
            raise OutOfStock(f"wanted {n}, {{only}} {n / 2:.2f} at 100%")
        return n

    assert in_kernel(take, 2) == "2"
    with pytest.raises(OutOfStock, match=r"wanted 5, \{only\} 2\.50 at 100%.*test_statements\.py"):
        in_kernel(take, 5)


def test_assert():
    def checked(a, b):
        assert a > 0
        assert b != 0, f"{a // (b + 1)} is no good"
        return a

    agrees(checked, (1, -1), (0, 1))
    with pytest.raises(AssertionError, match="7 is no good"):
        in_kernel(checked, 7, 0)


def test_print_formats_as_python_does():
    def talk(n, x, flag):
        print("100% plain {braces}", n, x, flag, None, sep="|", end="!\n")
        print(f"{n:+05d} {n:#x} {x:.3e} {x!r} {x=} {flag:>6} é", (n, [x]), Point(n, 2))
        print(n if flag else None, complex(n, 1), Colour.RED if flag else Colour.GREEN)

    agrees(talk, (42, np.float32(0.1), True), (-7, 2.5, False))


def test_every_thread_prints(capsys):
    @ox.kernel
    def hello():
        print("thread", ox.index())

    hello[2, 3]()
    assert sorted(capsys.readouterr().out.splitlines()) == [f"thread {i}" for i in range(6)]


def test_output_before_a_fault_is_shown(capsys):
    @ox.kernel
    def doomed(x):
        print("before")
        x[5] = 1

    with pytest.raises(IndexError):
        doomed[1, 1](np.zeros(2))
    assert capsys.readouterr().out == "before\n"


def test_output_that_overflows_the_log_is_reported(capsys):
    @ox.kernel
    def chatter(x):
        print(x, x, x, x, x, x, x, x, x, x, x, x, x, x, x)

    chatter.over(1 << 17)(1)
    captured = capsys.readouterr()
    assert "dropped" in captured.err
    assert set(captured.out.splitlines()) == {" ".join("1" * 15)}


def test_a_constant_takes_the_type_that_it_meets():
    def total(x):
        result = 0.0
        for value in x:
            result += value
        return result

    agrees(total, np.float32([0.1, 0.2, 0.7]))
    agrees(total, np.zeros(0, np.float32), compare=equal_values)
