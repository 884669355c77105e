"""Compiles the variants that a bundle holds of a kernel, from the signatures given for it."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from oxide.codegen.aot.compiling import Formats, Report, compile_all
from oxide.codegen.aot.signatures import bind_signature
from oxide.codegen.errors import CompileError
from oxide.codegen.frontend.guards import reader
from oxide.codegen.jit.arguments import Spec, spec
from oxide.codegen.jit.dispatcher import Kernel
from oxide.codegen.jit.examples import Example, lengths_of, typical_example
from oxide.codegen.jit.parameters import Parameters
from oxide.codegen.jit.specialization import (
    Specialization,
    without_frames,
)
from oxide.codegen.target import Target
from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.cpu_entry import host_platform
from oxide.runtime.abi.signature import Compound, Fixed, Node
from oxide.runtime.bundles.manifest import (
    BuiltSignature,
    Snapshot,
    StoredKernel,
    Variant,
    stored_spec,
    take_snapshot,
)
from oxide.runtime.bundles.signatures import stored_signature, write_parameters
from oxide.runtime.calls.numbers import number_type
from oxide.runtime.calls.reader import VARIADIC
from oxide.runtime.host import try_view


def check_kernel(kernel: Kernel) -> None:
    """Raise `TypeError` if a bundle cannot describe its parameters."""
    if kernel._parameters.keeps_call:
        raise TypeError(
            f"a wrapper of kernel {kernel.name} looks into its `*args` or `**kwargs`, and a"
            " bundle does not keep how arguments are passed; give the wrapper named parameters"
        )
    write_parameters(kernel._parameters)


def stored_kernels(
    kernels: Mapping[Kernel, Sequence[Any]],
    targets: Sequence[Target],
    formats: Formats,
    report: Report,
) -> Iterator[StoredKernel]:
    """Compile each kernel's variants, for each of its signatures and each target."""
    calls: dict[tuple[Kernel, tuple[Node, ...]], list[list[Any]]] = {}
    for kernel, signatures in kernels.items():
        for nodes, leaves in (read_signature(kernel._parameters, each) for each in signatures):
            if leaves not in calls.setdefault((kernel, nodes), []):
                calls[kernel, nodes].append(leaves)
    stored = {(kernel, nodes): stored_nodes(kernel._parameters, nodes) for kernel, nodes in calls}
    jobs = {
        (*key, target): partial(_builds, *key, shapes, target)
        for key, shapes in calls.items()
        for target in targets
    }
    builds = dict(zip(jobs, compile_all([*jobs.values()], report), strict=True))
    # By `id`. The builds hold the arrays, so that an `id` cannot be reused.
    snapshots: dict[int, Snapshot] = {}

    def variants(kernel: Kernel, build: Specialization) -> Iterator[Variant]:
        target, named = build._target, build._selection.named_arrays
        snapshots.update({id(x): take_snapshot(x) for x in named if id(x) not in snapshots})
        arrays = tuple(snapshots[id(array)] for array in named)
        platform = None if target.is_gpu else host_platform()
        any_size = bool(build.tile and kernel._options.coarsen)
        for image in formats(build._image, target):
            yield Variant(target.name, platform, image, arrays, build._launch_guards, any_size)

    for kernel in kernels:
        built = []
        for (owner, nodes), described in stored.items():
            if owner is kernel:
                found = (build for target in targets for build in builds[kernel, nodes, target])
                each = tuple(variant for build in found for variant in variants(kernel, build))
                built.append(BuiltSignature(described, each))
        yield StoredKernel(kernel._parameters, kernel.block, kernel.cluster, tuple(built))


def _builds(
    kernel: Kernel, nodes: tuple[Node, ...], calls: Sequence[list[Any]], target: Target
) -> list[Specialization]:
    """`calls` has the leaves of each signature with these nodes, which differ in shapes."""
    builds: list[Specialization] = []
    for leaves in calls:
        # These assume nothing that a launch would have to test, but the shapes of small arrays.
        example = Example(lengths_of(leaves))
        if not any(build._guards_hold(example) for build in builds):
            builds.append(_compile(kernel, with_specs(nodes, leaves), target, example))
            builds.append(_compile(kernel, nodes, target, example._replace(is_large=True)))
    plain = builds[0]
    for leaves in () if plain._is_never_coarsened else calls:
        example = typical_example(leaves, kernel._options, lambda: plain._outline)
        if example.size is not None:
            build = _compile(kernel, with_specs(nodes, leaves), target, example)
            builds += [build] if build.tile else []
    return builds


def _compile(
    kernel: Kernel, nodes: tuple[Node, ...], target: Target, example: Example
) -> Specialization:
    try:
        return kernel._compile(nodes, target, example, spec_of=_snapshot_spec)
    except CompileError as error:
        refusal = without_frames(error)
        layouts = ", where a `spec` with no `order` has any layout" * example.is_large
        refusal.add_note(f"while building {kernel.name} for {target.name}{layouts}")
        raise refusal from None


@reader
def _snapshot_spec(value: Any) -> ArraySpec | None:
    view = try_view(value)
    return None if view is None else stored_spec(view.dtype, view.shape)


def read_signature(parameters: Parameters, signature: Any) -> tuple[tuple[Node, ...], list[Any]]:
    """The nodes that assume only the layout that each `spec` demands, and their leaves: a `Spec` of
    the usual layout for each array, and a zero for each number. Raises `TypeError`."""
    bound = bind_signature(parameters, signature)
    given = set(bound.arguments)
    # A class such as `ox.f32` stands for a number, except as a `Const` or as a default.
    numeric = [
        parameter.name in given and declared.form != "constant"
        for parameter, declared in zip(parameters.parameters, parameters.declarations, strict=True)
    ]
    for parameter, is_numeric in zip(parameters.parameters, numeric, strict=True):
        if is_numeric and parameter.kind not in VARIADIC:
            bound.arguments[parameter.name] = _sample(bound.arguments[parameter.name])
    nodes, leaves = parameters.unnarrowed().describe(bound.args, bound.kwargs)
    arrays = (leaf for leaf in leaves if not _is_number(leaf))

    # Until the fields are in their final order, each array's node is its `Spec`.
    def described(node: Node, is_numeric: bool) -> Node:
        if isinstance(node, ArraySpec):
            return leaf if isinstance(leaf := next(arrays), Spec) else spec(node.dtype, node.ndim)
        if isinstance(node, Fixed):
            is_class = is_numeric and _sample(node.value) is not node.value
            return parameters.split(_sample(node.value), []) if is_class else node
        if not isinstance(node, Compound):
            return node
        parts = tuple(described(part, is_numeric) for part in node.parts)
        return _in_declared_order(node._replace(parts=parts))

    usual: list[Any] = []

    def general(node: Node) -> Node:
        if isinstance(node, Compound):
            return node._replace(parts=tuple(map(general, node.parts)))
        if not isinstance(node, Fixed):
            usual.append(_usual(node) if isinstance(node, Spec) else _sample(node))
        return node.array if isinstance(node, Spec) else node

    return tuple(map(general, map(described, nodes, numeric))), usual


def _usual(given: Spec) -> Spec:
    """The common arrays: contiguous, as aligned as their shape allows, and indexed in 32 bits."""
    assert given.array is not None
    order: Any = "F" if given.array.unit_axis == 0 else "C"
    usual = spec(given.array.dtype, order=order, shape=given.shape)
    assert usual.array is not None
    return dataclasses.replace(usual, array=usual.array._replace(narrow=True))


def with_specs(nodes: tuple[Node, ...], leaves: Sequence[Any]) -> tuple[Node, ...]:
    """The same signature, for the arrays that the `Spec`s among its leaves stand for."""
    arrays = (leaf.array for leaf in leaves if isinstance(leaf, Spec))

    def replaced(node: Node) -> Node:
        if isinstance(node, Compound):
            return node._replace(parts=tuple(map(replaced, node.parts)))
        return next(arrays) if isinstance(node, ArraySpec) else node

    return tuple(map(replaced, nodes))


def stored_nodes(parameters: Parameters, nodes: tuple[Node, ...]) -> tuple[Node, ...]:
    """Raises `TypeError`, naming the parameter, for an argument that a bundle cannot describe."""
    try:
        return stored_signature(parameters, nodes)
    except TypeError as error:
        raise TypeError(f"{error}; build a kernel that reaches it by name instead") from None


def _sample(value: Any) -> Any:
    number = number_type(value) if isinstance(value, type) else None
    return value if number is None else number.cls(0)


def _is_number(leaf: Any) -> bool:
    return leaf.array is None if isinstance(leaf, Spec) else number_type(type(leaf)) is not None


def _in_declared_order(node: Compound) -> Compound:
    """Put a dataclass's fields in declared order, which is how a loaded kernel passes them."""
    if node.form != "mutable" or not dataclasses.is_dataclass(node.facts):
        return node
    parts = dict(zip(node.names, node.parts, strict=True))
    declared = [field.name for field in dataclasses.fields(node.facts) if field.name in parts]
    parts = {name: parts[name] for name in declared} | parts
    return node._replace(names=tuple(parts), parts=tuple(parts.values()))
