"""One process of `test_warm_start.py`: `python across_processes.py GROUP first|second FOLDER`.

It imports the compiler once, and runs each step in a fork that has not compiled it.
"""

import builtins
import contextlib
import gc
import importlib
import io
import json
import os
import re
import sys
import traceback
import warnings
from pathlib import Path

import numpy as np
import pytest

import oxide.lang as ox
import oxide.runtime as rt
from oxide.codegen.jit import dispatcher

PRELUDE = """\
import collections, dataclasses, enum, functools, math, operator, os, sys, types, typing
import numpy as np, oxide.lang as ox
from dataclasses import dataclass, field
"""

# A statement of the kernel, and the module that it imports, with `<<before|after>>` where that is
# edited. No launch checks most of these things, since they cannot change within a process.
EDITS = {
    "a helper": ("out[0] = f()", "def f(): return <<1|2>>"),
    "a lambda beside another": (
        "out[0] = f()",
        "f = (lambda: 1, lambda: 2)[int(os.environ['STEP'])]",
    ),
    "a closure": ("out[0] = f()", "f = (lambda n: lambda: n)(1 + int(os.environ['STEP']))"),
    "a line": ("f()", "<<|\n>>def f(): raise ValueError"),
    "an assert's text": ("f(out)", "def f(x): assert x[0] == <<1 + 2|2 + 1>>"),
    "a parameter's annotation": ("f(out)", "def f(x: <<ox.Mut  |ox.Array>>): x[0] = 1"),
    "an alias in an annotation": (
        "f(out)",
        "A = (ox.Mut, ox.Array)[int(os.environ['STEP'])]\ndef f(x: 'A'): x[0] = 1",
    ),
    "a field's access": (
        "P(out).x[0] = 1",
        "A = ox.<<Mut|Array>>\n@dataclass\nclass P:\n x: 'A'",
    ),
    "a field's type": (
        "a = np.zeros(1, P); a[0] = P(0.1); out[0] = a[0].x",
        "T = ox.<<f32|f64>>\n@dataclass(frozen=True)\nclass P:\n x: 'T'",
    ),
    "the order of fields": ("out[0] = P(1, 2).a", "P = collections.namedtuple('P', '<<a b|b a>>')"),
    "a field's factory": (
        "out[0] = len(P().x) + (type(P().x) is list)",
        "@dataclass\nclass P:\n x: int = field(default_factory=<<list|dict>>)",
    ),
    "a field that is compared": (
        "out[0] = P(1, 2) == P(1, 3)",
        "@dataclass\nclass P:\n x: int\n y: int = field(compare=<<True|False>>)",
    ),
    "a frozen field in a tuple": (
        "out[0] = (p if out[0] == 0 else P((Q(5),))).x[0].y",
        "@dataclass(frozen=True)\nclass Q:\n y: int\n"
        "@dataclass(frozen=True)\nclass P:\n x: tuple\np = P((Q(<<1|2>>),))",
    ),
    "an enum's members": ("out[0] = len(E)", "E = enum.Enum('E', 'a b<<| c>>')"),
    "an enum's values": ("out[0] = sum(e + 0 for e in E)", "E = enum.IntEnum('E', {'a': <<1|2>>})"),
    "a class's name": ("print(P(out[0]))", "P = collections.namedtuple('<<P|Q>>', 'a')"),
    "a base class": ("out[0] = isinstance(B(), A)", "class A: pass\nclass B<<|(A)>>: pass"),
    "a property": (
        "out[0] = p.x",
        "class P:\n x = property(operator.attrgetter('<<a|b>>'))\n a, b = 1, 2\np = P()",
    ),
    "a partial": ("out[0] = f(1)", "f = functools.partial(operator.add, <<1|2>>)"),
    "a getter": ("out[0] = f((5, 6))", "f = operator.itemgetter(<<0|1>>)"),
    "a cached function": ("out[0] = f(2.5)", "f = functools.cache(math.<<floor|ceil>>)"),
    "an intrinsic": ("out[0] = f(out[0] + 5, 1, 2)", "f = <<np.clip|ox.fma>>"),
    "a table": ("out[0] = T[int(out[0])]", "T = ox.ConstantTable([<<1|2>>, 3])"),
    "a long list": ("out[0] = T[int(out[0]) + 700]", "T = [*range(999)]; T[700] = <<1|2>>"),
    "a nested list": ("out[0] = L[1][0]", "L = [1, [<<2|3>>]]"),
    "a list that a call reads": ("out[0] = math.fsum(L)", "L = [1.0<<|, 2.0>>]"),
    "a list made into a set": ("out[0] = 5.0 in frozenset(L)", "L = [1.0<<|, 5.0>>]"),
    "a deque's truth": ("out[0] = bool(Q)", "Q = collections.deque(<<|[1]>>)"),
    "a list of fields": ("out[0] = np.zeros(1, L).itemsize", "L = [('a', 'i4')<<|, ('b', 'i4')>>]"),
    "nested dicts": ("out[0] = A == B", "A, B = {'a': [1]}, {'a': [1<<|, 1>>]}"),
    "a keyword's default": ("out[0] = f()", "def f(*, k=int(os.environ['STEP'])): return k"),
    "a partial's keyword": (
        "out[0] = f()",
        "f = functools.partial(lambda k: k, k=int(os.environ['STEP']))",
    ),
    "replaced code": (
        "out[0] = f()",
        "def f(): return 1\ndef g(): return 2\nif int(os.environ['STEP']): f.__code__ = g.__code__",
    ),
    "the kernel's own closure": ("out[0] = captured", ""),
    "a stand-in for a dtype": (
        "out[0] = np.zeros(1, D).itemsize",
        "D = types.SimpleNamespace(dtype=np.dtype('<<f4|f8>>'))",
    ),
    "an integer's limits": ("out[0] = np.iinfo(T).max", "T = np.<<int8|int16>>"),
    "a narrow float": ("out[0] = T(out[0] + 0.3)", "T = ox.<<bf16|f8e4m3>>"),
    "a zero's sign": ("out[0] = math.copysign(1, Z)", "Z = <<|->>0.0"),
    "a number's type": ("out[0] = N * 100", "N = np.<<u|>>int8(2)"),
    "an int's subclass": ("out[0] = N", "class I(int): pass\nN = I(<<1|2>>)"),
    "a dtype": ("out[0] = np.zeros(1, D).itemsize", "D = np.dtype([('a', '<<i4|i8>>')])"),
    "a dtype of PyTorch's": (
        "out[0] = np.zeros(1, D).itemsize",
        "D = type('dtype', (), {'__module__': 'torch', '__str__': ''.join(["
        "'torch.', '<<int8|int16>>']).__str__})()",
    ),
    "one object or two": ("out[0] = A is B", "A = object(); B = <<A|object()>>"),
    "one NaN or two": ("out[0] = A in (B,)", "A = float('nan'); B = <<A|float('nan')>>"),
    "one array or two": ("out[0] = A[0] + B[0]", "A = np.ones(1); B = <<A|np.zeros(1)>>"),
    "a set's elements": ("out[0] = int in S", "S = frozenset({str, float, <<int|bytes>>})"),
    "an exception's base": ("raise E('no')", "class E(<<KeyError|OSError>>): pass"),
    "an exception's argument": (
        "raise E(K.a, out[0])",
        "K = enum.Enum('K', {'a': <<1|2>>})\nclass E(Exception):\n"
        " def __str__(self): return f'{self.args[0].value} {self.args[0] is K.a} {self.args[1]}'",
    ),
    "a stream": ("print(1, file=F)", "F = sys.std<<out|err>>"),
    "a warning's line": (
        "f(out)",
        "<<|\n>>def f(x):\n if ox.thread_idx.x < x[0]:\n  ox.block.sync()\n x[0] = 1",
    ),
    "a patched global of Oxide's": (
        "out[0] = ox.block.size",
        "<<|sys.modules['oxide.lang.groups.ranks'].block_size = lambda: 7>>",
    ),
    "a patched class of Oxide's": (
        "out[0] = len(T)",
        "T = ox.ConstantTable([1, 2]); <<|ox.ConstantTable.__len__ = lambda self: 7>>",
    ),
}

# These depend on the process itself.
UNSTABLE = {
    "a hash": "out[0] = hash('text') % 1000003",
    "a set's order": "print(*{'ab', 'cd', 'ef', 'gh', 'ij', 'kl'})",
}

MAIN = """\
from neighbour import *
def make(captured):
    @ox.kernel
    def kernel(out):
        {}
    return kernel
kernel = make(int(os.environ["STEP"]))
"""

translations = []


def forked(step, *args):
    """What `step` gives in a new process, and whether that ran the frontend."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            os.write(writing, json.dumps([step(*args), bool(translations)]).encode())
        except BaseException:
            os.write(writing, json.dumps([traceback.format_exc(), None]).encode())
        finally:
            os._exit(0)
    os.close(writing)
    with open(reading) as pipe:
        result = json.load(pipe)
    os.waitpid(child, 0)
    return result


def run_program(folder, statement, module, step):
    """All that a user could see of one launch."""
    folder.mkdir(exist_ok=True)
    text = re.sub(r"<<(.*?)\|(.*?)>>", lambda both: both[1 + step], module, flags=re.S)
    (folder / "neighbour.py").write_text(f"{PRELUDE}{text}\n")
    (folder / "main.py").write_text(MAIN.format(statement))
    sys.path.insert(0, str(folder))
    os.environ["STEP"] = str(step)
    out, raised, printed = np.zeros(1), None, (io.StringIO(), io.StringIO())
    with (
        warnings.catch_warnings(record=True, action="always") as caught,
        contextlib.redirect_stdout(printed[0]),
        contextlib.redirect_stderr(printed[1]),
    ):
        kernel = importlib.import_module("main").kernel
        try:
            kernel[1, 1](out)
        except Exception as error:
            raised = repr([type(error).__mro__, str(error), getattr(error, "__notes__", None)])
    warned = [(str(one.message), one.filename, one.lineno) for one in caught]
    return out[0], raised, [stream.getvalue() for stream in printed], warned


def run_change(function, change, when):
    """The kernel's values and Python's own, with the change made never, `first` or `later`."""
    patch = pytest.MonkeyPatch()

    @ox.kernel
    def evaluate(out):
        out[0] = function()

    def both():
        evaluate[1, 1](out := np.zeros(1))
        return out[0], float(function())

    if when == "first":
        change(patch)
    values, is_warm = [both()], not translations
    if when == "later":
        change(patch)
        values.append(both())
    return values, is_warm


def fill(out, a=1, *, b=10):
    out[0] = a + b


def successor(out, a=1, *, b=10):
    out[0] = a * b


OWN_CHANGES = {
    "a default": (lambda: setattr(fill, "__defaults__", (2,)), 12),
    "a keyword's default": (lambda: fill.__kwdefaults__.update(b=20), 21),
    "its code": (lambda: setattr(fill, "__code__", successor.__code__), 10),
}


def run_own_change(change, when):
    """What `fill` gives, with a change to the function itself made never, `first` or `later`."""
    kernel = ox.kernel(fill)

    def launched():
        kernel[1, 1](out := np.zeros(1))
        return out[0]

    if when == "first":
        change()
    values, is_warm = [launched(), launched()], not translations
    if when == "later":
        change()
    return [*values, launched()], is_warm


def own_changes(is_first, folder):
    for name, (change, _) in OWN_CHANGES.items():
        whens = ["never"] if is_first else ["later", "first"]
        yield name, [forked(run_own_change, change, when)[0] for when in whens]


def run_routine(step):
    """A routine's results: as recorded, with a named array's new content, and with a new name."""
    following = importlib.import_module("test_following_names")
    launch, names = following.adder()
    names.step = step
    routine = following.recorded(launch, follow_names=True)

    def repeated():
        made = routine.repeat_if_usual([rt.full(2, 100, "i4")])
        return made and made[1].to_numpy().tolist()

    results = [repeated()]
    names.table[1] = 20
    results.append(repeated())
    names.step += 1
    return [*results, repeated()]


def routines(is_first, folder):
    for step in [1] if is_first else [1, 2]:
        yield step, forked(run_routine, step)


def edits(is_first, folder):
    for number, (name, program) in enumerate(EDITS.items()):
        place, steps = folder / str(number), [0] if is_first else [0, 1]
        yield name, [forked(run_program, place, *program, step) for step in steps]
    for name, statement in UNSTABLE.items():
        yield name, forked(run_program, folder / name, statement, "", 0)


def changes(is_first, folder):
    """The cases of the tests of staleness within one process."""
    names, host = map(importlib.import_module, ("test_never_stale", "test_host_state"))
    builtins.GAIN, sys.modules["swapped"] = 1, host.module(1)
    cases = {name: (names.everything, change) for name, change in names.CHANGES.items()}
    for name, case in (cases | host.CASES).items():
        whens = ["never"] if is_first else ["first", "later"]
        yield name, [forked(run_change, *case, when)[0] for when in whens]


if __name__ == "__main__":
    ox.kernel(lambda x: x.fill(ox.index()))[1, 1](np.zeros(1))  # Loads LLVM.
    importlib.import_module("ml_dtypes")
    translate = dispatcher.translate
    dispatcher.translate = lambda *args: translations.append(1) or translate(*args)
    gc.freeze()
    group = {one.__name__: one for one in (edits, changes, own_changes, routines)}[sys.argv[1]]
    json.dump(dict(group(sys.argv[2] == "first", Path(sys.argv[3]))), sys.stdout)
