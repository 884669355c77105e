import json

import pytest

from oxide.codegen import cache
from oxide.codegen.cli import main


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "2M")
    cache.cached("a", lambda: bytes(5000))
    return cache.folder().path


def test_it_shows_the_folder_size_and_limit(folder, capsys):
    assert main(["cache"]) == 0
    shown = f"folder   {folder}\nentries  1\nsize     8.0 KiB\nlimit    2.0 MiB\n"
    assert capsys.readouterr().out == shown
    assert main(["cache", "--json"]) == 0
    facts = {"folder": str(folder), "entries": 1, "size": 8192, "limit": 2 << 20, "problem": None}
    assert json.loads(capsys.readouterr().out) == facts


def test_clear_empties_it(folder, capsys):
    assert main(["cache", "clear", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["removed"], facts["entries"], facts["size"]) == (1, 0, 0)
    assert cache.cached("a", lambda: b"again") == b"again"


@pytest.mark.parametrize("action", ["show", "clear"])
def test_a_cache_that_does_not_exist_is_not_made(tmp_path, monkeypatch, capsys, action):
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path / "none"))
    assert main(["cache", action]) == 0
    assert "entries  0" in capsys.readouterr().out
    assert not list(tmp_path.iterdir())


def test_it_says_why_a_folder_is_not_used(folder, capsys):
    folder.chmod(0o777)
    assert main(["cache"]) == 0
    assert f"not used: {folder} can be written by other users" in capsys.readouterr().out
    assert main(["cache", "clear"]) == 1
    assert "cannot clear the cache" in capsys.readouterr().err
    assert len(list(folder.glob("*.entry"))) == 1


def test_a_bad_limit_is_an_error(monkeypatch, capsys):
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "big")
    assert main(["cache"]) == 1
    assert "OXIDE_CACHE_SIZE='big' is not a size" in capsys.readouterr().err
