"""Finds a build without running the compiler: by its structural key, and then its stored guards.

On disk, a key has an *index* of its latest few builds, each with its stored guards. The build whose
guards hold is an entry of its own, named by its digest. Processes that add to one index at once may
lose an addition, which only costs a later compilation.

The builds of unpickled functions are kept in memory too. A Dask worker unpickles new functions,
with new globals, for every task. Each copy must follow its own globals, so it takes the build of an
earlier copy with guards of its own.
"""

import contextlib
import copy
import dataclasses
import functools
import hashlib
import json
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

import numpy as np

from oxide import ir
from oxide.codegen import cache
from oxide.codegen.frontend.context import Options
from oxide.codegen.frontend.evaluator import Outline, warn_of_divergence
from oxide.codegen.frontend.guards import Guards, cell_contents
from oxide.codegen.frontend.signature import Argument
from oxide.codegen.frontend.source.texts import is_copy
from oxide.codegen.jit import stored_guards
from oxide.codegen.jit.examples import Example, is_length
from oxide.codegen.jit.preloading import loading_llvm
from oxide.codegen.jit.specialization import Specialization, back_end_of
from oxide.codegen.jit.stored_guards import read_operand, write_operand
from oxide.codegen.jit.structural_key import Keys, UnstorableError
from oxide.codegen.target import Target
from oxide.ir.shape_guards import ShapeGuard
from oxide.runtime import BoundedCache, BundleError
from oxide.runtime.abi import KernelImage
from oxide.runtime.abi.signature import Compound, Fixed
from oxide.runtime.bundles.images import read_image, write_image
from oxide.runtime.bundles.values import Field
from oxide.runtime.host_stack import on_deep_stack

T = TypeVar("T")

_KEPT = 64
_KEPT_PER_KEY = 16
_GRID = [("grid_dim", axis) for axis in range(3)]
_SHORT = 64
_MOST_ALIGNED = 1024


class Subject(NamedTuple):
    """What the frontend is given."""

    function: FunctionType
    arguments: tuple[Argument, ...]
    target: Target
    options: Options


class _Record(NamedTuple):
    """One line of an index."""

    guards: list[Any]
    references: Any
    """An operand: the part of the result that may hold the user's objects."""
    shape_guards: Any = None
    content: Any = None
    """The name of the build's entry. In memory, the build itself."""


_of_copies = BoundedCache[str, list[_Record]](_KEPT)


def find_or_build(
    subject: Subject, example: Example, build: Callable[[], Specialization], variety: str
) -> Specialization:
    """What `build` would give, or an earlier build that is as good. Needs the compiler's lock.

    `variety` names whatever else `build` depends on.
    """
    if "oxide.ir.passes" in sys.modules and ir.passes.DEFAULT_PASSES != ir.passes.STANDARD_PASSES:
        return build()
    lookup = _Lookup(subject, (example[1:], variety), _likeness(example))

    def bind(found: Specialization, guards: Guards, references: Any) -> Specialization:
        named_arrays, raised, found._result_type = references
        found._image = _raising(found._image, raised)
        found._attach(subject.arguments, subject.target, example, guards, named_arrays)
        return found

    def share(record: _Record, guards: Guards, references: Any) -> Specialization | None:
        shared = bind(copy.copy(record.content), guards, references)
        shared._is_shared = True
        return shared if shared._guards_hold(example) else None

    def load(record: _Record, guards: Guards, references: Any) -> Specialization | None:
        if (content := cache.read(record.content)) is None:
            return None
        loaded = bind(_decode(content, lookup.keys), guards, references)
        if not loaded._guards_hold(example):
            return None
        keep(record, loaded)
        return loaded

    def keep(record: _Record, found: Specialization) -> None:
        if lookup.keys.has_copies:
            earlier = _of_copies.get(lookup.key, [])[: _KEPT_PER_KEY - 1]
            _of_copies.put(lookup.key, [record._replace(content=found), *earlier])

    def suits(record: _Record) -> bool:
        """A guard on another quantity may be on a named array, which only the build knows."""
        known = example.quantities
        guards = (ShapeGuard(*guard) for guard in read_operand(record.shape_guards, lookup.keys))
        return all(each.holds(known) for each in guards if known.keys() >= dict(each.terms).keys())

    if found := lookup.find(_of_copies.get(lookup.key, ()), share, suits):
        return found
    if found := lookup.find(lookup.index(), load, suits):
        warn_of_divergence(found._warnings)
        return found
    with loading_llvm():
        built = build()
    raised = tuple((site.exception, site.arguments) for site in built._image.sites)
    references = built._selection.named_arrays, raised, built._result_type
    if record := lookup.record(built._guards, references):
        shape_guards = write_operand(tuple(map(tuple, built._shape_guards)), lookup.keys)
        keep(record := record._replace(shape_guards=shape_guards), built)
        if lookup.place and (content := _encode(built, lookup.keys)):
            cache.write(name := hashlib.sha256(content).hexdigest(), content)
            lookup.add(record._replace(content=name))
    built._guards.drop_notes()
    return built


def find_outline(subject: Subject, evaluate: Callable[[], tuple[Outline, Guards]]) -> Outline:
    """Likewise, for what `Kernel.compile` must know before it can choose an example."""
    lookup = _Lookup(subject, "outline")
    outline: Outline | None = lookup.find(lookup.index(), lambda _, guards, outline: outline)
    if outline is None:
        outline, guards = evaluate()
        if record := lookup.record(guards, outline):
            lookup.add(record)
    return outline


class _Lookup:
    """One search for a subject's result, which stores the result if it has to be made."""

    def __init__(self, subject: Subject, detail: object, likeness: object = None) -> None:
        # The kernels of one factory differ only in what they capture, and may be many.
        captured = tuple(map(cell_contents, subject.function.__closure__ or ()))
        self._keyed = subject, captured, detail
        self.key = self._restart()
        self._start = self.keys.copy()
        self._target, self._likeness, self._settings = subject.target, likeness, cache.settings()

    @functools.cached_property
    def place(self) -> str | None:
        """The name of the index, or `None` if the disk is not to be used."""
        target = self._target
        if not self.key or target.is_checked or not cache.is_on():
            return None
        if not (installed := cache.installation()):
            return None
        processor = None if target.is_gpu else on_deep_stack(back_end_of, target).host()
        return f"{installed} {self._settings} {self.key} {self._likeness} {processor}"

    def _restart(self) -> str:
        self.keys = Keys()
        try:
            return self.keys.of(self._keyed)
        except Exception:  # The frontend may never touch the object whose code has raised.
            return ""

    def _lines(self) -> list[bytes]:
        # So the first kernel of all digests Oxide's files later, while the driver assembles it.
        if cache.is_empty() or not self.place:
            return []
        return (cache.read(self.place) or b"").splitlines()

    def index(self) -> Iterator[_Record]:
        for line in self._lines():
            try:
                yield _Record(*json.loads(line))
            except (ValueError, TypeError, RecursionError):
                continue

    def find(
        self,
        records: Iterable[_Record],
        use: Callable[[_Record, Guards, Any], T | None],
        suits: Callable[[_Record], bool] = lambda record: True,
    ) -> T | None:
        """`use` the first record whose guards hold, with live guards and its references."""
        for record in records:
            self.keys = keys = self._start.copy()
            # If a reader raises, compiling will meet that too, and report it properly.
            with contextlib.suppress(Exception), np.errstate(all="ignore"):
                guards = stored_guards.replay(record.guards, keys) if suits(record) else None
                if guards is not None:
                    found = use(record, guards, read_operand(record.references, keys))
                    if found is not None:
                        return found
        return None

    def record(self, guards: Guards, references: Any) -> _Record | None:
        """`None` if there is no stored form, or if something changed while the compiler ran."""
        if not self.key or self._restart() != self.key:
            return None
        try:
            stored = stored_guards.store(guards, self.keys)
            operand = write_operand(references, self.keys, copy=True)
            record = _Record(*json.loads(json.dumps([stored, operand])))
        except Exception:  # Mostly `UnstorableError`, but making a key can run a user's property.
            return None
        return self.find([record], lambda *_: record)

    def add(self, record: _Record) -> None:
        if self.place and cache.is_unedited():
            lines = dict.fromkeys([json.dumps(record).encode(), *self._lines()])
            cache.write(self.place, b"\n".join([*lines][:_KEPT_PER_KEY]))


def _likeness(example: Example) -> tuple[Any, ...]:
    """What two examples must share for one's build to serve the other, if its shape guards hold.

    The guards alone make that right. But a build for an awkward launch assumes little, and so would
    serve every later one, slowly. Compiling turns on short lengths, alignment, 32-bit ranges, and
    which quantities are equal to or greater than others. Of the grid, its size class is enough.
    """
    known = {
        name: n
        for name, n in example.quantities.items()
        if name not in _GRID and not is_length(name)
    }
    ranks = {number: at for at, number in enumerate(sorted({*known.values()}))}
    return tuple(
        (name, n)
        if abs(n) <= _SHORT
        else (name, ranks[n], min(n & -n, _MOST_ALIGNED), n >> 31 == 0)
        for name, n in known.items()
    )


def _raising(image: KernelImage, raised: Sequence[tuple[Any, Any]]) -> KernelImage:
    """`image` with this exception class and these arguments at each site."""
    pairs = list(zip(image.sites, raised, strict=True))
    if all(site.exception is cls and site.arguments is args for site, (cls, args) in pairs):
        return image
    sites = tuple(site._replace(exception=cls, arguments=args) for site, (cls, args) in pairs)
    return dataclasses.replace(image, sites=sites)


def _encode(build: Specialization, keys: Keys) -> bytes | None:
    """A line of JSON, the machine code, and the compressed stages; `None` if a part would be lost.

    The image is in a bundle's form, without its exceptions, which are references. A linked kernel
    is left out, since finding the linker's version takes as long as the frontend.
    """
    if build._image.format == "cubin":
        return None
    image = _raising(build._image, [(None, None)] * len(build._image.sites))
    try:
        facts = {n: write_operand(getattr(build, n), keys, copy=True) for n in build._facts}
        head = json.dumps([image.name, write_image(image), len(image.code), facts]).encode()
        content = b"".join([head, b"\n", image.code, zlib.compress(build._stages(), 1)])
        decoded = _decode(content, keys)._image
    except (UnstorableError, BundleError, TypeError, ValueError):
        return None
    return content if vars(decoded) | {"explain": image.explain} == vars(image) else None


def _decode(content: bytes, keys: Keys) -> Specialization:
    head, _, rest = content.partition(b"\n")
    name, image, length, facts = json.loads(head)
    build = Specialization.__new__(Specialization)
    vars(build).update({name: read_operand(fact, keys) for name, fact in facts.items()})
    build._code, stages = rest[:length], rest[length:]
    build._stages = lambda: zlib.decompress(stages)
    read = read_image(Field(image), name, build._code)
    build._image = dataclasses.replace(read, explain=build._explainer())
    return build


def forget_old_copies(specializations: dict[tuple[Any, str], Any]) -> None:
    """Evict the oldest signatures that hold copies of functions, since each copy adds one."""
    if len(specializations) > _KEPT:
        for key in [key for key in specializations if any(map(_passes_copy, key[0]))][:-_KEPT]:
            del specializations[key]


def _passes_copy(node: Any) -> bool:
    if isinstance(node, Fixed):
        return isinstance(node.value, FunctionType) and is_copy(node.value.__globals__)
    return isinstance(node, Compound) and (
        (node.form == "function" and is_copy(node.facts[1].object))
        or any(map(_passes_copy, node.parts))
    )
