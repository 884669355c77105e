"""`ox.build`: compiles kernels ahead of time, into a bundle that needs only the runtime."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from oxide.codegen.errors import CompileError
from oxide.codegen.jit.arguments import Spec, spec
from oxide.codegen.jit.dispatcher import Kernel
from oxide.codegen.jit.examples import Example, options_for, typical_example
from oxide.codegen.jit.parameters import Parameters
from oxide.codegen.jit.specialization import (
    Specialization,
    compiling,
    translate,
    without_frames,
)
from oxide.codegen.target import Target
from oxide.runtime import BundleError
from oxide.runtime.abi import ArraySpec
from oxide.runtime.abi.cpu_entry import host_platform
from oxide.runtime.abi.signature import Compound, Fixed, Node
from oxide.runtime.bundles.manifest import (
    BuiltSignature,
    Snapshot,
    StoredKernel,
    Variant,
    read_bundle,
    stored_spec,
    take_snapshot,
    write_bundle,
)
from oxide.runtime.bundles.signatures import stored_signature, write_parameters
from oxide.runtime.calls.numbers import number_type
from oxide.runtime.calls.reader import VARIADIC
from oxide.runtime.host import try_view


def build(
    path: str | os.PathLike[str],
    kernels: Mapping[Kernel, Sequence[tuple[Any, ...] | Mapping[str, Any]]],
    *,
    targets: Sequence[str],
    cubins: bool = False,
) -> None:
    """Write a bundle for `rt.load`, with the names that the kernels read as they are now.

    This needs no GPU. The file at `path` is replaced whole, or not at all.

    Args:
        kernels: The signatures of each kernel. A signature is a tuple of arguments, or a dict of
            them by name, with `ox.spec(...)` for an array and a class like `ox.f32` for a number.
        targets: Chips such as `sm_80`, and `cpu` for this operating system and architecture.
        cubins: Whether to add machine code beside the PTX, which needs ptxas.

    Raises:
        CompileError: A kernel cannot be compiled for one of the targets.
        TypeError: A signature does not suit its kernel, or has what a bundle cannot hold.
        ValueError: A target is unknown, two kernels have one name, or there is nothing to build.
        BundleError: The result would be beyond the format's limits.
        OSError: The file cannot be written.
    """
    builder = _Builder(_targets(targets), cubins)
    _check_kernels(kernels)
    try:
        data = write_bundle([builder.kernel(*entry) for entry in kernels.items()])
        read_bundle(data)
    except BundleError as error:
        raise BundleError(f"cannot build {os.fspath(path)}: {error}") from None
    write_atomically(Path(path), data)


def _targets(names: Sequence[str]) -> list[Target]:
    if isinstance(names, str):
        raise TypeError(f"`targets` is a list; write targets=[{names!r}]")
    targets = list(dict.fromkeys(Target.named(str(name)) for name in names))
    if not targets:
        raise ValueError("a bundle needs a target, such as 'sm_80' or 'cpu'")
    if any(target.is_checked for target in targets):
        raise ValueError("a bundle cannot hold code for the checker")
    return [dataclasses.replace(target, is_portable=not target.is_gpu) for target in targets]


def _check_kernels(kernels: Any) -> None:
    if not isinstance(kernels, Mapping) or not all(isinstance(k, Kernel) for k in kernels):
        raise TypeError("expected a dict from each `@ox.kernel` to a list of its signatures")
    if not kernels:
        raise ValueError("a bundle needs a kernel")
    names = [kernel.name for kernel in kernels]
    for kernel, signatures in kernels.items():
        if names.count(kernel.name) > 1:
            raise ValueError(
                f"two kernels are called {kernel.name}, and a bundle finds them by name"
            )
        if not isinstance(signatures, list | tuple):
            raise TypeError(f"expected a list of signatures for kernel {kernel.name}")
        if not signatures:
            raise ValueError(f"kernel {kernel.name} needs a signature")
        if kernel._parameters.keeps_call:
            raise TypeError(
                f"a wrapper of kernel {kernel.name} looks into its `*args` or `**kwargs`, and a"
                " bundle does not keep how arguments are passed; give the wrapper named parameters"
            )
        write_parameters(kernel._parameters)


class _Builder:
    """Compiles the kernels of one bundle, which share their snapshots."""

    def __init__(self, targets: Sequence[Target], cubins: bool) -> None:
        self._targets, self._cubins = targets, cubins
        # By `id`. Each entry holds its array, so that the `id` cannot be reused.
        self._snapshots: dict[int, tuple[Any, Snapshot]] = {}

    def kernel(self, kernel: Kernel, signatures: Sequence[Any]) -> StoredKernel:
        parameters = kernel._parameters
        shapes: dict[tuple[Node, ...], list[list[Any]]] = {}
        for nodes, leaves in (read_signature(parameters, each) for each in signatures):
            if leaves not in shapes.setdefault(nodes, []):
                shapes[nodes].append(leaves)
        built = []
        for nodes, calls in shapes.items():
            stored = stored_nodes(parameters, nodes)
            variants = (v for t in self._targets for v in self._variants(kernel, nodes, calls, t))
            built.append(BuiltSignature(stored, tuple(variants)))
        return StoredKernel(parameters, kernel.block, kernel.cluster, tuple(built))

    def _variants(
        self, kernel: Kernel, nodes: tuple[Node, ...], calls: Sequence[list[Any]], target: Target
    ) -> list[Variant]:
        """`calls` has the leaves of each signature with these nodes, which differ in shapes."""
        # With no example of a launch, the code assumes nothing that a launch would have to test.
        fast, plain = self._compile(kernel, with_specs(nodes, calls[0]), target, Example({}))
        variants = [fast, self._compile(kernel, nodes, target, Example({}, is_large=True))[0]]
        for leaves in () if plain._is_never_coarsened else calls:
            example = typical_example(leaves, kernel._options, lambda: plain._outline)
            if example.size is not None:
                variant, build = self._compile(kernel, with_specs(nodes, leaves), target, example)
                variants += [variant] if build.tile else []
        return [each for variant in variants for each in self._with_cubin(variant)]

    def _with_cubin(self, variant: Variant) -> Iterator[Variant]:
        yield variant
        if self._cubins and (image := variant.image).format == "ptx":
            from oxide.codegen.ptx.tools import assemble  # It imports LLVM.

            code = assemble(image.code, variant.target)
            yield variant._replace(image=dataclasses.replace(image, format="cubin", code=code))

    def _compile(
        self, kernel: Kernel, nodes: tuple[Node, ...], target: Target, example: Example
    ) -> tuple[Variant, Specialization]:
        arguments, options = (
            kernel._parameters.arguments(nodes),
            options_for(kernel._options, example),
        )
        try:
            with compiling():
                translation = translate(
                    kernel._function, arguments, target, options, _snapshot_spec, example.quantities
                )
                build = Specialization(translation, target, options, example)
        except CompileError as error:
            refusal = without_frames(error)
            layouts = ", where a `spec` with no `order` has any layout" * example.is_large
            refusal.add_note(f"while building {kernel.name} for {target.name}{layouts}")
            raise refusal from None
        for array in translation.hidden:
            if id(array) not in self._snapshots:
                self._snapshots[id(array)] = array, take_snapshot(array)
        snapshots = tuple(self._snapshots[id(array)][1] for array in translation.hidden)
        platform = None if target.is_gpu else host_platform()
        any_size = bool(build.tile and options.coarsen)
        guards = build._launch_guards
        return Variant(target.name, platform, build._image, snapshots, guards, any_size), build


def _snapshot_spec(value: Any) -> ArraySpec | None:
    view = try_view(value)
    return None if view is None else stored_spec(view.dtype, view.shape)


def read_signature(parameters: Parameters, signature: Any) -> tuple[tuple[Node, ...], list[Any]]:
    """The nodes that assume only the layout that each `spec` demands, and their leaves: a `Spec` of
    the usual layout for each array, and a zero for each number. Raises `TypeError`."""
    if type(signature) is not tuple and not isinstance(signature, Mapping):
        raise TypeError(
            f"a signature of kernel {parameters.kernel} is a tuple of its arguments, or a dict of"
            f" them by name, not {signature!r}; write {{{parameters.kernel}: [(first, second)]}}"
        )
    args, kwargs = (signature, {}) if type(signature) is tuple else ((), dict(signature))
    bound = parameters.bind(args, kwargs)
    given = set(bound.arguments)
    # A class such as `ox.f32` stands for a number, except as a `Const` or as a default.
    numeric = [
        parameter.name in given and declared.form != "constant"
        for parameter, declared in zip(parameters.parameters, parameters.declarations, strict=True)
    ]
    for parameter, is_numeric in zip(parameters.parameters, numeric, strict=True):
        if is_numeric and parameter.kind not in VARIADIC:
            bound.arguments[parameter.name] = _sample(bound.arguments[parameter.name])
    nodes, leaves = parameters.describe(bound.args, bound.kwargs)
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


def write_atomically(path: Path, data: bytes) -> None:
    """Replace a file, so that a concurrent reader sees all of the old content or all of the new."""
    draft = path.parent / f".{os.urandom(8).hex()}.draft"
    try:
        with open(draft, "xb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        if os.path.lexists(draft):
            draft.unlink()
