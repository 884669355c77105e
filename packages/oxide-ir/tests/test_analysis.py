import pytest

from oxide import ir
from oxide.ir import analysis

THREAD = """%t: i64 = gpu.position [name='thread_idx', axis=0]
%v: bool = compare %t, %n [predicate='lt']
"""
CHECK = "check %c [exception='E', message='']"


def kernel(body):
    parameters = "%p: ptr.global [name='p'], %q: ptr.global [name='q'], %n: i64, %c: bool"
    parsed = ir.parse(f"kernel 'k'({parameters}) {{\n{body}\nreturn\n}}")
    ir.verify(parsed)
    return parsed


def named(kernel, name):
    return [op for op in kernel.body.walk() if op.name == name]


@pytest.mark.parametrize(
    ("body", "written"),
    [
        (
            "%a: i64 = load %p [align=8]\n%r: ptr.global = offset %q, %a\nstore %r, %n [align=8]",
            "q",
        ),
        ("%r: ptr.global = select %c, %p, %q\nstore %r, %n [align=8]", "pq"),
        ("%a: i64 = gpu.atomic %p [operation='load', order='relaxed', scope='device']", ""),
        ("target.asm %p, %q [template='', effects=True, writes=(0,)]", "p"),
        (
            "%e: ptr.global = for ^l %n, %n, %n, %p (%i: i64, %r: ptr.global) {\n"
            "store %r, %n [align=8]\ncontinue ^l %q\n}",
            "pq",
        ),
    ],
)
def test_written_parameters(body, written):
    found = analysis.written_parameters(kernel(body))
    assert {parameter.attributes["name"] for parameter in found} == set(written)


@pytest.mark.parametrize(
    ("body", "is_uniform"),
    [
        (f"if %c {{\n{CHECK}\n}} {{\n}}", True),
        (f"if %v {{\n{CHECK}\n}} {{\n}}", False),
        (CHECK.replace("%c", "%v"), False),
        (f"if %v {{\nreturn\n}} {{\n}}\n{CHECK}", False),
        (f"scope ^s {{\nif %v {{\nexit ^s\n}} {{\n}}\nexit ^s\n}}\n{CHECK}", True),
        (
            f"scope ^s {{\nloop ^l {{\n{CHECK}\nif %v {{\nexit ^s\n}} {{\n}}\ncontinue ^l\n}}\n}}",
            False,
        ),
        (f"for ^l i64(0), %t, i64(1) (%i: i64) {{\n{CHECK}\ncontinue ^l\n}}", False),
        (
            "%m: bool = scope ^s {\nif %v {\nexit ^s bool(1)\n} {\n}\nexit ^s bool(0)\n}\n"
            + CHECK.replace("%c", "%m"),
            False,
        ),
    ],
)
def test_uniformity(body, is_uniform):
    parsed = kernel(THREAD + body)
    assert analysis.grid_uniformity(parsed).is_uniform(*named(parsed, "check")) == is_uniform


def test_shared_layout_aligns_without_overlap():
    sizes = [(5, 1), (2048, 1024), (24, 8)]
    parsed = kernel(
        "\n".join(f"%s{n}: ptr.shared = gpu.shared [bytes={n}, align={a}]" for n, a in sizes)
    )
    layout = analysis.shared_layout(parsed)
    assert [layout.offsets[op] for op in named(parsed, "gpu.shared")] == [2072, 0, 2048]
    assert layout.size == 2080


def test_the_strictest_requirement_wins():
    body = "\n".join(f"gpu.require [what='index_dims', value={n}]" for n in (2, 1, 3))
    assert analysis.requirements(kernel(body)) == analysis.Requirements(1, False, False)


def test_only_a_loop_that_reads_atomically_polls():
    read = "%a: i64 = gpu.atomic %p [operation='load', order='relaxed', scope='device']"
    for body, count in ((read, 1), ("%a: i64 = load %p [align=8]", 0)):
        parsed = kernel(f"if %c {{\nloop ^l {{\n{body}\ncontinue ^l\n}}\n}} {{\n}}")
        assert len(analysis.polling_loops(parsed)) == count


def test_a_frame_keeps_only_what_outlives_a_call():
    parsed = kernel(
        """%r: i64 = recursion ^f %n [depth=8] (%a: i64) {
             %less: i64 = sub %a, i64(1)
             %first: i64 = recurse ^f %less
             %sum: i64 = add %first, %a
             unwind ^f %sum
           }"""
    )
    (recursion,) = named(parsed, "recursion")
    assert list(analysis.stack_frame(recursion).saved) == recursion.body.arguments


@pytest.mark.parametrize(
    ("operation", "is_normal"),
    [
        ("math %0, %0, f32(0.5) [function='fma']", True),
        ("math %0, %1, f32(0.5) [function='fma']", False),
        ("math %0, %0, f32(0.0) [function='fma']", False),
        ("math %0, %0, %1 [function='fma']", False),
        ("add %0, f32(0.5)", False),
    ],
)
def test_only_a_square_plus_a_constant_is_never_subnormal(operation, is_normal):
    parsed = ir.parse(f"kernel 'k'(%0: f32, %1: f32) {{\n%2: f32 = {operation}\nreturn\n}}")
    assert bool(analysis.never_subnormal(parsed)) == is_normal
