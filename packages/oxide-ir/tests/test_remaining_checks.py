import pytest

from oxide import ir
from oxide.ir.analysis import Placement, remaining_checks

HOISTED, OUTSIDE_LOOPS, IN_LOOP = Placement
CHECK = "check %c [exception='E', message='']"
LOCATIONS = "#0 = 'k.py':1:0 in 'k'\n#1 = 'k.py':2:0 in 'k'\n"


def placements(body):
    kernel = ir.parse(f"kernel 'k'(%n: i64, %c: bool) {{\n{body}\nreturn\n}}\n{LOCATIONS}")
    ir.verify(kernel)
    return list(remaining_checks(kernel).values())


def loop(body, n=0):
    return f"for ^{n} i64(0), %n, i64(1) (%i{n}: i64) {{\n{body}\ncontinue ^{n}\n}}"


def branch(body, attributes=""):
    return f"if %c {attributes} {{\n{body}\n}} {{\n}}"


def fallback(body):
    return branch(body, "[fallback=True]")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("%m: i64 = add %n, %n", []),
        (CHECK, [OUTSIDE_LOOPS]),
        ("%i: i64 = index %n, %n [axis=0, wrap=True]", [OUTSIDE_LOOPS]),
        (branch("raise [exception='E', message='']"), [OUTSIDE_LOOPS]),
        (f"{loop(branch(CHECK))}\n{CHECK}", [IN_LOOP, OUTSIDE_LOOPS]),
        (branch(f"loop ^0 {{\n{CHECK}\ncontinue ^0\n}}"), [IN_LOOP]),
        (f"recursion ^0 [depth=2] {{\n{CHECK}\nunwind ^0\n}}", [IN_LOOP]),
        (branch(loop(CHECK)), [IN_LOOP]),
        (fallback(loop(CHECK)), [HOISTED]),
        (loop(CHECK).replace(" (%i0", " [fallback=True] (%i0"), [HOISTED]),
        (loop(f"{fallback(loop(CHECK, 1))}\n{CHECK}"), [HOISTED, IN_LOOP]),
    ],
)
def test_where_a_check_stands(body, expected):
    assert placements(body) == expected


def test_a_check_in_both_copies_of_a_loop_was_not_hoisted():
    checked = fallback(loop(f"{CHECK} #0\n{CHECK} #1"))
    assert placements(f"{checked}\n{loop(f'{CHECK} #0', 1)}") == [IN_LOOP, HOISTED]
    assert placements(f"{loop(f'{CHECK} #0', 1)}\n{checked}") == [IN_LOOP, HOISTED]


def test_each_axis_is_a_check_of_its_own():
    body = "\n".join(f"%i{n}: i64 = index %n, %n [axis={n % 2}, wrap=True] #0" for n in range(4))
    assert placements(body) == [OUTSIDE_LOOPS] * 2
