"""A bundle's contents, and the manifest: the JSON section that describes all the others."""

import contextvars
import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from oxide.runtime.abi import (
    ARCHITECTURES,
    ArrayParam,
    ArraySpec,
    Dim3,
    KernelImage,
    Param,
    ShapeGuard,
)
from oxide.runtime.abi.signature import Node
from oxide.runtime.arrays.creation import asarray
from oxide.runtime.backend import Device
from oxide.runtime.bundles import container
from oxide.runtime.bundles.container import MAX_BYTES, check_size
from oxide.runtime.bundles.images import read_dim3, read_image, read_shape_guard, write_image
from oxide.runtime.bundles.program import Program
from oxide.runtime.bundles.signatures import (
    leaves_of,
    read_node,
    read_parameters,
    write_node,
    write_parameters,
)
from oxide.runtime.bundles.values import Field, read_dtype, read_shape, write_dtype
from oxide.runtime.calls.numbers import number_named
from oxide.runtime.calls.reader import CallReader
from oxide.runtime.errors import BundleError
from oxide.runtime.interop.adapters import view
from oxide.runtime.layout import c_layout
from oxide.runtime.views import ArrayView


class Snapshot:
    """An array that a kernel reaches by name, in C order, with a copy for each device."""

    def __init__(self, dtype: np.dtype[Any], shape: tuple[int, ...], data: bytes) -> None:
        self.dtype, self.shape, self.data = dtype, shape, data
        self.spec = stored_spec(dtype, shape)
        self._copies: dict[Device, ArrayView] = {}

    def on(self, device: Device) -> ArrayView:
        """The array, in the device's memory."""
        if device not in self._copies:
            host = np.frombuffer(self.data, self.dtype).reshape(self.shape)
            # Copy in an empty context, outside any stream or capture of the first launch.
            self._copies[device] = view(contextvars.Context().run(asarray, host, device))
        return self._copies[device]


def stored_spec(dtype: np.dtype[Any], shape: Sequence[int]) -> ArraySpec:
    """What code may assume of a snapshot, whatever the layout of the array that it is taken of."""
    if 0 in shape:
        return ArraySpec(dtype, len(shape))
    return c_layout(dtype, tuple(shape)).specs[True]


def implies(given: ArraySpec, wanted: ArraySpec) -> bool:
    """Whether every array of one spec has the layout of another."""
    if wanted.narrow and not given.narrow:
        return False
    if wanted.aligned:
        return given.aligned and given.unit_axis == wanted.unit_axis
    return wanted.unit_axis in (None, given.unit_axis)


def take_snapshot(array: Any) -> Snapshot:
    """Copy any library's array. Raises `BundleError` if no bundle could hold it."""
    source = view(array)
    check_size(source.size * source.dtype.itemsize)
    host = asarray(source, source.device or "cpu").to_numpy()
    return Snapshot(source.dtype, source.shape, host.tobytes())


def read_snapshot(field: Field, data: bytes) -> Snapshot:
    dtype, shape = read_dtype(field["dtype"]), read_shape(field["shape"])
    field["dtype"].require(dtype.subdtype is None, "must be that of one element")
    span = math.prod(max(length, 1) for length in shape) * dtype.itemsize
    fits = span <= MAX_BYTES and math.prod(shape) * dtype.itemsize == len(data)
    field.require(fits, f"does not describe the {len(data):,} bytes of its section")
    return Snapshot(dtype, shape, data)


class Variant(NamedTuple):
    """The code for one signature, target and class of layouts."""

    target: str
    """As `Device.target` names it."""
    platform: str | None
    """The operating system and architecture of CPU code; `None` for a GPU's."""
    image: KernelImage
    snapshots: tuple[Snapshot, ...]
    """The arrays that the kernel reaches by name. Their parameters follow the call's leaves."""
    shape_guards: Sequence[ShapeGuard] = ()
    """What coarsened code assumes of a launch."""
    any_size: bool = False
    """Coarsened code takes even a launch that is too small to gain, as `coarsen=True` asks."""


class BuiltSignature(NamedTuple):
    """One stored signature, with the code that was built for it."""

    nodes: tuple[Node, ...]
    variants: tuple[Any, ...]
    """A kernel's `Variant`s, or a function's `Program`s."""


class StoredKernel(NamedTuple):
    """A kernel's parameters, its declared geometry, and its code."""

    reader: CallReader
    block: Dim3 | None
    cluster: Dim3 | None
    signatures: tuple[BuiltSignature, ...]


class StoredFunction(NamedTuple):
    """A function's parameters, and its programs as the `variants` of its signatures."""

    reader: CallReader
    signatures: tuple[BuiltSignature, ...]
    arrays: Sequence[Snapshot]
    """The stored arrays that its programs number."""


Stored = StoredKernel | StoredFunction

MAX_MANIFEST_BYTES = 16 * 2**20

_MAX_GUARDS = 4096
_TARGETS = (*ARCHITECTURES, *(f"cpu:{chip}" for chip in ARCHITECTURES))


def write_bundle(entries: Sequence[Stored]) -> bytes:
    """The bytes of a file. Raises `BundleError` if it would be too large."""
    sections: dict[str, bytes] = {}
    snapshots: dict[Snapshot, int] = {}

    def add(name: str, content: bytes) -> str:
        sections[name] = content
        return name

    def write_variant(prefix: str, variant: Variant) -> dict[str, Any]:
        image = variant.image
        kind = "general" if image.contract.max_blocks is None else "fast"
        kind = "coarsened" if image.contract.tiling else kind
        # A signature has a coarsened variant for each set of shapes that it was given with.
        kinds = itertools.chain([kind], (f"{kind}-{number}" for number in itertools.count(2)))
        names = (f"{prefix}/{variant.target}/{each}.{image.format}" for each in kinds)
        return {
            "target": variant.target,
            "platform": variant.platform,
            "code": add(next(name for name in names if name not in sections), image.code),
            "arrays": [snapshots.setdefault(each, len(snapshots)) for each in variant.snapshots],
            "shape_guards": [guard._asdict() for guard in variant.shape_guards],
            "any_size": variant.any_size,
        } | write_image(image)

    def write_kernel(kernel: StoredKernel) -> dict[str, Any]:
        name = kernel.reader.kernel
        signatures = [
            {
                "arguments": [write_node(node) for node in signature.nodes],
                "variants": [write_variant(f"{name}/{at}", each) for each in signature.variants],
            }
            for at, signature in enumerate(kernel.signatures)
        ]
        geometry = {"block": kernel.block, "cluster": kernel.cluster}
        parameters = write_parameters(kernel.reader)
        return {"name": name, **geometry, "parameters": parameters, "signatures": signatures}

    def write_function(function: StoredFunction) -> dict[str, Any]:
        def write_program(program: Program) -> dict[str, Any]:
            sections.update(program.sections)
            return {"target": program.target, "platform": program.platform, "program": program.name}

        signatures = [
            {
                "arguments": [write_node(node) for node in signature.nodes],
                "variants": [write_program(each) for each in signature.variants],
            }
            for signature in function.signatures
        ]
        return {
            "name": function.reader.kernel,
            "parameters": write_parameters(function.reader),
            "signatures": signatures,
            "arrays": [snapshots.setdefault(each, len(snapshots)) for each in function.arrays],
        }

    described = {
        "kernels": [write_kernel(each) for each in entries if isinstance(each, StoredKernel)],
        "functions": [write_function(each) for each in entries if isinstance(each, StoredFunction)],
    }
    arrays = [
        {"dtype": write_dtype(s.dtype), "shape": s.shape, "data": add(f"arrays/{at}", s.data)}
        for s, at in snapshots.items()
    ]
    manifest = json.dumps(described | {"arrays": arrays}, separators=(",", ":"))
    return container.pack({"manifest": manifest.encode(), **sections})


def read_bundle(data: bytes) -> list[Stored]:
    """Check all of a file but its machine code and its programs. Raises `BundleError`."""
    sections = container.unpack(data)
    text = sections.get("manifest", b"")
    if len(text) > MAX_MANIFEST_BYTES:
        limit = f"the limit is {MAX_MANIFEST_BYTES:,}"
        raise BundleError(f"its manifest takes {len(text):,} bytes; {limit}")
    try:
        root = Field(json.loads(text.decode()))
    except (ValueError, RecursionError) as error:
        raise BundleError(f"its manifest is missing, or is not JSON: {error}") from None
    arrays = [read_snapshot(a, _section(a["data"], sections)) for a in root["arrays"].items()]
    functions = [_read_function(f, sections, arrays) for f in root.get("functions", []).items()]
    kernels = [_read_kernel(k, sections, arrays) for k in root["kernels"].items(int(not functions))]
    entries: list[Stored] = [*kernels, *functions]
    names = {entry.reader.kernel for entry in entries}
    root["kernels"].require(len(names) == len(entries), "must have different names")
    return entries


def _section(field: Field, sections: Mapping[str, bytes]) -> bytes:
    field.require(field.text() in sections, "must name a section")
    return sections[field.text()]


def _read_kernel(
    field: Field, sections: Mapping[str, bytes], arrays: Sequence[Snapshot]
) -> StoredKernel:
    reader = read_parameters(field["parameters"], field["name"].text())
    signatures = []
    for signature in field["signatures"].items(1):
        nodes = tuple(map(read_node, signature["arguments"].row(len(reader.parameters))))
        leaves = list(leaves_of(nodes))
        variants = tuple(
            _read_variant(item, reader.kernel, leaves, sections, arrays)
            for item in signature["variants"].items(1)
        )
        has_plain = any(variant.image.contract.tiling is None for variant in variants)
        signature["variants"].require(has_plain, "must have one that is not coarsened")
        signatures.append(BuiltSignature(nodes, variants))
    block, cluster = (field[name].optional(read_dim3) for name in ("block", "cluster"))
    return StoredKernel(reader, block, cluster, tuple(signatures))


def _read_function(
    field: Field, sections: Mapping[str, bytes], arrays: Sequence[Snapshot]
) -> StoredFunction:
    reader = read_parameters(field["parameters"], field["name"].text())
    reader.kind = "function"

    def read_program(item: Field) -> Program:
        _section(item["program"], sections)
        target, platform = item["target"].choice(_TARGETS), item["platform"].optional(Field.text)
        agree = (target in ARCHITECTURES) == (platform is None)
        item.require(agree, "must have a platform that suits its target")
        return Program(item["program"].text(), target, platform, sections)

    signatures = [
        BuiltSignature(
            tuple(map(read_node, signature["arguments"].row(len(reader.parameters)))),
            tuple(map(read_program, signature["variants"].items(1))),
        )
        for signature in field["signatures"].items(1)
    ]
    own = [arrays[item.integer(0, len(arrays) - 1)] for item in field["arrays"].items()]
    return StoredFunction(reader, tuple(signatures), own)


def _read_variant(
    field: Field,
    name: str,
    leaves: Sequence[Any],
    sections: Mapping[str, bytes],
    arrays: Sequence[Snapshot],
) -> Variant:
    variant = Variant(
        field["target"].choice(_TARGETS),
        field["platform"].optional(Field.text),
        read_image(field, name, _section(field["code"], sections)),
        tuple(arrays[item.integer(0, len(arrays) - 1)] for item in field["arrays"].items()),
    )
    is_cpu = variant.target not in ARCHITECTURES
    agree = is_cpu == (variant.platform is not None) == (variant.image.format == "object")
    field.require(agree, "must have a format and a platform that suit its target")

    params, snapshots = variant.image.params_without_log, variant.snapshots
    field["params"].require(
        len(params) == len(leaves) + len(snapshots)
        and all(map(_takes, params, leaves))
        and all(map(_reads, params[len(leaves) :], snapshots)),
        "must be the signature's arrays and numbers, and then the stored arrays",
    )
    guards = field.get("shape_guards", []).items(most=_MAX_GUARDS)
    shape_guards = [read_shape_guard(guard, params[: len(leaves)]) for guard in guards]
    kinds = {quantity.kind for guard in shape_guards for quantity, _ in guard.terms}
    field.require(
        not guards or kinds == {"length"} or variant.image.contract.tiling,
        "has shape guards on more than lengths, but no tiling",
    )
    return variant._replace(
        shape_guards=shape_guards,
        any_size=field.get("any_size", False).flag(),
    )


def _takes(param: Param, leaf: object) -> bool:
    if isinstance(param, ArrayParam):
        return ArraySpec(param.spec.dtype, param.spec.ndim) == leaf
    number = number_named(leaf) if isinstance(leaf, str) else None
    return number is not None and number.dtype == param.dtype


def _reads(param: Param, snapshot: Snapshot) -> bool:
    if not isinstance(param, ArrayParam) or param.written:
        return False
    spec = param.spec
    is_alike = (spec.dtype, spec.ndim) == (snapshot.dtype, len(snapshot.shape))
    return is_alike and implies(snapshot.spec, spec)
