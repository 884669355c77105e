"""Straight-line code for the usual launch, once its arguments have been described.

That launch has one library's arrays, none empty and no `Disjoint` near another, and goes to the
library's current stream. The loops of the general path cost more than the driver's call, so for
each plan they are unrolled into one function.
"""

from collections.abc import Callable, Sequence
from typing import Any

from oxide.runtime.abi import ArrayParam, KernelImage
from oxide.runtime.launching.packing import needs_encoding

Shortcut = Callable[[Sequence[Any], Any], bool]
"""Takes the leaves and the configuration, and says whether it launched."""

_TEMPLATE = """
def shortcut(leaves, config):
    {leaves}, = leaves
    storage = leaf{first}._storage
    if not storage.has_current_stream or storage.readonly or storage.device is not device:
        return False
    {reads}
    if not ({conditions}):
        return False
    handle = storage.current_handle()
    queue = device._backend.queue_for(handle)
    if handle and not ({protected}):
        return False
    {marks}
    buffer = thread_buffer()
    pack_into(buffer.data, 0, {values})
    launch(config, queue, buffer)
    return True
"""


def make_shortcut(image: KernelImage, **names: Any) -> Shortcut:
    """Compile the shortcut for an image. `names` gives the free names of the template."""
    arrays = {i: param for i, param in enumerate(image.params) if isinstance(param, ArrayParam)}
    if not arrays:
        return lambda leaves, config: False

    conditions = [f"leaf{i}._storage is storage and layout{i}.size" for i in arrays]
    for i in (i for i, param in arrays.items() if param.access == "disjoint"):
        conditions.append(f"layout{i}.overlaps_itself is False")
        conditions += [
            f"(at{i} + layout{i}.high <= at{j} + layout{j}.low"
            f" or at{j} + layout{j}.high <= at{i} + layout{i}.low)"
            for j in arrays
            if j != i
        ]

    keys = (f"({n}, at{m.source}, layout{m.source})" for n, m in enumerate(image.tensor_maps))
    values = [
        *(f"encoded.get({key}) or encode({key})" for key in keys),
        "fault_flag_address(queue)",
    ]
    for i, param in enumerate(image.params):
        if isinstance(param, ArrayParam):
            values.append(f"at{i}, layout{i}.words")
        elif needs_encoding(param.dtype):
            names[f"dtype{i}"] = param.dtype
            values.append(f"scalar_bytes(leaf{i}, dtype{i})")
        else:
            values.append(f"leaf{i}")

    source = _TEMPLATE.format(
        leaves=", ".join(f"leaf{i}" for i in range(len(image.params))),
        first=min(arrays),
        reads="; ".join(f"at{i} = leaf{i}.address; layout{i} = leaf{i}._layout" for i in arrays),
        conditions=" and ".join(conditions),
        protected=" and ".join(f"storage.record_stream(leaf{i}.owner, queue)" for i in arrays),
        marks="; ".join(
            f"storage.mark_written(leaf{i}.owner)" for i in arrays if arrays[i].written
        ),
        values=", ".join(values),
    )
    # Only positions go into the source, never a name or any other text from the image.
    exec(compile(source, "<oxide launch>", "exec"), names)
    shortcut: Shortcut = names.pop("shortcut")
    return shortcut
