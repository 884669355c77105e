"""`python -m oxide.runtime`: diagnoses an installation. Nothing here is public."""

import argparse
from collections.abc import Sequence

from oxide.runtime.doctor.checks import oxide_versions, runtime_findings
from oxide.runtime.doctor.report import report, run_command

_DESCRIPTION = """\
Check the driver, the GPUs and LLVM, launch a prebuilt kernel on each device,
and give a remedy for each problem. `oxide doctor` checks the compiler too."""
EXIT_STATUSES = """\
exit status:
  0  kernels run here, though there may be warnings
  1  a check found an error; with OXIDE_DEVICE=cuda, having no GPU is one
  2  the command line is wrong"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the runtime's checks as a command, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="python -m oxide.runtime",
        description=_DESCRIPTION,
        epilog=EXIT_STATUSES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=oxide_versions())
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")

    def run() -> int:
        options = parser.parse_args(arguments)
        return report(runtime_findings(), as_json=options.json)

    return run_command(run)
