"""Which checks `optimize_checks` removes or hoists, and which it must leave."""

import pytest

from oxide import ir
from oxide.ir.analysis import Placement, ShapeGuard, remaining_checks
from oxide.ir.analysis.ranges.constraints import Constraints

LENGTH = "i64 [range=(0, 1000000)]"
INDEX = "[axis=0, wrap=True]"
ASSERT = "[exception='AssertionError', message='']"


def optimized(body, **attributes):
    head = f"kernel 'k'(%p: ptr.global, %n: {LENGTH}, %m: {LENGTH}, %s: i64)"
    kernel = ir.parse(f"{head} {{\n{body}\nreturn\n}}")
    kernel.attributes |= attributes
    ir.passes.run_passes(kernel)
    return kernel


def placements(body):
    return sorted(remaining_checks(optimized(body)).values())


def guarded(predicate, length):
    return f"""%t: i64 = gpu.position [name='thread_idx', axis=0]
               %inside: bool = compare %t, %n [predicate='{predicate}']
               if %inside {{
                 %i: i64 = index %t, {length} {INDEX}
               }} {{
               }}"""


def test_a_guard_proves_just_what_it_says():
    assert placements(guarded("lt", "%n")) == []
    assert placements(guarded("le", "%n")) == [Placement.OUTSIDE_LOOPS]
    assert placements(guarded("lt", "%m")) == [Placement.OUTSIDE_LOOPS]


def test_an_assert_is_relied_on_afterwards():
    check = f"%long: bool = compare %m, %n [predicate='ge']\ncheck %long {ASSERT}"
    assert len(placements(f"{check}\n{guarded('lt', '%m')}")) == 1
    assert len(placements(f"{guarded('lt', '%m')}\n{check}")) == 2


def test_a_failed_check_proves_nothing_where_the_thread_goes_on():
    body = f"""%t: i64 = gpu.position [name='thread_idx', axis=0]
               %inside: bool = compare %t, %n [predicate='lt']
               check %inside {ASSERT}
               %i: i64 = index %t, %n {INDEX}"""
    assert len(placements(body)) == 1
    assert len(placements(f"gpu.require [what='every_thread', value=True]\n{body}")) == 2


@pytest.mark.parametrize(("block", "remaining"), [((32, 1, 1), 0), ((33, 1, 1), 1), (None, 1)])
def test_a_declared_block_bounds_the_thread(block, remaining):
    body = (
        f"%t: i64 = gpu.position [name='thread_idx', axis=0]\n%i: i64 = index %t, i64(32) {INDEX}"
    )
    assert len(remaining_checks(optimized(body, block=block))) == remaining


@pytest.mark.parametrize(("m", "remaining"), [(8, 0), (7, 1)])
def test_only_what_holds_of_the_example_is_assumed(m, remaining):
    kernel = optimized(guarded("lt", "%m"), example=((1, 8), (2, m)))
    assert len(remaining_checks(kernel)) == remaining
    guards = [ShapeGuard(*fields) for fields in kernel.attributes.get("shape_guards", ())]
    assert guards == [ShapeGuard(((2, 1), (1, -1)), 0)] * (1 - remaining)


def loop(index, effect=""):
    return f"""%sum: i64 = for ^l i64(0), %n, i64(1), i64(0) (%k: i64, %total: i64) {{
                 {index}
                 %at: ptr.global = offset %p, %i
                 %x: i64 = load %at [align=8]
                 %next: i64 = add %total, %x
                 {effect}
                 continue ^l %next
               }}
               store %p, %sum [align=8]"""


STRIDED = f"%j: i64 = mul %k, %s\n%i: i64 = index %j, %m {INDEX}"
LOADED = f"%j: i64 = load %p [align=8]\n%i: i64 = index %j, %m {INDEX}"
STORE = "store %p, %k [align=8]"


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        (loop(f"%i: i64 = index %k, %n {INDEX}"), []),
        (loop(STRIDED, STORE), [Placement.HOISTED] * 2),
        (loop(LOADED), [Placement.HOISTED]),
        (loop(LOADED, STORE), [Placement.IN_LOOP]),
        (loop(STRIDED, "gpu.barrier"), [Placement.IN_LOOP] * 2),
    ],
    ids=["proved", "tested at the ends", "deferred", "with an effect", "with a barrier"],
)
def test_loops(body, expected):
    assert placements(body) == expected


def test_a_counter_that_fits_gets_32_bits():
    def counter(stop):
        kernel = optimized(loop("%i: i64 = and %k, i64(7)").replace("%n", stop))
        return next(op for op in kernel.body.walk() if op.name == "for").body.arguments[0].type

    assert (counter("%n"), counter("%s")) == (ir.I32, ir.I64)


def test_a_long_conjunction_takes_linear_work(monkeypatch):
    def entries(count):
        lines = ["%ok0: bool = compare %s, %n [predicate='lt']"]
        for k in range(count):
            lines.append(
                f"""%x{k}: i64 = load %p [align=8]
                    %less{k}: bool = compare %s, %x{k} [predicate='lt']
                    %ok{k + 1}: bool = and %ok{k}, %less{k}
                    if %ok{k + 1} {{
                      store %p, %s [align=8]
                    }} {{
                    }}"""
            )
        settled = []
        with monkeypatch.context() as patch:
            patch.setattr(Constraints, "assume_bool", lambda *args: settled.append(settle(*args)))
            optimized("\n".join(lines))
        return len(settled)

    settle = Constraints.assume_bool
    assert entries(200) < 2.5 * entries(100)
