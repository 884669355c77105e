"""The section of JSON that describes all the others."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from oxide.runtime.abi import ARCHITECTURES, ArrayParam, ArraySpec, Param
from oxide.runtime.bundles import container
from oxide.runtime.bundles.contents import Signature, StoredKernel, Variant
from oxide.runtime.bundles.dtypes import write_dtype
from oxide.runtime.bundles.fields import Field
from oxide.runtime.bundles.images import read_dim3, read_image, write_image
from oxide.runtime.bundles.layouts import implies
from oxide.runtime.bundles.parameters import read_parameters, write_parameters
from oxide.runtime.bundles.signatures import leaves_of, read_node, write_node
from oxide.runtime.bundles.snapshots import Snapshot, read_snapshot
from oxide.runtime.calls.numbers import number_named
from oxide.runtime.errors import BundleError

MAX_MANIFEST_BYTES = 16 * 2**20

_TARGETS = (*ARCHITECTURES, *(f"cpu:{chip}" for chip in ARCHITECTURES))


def write_bundle(kernels: Sequence[StoredKernel]) -> bytes:
    """The bytes of a file. Raises `BundleError` if it would be too large."""
    sections: dict[str, bytes] = {}
    snapshots: dict[Snapshot, int] = {}

    def add(name: str, content: bytes) -> str:
        sections[name] = content
        return name

    def write_variant(prefix: str, variant: Variant) -> dict[str, Any]:
        image = variant.image
        kind = "general" if image.contract.max_blocks is None else "fast"
        return {
            "target": variant.target,
            "platform": variant.platform,
            "code": add(f"{prefix}/{variant.target}/{kind}.{image.format}", image.code),
            "arrays": [snapshots.setdefault(each, len(snapshots)) for each in variant.snapshots],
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

    described = [write_kernel(kernel) for kernel in kernels]
    arrays = [
        {"dtype": write_dtype(s.dtype), "shape": s.shape, "data": add(f"arrays/{at}", s.data)}
        for s, at in snapshots.items()
    ]
    manifest = json.dumps({"kernels": described, "arrays": arrays}, separators=(",", ":"))
    return container.pack({"manifest": manifest.encode(), **sections})


def read_bundle(data: bytes) -> list[StoredKernel]:
    """Check all of a file but its machine code. Raises `BundleError`."""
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
    kernels = [_read_kernel(item, sections, arrays) for item in root["kernels"].items(1)]
    names = {kernel.reader.kernel for kernel in kernels}
    root["kernels"].require(len(names) == len(kernels), "must have different names")
    return kernels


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
        signatures.append(Signature(nodes, variants))
    block, cluster = (field[name].optional(read_dim3) for name in ("block", "cluster"))
    return StoredKernel(reader, block, cluster, tuple(signatures))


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

    params, snapshots = variant.params, variant.snapshots
    field["params"].require(
        len(params) == len(leaves) + len(snapshots)
        and all(map(_takes, params, leaves))
        and all(map(_reads, params[len(leaves) :], snapshots)),
        "must be the signature's arrays and numbers, and then the stored arrays",
    )
    return variant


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
