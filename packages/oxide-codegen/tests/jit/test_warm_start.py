"""A build that one process stored serves another, without the compiler, only if it is not stale."""

import json
import math
import os
import shutil
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

import oxide.lang as ox
from oxide.codegen import cache
from oxide.codegen.jit import dispatcher
from oxide.codegen.ptx import libdevice

from .across_processes import EDITS, OWN_CHANGES, UNSTABLE
from .test_host_state import CASES
from .test_never_stale import CHANGES

NOT_STORED = {"a built-in object", "format", "truth", "a new object"}


def output(folder, seed, *command):
    settings = {"OXIDE_CACHE_DIR": str(folder), "OXIDE_DEVICE": "cpu", "PYTHONHASHSEED": seed}
    command = [sys.executable, "-B", *command]
    return json.loads(subprocess.check_output(command, env=os.environ | settings))


def two_runs(group, folder):
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    script = Path(__file__).with_name("across_processes.py")
    seeds = {"first": "1", "second": "2"}
    return [output(folder, seed, script, group, run, folder) for run, seed in seeds.items()]


@pytest.fixture(scope="module")
def edits(tmp_path_factory):
    return two_runs("edits", tmp_path_factory.mktemp("edits"))


@pytest.fixture(scope="module")
def changes(tmp_path_factory):
    return two_runs("changes", tmp_path_factory.mktemp("changes"))


@pytest.mark.parametrize("name", EDITS)
def test_a_program_starts_warm_until_it_is_edited(edits, name):
    [[first, was_compiled]], [again, edited] = (run[name] for run in edits)
    assert was_compiled, first
    assert again == [first, False]
    assert edited[1] is True, edited
    assert edited[0] != first


@pytest.mark.parametrize("name", UNSTABLE)
def test_what_depends_on_the_hash_seed_is_compiled_again(edits, name):
    first, second = (run[name] for run in edits)
    assert first[1] is second[1] is True
    assert first[0] != second[0]


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES | CHANGES)
def test_a_change_is_seen_by_another_process_and_after_a_warm_start(changes, name):
    [[[[before, _]], _]], [[[[value, python]], _], later] = (run[name] for run in changes)
    assert value == python != before
    assert later == [[[before, before], [python, python]], name not in NOT_STORED]


@pytest.mark.slow
def test_a_kernels_own_code_and_defaults_are_followed_across_processes(tmp_path):
    first, second = two_runs("own_changes", tmp_path)
    for name, (_, changed) in OWN_CHANGES.items():
        assert first[name][0][0] == [11] * 3
        assert second[name][0] == [[11, 11, changed], True]
        assert second[name][1][0] == [changed] * 3


@pytest.mark.slow
def test_a_routine_that_starts_warm_follows_names(tmp_path):
    first, second = two_runs("routines", tmp_path)
    results = [[122, 122], [122, 142], None]
    assert (first["1"], second["1"]) == ([results, True], [results, False])
    assert second["2"] == [[[124, 124], [124, 144], None], True]


VERSIONED = """
import json, sys
sys.path.insert(0, sys.argv[1])
import oxide.lang as ox
from oxide.codegen.jit import dispatcher

translate, calls = dispatcher.translate, []
dispatcher.translate = lambda *args: calls.append(1) or translate(*args)

@ox.kernel
def fill(x):
    x[0] = 7

fill.compile(ox.spec(ox.f32, shape=(4,)), target="sm_90a")
print(json.dumps(not calls))
"""


@pytest.mark.slow
def test_another_version_of_oxide_or_a_dependency_misses_in_another_process(tmp_path):
    """A folder ahead of the installed ones has parts of Oxide, llvmlite and ml_dtypes."""
    site, llvmlite = tmp_path / "site", Path(cache.llvmlite.__file__).parent
    shutil.copytree(Path(ox.__file__).parent, site / "oxide" / "lang")
    shutil.copytree(llvmlite, site / "llvmlite", ignore=shutil.ignore_patterns("binding"))
    (site / "llvmlite" / "binding").symlink_to(llvmlite / "binding")
    (site / "ml_dtypes").mkdir()
    (site / "ml_dtypes" / "__init__.py").write_text("__version__ = '0.6.0'\n")
    (script := tmp_path / "script.py").write_text(VERSIONED)
    additions = {
        "oxide/lang/maths.py": "# Edited.",
        "llvmlite/__init__.py": "__version__ += '.post1'",
        "ml_dtypes/__init__.py": "__version__ = '0.7.0'",
    }
    assert [output(tmp_path, seed, script, site) for seed in "12"] == [False, True]
    for name, line in additions.items():
        with open(site / name, "a") as file:
            print(line, file=file)
        assert [output(tmp_path, seed, script, site) for seed in "12"] == [False, True], name


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """Compiles as a new `Kernel`, and gives the result and whether it was a warm start."""
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path))
    calls = []
    for name in ("translate", "outline_of"):
        real = getattr(dispatcher, name)
        monkeypatch.setattr(dispatcher, name, lambda *a, real=real: calls.append(1) or real(*a))

    def compile_anew(function, *args, target="sm_90a", **options):
        calls.clear()
        return ox.kernel(function, **options).compile(*args, target=target), not calls

    return compile_anew


def copy(x: ox.Array, out: ox.Disjoint):
    if (i := ox.index()) < len(out):
        out[i] = x[i] + x[i]


def sine(x):
    x[0] = math.sin(x[0])


def inline(x):
    x[0] = ox.ptx("mov.u32 $0, %clock;", returns=ox.u32)


LINE = ox.spec(ox.f32, order="C")


@pytest.mark.parametrize("target", ["sm_90a", "cpu"])
@pytest.mark.parametrize("shape", [(8,), (None,)], ids=["small", "large"])
def test_a_warm_start_gives_all_that_compiling_does(compiled, target, shape):
    array = ox.spec(ox.i16, shape=shape, order="C")
    (cold, was_warm), (warm, is_warm) = (compiled(copy, array, array, target=target) for _ in "ab")
    assert (was_warm, is_warm) == (False, True)
    shown = [name for name in vars(ox.Specialization) if not name.startswith("_")]
    for name in set(shown) - ({"ptx"} if target == "cpu" else set()):
        assert getattr(warm, name) == getattr(cold, name), name
    assert (repr(warm), vars(warm._image)) == (repr(cold), vars(cold._image))
    assert (warm._launch_guards, len(warm._guards)) == (cold._launch_guards, len(cold._guards))


def test_an_assemblers_refusal_is_still_explained_at_its_line(compiled):
    (cold, _), (warm, is_warm) = (compiled(inline, ox.spec(ox.u32)) for _ in "ab")
    errors = [build._image.explain("ptxas fatal : no") for build in (cold, warm)]
    assert is_warm
    assert str(errors[0]) == str(errors[1])
    assert errors[1].line == inline.__code__.co_firstlineno + 1


def test_another_length_starts_warm_unless_it_would_get_other_code(compiled):
    def is_warm(*lengths):
        return compiled(copy, *(np.zeros(n, np.float32) for n in lengths))[1]

    assert [is_warm(1001, 2001), is_warm(1003, 2003)] == [False, True]
    # That build assumes nothing, and so is right for these too, but has a check that they need not.
    assert [is_warm(2001, 2001), is_warm(3001, 3001)] == [False, True]
    assert is_warm(1001, 2001)


@pytest.mark.parametrize("name", ["OXIDE_ANYTHING", "CUDA_HOME"])
def test_a_setting_misses(compiled, monkeypatch, name):
    assert [compiled(copy, LINE, LINE)[1] for _ in "ab"] == [False, True]
    assert not compiled(copy, LINE, LINE, checks=False)[1]
    assert not compiled(copy, LINE, LINE, target="sm_80")[1]
    monkeypatch.setenv(name, "/elsewhere")
    assert not compiled(copy, LINE, LINE)[1]


def test_another_libdevice_misses(compiled, monkeypatch, tmp_path):
    (library := tmp_path / "libdevice.bc").write_text("one")
    monkeypatch.setattr(libdevice, "files", lambda: [str(library)])
    monkeypatch.setattr(libdevice, "identity", libdevice.identity.__wrapped__)
    assert [compiled(sine, LINE)[1] for _ in "ab"] == [False, True]
    library.write_text("another")
    assert not compiled(sine, LINE)[1]


@pytest.fixture
def installed(compiled, tmp_path, monkeypatch):
    """A file of Oxide's and one of NumPy's, as each new process would find them."""
    (own := tmp_path / "oxide" / "extra.py").parent.mkdir()
    (other := tmp_path / "numpy" / "_core" / "extra.so").parent.mkdir(parents=True)
    own.write_text("one")
    other.write_text("one")
    packages = (*cache._packages(), str(own.parent))
    monkeypatch.setattr(cache, "_packages", lambda: packages)
    monkeypatch.setattr(np, "__path__", [str(tmp_path / "numpy"), *np.__path__])
    monkeypatch.setattr(cache, "_installation", cache._installation.__wrapped__)
    monkeypatch.setattr(cache, "_recent_versions", cache._recent_versions.__wrapped__)
    monkeypatch.setattr(cache, "_ml_dtypes_init", lambda: other.parent.with_name("ml.py"))
    cache._ml_dtypes_init().write_text("__version__ = '0.6.0'")
    monkeypatch.setattr(cache, "IMPORTED_AT", 2**63)
    return own, other


def test_an_edit_or_another_version_of_oxide_or_a_dependency_misses(
    compiled, installed, monkeypatch
):
    own, other = installed
    changes = [
        lambda: own.write_text("edited"),
        lambda: other.write_text("edited"),
        lambda: cache._ml_dtypes_init().write_text("__version__ = '0.7.0'"),
        lambda: monkeypatch.setattr(cache.llvmlite, "__version__", "0.1"),
        lambda: monkeypatch.setattr(sys, "version", "3.99"),
    ]
    for change in [lambda: None, *changes]:
        change()
        assert [compiled(copy, LINE, LINE)[1] for _ in "ab"] == [False, True]
    os.utime(own, (1, 1))
    assert compiled(copy, LINE, LINE)[1]


def test_a_process_whose_compiler_was_edited_under_it_stores_nothing(
    compiled, installed, monkeypatch
):
    with monkeypatch.context() as patch:
        patch.setattr(cache, "IMPORTED_AT", installed[0].stat().st_ctime_ns)
        assert [compiled(copy, LINE, LINE)[1] for _ in "ab"] == [False, False]
    assert not compiled(copy, LINE, LINE)[1]


def rewrite(change):
    """Replace the content of each entry of a warm start, with a right checksum."""
    folder = cache.folder()
    for entry in folder.entries():
        if (content := folder.read(entry.path.stem)).startswith(b"["):
            folder.write(entry.path.stem, change(content))


DAMAGE = {
    "no JSON": lambda content: content[:20],
    "another form": lambda content: b"[[1, 2], 3]",
    "no build": lambda content: content if content.startswith(b"[[") else b"",
    "no such reader": lambda content: content.replace(b'"item"', b'"exec"'),
}


@pytest.mark.parametrize("damage", DAMAGE.values(), ids=DAMAGE)
def test_an_entry_that_makes_no_sense_is_compiled_again_and_mended(compiled, damage):
    cold, _ = compiled(copy, LINE, LINE)
    rewrite(damage)
    builds = [compiled(copy, LINE, LINE) for _ in "ab"]
    assert [(build.ptx, is_warm) for build, is_warm in builds] == [
        (cold.ptx, False),
        (cold.ptx, True),
    ]


@pytest.mark.parametrize(
    "guard",
    [
        ["outcome", [["named", "builtins", "print"], ["tuple", "called"], ["tuple"]], "", True],
        ["attribute", [["named", "this", "s"], "upper"], "", True],
        ["item", [["namespace", "this"], "s"], "", True],
    ],
)
def test_a_stored_guard_imports_nothing_and_calls_only_what_is_pure(compiled, capsys, guard):
    def with_guard(content):
        is_index = content.startswith(b"[[[")
        return b"[[[" + json.dumps(guard).encode() + b"," + content[3:] if is_index else content

    compiled(copy, LINE, LINE)
    rewrite(with_guard)
    assert not compiled(copy, LINE, LINE)[1]
    assert capsys.readouterr().out == ""  # Importing `this` would print.


def test_a_name_that_changes_during_the_compilation_is_not_stored(compiled, monkeypatch):
    state, translate = types.SimpleNamespace(value=1), dispatcher.translate

    def store(x):
        x[0] = state.value

    with monkeypatch.context() as patch:
        patch.setattr(dispatcher, "translate", lambda *a: (translate(*a), vars(state).clear())[0])
        compiled(store, LINE)
    state.value = 1
    assert [compiled(store, LINE)[1] for _ in "ab"] == [False, True]


EDITED_LATER = """
import json, sys, linecache, pathlib, oxide.lang as ox
from oxide.codegen.jit import dispatcher
if sys.argv[1:]:
    translate, dispatcher.translate = dispatcher.translate, None

@ox.kernel
def fill(x):
    x[0] = 7

ptx = fill.compile(ox.spec(ox.f32, shape=(4,)), target="sm_90a").ptx
has_llvm = "llvmlite.binding" in sys.modules
if sys.argv[1:]:
    pathlib.Path(__file__).write_text("")
    linecache.checkcache()
    dispatcher.translate = translate
    fill.compile(ox.spec(ox.i32, shape=(4,)), target="sm_90a")
print(json.dumps([ptx, has_llvm]))
"""


def test_a_warm_start_needs_no_llvm_and_keeps_the_source_that_it_checked(tmp_path):
    (script := tmp_path / "script.py").write_text(EDITED_LATER)
    ptx, has_llvm = output(tmp_path, "1", script)
    assert has_llvm
    assert output(tmp_path, "2", script, "warm") == [ptx, False]


PRELOADED = """
import json, pathlib, sys, threading
from oxide.codegen.jit.preloading import loading_llvm

def is_mapped():
    return "libllvmlite" in pathlib.Path("/proc/self/maps").read_text()

before = is_mapped()
with loading_llvm():
    pass
is_imported = "llvmlite.binding" in sys.modules
print(json.dumps([before, is_mapped(), is_imported, threading.active_count()]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="LLVM is preloaded only on Linux")
def test_preloading_llvm_imports_nothing_and_leaves_no_thread(tmp_path):
    assert output(tmp_path, "1", "-c", PRELOADED) == [False, True, False, 1]
