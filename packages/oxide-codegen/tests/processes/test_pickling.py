"""This process plays the worker. What it unpickles comes from scripts that are gone by then."""

import copy
import importlib
import pickle
import subprocess
import sys
from dataclasses import dataclass

import numpy as np
import pytest

import oxide.lang as ox
from oxide.codegen.jit import dispatcher

cloudpickle = pytest.importorskip("cloudpickle")

LIBRARY = """
import oxide.lang as ox

OFFSET = 0

@ox.kernel(block=32)
def apply(f, x: ox.Array, out: ox.Disjoint):
    i = ox.index()
    if i < len(out):
        out[i] = f(x[i]) + OFFSET

class Box:
    @ox.kernel
    def inside(out):
        out[0] = 1

def plain(out: "ox.Disjoint"):
    out[ox.index()] = 5

renamed = ox.kernel(plain, block=2)
"""

SCRIPT = """
from __future__ import annotations
import dataclasses, enum, math, pickle, sys, cloudpickle, numpy as np
import oxide.lang as lang
from oxide.lang import block, index, kernel, thread_idx
import sent_library

TABLE, WEIGHTS, SCALE = np.arange(4) * 10, [1, 2], 3

class Sign(enum.Enum):
    MINUS = -1

@dataclasses.dataclass(frozen=True)
class Line:
    slope: float
    base: float = 1.0
    def at(self, v):
        return self.slope * v + self.base
    def launch(self, x, out):
        cyclic.over(len(x))(self, x, out)

@lang.extern(b"not linked here")
def twice(v: lang.f64) -> lang.f64:
    return 2 * v

def helper(v):
    return math.fabs(v) * SCALE

@kernel
def by_name(x: lang.Array, out: lang.Disjoint, n: lang.Const[int] = 4):
    i = index()
    block.sync()
    if i < n:
        out[i] = helper(x[i]) + TABLE[thread_idx.x] + WEIGHTS[1] * Sign.MINUS.value

@kernel
def cyclic(line, x, out):
    if (i := index()) < len(x):
        out[i] = Line(2.0).at(line.at(x[i]))

@dataclasses.dataclass(frozen=True)
class Shift:
    by: float

@kernel
def shifted(x, out):
    if (i := index()) < len(x):
        out[i] = x[i] + Shift(1.0).by

@kernel
def external(x):
    x[0] = twice(x[0])

@kernel
def refused(x: lang.Array):
    x[0] = 1  # as it was sent

def rebinding(scale, x, out):
    global SCALE
    by_name.over(4)(x, out)
    SCALE = scale
    by_name.over(4)(x, out)

def made(offset):
    @kernel
    def inner(f, x: lang.Array, out: lang.Disjoint):
        if (i := index()) < len(x):
            out[i] = f(x[i]) + offset
    return inner

def task(apply, factor):
    return lambda x, out: apply.over(len(x))(lambda v: helper(v) * factor, x, out)

tasks = {
    "by name": lambda x, out: by_name.over(4)(x, out),
    "made in a function": task(made(100), 2),
    "imported": task(sent_library.apply, 2),
    "dataclass": Line(3.0).launch,
    "shifted": lambda x, out: shifted.over(4)(x, out),
    "cyclic": cyclic,
    "external": external,
    "refused": refused,
    "rebinding": rebinding,
    "the kernel": by_name,
}
pickle.dump({name: cloudpickle.dumps(one) for name, one in tasks.items()}, sys.stdout.buffer)
"""

X = np.array([1.0, -2.0, 3.0, -4.0])
RESULTS = {
    "by name": [1, 14, 27, 40],
    "made in a function": [106, 112, 118, 124],
    "imported": [6, 12, 18, 24],
    "dataclass": [9, -9, 21, -21],
}


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "sent_library.py").write_text(LIBRARY)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        yield importlib.import_module("sent_library")
    del sys.modules["sent_library"]


def output_of(script, library):
    """Runs a script beside the library, and leaves another version in its place."""
    path = library.__file__.replace("sent_library", f"script{abs(hash(script))}")
    with open(path, "w") as file:
        file.write(script)
    run = subprocess.run([sys.executable, path], capture_output=True)
    assert run.returncode == 0, run.stderr.decode()
    with open(path, "w") as file:
        file.write(script.replace(" * ", " + ").replace("as it was sent", "edited"))
    return run.stdout


@pytest.fixture(scope="module")
def sent(library):
    return pickle.loads(output_of(SCRIPT, library))


@pytest.fixture
def translations(monkeypatch):
    calls, translate = [], dispatcher.translate
    monkeypatch.setattr(dispatcher, "translate", lambda *a: calls.append(a) or translate(*a))
    return calls


def result_of(task, *args):
    out = np.zeros(4)
    task(*args, X, out)
    return out.tolist()


@pytest.mark.parametrize("protocol", [2, 5])
@pytest.mark.parametrize("pickler", [pickle, cloudpickle])
def test_an_importable_kernel_goes_by_name(library, pickler, protocol):
    for kernel in (library.apply, library.Box.inside):
        assert pickle.loads(pickler.dumps(kernel, protocol)) is kernel


def test_a_kernel_of_an_importable_function_keeps_its_settings(library):
    kernel, out = pickle.loads(pickle.dumps(library.renamed)), np.zeros(2)
    kernel.configure(1)(out)
    assert (kernel.block, out.tolist()) == ((2, 1, 1), [5, 5])


def test_a_module_can_be_registered_to_go_by_value(library):
    cloudpickle.register_pickle_by_value(library)
    try:
        kernel = pickle.loads(cloudpickle.dumps(library.apply))
    finally:
        cloudpickle.unregister_pickle_by_value(library)
    assert kernel is not library.apply
    assert result_of(kernel.over(4), abs) == [1, 2, 3, 4]


def test_plain_pickle_refuses_a_local_kernel_as_it_does_a_function():
    @ox.kernel
    def local(out): ...

    with pytest.raises((AttributeError, pickle.PicklingError), match=r"<locals>\.local"):
        pickle.dumps(local)


def test_a_copy_is_the_kernel_itself(library):
    kernel = ox.kernel(lambda out: None)
    assert copy.copy(kernel) is kernel
    assert copy.deepcopy({"k": library.apply})["k"] is library.apply


@pytest.mark.filterwarnings("error:kernel .* keeps recompiling")
@pytest.mark.parametrize("name", RESULTS)
def test_tasks_run_from_the_text_that_was_sent_and_compile_once(sent, translations, name):
    assert result_of(pickle.loads(sent[name])) == RESULTS[name]
    translations.clear()
    for _ in range(20):
        assert result_of(pickle.loads(sent[name])) == RESULTS[name]
    assert not translations


def test_a_build_serves_later_copies_though_its_class_was_unpickled_meanwhile(
    sent, translations, monkeypatch
):
    translate = dispatcher.translate

    def interrupted(*arguments):
        translation = translate(*arguments)
        pickle.loads(sent["shifted"])  # It gives the same class new copies of its methods.
        return translation

    monkeypatch.setattr(dispatcher, "translate", interrupted)
    for _ in range(3):
        task, _another = (pickle.loads(sent["shifted"]) for _ in range(2))
        assert result_of(task) == [2, -1, 4, -3]
    assert len(translations) == 1


def test_a_kernel_whose_function_leads_back_to_it(sent):
    kernel = pickle.loads(sent["cyclic"])
    line = kernel.__wrapped__.__globals__["Line"]
    assert line.launch.__globals__["cyclic"] is kernel
    assert result_of(line(3.0).launch) == RESULTS["dataclass"]


def test_a_kernel_that_calls_cpp(sent):
    x = np.array([4.0])
    pickle.loads(sent["external"]).over(1, 1, device="cpu")(x)
    assert x[0] == 8


def test_a_kernel_can_be_passed_on(sent):
    data = cloudpickle.dumps(pickle.loads(sent["made in a function"]))
    code = f"import pickle, sys, numpy as np; out = np.zeros(4); x = np.array({X.tolist()})\n"
    code += "pickle.load(sys.stdin.buffer)(x, out); print(*out.astype(int))"
    assert subprocess.check_output([sys.executable, "-c", code], input=data) == b"106 112 118 124\n"


def test_each_copy_follows_its_own_names(sent):
    for scale in (5, 7, 5):
        expected = (np.abs(X) * scale + [-2, 8, 18, 28]).tolist()
        assert result_of(pickle.loads(sent["rebinding"]), scale) == expected
    first, second = (pickle.loads(sent["the kernel"]) for _ in range(2))
    assert result_of(first.over(4)) == result_of(second.over(4)) == RESULTS["by name"]
    second.__wrapped__.__globals__["TABLE"][:] = 0
    assert result_of(second.over(4)) == [1, 4, 7, 10]
    second.__wrapped__.__globals__["WEIGHTS"][1] = 0
    assert result_of(second.over(4)) == [3, 6, 9, 12]
    assert result_of(first.over(4)) == RESULTS["by name"]


def test_a_copy_follows_the_names_of_imported_modules(sent, library, monkeypatch):
    assert result_of(pickle.loads(sent["imported"])) == RESULTS["imported"]
    monkeypatch.setattr(library, "OFFSET", 1)
    assert result_of(pickle.loads(sent["imported"])) == [7, 13, 19, 25]


def test_a_kernel_does_not_keep_every_tasks_function(sent, library):
    for _ in range(150):
        result_of(pickle.loads(sent["imported"]))
    assert len(library.apply.specializations) < 100


def test_annotations_still_hold_and_errors_quote_the_text_that_was_sent(sent):
    with pytest.raises(ox.CompileError, match=r"script\d+\.py@\w+:\d+, in refused\n.*was sent"):
        pickle.loads(sent["refused"])[1, 1](X)


def test_a_function_with_no_text_here_is_refused(library):
    script = "import sys, cloudpickle\ncloudpickle.dump(lambda v: v * 7, sys.stdout.buffer)\n"
    function = pickle.loads(output_of(script, library))
    with pytest.raises(ox.CompileError, match=r"by value, from line 2 of .*script|no longer holds"):
        result_of(library.apply.over(4), function)
    with open(function.__globals__["__file__"], "w") as file:
        file.write(script)
    assert result_of(library.apply.over(4), function) == (X * 7).tolist()


NOTEBOOK = """
from IPython.core.interactiveshell import InteractiveShell

shell = InteractiveShell.instance()
for cell in [
    "import sys, cloudpickle, oxide.lang as ox",
    "password = 'hunter' + '2'",
    "def shift(v): return v + 11",
    "@ox.kernel\\ndef apply(f, x, out):\\n    i = ox.index()\\n    out[i] = shift(f(x[i]))",
    "def shift(v): return v + 12",
    "task = lambda x, out: apply[1, 4](lambda v: -v, x, out)",
    "cloudpickle.dump(task, sys.stdout.buffer)",
]:
    shell.run_cell(cell, store_history=True).raise_error()
"""


def test_notebook_cells(tmp_path, monkeypatch):
    pytest.importorskip("IPython")
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    data = subprocess.check_output([sys.executable, "-c", NOTEBOOK])
    assert result_of(pickle.loads(data)) == [11, 14, 9, 16]
    assert b"hunter" not in data


def test_a_local_class_passed_as_an_argument():
    @dataclass
    class Counter:
        start: int

        @property
        def next(self):
            return self.start + 1

    @ox.kernel
    def read(counter, out):
        out[0] = counter.next + Counter(10).next

    for start in (1, 2):
        kernel, counter = pickle.loads(cloudpickle.dumps((read, Counter(start))))
        kernel[1, 1](counter, out := np.zeros(1))
        assert out[0] == start + 12


SPAWN = """
import multiprocessing, numpy as np, oxide.lang as ox

@ox.kernel
def fill(out):
    out[0] = 7

def work(kernel):
    kernel[1, 1](out := np.zeros(1))
    return kernel is fill, out.item()

if __name__ == "__main__":
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(work, [fill]))
"""


def test_multiprocessing_sends_a_scripts_kernel_by_name(library):
    assert output_of(SPAWN, library) == b"(True, 7.0)\n"
