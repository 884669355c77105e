"""Time `import oxide.kernels` and first calls, each in a new process, beside PyTorch.

Needs an NVIDIA GPU and PyTorch built for CUDA. A process imports both libraries and puts the inputs
on the GPU before its clock starts. The clock stops when the GPU has finished, and then the result
is checked. A cold start has empty caches, Oxide's and the driver's. A warm one has what a cold one
left. Processes get ready together, and are timed one at a time.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import jobs
import tables
from workers import Worker, WorkerError

NAME = "start"
TIMEOUT = 120
IMPORTS = 7
AT_ONCE = 20

_IMPORT = """
import sys, time, numpy
sys.path[:0] = sys.argv[1:]
start = time.perf_counter()
import oxide.kernels
print(time.perf_counter() - start)
"""


class Start(NamedTuple):
    """One way to make a case's first call, and so one column of the table."""

    column: str
    contender: str
    """A field of `FirstCall`."""
    caches: str
    """Starts with the same name here share their caches, in the order in which they run."""
    sources: Sequence[str] = ()
    """Folders to import Oxide from, in place of the installed one."""


_ready = []


def list_cases(pattern: str) -> list[str]:
    from first_calls import CASES

    return [name for name in CASES if re.search(pattern, name)]


def prepare(name: str, start: Start, folder: str) -> None:
    os.environ.pop("OXIDE_CACHE_DIR", None)  # So that finding the default folder is timed too.
    os.environ.update(XDG_CACHE_HOME=folder, CUDA_CACHE_PATH=os.path.join(folder, "driver"))
    sys.path[:0] = start.sources
    import torch

    from first_calls import CASES

    _ready.append(CASES[name]())
    if start.contender == "prebuilt":
        _ready[0] = _with_bundle(_ready[0], Path(folder, "first.oxk"))
    torch.cuda.synchronize()


def _with_bundle(case, path: Path):
    """Its contender loads a bundle and calls it. The first process to need the bundle builds it."""
    import oxide.lang as ox
    import oxide.runtime as rt

    def first(*arrays):
        return case.oxide(*arrays)

    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        ox.build(path, {first: [tuple(case.inputs)]}, targets=[rt.default_device().target])
    return case._replace(prebuilt=lambda *arrays: rt.load(path).first(*arrays))


def first_call(contender: str) -> float:
    import torch

    (case,) = _ready
    began = time.perf_counter()
    result = getattr(case, contender)(*case.inputs)
    torch.cuda.synchronize()
    seconds = time.perf_counter() - began
    if contender != "peer":
        case.check(result)
    return seconds


def time_starts(names: Sequence[str], start: Start, root: Path, benchmark: dict) -> None:
    """Add a sample of each case to the benchmark's results, or else to its failures."""
    with contextlib.ExitStack() as stack:
        workers = {name: Worker() for name in names}
        with ThreadPoolExecutor(len(names)) as threads:
            prepared = {}
            for name, worker in workers.items():
                stack.callback(worker.stop)
                folder = str(root / start.caches / name)
                prepared[name] = threads.submit(worker.call, TIMEOUT, prepare, name, start, folder)
        for name, worker in workers.items():
            try:
                prepared[name].result()
                seconds = worker.call(TIMEOUT, first_call, start.contender)
            except WorkerError as error:
                is_newer = start.sources and "'oxide.kernels' has no attribute" in str(error)
                benchmark["failures"] += [] if is_newer else [f"{name}, {start.column}: {error}"]
            else:
                benchmark["results"].setdefault(name, {}).setdefault(start.column, []).append(
                    seconds
                )
                print(f"{name}, {start.column}: {seconds * 1e3:.1f} ms", file=sys.stderr)


def time_imports(sources: dict[str, Sequence[str]]) -> dict[str, list[float]]:
    """The versions take turns. The first turn writes their bytecode, and is not counted."""
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONDONTWRITEBYTECODE"}
    samples = {version: [] for version in sources}
    for _ in range(1 + IMPORTS):
        for version, folders in sources.items():
            command = [sys.executable, "-c", _IMPORT, *folders]
            samples[version].append(float(subprocess.check_output(command, env=environment)))
    return {version: seconds[1:] for version, seconds in samples.items()}


def run(pattern: str, rounds: int, release: Path | None) -> dict:
    starts = [Start("cold", "oxide", "own"), Start("warm", "oxide", "own")]
    # The first of these builds the bundle, and has the driver assemble its PTX.
    starts += [Start(column, "prebuilt", "own") for column in ("built", "bundle")]
    starts.append(Start("PyTorch", "peer", "peer"))
    sources = {"Oxide": []}
    if release is not None:
        sources["release"] = [str(folder) for folder in release.resolve().glob("packages/*/src")]
        starts.append(Start("release", "oxide", "release", sources["release"]))
    benchmark = {"imports": time_imports(sources), "results": {}, "failures": []}
    with contextlib.ExitStack() as stack:
        stack.callback((worker := Worker()).stop)
        environment = worker.call(TIMEOUT, jobs.environment)
        names, every = (worker.call(TIMEOUT, list_cases, chosen) for chosen in (pattern, ""))
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as root:
            for start in starts:
                for at in range(0, len(names), AT_ONCE):
                    time_starts(names[at : at + AT_ONCE], start, Path(root), benchmark)
    benchmark["finished"] = names == every
    return {"environment": environment, "benchmarks": {NAME: benchmark}}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-k", default="", metavar="REGEX", help="only the cases that match")
    parser.add_argument("--json", type=Path, metavar="FILE", help="save the samples for publish.py")
    parser.add_argument("--rounds", type=int, default=3, help="samples of each (default: 3)")
    parser.add_argument(
        "--release", type=Path, metavar="CHECKOUT", help="also time this version, with a cold cache"
    )
    arguments = parser.parse_args()
    if arguments.release and not any(arguments.release.glob("packages/*/src/oxide")):
        parser.error(f"{arguments.release} is not a checkout of Oxide")
    try:
        document = run(arguments.k, arguments.rounds, arguments.release)
    except WorkerError as error:
        sys.exit(f"The benchmark needs an NVIDIA GPU and PyTorch built for CUDA. {error}")
    if arguments.json:
        arguments.json.write_text(json.dumps(document) + "\n", encoding="utf-8")
    print(tables.section(document, NAME))
    if failures := document["benchmarks"][NAME]["failures"]:
        print("Failed, and not in the tables:", *failures, sep="\n  ", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
