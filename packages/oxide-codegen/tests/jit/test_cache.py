import errno
import os
import pwd
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import pytest

from oxide.codegen import cache
from oxide.codegen.cache import cached


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("OXIDE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("OXIDE_CACHE_SIZE", raising=False)
    return cache.folder().path


def entry_of(key, content=b"first"):
    """Adds an entry, and gives its path."""
    before = set(cache.folder().path.glob("*.entry"))
    cached(key, lambda: content)
    (path,) = set(cache.folder().path.glob("*.entry")) - before
    return path


def is_kept(key):
    return cached(key, lambda: b"computed again") != b"computed again"


def age(path, seconds):
    os.utime(path, (time.time() - seconds,) * 2)


def test_an_entry_is_computed_once_for_each_key(folder):
    assert cached("a", lambda: b"first") == b"first"
    assert cached("a", lambda: b"second") == b"first"
    assert cached("b\udc80", lambda: b"third") == b"third"
    assert len(cache.folder().entries()) == 2


DAMAGE = {
    "cut short": lambda path: path.write_bytes(path.read_bytes()[:-1]),
    "empty": lambda path: path.write_bytes(b""),
    "changed": lambda path: path.write_bytes(path.read_bytes()[:-1] + b"!"),
    "large": lambda path: os.truncate(path, 2**29),
    "larger than memory": lambda path: os.truncate(path, 2**40),
    "a directory": lambda path: (path.unlink(), path.mkdir()),
    "a FIFO": lambda path: (path.unlink(), os.mkfifo(path)),
    "an endless link": lambda path: (path.unlink(), path.symlink_to("/dev/zero")),
    "another entry": lambda path: entry_of("b").replace(path),
    "writable by others": lambda path: path.chmod(0o666),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_computed_again_and_mended(folder, damage):
    DAMAGE[damage](entry_of("a"))
    assert cached("a", lambda: b"second") == b"second"
    assert cached("a", lambda: b"third") == b"second"


def test_a_directory_with_files_in_an_entrys_place_is_left(folder):
    path = entry_of("a")
    DAMAGE["a directory"](path)
    (path / "notes").write_text("mine")
    assert not is_kept("a")
    cache.folder().clear()
    assert (path / "notes").read_text() == "mine"


def test_a_cache_that_cannot_be_made_only_costs_time(folder):
    folder.parent.write_text("a file is in the way")
    assert cached("a", lambda: b"first") == b"first"
    assert not is_kept("a")


def test_a_read_only_cache_is_still_read(folder, monkeypatch):
    entry_of("a")

    def refuse(*args, **kwargs):
        raise OSError(errno.EROFS, "Read-only file system")

    # Modes do not stop root, so the calls fail as they would on such a disk.
    real_open = os.open
    with monkeypatch.context() as patch:
        patch.setattr(os, "utime", refuse)
        patch.setattr(os, "open", lambda p, how, *a: (refuse if how & 3 else real_open)(p, how, *a))
        assert [is_kept("a"), is_kept("b"), is_kept("b")] == [True, False, False]


WRITE_PART = """
import resource, signal
from oxide.codegen.cache import cached
cached("small", lambda: b"")
signal.signal(signal.SIGXFSZ, signal.{})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))
print(len(cached("a", lambda: bytes(50_000))))
"""


def test_a_full_disk_leaves_nothing_behind(folder):
    run = subprocess.run([sys.executable, "-c", WRITE_PART.format("SIG_IGN")], capture_output=True)
    assert (run.stdout, run.stderr) == (b"50000\n", b"")
    assert not list(folder.glob("drafts/*"))
    assert not is_kept("a")


def test_a_kill_during_a_write_leaves_a_draft_that_is_removed_later(folder):
    run = subprocess.run([sys.executable, "-c", WRITE_PART.format("SIG_DFL")])
    assert run.returncode == -signal.SIGXFSZ
    (draft,) = folder.glob("drafts/*")
    assert draft.stat().st_size == 5000
    assert not is_kept("a")
    assert draft.exists()  # Its writer might only be slow.
    age(draft, 3600)
    entry_of("b")
    assert not draft.exists()


def test_without_a_home_nothing_is_written(tmp_path, monkeypatch):
    for name in ("OXIDE_CACHE_DIR", "HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    monkeypatch.chdir(tmp_path)
    assert [is_kept("a"), is_kept("a")] == [False, False]
    assert not list(tmp_path.iterdir())


def test_it_is_private_whatever_the_umask(folder):
    previous = os.umask(0)
    try:
        entry_of("a")
    finally:
        os.umask(previous)
    modes = {stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.rglob("*"))}
    assert modes == {0o700, 0o600}


@pytest.mark.parametrize("exposure", ["group", "world", "link", "owner"])
def test_a_folder_that_others_control_is_neither_read_nor_written(folder, monkeypatch, exposure):
    entry_of("a")
    if exposure == "link":
        folder.symlink_to(folder.rename(folder.with_name("elsewhere")))
    elif exposure == "owner":
        # Only root can give a folder away, so the process plays a user who finds this one's.
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
        folder = folder.rename(cache.folder().path)
    else:
        folder.chmod(0o770 if exposure == "group" else 0o707)
    assert [is_kept("a"), is_kept("b")] == [False, False]
    assert len(list(folder.glob("*.entry"))) == 1


def test_the_least_recently_used_go_first(folder, monkeypatch):
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "40K")
    paths = [entry_of(str(number)) for number in range(10)]
    for number, path in enumerate(paths):
        age(path, 100 - number)
    assert is_kept("0")
    entry_of("one too many")
    assert [number for number, path in enumerate(paths) if not path.exists()] == [1, 2, 3]


@pytest.mark.parametrize("tally", ["sound", "lost", "a FIFO", "a directory"])
def test_the_size_stays_under_the_limit(folder, monkeypatch, tally):
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "64K")
    entry_of("a")
    if tally in DAMAGE:
        DAMAGE[tally](folder / "tally")
    for number in range(40):
        if tally == "lost":
            (folder / "tally").unlink(missing_ok=True)
        assert len(cached(str(number), lambda size=number * 2000: bytes(size))) == number * 2000
        assert 0 < sum(path.stat().st_size for path in folder.glob("*.entry")) <= 64 * 1024


def test_the_folder_is_not_listed_while_there_is_room(folder, monkeypatch):
    entry_of("a")
    listed, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: listed.append(Path(path)) or listdir(path))
    assert [is_kept("a"), is_kept("b")] == [True, False]
    assert listed == [folder / "drafts"]


def test_only_its_own_files_are_removed(folder, monkeypatch):
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "16K")
    like_an_entry = entry_of("a").name
    mine = [folder.parent / like_an_entry, folder.parent / "thesis.draft"]
    mine += [folder / "notes.entry", folder / "drafts" / "letter.draft"]
    for path in mine:
        path.write_bytes(bytes(50_000))
        age(path, 10**7)
    for number in range(10):
        entry_of(str(number))
    assert cache.folder().clear()
    assert all(path.stat().st_size == 50_000 for path in mine)


@pytest.mark.parametrize(
    ("text", "size"), [("", 2**30), ("123", 123), ("500M", 500 << 20), (" 1.5 gib", 3 << 29)]
)
def test_ways_to_write_the_limit(monkeypatch, text, size):
    monkeypatch.setenv("OXIDE_CACHE_SIZE", text)
    assert cache.limit() == size


@pytest.mark.parametrize("text", ["-1", "lots", "1,5G", "1e9"])
def test_a_limit_that_is_no_size_is_refused(monkeypatch, text):
    monkeypatch.setenv("OXIDE_CACHE_SIZE", text)
    with pytest.raises(ValueError, match=r"OXIDE_CACHE_SIZE=.* such as 500M"):
        cached("a", lambda: b"")


def test_a_limit_of_zero_turns_it_off(folder, monkeypatch):
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "0")
    assert [is_kept("a"), is_kept("a")] == [False, False]
    assert not folder.parent.exists()


RACE = """
import os, sys
import numpy as np
import oxide.lang as ox
from oxide.codegen import cache

@ox.kernel
def fill(value: ox.Const[int], out: ox.Disjoint):
    out[ox.index()] = value

def work(number):
    for value in range(8):
        out = np.zeros(2, np.int32)
        fill[1, 2](value, out)
        assert out.tolist() == [value] * 2
    for step in range(150):
        content = bytes([step % 7]) * 100_000
        assert cache.cached(str(step % 7), lambda: content) == content
        if number == 0 and step % 10 == 0:
            cache.folder().clear()

gate, opener = os.pipe()
for number in range(4):
    if os.fork() == 0:
        os.close(opener)
        os.read(gate, 1)
        work(number)
        sys.exit()
os.close(opener)
print([os.wait()[1] for _ in range(4)])
"""


def test_processes_that_write_trim_and_clear_at_once_all_succeed(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("OXIDE_CACHE_SIZE", "500K")
    (tmp_path / "race.py").write_text(RACE)
    run = subprocess.run([sys.executable, tmp_path / "race.py"], capture_output=True, text=True)
    assert run.stdout == "[0, 0, 0, 0]\n", run.stderr
    assert not list(folder.glob("drafts/*"))
