"""The names and tables in the manual's text are those of the code."""

import re

import oxide.kernels as ok
import oxide.lang as ox
import oxide.runtime as rt
from oxide import ir
from oxide.codegen.frontend.kinds import FLOAT, INT, Kind
from oxide.codegen.frontend.numbers.promotion import promote

from .manual import PAGES, read

# This page adds names that do not exist yet.
TUTORIAL = "docs/extending.md"


def test_every_name_that_a_page_mentions_is_public():
    modules, unknown = {"ox": ox, "ok": ok, "rt": rt}, []
    for page in sorted(set(PAGES) - {TUTORIAL}):
        for alias, path in re.findall(r"(?<![\w.])(ox|ok|rt)\.(\w+(?:\.\w+)?)", read(page)):
            module, (name, _, member) = modules[alias], path.partition(".")
            if name not in module.__all__ or member not in ["", *dir(getattr(module, name))]:
                unknown.append(f"{page}: {alias}.{path}")
    assert unknown == []


def test_the_ir_sample_is_valid():
    (text,) = re.findall(r"^kernel .*?^}\n", read("docs/architecture.md"), re.S | re.M)
    kernel = ir.parse(text)
    ir.verify(kernel)
    assert ir.to_text(kernel) == text


def test_the_promotion_table_is_the_compilers():
    kinds = {"int": INT, "float": FLOAT} | {name: Kind(type) for name, type in ir.TYPES.items()}
    lines = read("docs/numbers.md").splitlines()
    rows = [re.findall(r"\w+", line) for line in lines if line.startswith("| **")]
    assert len(rows) == 17
    for left, *cells in rows:
        assert cells == [str(promote(kinds[left], kinds[right]) or "refused") for right, *_ in rows]
