"""Runs nvJitLink once, as a script: `linker_process.py OPTION... -- OUTPUT INPUT...`.

Its log goes to stderr. The exit status is `MISSING` if there is no nvJitLink.
"""

import sys
from pathlib import Path

MISSING = 3


def main(arguments: list[str]) -> int:
    options = arguments[: arguments.index("--")]
    output, *inputs = map(Path, arguments[len(options) + 1 :])
    try:
        from cuda.bindings import nvjitlink

        nvjitlink.version()
    except Exception as error:
        print(error, file=sys.stderr)
        return MISSING
    handle = nvjitlink.create(len(options), options)
    try:
        for path in inputs:
            data = path.read_bytes()
            nvjitlink.add_data(handle, nvjitlink.InputType.ANY, data, len(data), path.name)
        nvjitlink.complete(handle)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(handle))
        nvjitlink.get_linked_cubin(handle, cubin)
        output.write_bytes(cubin)
    except nvjitlink.nvJitLinkError:
        return 1
    finally:
        log = bytearray(nvjitlink.get_error_log_size(handle))
        if log:
            nvjitlink.get_error_log(handle, log)
            sys.stderr.buffer.write(log.rstrip(b"\0"))
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
