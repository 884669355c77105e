import json
import subprocess
import sys
import textwrap

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.cli import main
from oxide.codegen.cli.inspect import machine_code
from oxide.codegen.cli.inspect.display import show
from oxide.codegen.cli.inspect.report import Check, Line, Report

needs_ptxas = pytest.mark.skipif(not machine_code.find_assemblers(), reason="needs ptxas")

HEADER = """
import sys
import numpy as np
import oxide.lang as ox
x, at = np.ones(8, np.float32), np.zeros(8, np.int64)
"""
# No pass can prove an index that comes from memory, nor hoist one that follows a store.
GATHER = """
@ox.kernel
def gather(x, at):
    i = ox.index()
    if i < len(at):
        x[at[i]] = i * 0.5
@ox.kernel(checks=False)
def plain(x):
    x[0] = 1
gather[1, 1](x, at)
plain[1, 1](x)
"""


@pytest.fixture
def inspect(tmp_path, monkeypatch, capsys):
    """Runs the command on a script, and gives its status, stdout and stderr."""
    monkeypatch.chdir(tmp_path)

    def run(source, *options, arguments=()):
        (tmp_path / "main.py").write_text(HEADER + textwrap.dedent(source), "utf-8")
        command = ["inspect", "--stage", "none", *options, "main.py", *arguments]
        return main(command), *capsys.readouterr()

    return run


@pytest.fixture
def kernels(inspect):
    def run(source, *options):
        status, out, err = inspect(source, "--json", *options)
        assert status == 0, err
        return json.loads(out)["kernels"]

    return run


def line(kernel, text):
    (found,) = (line for line in kernel["lines"] if line["text"] == text)
    return found


def checks(kernel, text):
    return {(c["exception"], c["what"], c["placement"]) for c in line(kernel, text)["checks"]}


def test_the_text_lists_findings_under_their_line(inspect):
    status, out, err = inspect(GATHER)
    assert (status, err) == (0, "")
    assert "\x1b" not in out
    first, second = out.split("plain(x: f32[::1]")
    assert f"main.py:7, compiled for {rt.default_device().arch}" in first
    findings = first.split("  main.py:11  x[at[i]] = i * 0.5\n")[1]
    assert "check outside loops      IndexError: index into x, axis 0\n" in findings
    assert "implicit f64             from Python numbers\n" in findings
    assert "Checks: 0 in loops, 0 outside loops, 0 hoisted\n  Implicit f64: none" in second


def test_hoisted_checks_are_told_from_those_that_remain(capsys):
    found = [Check("IndexError", "index", where, 0) for where in ("hoisted", "in_loop", "hoisted")]
    show([Report("k", "k.py", 1, {}, "sm_80", shared_bytes=0, lines=[Line("k.py", 2, "", found)])])
    out = capsys.readouterr().out
    assert "Checks: 1 in loops, 0 outside loops, 2 hoisted" in out
    assert "check in a loop          IndexError: index\n" in out
    assert "hoisted out of the loop  IndexError: index (2 times)\n" in out


def test_every_kind_of_check_is_listed_at_the_line_that_makes_it(kernels, tmp_path):
    (tmp_path / "sharing.py").write_text("def share(a, b):\n    return a // b\n")
    (kernel,) = kernels("""
        from sharing import share
        @ox.kernel
        def chase(at, small):
            assert at[1] < 9, "too {big}"
            if at[2] > 5:
                raise ValueError(f"{at[2]} is over 5")
            small[0] = share(at[3], at[4])
            k = 0
            while k != 7:
                k = int(at[k])
                at[0] = k
        chase.compile(at, ox.spec(ox.i8))
    """)
    outside = "outside_loops"
    assert ("AssertionError", "too {big}", outside) in checks(
        kernel, 'assert at[1] < 9, "too {big}"'
    )
    assert ("ValueError", "... is over 5", outside) in checks(
        kernel, 'raise ValueError(f"{at[2]} is over 5")'
    )
    assert ("OverflowError", "... is out of bounds for i8", outside) in checks(
        kernel, "small[0] = share(at[3], at[4])"
    )
    assert ("IndexError", "index into at, axis 0", "in_loop") in checks(kernel, "k = int(at[k])")
    division = line(kernel, "return a // b")
    assert (division["file"], division["line"]) == (str(tmp_path / "sharing.py"), 2)
    assert division["checks"][0]["exception"] == "ZeroDivisionError"


def test_each_variant_is_reported_once_as_it_was_when_it_ran(kernels):
    found = kernels("""
        def make():
            @ox.kernel
            def fill(x, f, n: ox.Const[int]):
                ox.block.sync()
                box = ox.shared(SIZE, x.dtype)
                box[0] = f(n)
                x[0] = box[0]
            return fill
        SIZE = 4
        for kernel in make(), make():
            kernel[1, 1](x[::2], abs, 3)
            kernel.compile(x[::2], abs, 3, target="sm_80")
        SIZE = 8
        kernel.compile(ox.spec(ox.f64, order="C"), lambda v: v, 5)
        del SIZE
        assert len(kernel.specializations) == 3
    """)
    assert [(kernel["arguments"], kernel["shared_bytes"]) for kernel in found] == [
        ({"x": "f32[:]", "f": "abs", "n": "3"}, 16),
        ({"x": "f64[::1] aligned", "f": "<lambda>()", "n": "5"}, 64),
    ]


def test_the_target_decides_what_is_compiled(kernels):
    source = """
        @ox.kernel
        def k(x):
            if ox.target.is_gpu and ox.target.arch == "sm_80":
                x[0] = ox.index() / 3
        k[1, 1](x)
    """
    (old,), (new,) = (kernels(source, "--target", chip) for chip in ("sm_80", "sm_90a"))
    assert line(old, "x[0] = ox.index() / 3")["implicit_f64"] == ["Python numbers"]
    assert (old["target"], new["target"], new["lines"]) == ("sm_80", "sm_90a", [])


def test_a_kernel_that_the_target_refuses_spares_the_others(inspect):
    source = """
@ox.kernel
def large(x):
    box = ox.shared(30_000, ox.f32)
    box[len(x)] = 1
    x[0] = box[8]
large.compile(x, target="sm_90a")"""
    status, out, err = inspect(source + GATHER, "--target", "sm_75")
    assert (status, err) == (1, "oxide: large does not compile for sm_75\n")
    assert "needs 120000 bytes of shared memory" in out
    assert "gather(" in out


def test_kernels_are_chosen_by_name(kernels, inspect):
    assert [kernel["name"] for kernel in kernels(GATHER, "--kernel", "plain")] == ["plain"]
    problem = "oxide: no kernel is named scatter; the script has gather, plain\n"
    assert inspect(GATHER, "--kernel", "scatter") == (1, "", problem)


def test_a_script_with_no_kernel_gets_its_arguments_and_fails(inspect):
    problem = "oxide: the script compiled no kernel, and launched none from source\n"
    assert inspect("print(sys.argv[1:])", arguments=["-h"]) == (1, "['-h']\n", problem)


def test_an_option_after_the_script_is_pointed_out(inspect):
    status, out, err = inspect(GATHER + "print(sys.argv[1:])", arguments=["--json"])
    assert (status, out.splitlines()[0]) == (0, "['--json']")
    assert err.startswith("oxide: --json went to the script;")


def test_ctrl_c_reports_what_was_compiled(inspect):
    status, out, err = inspect(GATHER + "raise KeyboardInterrupt")
    assert (status, err) == (130, "oxide: the script was interrupted\n")
    assert "gather(" in out


def test_a_script_may_leave_its_folder(inspect):
    out = inspect("import os; os.chdir(os.pardir)" + GATHER)[1]
    assert "  main.py:11  x[at[i]] = i * 0.5\n" in out


def test_a_script_that_fails_is_still_reported(inspect):
    status, out, err = inspect(GATHER + "gather[1, 1](x, at + 8)")
    assert status == 1
    assert "gather(" in out
    assert "IndexError" in err
    assert err.endswith("oxide: the script ended with status 1\n")


@pytest.mark.parametrize("arguments", [[], ["absent.py"], ["--target", "cpu", __file__]])
def test_a_wrong_command_line_has_status_2(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", *arguments])


def test_json_is_alone_on_stdout(tmp_path):
    script = tmp_path / "noisy.py"
    script.write_text(HEADER + GATHER + "import os; print('one'); os.write(1, b'two')")
    command = [sys.executable, "-m", "oxide.codegen.cli", "inspect", "--json", "--stage=ir", script]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert len(json.loads(done.stdout)["kernels"]) == 2
    assert "one" in done.stderr
    assert "two" in done.stderr


@needs_ptxas
def test_registers_spills_and_local_memory(kernels):
    light, table, crowded = (
        kernel["resources"]
        for kernel in kernels(
            """
            @ox.kernel
            def light(x):
                x[0] = 1
            @ox.kernel
            def table(x, at):
                own = np.zeros(100, ox.f32)
                own[at[0]] = 1
                x[0] = own[at[1]]
            @ox.kernel(block=1024, min_blocks=2, checks=False)
            def crowded(x):
                i = ox.index()
                held = [x[i + k] for k in ox.unroll(range(64))]
                ox.block.sync()
                for k in ox.unroll(range(64)):
                    x[i + k] = held[63 - k]
            light.compile(x), table.compile(x, at), crowded.compile(x)
        """,
            "--target",
            "sm_90a",
        )
    )
    assert 0 < light["registers"] < crowded["registers"] <= 32
    assert (light["local_bytes"], light["spill_store_bytes"], light["spill_load_bytes"]) == (0,) * 3
    assert table["local_bytes"] >= 400
    assert table["spill_store_bytes"] == 0
    assert min(crowded[key] for key in ("local_bytes", "spill_store_bytes", "spill_load_bytes")) > 0


@needs_ptxas
def test_a_ptxas_that_fails_gives_way_to_the_next(kernels, monkeypatch):
    working = machine_code.find_assemblers()
    monkeypatch.setattr(machine_code, "find_assemblers", lambda: [sys.executable, *working])
    assert kernels(GATHER, "--kernel", "plain")[0]["resources"]["measured_by"] == "ptxas"


def test_with_no_assembler_it_says_what_to_install(inspect, monkeypatch):
    monkeypatch.setattr(machine_code, "find_assemblers", list)
    monkeypatch.setattr(machine_code, "devices", lambda: [rt.device("cpu")])
    status, out, _ = inspect(GATHER)
    assert status == 0
    assert "pip install -U nvidia-cuda-nvcc" in out
    assert "index into x" in out


@pytest.mark.gpu
def test_with_no_ptxas_the_driver_answers(monkeypatch):
    @ox.kernel
    def table(x, at):
        own = np.zeros(100, ox.f32)
        own[at[0]] = 1
        x[0] = own[at[1]]

    monkeypatch.setattr(machine_code, "find_assemblers", list)
    used = machine_code.measure(table.compile(ox.spec(ox.f32), ox.spec(ox.i64)))
    assert used.measured_by == "the driver"
    assert used.registers > 0
    assert used.local_bytes >= 400


def test_a_tile_or_the_line_that_prevents_one_is_shown(capsys):
    tiled = {"tile": (4, 2, 1), "physical_block": (32, 8, 1), "optimizations": ("4 loads merged",)}
    obstacle = {"reason": "it has a barrier", "file": __file__, "line": 1}
    facts = "k", "k.py", 1, {}, "sm_80", None, 0
    show([Report(*facts, **tiled), Report(*facts, not_coarsened=obstacle)])
    out = capsys.readouterr().out
    assert "Coarsened: a tile of 4 x 2 x 1 for each thread, in blocks of 32 x 8 x 1\n" in out
    assert "Optimised: 4 loads merged\n" in out
    assert "Not coarsened: it has a barrier\n" in out
    assert "test_inspect.py:1  import json\n" in out


def test_each_size_of_launch_has_a_report(kernels):
    small, large = kernels("""
        @ox.kernel
        def fill(x: ox.Disjoint):
            if (i := ox.index()) < len(x):
                x[i] = 1
        for n in (8, 16, 2**18):
            fill.over(n)(np.zeros(n, np.int8))
    """)
    reason = {"reason": "the launch is too small to gain", "file": None, "line": None}
    assert (small["tile"], small["not_coarsened"]) == (None, reason)
    assert (large["tile"], large["not_coarsened"]) == ([4, 1, 1], None)
    assert large["optimizations"]


def test_the_line_that_prevents_coarsening_is_named(inspect):
    _, out, _ = inspect("""
        @ox.kernel
        def swap(x):
            other = x[ox.thread_idx.x ^ 1]
            ox.block.sync()
            x[ox.thread_idx.x] = other
        swap.compile(ox.spec(ox.f32))
    """)
    assert out.split("Not coarsened: ")[1].splitlines()[1] == "      main.py:10  ox.block.sync()"
