"""`oxide build`: writes a bundle of the kernels that a Python file lists."""

import argparse
import json
import os
from pathlib import Path

from oxide.codegen.cli.parsing import Commands, add_parser, existing_file
from oxide.codegen.cli.script import imported, stdout_to_stderr
from oxide.runtime import OxideError
from oxide.runtime.abi import ARCHITECTURES

_DESCRIPTION = """\
Import a Python file, and compile the kernels that it lists into a bundle, which
rt.load reads with no compiler installed. No GPU is needed."""
_EPILOG = """\
The file lists each kernel with its signatures, as ox.build takes them:
  KERNELS = {saxpy: [(ox.f32, ox.spec(ox.f32), ox.spec(ox.f32))]}

example:
  oxide build ops.py --target sm_80 --target sm_90a --target cpu"""


def add_command(commands: Commands) -> argparse.ArgumentParser:
    summary = "compile a file's kernels into a bundle"
    parser = add_parser(commands, "build", summary, _DESCRIPTION, _EPILOG)
    parser.add_argument("file", type=existing_file, help="the Python file with the kernels")
    parser.add_argument(
        "--target",
        action="append",
        required=True,
        choices=[*ARCHITECTURES, "cpu", *(f"cpu:{chip}" for chip in ARCHITECTURES)],
        metavar="TARGET",
        help=f"one of {', '.join(ARCHITECTURES)} and cpu, or the CPU's model of a chip, such as"
        " cpu:sm_80; may be repeated",
    )
    parser.add_argument("-o", "--output", help="by default the file's name with .oxk, here")
    parser.add_argument(
        "--kernels", default="KERNELS", metavar="NAME", help="the file's dict; by default KERNELS"
    )
    parser.add_argument("--cubins", action="store_true", help="add machine code; needs ptxas")
    parser.add_argument(
        "--json", action="store_true", help="print JSON, and send the file's output to stderr"
    )
    return parser


def run(options: argparse.Namespace) -> int:
    """Build the bundle, and return the exit status. Raises `OxideError` if it cannot."""
    output = Path(options.output or f"{Path(options.file).stem}.oxk")
    # The file may change the directory as it is imported.
    path, targets = output.absolute(), list(dict.fromkeys(options.target))
    _check_output(output, options.file)
    with stdout_to_stderr(options.json):
        names = _build(options, path)
    size = path.stat().st_size
    if options.json:
        facts = {"output": str(path), "size": size, "kernels": names, "targets": targets}
        print(json.dumps(facts, indent=2))
    else:
        print(f"{output}: {', '.join(names)} for {', '.join(targets)}; {size:,} bytes")
    return 0


def _check_output(output: Path, source: str) -> None:
    """Refuse now what would otherwise fail only after every kernel is compiled."""
    if os.path.isdir(output):
        raise OxideError(f"{output} is a folder; --output names the bundle's file")
    if not os.path.isdir(output.parent):
        raise OxideError(f"cannot write {output}: there is no folder {output.parent}")
    if os.path.exists(output) and output.samefile(source):
        raise OxideError(f"the bundle would replace {source}; choose another with --output")


def _build(options: argparse.Namespace, path: Path) -> list[str]:
    from oxide.codegen.aot.building import build, name_of

    with imported(options.file) as module:
        kernels = vars(module).get(options.kernels)
        if kernels is None:
            raise OxideError(f"{options.file} has no {options.kernels}; see `oxide build --help`")
        try:
            build(path, kernels, targets=options.target, cubins=options.cubins)
        except (OxideError, TypeError, ValueError, OverflowError, OSError) as error:
            raise OxideError("\n  ".join([str(error), *getattr(error, "__notes__", ())])) from None
    return [*map(name_of, kernels)]
