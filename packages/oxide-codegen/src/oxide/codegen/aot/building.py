"""`ox.build`, which writes a bundle, and `ox.precompile`, which compiles for this process."""

import dataclasses
import itertools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from pathlib import Path
from typing import Any

import oxide.runtime as rt
from oxide.codegen.aot.changing_state import ChangingState
from oxide.codegen.aot.compiling import Formats, Report, find_builds, reporting
from oxide.codegen.aot.kernels import check_kernel, stored_kernels
from oxide.codegen.aot.programs import write_program
from oxide.codegen.aot.signatures import parameters_of
from oxide.codegen.aot.stored_arrays import StoredArrays
from oxide.codegen.aot.tabulating import Tabulating
from oxide.codegen.aot.tracer import no_backend
from oxide.codegen.aot.traces import Machine, Trace, trace
from oxide.codegen.aot.user_state import Reachable
from oxide.codegen.aot.verifying import verify, verify_libraries
from oxide.codegen.cache_folder import write_atomically
from oxide.codegen.jit.dispatcher import Kernel
from oxide.codegen.target import Target
from oxide.runtime.abi import KernelImage
from oxide.runtime.bundles.manifest import (
    BuiltSignature,
    Stored,
    StoredFunction,
    read_bundle,
    write_bundle,
)
from oxide.runtime.bundles.signatures import write_parameters
from oxide.runtime.host import Launchable
from oxide.runtime.launching.loaded_kernel import load_kernel
from oxide.runtime.scope import device_or_current

Signatures = Sequence[tuple[Any, ...] | Mapping[str, Any]]

_SM_COUNTS = range(1, 193)
"""A card with more multiprocessors takes the plan for the last of these."""
_USUAL_SM_COUNTS = {
    "sm_75": (14, 24, 40, 72),
    "sm_80": (14, 56, 108),
    "sm_86": (20, 28, 46, 68, 84),
    "sm_89": (24, 58, 76, 128, 142),
    "sm_90a": (32, 60, 78, 114, 132),
    "sm_100": (74, 148),
    "sm_100a": (74, 148),
    "sm_120": (36, 48, 84, 170, 188),
}
"""Those of common cards and their partitions, for which heuristics are tabulated."""
_BUNDLE_CELLS, _PRECOMPILE_CELLS = 2**11, 2**14
_BUNDLE_CHOICES = 24


def build(
    path: str | os.PathLike[str],
    kernels: Mapping[Any, Signatures],
    *,
    targets: Sequence[str],
    cubins: bool = False,
) -> None:
    """Write a bundle for `rt.load`, with the names that its code reads as they are now.

    This needs no GPU. The file at `path` is replaced whole, or not at all.

    Args:
        kernels: The signatures of each kernel, or of each plain function that allocates, launches
            and calls the library. A signature is a tuple of arguments, or a dict of them by name,
            with `ox.spec(...)` for an array and a class like `ox.f32` for a number.
        targets: Chips such as `sm_80`, and `cpu` for this operating system and architecture.
        cubins: Whether to add machine code beside the PTX, which needs ptxas.

    Raises:
        CompileError: A kernel cannot be compiled for a target, or a function cannot be traced.
        TypeError: A signature does not suit its kernel, or has what a bundle cannot hold.
        ValueError: A target is unknown, two kernels have one name, or there is nothing to build.
        BundleError: The result would be beyond the format's limits.
        OSError: The file cannot be written.
    """
    chips = _targets(targets)
    _check_entries(kernels)
    launched = {entry: each for entry, each in kernels.items() if isinstance(entry, Kernel)}
    functions = {entry: each for entry, each in kernels.items() if entry not in launched}
    formats = cache(partial(_formats, cubins))
    try:
        with reporting(f"building {Path(path).name}") as report:
            built: list[Stored] = [
                *stored_kernels(launched, chips, formats, report),
                *_stored_functions(functions, chips, formats, report),
            ]
        by_name = {each.reader.kernel: each for each in built}
        data = write_bundle([by_name[name_of(entry)] for entry in kernels])
        for stored in read_bundle(data):
            for signature in stored.signatures if isinstance(stored, StoredFunction) else ():
                for program in signature.variants:
                    program.check()
    except rt.BundleError as error:
        raise rt.BundleError(f"cannot build {os.fspath(path)}: {error}") from None
    write_atomically(Path(path), data)


def precompile(
    function: Callable[..., Any], signatures: Signatures, *, device: rt.Device | str | None = None
) -> None:
    """Compile and load every kernel that a plain function launches, for all sizes in `signatures`.

    The function is traced as by `build`, and nothing runs. `device` is by default the current one.

    Raises:
        CompileError: A kernel cannot be compiled, or the function cannot be traced.
        TypeError: A signature does not suit the function.
    """
    if isinstance(function, Launchable) or not callable(function):
        raise TypeError(
            "`precompile` takes a plain function; for a kernel, write one that launches it"
        )
    name, device = parameters_of(function).kernel, device_or_current(device)
    _check_signatures(f"function {name}", signatures)
    counts = range(device.sm_count, device.sm_count + 1)
    machine = Machine(device, device.target, counts, Tabulating(_PRECOMPILE_CELLS, counts))
    with reporting(f"precompiling {name}") as report:
        stored = StoredArrays(keeps_values=False)
        traces = [trace(function, each, machine, stored) for each in signatures]
        for each in traces:
            if each.failure is not None:
                raise each.failure
        builds = find_builds(traces, report)
        report(f"loading {len(builds)} kernels")
        # The driver compiles the PTX as it loads it, and does not hold the GIL.
        with ThreadPoolExecutor(None if device.is_gpu else 1) as pool:
            [*pool.map(load_kernel, [each._image for each in builds], itertools.repeat(device))]


def _targets(names: Sequence[str]) -> list[Target]:
    if isinstance(names, str):
        raise TypeError(f"`targets` is a list; write targets=[{names!r}]")
    targets = list(dict.fromkeys(Target.named(str(name)) for name in names))
    if not targets:
        raise ValueError("a bundle needs a target, such as 'sm_80' or 'cpu'")
    if any(target.is_checked for target in targets):
        raise ValueError("a bundle cannot hold code for the checker")
    return [dataclasses.replace(target, is_portable=not target.is_gpu) for target in targets]


def _check_entries(entries: Any) -> None:
    if not isinstance(entries, Mapping) or not all(map(_can_be_built, entries)):
        raise TypeError(
            "expected a dict from each `@ox.kernel` or plain function to a list of its signatures"
        )
    if not entries:
        raise ValueError("a bundle needs a kernel")
    names = [*map(name_of, entries)]
    for entry, signatures in entries.items():
        if names.count(name := name_of(entry)) > 1:
            raise ValueError(f"two kernels are called {name}, and a bundle finds them by name")
        if isinstance(entry, Kernel):
            _check_signatures(f"kernel {name}", signatures)
            check_kernel(entry)
        else:
            _check_signatures(f"function {name}", signatures)
            write_parameters(parameters_of(entry))


def _can_be_built(entry: Any) -> bool:
    return isinstance(entry, Kernel) or (callable(entry) and not hasattr(entry, "over"))


def name_of(entry: Any) -> str:
    """What a bundle calls a kernel or a function."""
    return entry.name if isinstance(entry, Kernel) else parameters_of(entry).kernel


def _check_signatures(subject: str, signatures: Any) -> None:
    if not isinstance(signatures, list | tuple):
        raise TypeError(f"expected a list of signatures for {subject}")
    if not signatures:
        raise ValueError(f"{subject} needs a signature")


def _formats(cubins: bool, image: KernelImage, target: Target) -> list[KernelImage]:
    if not cubins or image.format != "ptx":
        return [image]
    from oxide.codegen.ptx.tools import assemble  # It imports LLVM.

    return [
        image,
        dataclasses.replace(image, format="cubin", code=assemble(image.code, target.name)),
    ]


def _machine(target: Target) -> Machine:
    arch = target.architecture
    if not target.is_gpu:
        device = rt.device(target.name)
        counts = range(device.sm_count, device.sm_count + 1)
        return Machine(
            device,
            f"portable:{arch.name}",
            counts,
            Tabulating(_BUNDLE_CELLS, counts, _BUNDLE_CHOICES),
        )
    device = rt.Device(
        "cuda:0",
        name=arch.name,
        arch=arch.name,
        ordinal=0,
        sm_count=_SM_COUNTS[-1],
        max_shared_bytes=arch.max_shared_bytes,
        open_backend=no_backend,
    )
    return Machine(
        device,
        arch.name,
        _SM_COUNTS,
        Tabulating(_BUNDLE_CELLS, _USUAL_SM_COUNTS[arch.name], _BUNDLE_CHOICES),
    )


def _stored_functions(
    functions: Mapping[Callable[..., Any], Sequence[Any]],
    targets: Sequence[Target],
    formats: Formats,
    report: Report,
) -> Iterator[StoredFunction]:
    stored = StoredArrays(keeps_values=True)
    reachable = Reachable(functions.items(), by_name=True)
    states = [ChangingState(reachable) for _ in targets]
    traces: dict[Any, list[list[Trace]]] = {function: [] for function in functions}
    for function, signatures in functions.items():
        for signature in signatures:
            traces[function].append([])
            for target, state in zip(targets, states, strict=True):
                report(f"tracing {name_of(function)} for {target.name}")
                each = trace(function, signature, _machine(target), stored)
                if each.failure is not None:
                    verify_libraries(each, state)  # It may be `assert x.dtype == torch.float16`.
                    raise each.failure
                traces[function][-1].append(each)
    every = [each for rows in traces.values() for row in rows for each in row]
    builds = find_builds(every, report)
    with ThreadPoolExecutor() as pool:
        [*pool.map(lambda build: formats(build._image, build._target), builds)]
    for at, state in enumerate(states):
        verify(every[at :: len(targets)], state)
    for function, rows in traces.items():
        built = []
        for at, row in enumerate(rows):
            programs = [
                write_program(each, f"{each.name}/{at}/{target.name}", target, formats)
                for each, target in zip(row, targets, strict=True)
            ]
            built.append(BuiltSignature(row[0].nodes, tuple(programs)))
        yield StoredFunction(parameters_of(function), tuple(built), stored.snapshots)
