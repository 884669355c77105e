"""Time Oxide against the vendor's libraries and compiler, and print a Markdown table.

Needs an NVIDIA GPU, PyTorch built for CUDA, and nvcc for the C++ baselines. The exit status is 1 if
a case fails or gives a wrong result. A missed target only shows in the table.
"""

import argparse
import dataclasses
import importlib
import importlib.util
import json
import os
import sys
import tempfile
import traceback
from pathlib import Path

import plots

BENCHMARKS = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))


def main() -> int:
    arguments = _parse_arguments()
    _require_gpu()
    # These import PyTorch, whose absence has been explained by now.
    import harness
    import report

    comparisons, means, failures = [], {}, []

    def fail(error: Exception) -> None:
        traceback.print_exception(error)
        failures.append(f"{type(error).__name__}: {error}".partition("\n")[0])

    for name in dict.fromkeys(arguments.benchmarks or BENCHMARKS):
        benchmark = importlib.import_module(f"bench_{name}")
        measured = []
        for make_case in benchmark.CASES:
            try:
                results = harness.measure(make_case(), fail)
            except Exception as error:  # The other cases' figures are still worth having.
                fail(error)
                continue
            measured += [dataclasses.replace(result, benchmark=name) for result in results]
            for c in results:
                print(f"{c.case}: {c.ratio:.3f}x {c.baseline.name}", file=sys.stderr, flush=True)
        comparisons += measured
        if hasattr(benchmark, "MEAN_TARGETS"):
            means[name] = harness.means(measured, len(benchmark.CASES), benchmark.MEAN_TARGETS)

    setup = report.environment()
    print(report.to_markdown(comparisons, means, setup), flush=True)
    document = report.to_json(comparisons, means, setup)
    if arguments.json:
        arguments.json.write_text(document, encoding="utf-8")
    if arguments.plots:
        plots.draw(json.loads(document), arguments.plots)
    if failures:
        print("\nFailed, and not in the table:", *failures, sep="\n  ", file=sys.stderr)
    return 1 if failures else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ", ".join(BENCHMARKS)
    parser.add_argument("benchmarks", nargs="*", help=f"any of {choices} (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    parser.add_argument("--plots", type=Path, metavar="FOLDER", help="also draw the ratios here")
    arguments = parser.parse_args()
    if arguments.plots and not arguments.plots.is_dir():
        parser.error(f"the folder {arguments.plots} does not exist")
    for name in arguments.benchmarks:
        if name not in BENCHMARKS:
            parser.error(f"no benchmark is named {name!r}: choose from {choices}")
    if arguments.json and not arguments.json.parent.is_dir():
        parser.error(f"the folder {arguments.json.parent} does not exist")
    return arguments


def _require_gpu() -> None:
    if importlib.util.find_spec("torch") is None:
        sys.exit("The benchmarks need an NVIDIA GPU, nvcc and PyTorch. PyTorch is not installed.")
    import torch

    if not torch.cuda.is_available():
        sys.exit(f"The benchmarks need an NVIDIA GPU, and PyTorch {torch.__version__} finds none.")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as cache:  # As in the tests, a run compiles afresh.
        os.environ.setdefault("OXIDE_CACHE_DIR", cache)
        sys.exit(main())
