"""`ox.ptx`. On a GPU these run the templates, and on the CPU device their models."""

import inspect
import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.frontend import primitives
from oxide.codegen.ptx import linker, user_templates

F32 = ox.spec(ox.f32, order="C")


def multiply_wide(a, b):
    return ox.ptx(
        "mul.lo.u32 $0, $2, $3; mul.hi.u32 $1, $2, $3;  // größe, $9 and } in a comment",
        a,
        b,
        returns=(ox.u32, ox.u32),
        pure=True,
        model=lambda a, b: (a * b, ox.mulhi(a, b)),
    )


def test_results_come_before_operands(assembled):
    @ox.kernel
    def product(a: ox.Array, b: ox.Array, out: ox.Disjoint):
        i = ox.index()
        out[i] = multiply_wide(a[i], b[i])

    a, b = np.random.default_rng(0).integers(0, 2**32, (2, 32), np.uint32)
    out = np.zeros((32, 2), np.uint32)
    product[1, 32](a, b, out)
    np.testing.assert_array_equal(out.view(np.uint64).ravel(), a.astype(np.uint64) * b)


@pytest.mark.parametrize(
    ("dtype", "move"),
    [(bool, "pred"), (ox.i8, "b16"), (ox.f8e4m3, "b16"), (ox.bf16, "b16"), (ox.f64, "f64")],
)
def test_each_kind_of_register(assembled, dtype, move):
    @ox.kernel
    def copy(x: ox.Array, out):
        for i in range(len(x)):
            out[i] = ox.ptx(f"mov.{move} $0, $1;", x[i], returns=dtype, model=lambda v: v)

    x, out = np.array([-3, 0, 96]).astype(dtype), np.zeros(3, dtype)
    copy[1, 1](x, out)
    assert out.tobytes() == x.tobytes()


def test_python_constants_are_immediates(assembled):
    @ox.kernel
    def compute(x: ox.Array, bits):
        v = bits[0]
        bits[0] = ox.ptx(
            "lop3.b32 $0, $1, $2, $3, $4;",  # The table must be an immediate.
            *(v, ox.u32(0xFF), -16, 0xF0 & 0xCC & 0xAA),
            returns=ox.u32,
            model=lambda a, b, c, table: int(a & b) & c,
        )
        half = ox.ptx("mul.f32 $0, $1, $2;", x[0], 0.5, returns=ox.f32, model=lambda a, b: a * b)
        bits[1] = half.view(ox.u32)

    bits = np.array([0x1234, 0], np.uint32)
    compute[1, 1](np.float32([3]), bits)
    assert bits.tolist() == [0x30, np.float32(1.5).view(np.uint32)]


def test_a_template_with_labels_and_registers_can_be_used_twice(assembled):
    def triangle(n):
        return ox.ptx(
            """.reg .pred more;
               mov.s32 $0, 0;
               AGAIN: .pragma "nounroll";
               add.s32 $0, $0, $1;
               sub.s32 $1, $1, 1;
               setp.gt.s32 more, $1, 0;
               @more bra AGAIN;""",
            n,
            returns=ox.i32,
            model=lambda n: n * (n + 1) // 2,
        )

    @ox.kernel
    def twice(x):
        n = x[0]
        x[1], x[2], x[3] = triangle(n), triangle(n + 1), n  # The template changed only its copy.

    x = np.int32([4, 0, 0, 0])
    twice[1, 1](x)
    assert x.tolist() == [4, 10, 15, 4]


def test_updates_are_read_and_written_in_place(assembled):
    @ox.kernel
    def step(x):
        x[0], x[1] = ox.ptx(
            "add.s32 $0, $0, $2; sub.s32 $1, $1, $2;",
            x[2],
            updates=(x[0], x[1]),
            model=lambda a, b, by: (a + by, b - by),
        )

    x = np.int32([10, 20, 3])
    step[1, 1](x)
    assert x.tolist() == [13, 17, 3]


def put(place, value):
    place[()] = value


def store(place, value, **declared):
    ox.ptx("st.global.cs.f32 [$0], $1;", place, value, model=put, **declared)


def test_a_written_array_is_copied_back(assembled):
    @ox.kernel
    def double(x: ox.Array, out: ox.Disjoint):
        i = ox.index()
        value = ox.ptx("ld.global.cg.f32 $0, [$1];", x[i, ...], returns=ox.f32, model=ox.f32)
        store(out[i, ...], 2 * value, writes=out)

    x, out = np.arange(64, dtype=np.float32)[::2], np.zeros(32, np.float32)
    double[1, 32](x, out)
    np.testing.assert_array_equal(out, 2 * x)
    out.flags.writeable = False
    with pytest.raises(rt.LaunchError, match="read-only"):
        double[1, 32](x, out)
    params = double.compile(x, out, target="sm_80")._image.params
    assert [param.written for param in params] == [False, True]


def load(space, place):
    return ox.ptx(f"ld.{space}.s32 $0, [$1];", place, returns=ox.i32, model=ox.i32)


@pytest.mark.needs("cluster")
def test_another_blocks_memory_and_a_table_have_addresses(assembled):
    table = ox.ConstantTable([10, 20], ox.i32)

    @ox.kernel(block=1, cluster=2)
    def swap(out: ox.Disjoint):
        rank, mine = ox.cluster.block_rank, ox.shared(1, ox.i32)
        mine[0] = load("const", table[rank, ...])
        ox.cluster.sync()
        out[ox.index()] = load("shared::cluster", ox.cluster.remote(mine, 1 - rank)[0, ...])
        ox.cluster.sync()

    out = np.zeros(2, np.int32)
    swap[2, 1](out)
    assert out.tolist() == [20, 10]


def test_an_array_with_gaps_has_no_one_address(assembled):
    @ox.kernel
    def second(x: ox.Array, step, out):
        part = x[::step]
        out[0] = ox.ptx("ld.global.f32 $0, [$1+4];", part, returns=ox.f32, model=lambda x: x[1])

    x, out = np.arange(8, dtype=np.float32), np.zeros(1, np.float32)
    second[1, 1](x, 1, out)
    assert out[0] == 1
    with pytest.raises(ValueError, match=r"`x` is passed as an address"):
        second[1, 1](x, 2, out)


def test_the_checker_sees_what_a_model_does():
    @ox.kernel
    def fill(out, step):
        store(out[ox.index() * step, ...], ox.f32(1), writes=out)

    with rt.check():
        fill[1, 2](np.zeros(2, np.float32), 1)
        with pytest.raises(rt.RaceError):
            fill[1, 2](np.zeros(2, np.float32), 0)


def test_only_pure_ptx_is_dropped():
    @ox.kernel
    def unused(x: ox.Array, pure: ox.Const[bool]):
        ox.ptx("tanh.approx.f32 $0, $1;", x[0], returns=ox.f32, pure=pure)

    assert "tanh" in unused.compile(F32, False, target="sm_80").ptx
    assert "tanh" not in unused.compile(F32, True, target="sm_80").ptx


def refusal(body, target):
    @ox.kernel
    def kernel(x: ox.Array, out):
        body(x, out)

    with pytest.raises(ox.CompileError) as caught:
        kernel.compile(F32, F32, target=target)
    assert caught.value.file == __file__
    return caught.value


def text_of(template, **more):
    return lambda x, out: ox.ptx(template, x[0], returns=ox.f32, **more)


@pytest.mark.parametrize("target", ["sm_80", "cpu"])
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (text_of("mov.f32 $0, $2;"), r"names `\$2`"),
        (text_of("mov.f32 $0, ${1:x};"), "is not an operand"),
        (text_of("mov.f32 $0, $$1;"), "is not an operand"),
        (text_of("mov.f32 $0, $" + "9" * 5000), "is not an operand"),
        (text_of("mov.f32 %0, %1;"), r"write `\$`"),
        (text_of("mov.b32 $0, %%laneid;"), "write one `%`"),
        (text_of("mov.b32 $0, %r1;"), "compiler's registers"),
        (text_of("mov.f32 $0,\0$1;"), "not a character"),
        (text_of("mov.f32 $0, größe;"), "not a character"),
        (text_of("} mov.f32 $0, $1; {"), "braces"),
        (text_of('mov.f32 $0, $1; "'), "quote"),
        (text_of("mov.f32 $0, $1; /*"), "comment"),
        (text_of("abs.f32 $1, $1;"), r"never sets its result `\$0`"),
        (text_of("mov.b32 $0, %clock;", pure=True), "drop `pure=True`"),
        (text_of("mov.f32 $0, $1;", version=8.4), "constant string"),
        (text_of("mov.f32 $0, $1;", updates=1), "not both"),
        (text_of("mov.f32 $0, $1;", requires="warp drive"), "no feature"),
        (lambda x, out: ox.ptx(f"nanosleep.u32 {x[0]};"), "constant string"),
        (lambda x, out: ox.ptx("nanosleep.u32 $0;", "1"), "numbers and arrays"),
        (lambda x, out: ox.ptx("nanosleep.u32 $0;", 1 << 64), "64 bits"),
        (lambda x, out: store(x[0, ...], x[1], writes=x), "`x` is read-only"),
        (lambda x, out: store(out[0, ...], x[1]), "stores to `out`"),
        (lambda x, out: store(out[0, ...], x[1], writes=x), "no part of it is an operand"),
        (lambda x, out: ox.ptx(".reg .b64 a; mov.b64 a, $0; st.u8 [a], 0;", out), "stores to mem"),
    ],
)
def test_mistakes_are_refused_on_every_target(body, message, target):
    assert re.search(message, str(refusal(body, target)))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (text_of("mov.f32 $0, $1;"), "the CPU cannot run raw PTX"),
        (text_of("mov.f32 $0, $1;", model=lambda v: (v, v)), "must return a number"),
        (lambda x, out: ox.ptx("mov.b32 $0, 1;", returns=ox.i32, model=lambda: 1.5), "must be i32"),
        (lambda x, out: ox.ptx("", out[0, ...], 1, model=put), "the model writes `out`"),
    ],
)
def test_a_model_must_agree_with_the_declarations(body, message):
    assert message in refusal(body, "cpu").problem


def test_a_missing_feature_is_named():
    assert "needs tma" in refusal(text_of("mov.f32 $0, $1;", requires="tma"), "sm_80").problem


def test_an_intrinsics_bad_operand_cannot_end_the_process():
    assert "no result or operand" in str(refusal(lambda x, out: primitives.asm("$x"), "sm_80"))


def test_an_intrinsic_may_both_return_and_update(assembled):
    @ox.kernel
    def both(x, counts):
        template = "cvt.rn.f32.s32 $0, $1; add.s32 $1, $1, 1;"
        x[0], counts[0] = primitives.asm(template, returns=(ox.f32,), updates=(counts[0],))

    ptx = both.compile(F32, ox.spec(ox.i32), target="sm_80").ptx
    result, updated = re.search(r"cvt\.rn\.f32\.s32 (\S+), (\S+);", ptx).groups()
    assert re.search(rf"mov\.b32\s+{updated}, %r\d+;|ld\.global\.b32\s+{updated},", ptx)
    assert not re.search(rf"mov\.b32\s+{result},", ptx)


def good_then_bad(x, out):
    out[0] = ox.ptx("abs.f32 $0, $1;", x[0], returns=ox.f32)
    out[1] = ox.ptx("abs.f32 $0, $1; add.f32 $0, $0, $2;", x[1], ox.i32(x[2]), returns=ox.f32)
    out[2] = ox.ptx("neg.f32 $0, $1;", x[2], returns=ox.f32)


def assert_points_at_the_bad_one(error):
    assert error.line == inspect.getsourcelines(good_then_bad)[1] + 2
    assert "Arguments mismatch for instruction 'add'\n  in add.f32 $0, $0, $2;" in error.problem
    assert error.hint == "$0 is f32, $1 is f32, $2 is i32"


def test_the_assemblers_message_is_at_the_python_line(assembled):
    assert_points_at_the_bad_one(refusal(good_then_bad, "sm_80"))
    assert "`;`" in refusal(text_of("mov.f32 $0, $1"), "sm_80").hint


def test_the_linker_stands_in_for_ptxas(monkeypatch, nvjitlink):
    monkeypatch.setattr(user_templates, "find_tools", lambda name: [])
    assert_points_at_the_bad_one(refusal(good_then_bad, "sm_86"))


@pytest.fixture
def no_assembler(monkeypatch, tmp_path):
    def link(*arguments):
        raise linker.NoLinkerError

    monkeypatch.setattr(user_templates, "find_tools", lambda name: [])
    monkeypatch.setattr(linker, "link", link)
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path))


def test_an_assembler_that_is_too_old_blames_nobody(no_assembler, monkeypatch, tmp_path):
    ptxas = tmp_path / "ptxas"
    ptxas.write_text(
        "#!/bin/sh\necho 'ptxas k, line 5; fatal   : Unsupported .version 8.7'\nexit 1"
    )
    ptxas.chmod(0o755)
    monkeypatch.setattr(user_templates, "find_tools", lambda name: [str(ptxas)])
    assert "neg.f32" in ox.kernel(good_then_bad).compile(F32, F32, target="sm_120").ptx


def test_the_drivers_log_is_traced_to_the_python_line(no_assembler):
    module = pytest.importorskip("oxide.runtime.cuda.program")
    compiled = ox.kernel(good_then_bad).compile(F32, F32, target="sm_80")
    line = compiled.ptx[: compiled.ptx.index("add.f32")].count("\n") + 1

    class RefusingContext:
        def call_relaxed(self, function, code, count, options, values):
            assert count == len(options) == len(values)
            log = f"ptxas application ptx input, line {line}; error   : Arguments mismatch"
            log += " for instruction 'add'\nptxas fatal   : Ptx assembly aborted due to errors"
            values[0][: len(log)] = log.encode()
            error = module.DriverError()
            error.status = module.cu.CUresult.CUDA_ERROR_INVALID_PTX
            raise error

    with pytest.raises(ox.CompileError) as caught:
        module.Function(RefusingContext(), compiled._image)
    assert_points_at_the_bad_one(caught.value)


@pytest.mark.gpu
def test_the_driver_stands_in_for_both(no_assembler):
    with pytest.raises(ox.CompileError) as caught:
        ox.kernel(good_then_bad)[1, 1](np.zeros(3, np.float32), np.zeros(3, np.float32))
    assert_points_at_the_bad_one(caught.value)


@pytest.mark.needs("mbarrier")
def test_a_newer_instruction_names_its_version(assembled):
    template = "mov.b32 $0, %reserved_smem_offset_end;"
    assert refusal(text_of(template), "sm_80").hint == 'pass `version="7.6"`'
    body = text_of(template, version="7.6")
    newer = ox.kernel(lambda x, out: put(out[0, ...], body(x, out)))
    assert ".version 7.6\n" in newer.compile(F32, F32, target="sm_80").ptx
    assert ".version 7.8\n" in newer.compile(F32, F32, target="sm_89").ptx


PIECES = [*'$%{}|()"\\\n;:/*01 é\0', "$0", "$1", "// %bb.0:", "// end inline asm", "mov.b32 "]


def test_no_text_ends_the_process(no_assembler):
    @ox.kernel
    def anything(x, template: ox.Const[str]):
        x[0] = ox.ptx("mov.b32 $0, $1; " + template, x[1], returns=ox.f32)

    @settings(max_examples=150, database=None)
    @given(st.lists(st.sampled_from(PIECES), max_size=4).map("".join))
    def compiles_or_is_refused(template):
        try:
            outcome = anything.compile(F32, template, target="sm_80").ptx
        except ox.CompileError as error:
            outcome = error.problem
        assert "this PTX" in outcome or (outcome.isascii() and "mov.b32 %f_0, %f_1;" in outcome)

    compiles_or_is_refused()
