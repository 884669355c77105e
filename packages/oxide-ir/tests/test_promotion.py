"""`promote_locals` turns a per-thread array into SSA values, if its accesses allow that."""

import pytest

from oxide import ir
from oxide.ir.passes.promotion import promote_locals


def parsed(body):
    return ir.parse(f"kernel 'k'(%p: ptr.global, %n: i64, %c: bool) {{\n{body}\nreturn\n}}")


def promoted(body):
    kernel = parsed(f"%a: ptr.local = local [bytes=16, align=8]\n{body}")
    ir.passes.run_passes(kernel, [promote_locals])
    return ir.to_text(kernel)


def test_stores_become_carried_values_and_phis():
    before = """%b: ptr.local = offset %a, i64(8)
        store %b, %n [align=8]
        for ^l i64(0), %n, i64(1) (%i: i64) {
          scope ^s {
            if %c {
              store %b, %i [align=8]
              exit ^s
            } {
            }
            exit ^s
          }
          continue ^l
        }
        %last: i64 = load %b [align=8]
        store %p, %last [align=8]"""
    after = """%last: i64 = for ^l i64(0), %n, i64(1), %n (%i: i64, %old: i64) {
          %new: i64 = scope ^s {
            if %c {
              exit ^s %i
            } {
            }
            exit ^s %old
          }
          continue ^l %new
        }
        store %p, %last [align=8]"""
    assert promoted(before) == ir.to_text(parsed(after))


@pytest.mark.parametrize(
    "access",
    [
        "%b: ptr.local = offset %a, %n\nstore %b, %n [align=8]",
        "store %a, i32(1) [align=4]",
        "%u: u64 = address %a\nstore %p, %u [align=8]",
        "if %c {\nstore %a, %n [align=8]\n} {\n}",
    ],
)
def test_any_other_array_stays_in_memory(access):
    assert "load" in promoted(f"{access}\n%v: i64 = load %a [align=8]\nstore %p, %v [align=8]")
