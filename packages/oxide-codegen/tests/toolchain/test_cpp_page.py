"""The samples in the manual, run in the order that they are shown."""

import re
import runpy
from pathlib import Path

import pytest

PAGE = Path(__file__).parents[4] / "docs" / "cpp.md"


@pytest.mark.slow
def test_the_samples_run(nvcc, nvjitlink, machine_code, assembled, monkeypatch, capsys):
    monkeypatch.chdir(nvcc.folder)
    samples = re.findall(r"^```(\w+)\n(.*?)^```$", PAGE.read_text("utf-8"), re.S | re.M)
    for number, (language, text) in enumerate(samples):
        if language == "cpp":
            Path(text.split()[1]).write_text(text)
        elif language == "sh":
            for command in text.splitlines():
                nvcc(*command.split()[1:])
        else:
            script = nvcc.folder / f"sample{number}.py"
            script.write_text(text)
            runpy.run_path(str(script))
            assert capsys.readouterr().out.splitlines() == re.findall(r"print.*  # (.*)", text)
    assert b".text.falloff\0" in Path("a_dlink.o").read_bytes()
