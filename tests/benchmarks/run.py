"""Time Oxide against the vendor's libraries and compiler, and print Markdown tables.

Needs an NVIDIA GPU, PyTorch built for CUDA, and nvcc for the C++ baselines. Several processes
compile the cases together, and then time them one at a time. The exit status is 1 if a case fails
or gives a wrong result. A missed target only shows in the tables.
"""

import argparse
import contextlib
import json
import os
import queue
import re
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jobs
import tables
from workers import Worker, WorkerError, WorkerLostError

# The headlines come first, in case a run is cut short.
BENCHMARKS = sorted(
    (path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")),
    key=lambda name: (name not in {benchmark for _, benchmark, *_ in tables.HEADLINES}, name),
)
MAX_WORKERS = 12
COMPILE_TIMEOUT, MEASURE_TIMEOUT = 120, 60

CaseKey = tuple[str, int]
"""A benchmark, and an index into its CASES."""

_began = time.monotonic()


def run(
    names: Sequence[str], workers: Sequence[Worker], path: Path | None, pattern: str = ""
) -> dict:
    """The results, which are also saved at `path` after each case."""
    try:
        with ThreadPoolExecutor(len(workers)) as threads:
            list(threads.map(lambda worker: worker.call(COMPILE_TIMEOUT, jobs.start), workers))
    except WorkerError as error:
        sys.exit(f"The benchmarks need an NVIDIA GPU and PyTorch built for CUDA. {error}")
    environment = workers[0].call(COMPILE_TIMEOUT, jobs.environment)
    benchmarks = {name: _outline(workers[0], name, pattern) for name in names}
    document = {"environment": environment, "benchmarks": benchmarks}

    cases = [(name, index) for name in names for index in benchmarks[name]["chosen"]]
    if not cases and not any(each["failures"] for each in benchmarks.values()):
        sys.exit(f"No case matches {pattern!r}.")
    _progress(f"compiling {len(cases)} cases in {len(workers)} processes")
    owners = _compile(cases, workers)
    for name, index in cases:
        try:
            if isinstance(owner := owners[name, index], WorkerLostError):
                raise owner
            results, failures = _ask(owner, MEASURE_TIMEOUT, jobs.measure, name, index)
        except WorkerError as error:
            results, failures = [], [f"case {index}: {error}"]
        benchmark = benchmarks[name]
        benchmark["results"] += results
        benchmark["failures"] += failures
        benchmark["finished"] = index + 1 == benchmark["cases"] == len(benchmark["chosen"])
        ratios = [f"{r['ratio']:.3f}x {r['baseline']['name']}" for r in results]
        _progress(f"{results[0]['case'] if results else name}: {', '.join(ratios + failures)}")
        if path is not None:
            draft = path.with_name(f"{path.name}.draft")
            draft.write_text(json.dumps(document) + "\n", encoding="utf-8")
            draft.replace(path)
    return document


def _outline(worker: Worker, name: str, pattern: str) -> dict:
    empty = {"cases": 0, "chosen": [], "results": [], "failures": [], "finished": False}
    try:
        return empty | worker.call(COMPILE_TIMEOUT, jobs.outline, name, pattern)
    except WorkerError as error:
        return empty | {"failures": [str(error)]}


def _compile(
    cases: Sequence[CaseKey], workers: Sequence[Worker]
) -> dict[CaseKey, Worker | WorkerLostError]:
    """For each case, the worker that has compiled it, or how it ruined that worker."""
    waiting, owners = queue.SimpleQueue(), {}
    # A benchmark's first case builds any C++ that the rest wait for, and `block`'s takes longest.
    order = sorted(cases, key=lambda case: (case[1] > 0, case[0] == "block"))
    for case in [*order, *[None] * len(workers)]:
        waiting.put(case)

    def work(worker: Worker) -> None:
        for case in iter(waiting.get, None):
            owners[case] = worker
            try:
                _ask(worker, COMPILE_TIMEOUT, jobs.compile_case, *case)
            except WorkerLostError as error:
                owners[case] = error
            except WorkerError as error:  # If it happens again, measuring the case reports it.
                _progress(f"compiling case {case[1]} of {case[0]}: {error}")

    with ThreadPoolExecutor(len(workers)) as threads:
        list(threads.map(work, workers))
    return owners


def _ask(worker: Worker, timeout: float, job: Callable, *arguments):
    """Run a job, and then free its memory. Raises WorkerError."""
    try:
        result = worker.call(timeout, job, *arguments)
    except WorkerError as error:
        if not _release_memory(worker):
            raise WorkerLostError(str(error)) from None
        raise
    _release_memory(worker)
    return result


def _release_memory(worker: Worker) -> bool:
    """False if a fault has ruined the worker's context, in which case it is replaced."""
    try:
        worker.call(COMPILE_TIMEOUT, jobs.release_memory)
    except WorkerError:
        worker.stop()
        return False
    return True


def _progress(text: str) -> None:
    print(f"{time.monotonic() - _began:4.0f} s  {text}", file=sys.stderr, flush=True)


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ", ".join(BENCHMARKS)
    parser.add_argument("benchmarks", nargs="*", help=f"any of {choices} (default: all)")
    parser.add_argument(
        "-k", default="", metavar="REGEX", help="only the cases whose function or arguments match"
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also save every sample here")
    parser.add_argument(
        "--workers",
        type=int,
        default=min(MAX_WORKERS, os.cpu_count() or 1),
        help="processes that compile, each with up to 6 GB of the GPU (default: %(default)s)",
    )
    arguments = parser.parse_args()
    for name in arguments.benchmarks:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark is named {name!r}: choose from {choices}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"the folder {arguments.json.parent} does not exist")
    if arguments.workers < 1:
        parser.error("--workers must be at least 1")
    try:
        re.compile(arguments.k)
    except re.error as error:
        parser.error(f"-k is not a regular expression: {error}")
    return arguments


def main() -> int:
    arguments = _parse_arguments()
    with contextlib.ExitStack() as stack:
        # As in the tests, a run compiles afresh.
        os.environ.setdefault("OXIDE_CACHE_DIR", stack.enter_context(tempfile.TemporaryDirectory()))
        # Each worker would otherwise start a pool as large as the machine.
        os.environ.update(TORCHINDUCTOR_COMPILE_THREADS="1", OMP_NUM_THREADS="1")
        workers = [Worker() for _ in range(arguments.workers)]
        for worker in workers:
            stack.callback(worker.stop)
        names = list(dict.fromkeys(arguments.benchmarks or BENCHMARKS))
        document = run(names, workers, arguments.json, arguments.k)

    benchmarks = document["benchmarks"]
    for name in benchmarks:
        print(f"## {name}\n\n{tables.section(document, name)}\n", flush=True)
    failures = [f"{name}, {text}" for name, each in benchmarks.items() for text in each["failures"]]
    if failures:
        print("Failed, and not in the tables:", *failures, sep="\n  ", file=sys.stderr)
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
