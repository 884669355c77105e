"""Lists what Oxide supports for good, one name to a line. Run it to rewrite `public_surface.txt`.

It leaves out annotations and whatever Python generates, which differ between versions. The API
reference reads the tables here too.
"""

import ast
import functools
import importlib
import inspect
import textwrap
import typing
from pathlib import Path

import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir
from oxide.codegen import jit
from oxide.codegen.frontend.context import Options
from oxide.codegen.jit.exporting import Export
from oxide.codegen.jit.tuning.results import Trial
from oxide.codegen.jit.tuning.tuned_kernel import TunedLaunch
from oxide.lang.groups.warp import ActiveLanes
from oxide.runtime.abi import ArraySpec
from oxide.runtime.bundles.function import BundledFunction
from oxide.runtime.bundles.kernel import BundledKernel
from oxide.runtime.host import KernelProvider

PINNED = Path(__file__).with_suffix(".txt")

MODULES = {"ox": "oxide.lang", "rt": "oxide.runtime", "ok": "oxide.kernels", "ir": "oxide.ir"}
"""The modules that their `__all__` names are public too."""

RESULTS = {
    "ox.export(...)": Export,
    "ox.extern(...)(function)": jit.Extern,
    "ox.warp.active()": ActiveLanes,
    "ox.TunedKernel.over(...)": TunedLaunch,
    "ox.Tuning.trials[n]": Trial,
    "rt.ArrayView.spec": ArraySpec,
    "rt.Bundle[name]": BundledKernel,
    "rt.Bundle[function]": BundledFunction,
}
"""Classes that have no public name, and how one gets an instance."""

MADE_BY_OXIDE = {
    *(ox.Fragment, ox.Kernel, ox.MBarrier, ox.Specialization, ox.Tile),
    *(ox.TunedKernel, ox.Tuning, rt.ArrayView, rt.Device, rt.DeviceArray, rt.Graph, rt.Launch),
    *(ir.Type, ir.dialects.Definition, *RESULTS.values()),
}
"""Their constructors are not public."""

INTERNAL = {
    ArraySpec: ("narrow",),
    KernelProvider: ("describe_call", "guard_arguments", "select_checked_image", "select_image"),
}
"""Members that join Oxide's own packages, though they have no underscore."""

_NOT_PROTOCOLS = {
    *("__init__", "__post_init__", "__del__", "__dir__", "__repr__", "__str__"),
    *("__reduce__", "__reduce_ex__", "__setstate__"),
}
_FIELD = object()


def entries():
    """Each public name as a user writes it, with its object."""
    for label, module in MODULES.items():
        yield from _within(label, importlib.import_module(module))
    for label, cls in RESULTS.items():
        yield from _members(label, cls)


def text():
    found = list(entries())
    labels = {id(value): label for label, value in reversed(found)}
    return "".join(f"{label}{_described(value, labels)}\n" for label, value in found)


def is_ours(value):
    return str(getattr(value, "__module__", "")).startswith("oxide.")


def internal_members(cls):
    return [name for base in cls.__mro__ for name in INTERNAL.get(base, ())]


def _within(prefix, module):
    yield prefix, module
    for name in sorted(module.__all__):
        label, value = f"{prefix}.{name}", getattr(module, name)
        if inspect.ismodule(value):
            yield from _within(label, value)
            continue
        yield label, value
        if inspect.isclass(value) and is_ours(value):
            yield from _members(label, value)
        elif type(value).__module__.startswith("oxide.lang."):
            yield from _members(label, type(value))


def _members(prefix, cls):
    members = {}
    for base in filter(is_ours, reversed(cls.__mro__)):
        fields, methods = _written_in(base)
        members |= dict.fromkeys(fields, _FIELD)
        members |= {name: getattr(base, name) for name in methods if name in vars(base)}
    for name, member in sorted(members.items()):
        is_protocol = name.startswith("__") and callable(member) and name not in _NOT_PROTOCOLS
        if (is_protocol or not name.startswith("_")) and name not in internal_members(cls):
            yield f"{prefix}.{name}", member


@functools.cache
def _written_in(cls):
    """The fields and the methods in a class's source, with those that it assigns to `self`."""
    (node,) = ast.parse(textwrap.dedent(inspect.getsource(cls))).body
    methods = {child.name for child in node.body if isinstance(child, ast.FunctionDef)}
    declared = [child for child in node.body if isinstance(child, ast.Assign | ast.AnnAssign)]
    fields = set()
    for part in ast.walk(node):
        match part:
            case ast.Attribute(ast.Name("self"), name, ast.Store()):
                fields.add(name)
    for part in (part for child in declared for part in ast.walk(child)):
        match part:
            case ast.Name(name, ast.Store()):
                (methods if name.startswith("__") else fields).add(name)
    return fields, methods


def _described(value, labels):
    if inspect.isclass(value) and not is_ours(value):
        return f" is {value.__module__}.{value.__name__}"
    if inspect.isclass(value):
        public = [base for base in value.__mro__[1:] if id(base) in labels or _is_error(base)]
        parent = f" extends {labels.get(id(public[0]), public[0].__name__)}" if public else ""
        is_made = value not in MADE_BY_OXIDE and not _is_error(value)
        return f"{_signature(value, labels) if is_made else ''}: class{parent}"
    if inspect.isfunction(value) or inspect.ismethod(value):
        return _signature(value, labels)
    return ": module" if inspect.ismodule(value) else ""


def _is_error(cls):
    return issubclass(cls, BaseException)


def _signature(function, labels):
    parameters = list(inspect.signature(function).parameters.values())
    if function is ox.kernel:
        parameters[-1:] = _kernel_settings()
    bare = [
        parameter.replace(annotation=parameter.empty, default=_shown(parameter.default, labels))
        for parameter in parameters
        if parameter.name != "self"
    ]
    return str(inspect.Signature(bare))


def _kernel_settings():
    settings = inspect.signature(typing.get_overloads(ox.kernel)[0]).parameters["settings"]
    (names,) = typing.get_args(settings.annotation)
    return [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=getattr(Options, name))
        for name in names.__annotations__
    ]


class _Verbatim(str):
    __repr__ = str.__str__


def _shown(default, labels):
    if default is inspect.Parameter.empty or type(default) in (type(None), bool, int, float, str):
        return default
    if id(default) in labels:
        return _Verbatim(labels[id(default)])
    return _Verbatim(getattr(default, "__name__", repr(default)))


if __name__ == "__main__":
    PINNED.write_text(text(), "utf-8")
