"""Tells NVIDIA's profiler, sanitizer and debugger which Python line each instruction came from."""

import re
import string
from urllib.parse import quote

from oxide import ir

# PTX strings are ASCII and have no escapes, so other characters are percent-encoded.
_SPELLABLE = string.punctuation.replace('"', "") + " "
_UNUSED = re.compile(r"^(?:\$L__(?:tmp|func_)\w+:|\t\.section\t\.debug_\w+\t\{\t\})\n", re.M)
_COMMENTED = re.compile(r"^(\t\.loc\t\d+ \d+ \d+) +//.*", re.M)
_FILE = re.compile(r'^(\t\.file\t\d+) "source(\d+)"$', re.M)


class LineTable:
    """One function's debug metadata. LLVM sees files by number, so no name is taken for code."""

    def __init__(self, definitions: dict[str, str], kernel: ir.Kernel) -> None:
        self._definitions = definitions
        self._scopes: dict[str, str] = {}
        self._marks: dict[tuple[str, int], str] = {}
        self.function = ""
        """The `!dbg` attachment of the function."""
        first = next((op.location for op in kernel.body.walk() if op.location), None)
        if first is None:
            return
        *_, outermost = first.chain()
        file = self._file()
        # Any other kind of emission marks the target `debug`, which stops ptxas optimising.
        unit = self._node(
            f"distinct !DICompileUnit(language: DW_LANG_Python, file: {file},"
            " emissionKind: DebugDirectivesOnly)"
        )
        self._root = self._scopes[outermost.file] = self._node(
            f'distinct !DISubprogram(name: "function", file: {file}, unit: {unit},'
            " type: !DISubroutineType(types: !{}), spFlags: DISPFlagDefinition)"
        )
        version = self._node('!{i32 2, !"Debug Info Version", i32 3}')
        definitions["debug"] = f"!llvm.dbg.cu = !{{{unit}}}\n!llvm.module.flags = !{{{version}}}"
        self.function = f" !dbg {self._root}"

    def mark(self, location: ir.Location) -> str:
        """The `!dbg` attachment of an instruction that came from `location`."""
        file, line, *_ = location.for_user()
        if (file, line) not in self._marks:
            if file not in self._scopes:
                self._scopes[file] = self._node(
                    f"!DILexicalBlockFile(scope: {self._root}, file: {self._file()},"
                    " discriminator: 0)"
                )
            place = self._node(f"!DILocation(line: {line}, scope: {self._scopes[file]})")
            self._marks[file, line] = f", !dbg {place}"
        return self._marks[file, line]

    def finish(self, ptx: str) -> str:
        """Give the files their names, and drop what only fuller debug information would use."""
        names = [quote(name.encode(errors="surrogatepass"), _SPELLABLE) for name in self._scopes]
        ptx = _COMMENTED.sub(r"\1", _UNUSED.sub("", ptx))
        return _FILE.sub(lambda file: f'{file[1]} "{names[int(file[2])]}"', ptx)

    def _file(self) -> str:
        return self._node(f'!DIFile(filename: "source{len(self._scopes)}", directory: "")')

    def _node(self, text: str) -> str:
        name = f"!{len(self._definitions)}"
        self._definitions[name] = f"{name} = {text}"
        return name
