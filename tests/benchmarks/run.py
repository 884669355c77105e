"""Time Oxide's kernel library against the vendor's libraries, and print a Markdown table.

Needs an NVIDIA GPU, PyTorch built for CUDA, and nvcc for the CUB baselines. The exit status is 1 if
a case fails or gives a wrong result. A missed target only shows in the table.
"""

import argparse
import importlib
import importlib.util
import sys
import traceback
from pathlib import Path

BENCHMARKS = sorted(p.stem.removeprefix("bench_") for p in Path(__file__).parent.glob("bench_*.py"))


def main() -> int:
    arguments = _parse_arguments()
    _require_gpu()
    # These import PyTorch, whose absence has been explained by now.
    import harness
    import report

    comparisons = []
    failures = 0
    for name in arguments.benchmarks or BENCHMARKS:
        for make_case in importlib.import_module(f"bench_{name}").CASES:
            try:
                case = make_case()
                print(f"Measuring {case.name}", file=sys.stderr, flush=True)
                comparisons += harness.measure(case)
            except Exception:  # The other cases' figures are still worth having.
                traceback.print_exc()
                failures += 1

    setup = report.environment()
    print(report.to_markdown(comparisons, setup), flush=True)
    if arguments.json:
        arguments.json.write_text(report.to_json(comparisons, setup), encoding="utf-8")
    if failures:
        print(f"\nCases that failed, and are not in the table: {failures}", file=sys.stderr)
    return 1 if failures else 0


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    choices = ", ".join(BENCHMARKS)
    parser.add_argument("benchmarks", nargs="*", help=f"any of {choices} (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write every sample here")
    arguments = parser.parse_args()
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
    sys.exit(main())
