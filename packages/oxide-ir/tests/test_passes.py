import pytest

from oxide import ir
from oxide.ir.passes.check_elimination import elide_participation_checks
from oxide.ir.passes.cleanup import remove_dead_code
from oxide.ir.passes.coarsening import coarsen


def text(body):
    return f"kernel 'k'(%p: ptr.global, %n: i64) {{\n{body}\nreturn\n}}"


def assert_becomes(before, after):
    kernel = ir.parse(text(before))
    ir.passes.run_passes(kernel, [remove_dead_code])
    assert ir.to_text(kernel) == ir.to_text(ir.parse(text(after)))


def test_unused_values_go_but_checks_stay():
    check = "%i: i64 = index %n, %n [axis=0, wrap=True]"
    assert_becomes(f"{check}\n%a: i64 = add %i, %n\n%b: f32 = load %p [align=4]", check)


def test_a_value_that_only_feeds_itself_round_a_loop_goes():
    assert_becomes(
        """%dead: i64, %sum: i64 = for ^l %n, %n, %n, i64(7), i64(0) (%i: i64, %d: i64, %s: i64) {
             %d2: i64 = mul %d, %s
             %s2: i64 = add %s, %i
             continue ^l %d2, %s2
           }
           store %p, %sum [align=8]""",
        """%sum: i64 = for ^l %n, %n, %n, i64(0) (%i: i64, %s: i64) {
             %s2: i64 = add %s, %i
             continue ^l %s2
           }
           store %p, %sum [align=8]""",
    )


def test_an_unused_result_of_a_scope_goes():
    assert_becomes(
        "%a: i64, %b: i64 = scope ^s {\n%t: i64 = add %n, %n\nexit ^s %t, %n\n}\n"
        "store %p, %b [align=8]",
        "%b: i64 = scope ^s {\nexit ^s %n\n}\nstore %p, %b [align=8]",
    )


@pytest.mark.parametrize(
    ("position", "path", "is_whole"),
    [
        ("block_idx", "return", True),
        ("thread_idx", "return", False),
        ("thread_idx", "store %p, %n [align=8]", True),
    ],
)
def test_a_participation_check_is_elided_unless_some_threads_may_have_exited(
    position, path, is_whole
):
    kernel = ir.parse(
        text(
            f"""%i: i64 = gpu.position [name={position!r}, axis=0]
            %c: bool = compare %i, %n [predicate='lt']
            if %c {{
              {path}
            }} {{
            }}
            %whole: bool = gpu.is_convergent
            store %p, %whole [align=1]"""
        )
    )
    ir.passes.run_passes(kernel, [elide_participation_checks])
    assert kernel.body.ops[-2].operands[1].value == is_whole


@pytest.mark.parametrize(("calls", "copies"), [(1, [2, 1]), (2, [1]), (4, [1])])
def test_a_tile_of_blocks_unrolls_a_loop_only_if_its_body_is_small(calls, copies):
    chain = "\n".join(f"%v{n + 1}: f32 = math %v{n} [function='exp']" for n in range(calls))
    kernel = ir.parse(
        f"""kernel 'k'(%out: ptr.global [name='out', align=16, access='mut']) {{
          %shared: ptr.shared = gpu.shared [bytes=1024, align=16]
          gpu.barrier [aligned=True]
          %sum: f32 = for ^l i64(0), i64(256), i64(1), f32(0.0) (%j: i64, %s: f32) {{
            %step: i64 = mul %j, i64(4)
            %at: ptr.shared = offset %shared, %step
            %v0: f32 = load %at [align=4]
            {chain}
            %s2: f32 = add %s, %v{calls}
            continue ^l %s2
          }}
          %block: i64 = gpu.position [name='block_idx', axis=0]
          %i: i64 = index %block, i64(4096) [axis=0, wrap=False, trusted=True]
          %distance: i64 = mul %i, i64(4)
          %own: ptr.global = offset %out, %distance
          store %own, %sum [align=4]
          return
        }}"""
    )
    kernel.attributes |= {"block": (32, 1, 1), "coarsen": (64, 1024, 1, 1)}
    ir.passes.run_passes(kernel, [coarsen])
    assert kernel.attributes["tile"] == (8, 1, 1)
    assert [op.operands[2].value for op in kernel.body.walk() if op.name == "for"] == copies
