import pytest

from oxide import ir

ASM = "target.asm [template='', effects=True, writes=(), traits="


def kernel(body):
    return ir.parse(f"kernel 'k'(%p: ptr.global, %n: i64, %x: f32, %c: bool) {{\n{body}\n}}")


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("%a: i64 = add %n, %x\nreturn", r"add: operands must be \[i64, i64\]"),
        ("%a: f16 = add f16(1.0), f16(1.0)\nreturn", "no arithmetic on f16"),
        ("%a: f32 = floordiv %x, %x\nreturn", "needs integers"),
        ("%a: u8 = add u8(256), u8(0)\nreturn", "256 is not a value of u8"),
        ("%a: i64 = bitcast %x\nreturn", "widths must agree"),
        ("%a: bool = compare %n, %n\nreturn", "needs the attribute predicate"),
        ("%a: f32 = math %x [function='sine']\nreturn", "function must be one of"),
        ("store %n, %x [align=4]\nreturn", "must be a pointer"),
        (
            "%a: f32 = gpu.atomic %p, %x [operation='xor', order='relaxed', scope='block']\nreturn",
            "no atomic xor on f32",
        ),
        (
            "if %c {\n%a: i64 = add %n, %n\n} {\n}\nstore %p, %a [align=8]\nreturn",
            "not defined here",
        ),
        ("%a: i64 = scope ^s {\nexit ^s %a\n}\nreturn", "not defined here"),
        ("%a: i64 = scope ^s {\nexit ^s %x\n}\nreturn", "exit: operands must be"),
        ("scope ^s {\nexit ^s\n}\nexit ^s", "must name an enclosing scope"),
        ("scope ^s {\ncontinue ^s\n}\nreturn", "must name an enclosing loop or for"),
        ("loop ^l {\nif %c {\ncontinue ^l\n} {\n}\n}", "must end with a jump"),
        (
            "for ^l u32(0), u32(9), u32(2) (%i: u32) {\ncontinue ^l\n}\nreturn",
            "u32 counter must be `exact`",
        ),
        (f"{ASM}('fast',)]\nreturn", "there is no trait 'fast'"),
        (f"{ASM}('async_mma',)]\nreturn", "needs `drain`"),
        (f"{ASM}('mma_wait',)]\nreturn", "needs `pending`"),
        ("return\nreturn", "a terminator must end its region"),
        ("gpu.barrier", "must end with a terminator"),
    ],
)
def test_each_rule(body, problem):
    with pytest.raises(ir.InvalidIRError, match=problem):
        ir.verify(kernel(body))


def test_the_error_has_the_source_line():
    broken = kernel("%a: i64 = add %n, %x\nreturn")
    broken.body.ops[0].location = ir.Location("user.py", 12, 0, "k")
    with pytest.raises(ir.InvalidIRError, match=r"add at user\.py:12"):
        ir.verify(broken)


def test_a_pass_that_breaks_the_ir_is_named():
    def drop_the_end(kernel):
        kernel.body.ops.pop()

    with pytest.raises(ir.InvalidIRError, match="after drop_the_end"):
        ir.passes.run_passes(kernel("return"), [drop_the_end])
