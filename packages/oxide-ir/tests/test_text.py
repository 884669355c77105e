import pytest

from oxide import ir

TEXT = r"""kernel 'größe'(%0: ptr.global [name='x', align=16], %1: i64) [block=(32, 1, 1)] {
  %2: f32 = scope ^0 #1 {
    %3: f32 = for ^1 i64(0), %1, i64(-1), f32(-0.0) (%4: i64, %5: f32) {
      %6: f32, %7: f32 = load %0 [align=8] #0
      %8: bool = compare %6, f32(inf) [predicate='lt']
      check %8, %4 [exception='ValueError', message='it\'s "{}" // 100%\n']
      if %8 {
        exit ^0 f32(1e-05)
      } {
      }
      continue ^1 %7
    }
    exit ^0 %3
  }
  target.asm %2 [template='use $0;', effects=True, writes=()]
  return
}
#0 = 'a b.py':3:4 in 'f'
#1 = 'b.py':9:0 in '<lambda>' from #0 internal
"""


def test_text_parses_back_to_itself():
    kernel = ir.parse(TEXT)
    ir.verify(kernel)
    assert ir.to_text(kernel) == TEXT


def test_locations_keep_their_chain():
    location = ir.parse(TEXT).body.ops[0].location
    assert [(at.file, at.line) for at in location.chain()] == [("b.py", 9), ("a b.py", 3)]
    assert location.for_user().function == "f"
    assert "#" not in ir.to_text(ir.parse(TEXT), locations=False)


def test_names_and_comments_are_free():
    kernel = ir.parse("kernel 'k'(%n: i64) {  // a comment\n %twice: i64 = add %n, %n\n return\n}")
    assert "%1: i64 = add %0, %0" in ir.to_text(kernel)


def test_the_builder_makes_what_the_parser_does():
    kernel = ir.Kernel("k", [ir.Parameter(ir.BOOL)])
    builder = ir.Builder(kernel.body)
    branch = builder.emit("if", kernel.parameters, regions=[ir.Region(), ir.Region()])
    with builder.inside(branch.regions[1]):
        builder.emit("gpu.barrier")
    builder.emit("return")
    expected = "kernel 'k'(%c: bool) {\n if %c {\n } {\n gpu.barrier\n }\n return\n}"
    assert ir.to_text(kernel) == ir.to_text(ir.parse(expected))


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ("%a: i64 = add %n, %m", "line 2: '%m' is not defined"),
        ("%a: i65 = add %n, %n", "line 2: 'i65' is not defined"),
        ("%n: i64 = add %n, %n", "expected a new value's name"),
        ("frobnicate %n", "'frobnicate' is not defined"),
        ("exit ^nowhere", "'\\^nowhere' is not defined"),
        ("%a: i64 = add %n, i64(1.5)", "expected a literal"),
        ("scope {", "ends too soon"),
    ],
)
def test_bad_text_is_refused_with_its_line(line, problem):
    with pytest.raises(ir.InvalidIRError, match=problem):
        ir.parse(f"kernel 'k'(%n: i64) {{\n{line}\nreturn\n}}")
