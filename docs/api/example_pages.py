"""A MkDocs hook that gives each program in `examples/` a page, and points the links there.

The manual's source links to the files themselves, which a browser would show as bare text.
"""

import re
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel

LANGUAGES = {"py": "python", "c": "c"}
PROGRAM = rf"examples/(\w+\.({'|'.join(LANGUAGES)}))"


def on_files(files: Files, config: MkDocsConfig) -> Files:
    for file in list(files):
        if found := re.fullmatch(PROGRAM, file.src_uri):
            name, language = found[1], LANGUAGES[found[2]]
            text = (
                f"# {name}\n\n"
                f"One of [the examples](../examples.md). Here is [the plain file]({name}).\n\n"
                f"````{language}\n{file.content_string}````\n"
            )
            hidden = InclusionLevel.NOT_IN_NAV
            files.append(
                File.generated(config, f"{file.src_uri}.md", content=text, inclusion=hidden)
            )
    return files


def on_page_markdown(markdown: str, **_: Any) -> str:
    return re.sub(rf"\]\({PROGRAM}\)", r"](examples/\1.md)", markdown)
