import pytest

from oxide.codegen.cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_an_entry_is_computed_once_for_each_key(folder):
    assert cached("a", lambda: b"first") == b"first"
    assert cached("a", lambda: b"second") == b"first"
    assert cached("b", lambda: b"third") == b"third"
    assert len(list(folder.iterdir())) == 2


@pytest.mark.parametrize("damage", [lambda b: b[:-1], lambda b: b"", lambda b: b[:-1] + b"!"])
def test_a_damaged_entry_is_computed_again(folder, damage):
    cached("a", lambda: b"first")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert cached("a", lambda: b"second") == b"second"
    assert cached("a", lambda: b"third") == b"second"


def test_a_cache_that_cannot_be_written_only_costs_time(folder):
    folder.write_text("a file is in the way")
    assert cached("a", lambda: b"first") == b"first"
    assert cached("a", lambda: b"second") == b"second"
