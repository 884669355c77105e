"""What compiling and launching take of the process: stack, memory and symbols."""

import importlib
import math
import os
import re
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import oxide.lang as ox
from oxide.codegen.cpu.emit import with_clock
from oxide.codegen.llvm import pipeline
from oxide.ir.dialects.core import MATH_ARITY

emit = importlib.import_module("oxide.codegen.cpu.emit")

PRELUDE = """
import gc, threading, numpy as np, oxide.lang as ox, oxide.runtime as rt

def on_small_stack(work):
    threading.stack_size(128 * 1024)
    (thread := threading.Thread(target=work)).start()
    thread.join()
    assert threading.stack_size() == 128 * 1024
"""


@pytest.fixture
def run(tmp_path):
    def run(script, **environment):
        (tmp_path / "script.py").write_text(PRELUDE + textwrap.dedent(script))
        command, environment = [sys.executable, "script.py"], os.environ | environment
        done = subprocess.run(
            command, capture_output=True, text=True, env=environment, cwd=tmp_path, timeout=300
        )
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_a_small_stack_can_compile_and_launch(run):
    script = """
        def nested(n, x):
            return x if n == 0 else nested(n - 1, x) + 1

        def deep(n) -> float:
            a = np.zeros(100)
            a[n] = n
            return 0.0 if n == 0 else deep(n - 1) + a[n]

        @ox.kernel
        def arrays(out: ox.Mut, n: int):
            a = np.zeros(32000)
            a[n] = 1
            out[0] = a[n] + a[2 * n] + nested(40, out[0])

        @ox.kernel
        def calls(out: ox.Mut, n: int):
            out[0] = deep(n)

        @ox.kernel
        def waits(out: ox.Mut, n: int):
            a, i = np.zeros(30000), ox.index()
            a[n] = i
            ox.block.sync()
            ox.atomic.add(out, 0, a[n] + a[2 * n])

        class Settings(threading.local):
            scale = 1

        settings = Settings()

        @ox.kernel
        def scaled(out: ox.Mut, n: int):
            out[0] = n * settings.scale

        def show(kernel, *geometry):
            kernel.configure(*geometry, device="cpu")(out := np.zeros(1), 3)
            print(out[0])

        def work():
            show(arrays, 1, 1), show(calls, 1, 1), show(waits, 2, 4)
            ox.build("a.oxk", {arrays: [(ox.spec(ox.f64), int)]}, targets=["sm_80", "cpu"])
            show(rt.load("a.oxk").arrays, 1, 1)
            with rt.check():
                show(arrays, 1, 1)
            settings.scale = 5
            show(scaled, 1, 1)

        on_small_stack(work)
    """
    assert run(script, OXIDE_DEVICE="cpu").split() == [
        "41.0",
        "6.0",
        "28.0",
        "41.0",
        "41.0",
        "15.0",
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("target", ["cpu", "sm_90a"])
def test_a_kernel_that_is_gone_keeps_little_memory(run, target):
    script = f"""
        def resident_after(numbers):
            for number in numbers:
                @ox.kernel
                def store(out: ox.Mut):
                    out[0] = number

                if {target!r} == "cpu":
                    store.configure(1, 1, device="cpu")(np.zeros(1))
                else:
                    store.compile(np.zeros(1), target={target!r})
                gc.collect()
            with open("/proc/self/status") as status:
                return next(int(line.split()[1]) for line in status if "VmRSS" in line)

        gc.freeze()
        # The heap grows in large steps at first, and a leak would show in every interval.
        sizes = [resident_after(range(first, first + 16)) for first in range(0, 80, 16)]
        print(np.diff(sizes).min() / 16)
    """
    assert float(run(script, OXIDE_CACHE_SIZE="0")) < 20


def use_maths(x):
    a, b = x[0], x[1]
    for at, function in enumerate(UNARY):
        x[at] = function(a)
    for at, function in enumerate(BINARY, len(UNARY)):
        x[at] = function(a, b)
    x[-1] = a % b + a // b + 10**a + 2**a + a ** int(b) + round(a, 2) + ox.fma(a, b, a)
    x[-2] = math.ldexp(a, int(b)) + math.frexp(a)[0] + math.modf(a)[0] + 2.0 ** int(b)


UNARY = [getattr(np, name, None) or getattr(math, name, None) for name in MATH_ARITY]
UNARY = [f for f, n in zip(UNARY, MATH_ARITY.values(), strict=True) if f and n == 1]
UNARY += [math.gamma]
BINARY = [np.power, np.arctan2, np.hypot, np.fmod, math.remainder, np.nextafter, np.fmin, np.fmax]


@ox.kernel
def everything(single: ox.Mut, double: ox.Mut, half: ox.Mut, whole: ox.Mut):
    use_maths(single)
    use_maths(double)
    half[0] = half[1] * half[2] + ox.f16(double[0]) + ox.f16(ox.bf16(whole[0]))
    whole[1] = whole[0] // whole[2] + ox.mulhi(whole[0], whole[3]) + int(whole[4]) * int(whole[5])
    whole[2] = ox.clock() + ox.i64(ox.u64(double[1])) + pow(int(whole[0]), 5, 97)
    ox.atomic.add(whole, 0, 1)
    ox.atomic.max(single, 0, 1)
    ox.atomic.add(half, 0, 1)
    ox.block.sync()
    table = np.zeros(4000)
    table[whole[0]] = 1
    double[0] = table[whole[1]]


_MATHS = """acos acosh asin asinh atan atan2 atanh cbrt ceil cos cosh erf erfc exp exp2 expm1 floor
    fma fmax fmin fmod lgamma log log10 log1p log2 nearbyint nextafter pow remainder rint round sin
    sinh sqrt tan tanh tgamma trunc"""
EVERYWHERE = {name + suffix for name in _MATHS.split() for suffix in ("", "f")}
EVERYWHERE |= {"hypot", "ldexp", "frexp", "calloc", "free", "memset", "memcpy", "memmove"}
POSIX = {"clock_gettime", "ldexpf", "frexpf"}
SYSTEMS = {
    # ntdll has `__chkstk`. Nothing refers to `_fltused`, so no linker looks it up.
    "x86_64-pc-windows-msvc": {"QueryPerformanceCounter", "QueryPerformanceFrequency", "__chkstk"},
    "arm64-apple-darwin23": {*POSIX, "bzero", "__exp10", "__exp10f", "__sincos_stret"}
    | {"__sincosf_stret"},
    "aarch64-unknown-linux-gnu": {*POSIX, "exp10", "exp10f", "sincos", "sincosf"},
    "x86_64-unknown-linux-gnu": {*POSIX, "exp10", "exp10f", "sincos", "sincosf"},
}


@pytest.fixture(scope="module")
def module_text():
    texts, assemble = [], emit.assemble
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OXIDE_CACHE_SIZE", "0")
        patch.delattr("time.CLOCK_MONOTONIC", raising=False)
        patch.setattr(emit, "assemble", lambda text, *a: texts.append(text) or assemble(text, *a))
        everything.compile(*map(ox.spec, (ox.f32, ox.f64, ox.f16, ox.i64)), target="cpu")
    return texts[0]


@pytest.mark.parametrize("triple", SYSTEMS)
def test_the_code_calls_only_what_each_system_has(module_text, triple):
    machine = emit._machine(triple, "generic", "")
    with pipeline.parse(with_clock(module_text, triple), machine) as module:
        pipeline.optimize(module, machine)
        assembly = machine.emit_assembly(module)
    called = re.findall(r"^\s*(?:callq?|jmp|bl?)\s+\*?([A-Za-z_][\w.$]*)", assembly, re.M)
    needed = set(called) - set(re.findall(r"^([\w.$]+):", assembly, re.M))
    needed = {name.removeprefix("_" * ("apple" in triple)) for name in needed}
    assert {"erff", "lgamma"} < needed
    assert needed - EVERYWHERE - SYSTEMS[triple] == set()
