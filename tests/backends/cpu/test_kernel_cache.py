"""Compiled kernels on disk: damage, lack of room, and old versions."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress

import pytest

import gptserve
from gptserve.backends.cpu.runtime.kernel_cache import MAX_ENTRIES, read_kernels, write_kernels
from gptserve_model.storage.cache import cache_folder
from tests.support.running import GPTSERVE

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="moves the cache with XDG_CACHE_HOME")
CONTENT = bytes(range(1, 256)) * 100
DAMAGE = {
    "empty": lambda _: b"",
    "cut": lambda data: data[: len(data) // 2],
    "zeroed": lambda data: data[:4096] + bytes(4096) + data[8192:],
    "one bit": lambda data: data[:-1] + bytes([data[-1] ^ 1]),
    "appended to": lambda data: data + data,
}


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return cache_folder("kernels")


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_entry_is_not_used_and_is_replaced(folder, damage):
    write_kernels("key", CONTENT)
    (folder / "key").write_bytes(DAMAGE[damage]((folder / "key").read_bytes()))
    assert read_kernels("key") is None
    write_kernels("key", CONTENT)
    assert read_kernels("key") == CONTENT


def test_another_machines_entry_is_not_used_under_our_name(folder):
    write_kernels("theirs", CONTENT)
    (folder / "theirs").rename(folder / "ours")
    assert read_kernels("ours") is None


def test_a_cache_folder_that_cannot_be_made_is_only_a_warning(folder, caplog):
    folder.rmdir()
    folder.write_text("a file in its place")
    write_kernels("key", CONTENT)
    assert read_kernels("key") is None
    assert "cannot be cached" in caplog.text


def test_the_entries_that_were_used_longest_ago_make_room(folder):
    others = [f"other {number}" for number in range(MAX_ENTRIES - 4)]
    (folder / "a folder" / "of an earlier release").mkdir(parents=True)
    for key in ("in use", "stale", "recent", *others):
        write_kernels(key, CONTENT)
    for seconds, name in enumerate(("in use", "a folder", "stale", "recent")):
        os.utime(folder / name, (seconds, seconds))
    read_kernels("in use")
    for key in ("new", "newer"):
        write_kernels(key, CONTENT)
    assert {path.name for path in folder.iterdir()} == {"in use", "recent", "new", "newer", *others}


@pytest.fixture
def start(tmp_path):
    """Generates in a new process with a full cache of its own and no room to save, and returns the log."""
    with gptserve.load(device="cpu") as model:  # This fills the usual cache.
        expected = model.generate("A", seed=1).text
    copy = tmp_path / "gptserve" / "kernels"
    copy.mkdir(mode=0o700, parents=True)
    for path in cache_folder("kernels").iterdir():
        with suppress(FileNotFoundError, IsADirectoryError):  # Another process may be writing or evicting.
            shutil.copy(path, copy)

    def generate():
        command = [*GPTSERVE, "generate", "--prompt", "A", "--seed", "1", "--device", "cpu"]
        result = subprocess.run(
            ["sh", "-c", 'ulimit -f 8 && exec "$@"', "sh", *command],  # No file may grow past a few KB.
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"},
            capture_output=True,
            text=True,
        )
        assert (result.returncode, result.stdout) == (0, f"A{expected}\n"), result.stderr
        return result.stderr

    return generate


def test_a_start_with_cached_kernels_does_not_compile(start):
    assert "Compiling" not in start()


@pytest.mark.slow  # It compiles the kernels.
def test_a_start_with_damaged_kernels_compiles_even_with_no_room_to_save(start, tmp_path):
    copy = tmp_path / "gptserve" / "kernels"
    entries = set(copy.iterdir())
    for path in entries:
        path.write_bytes(DAMAGE["zeroed"](path.read_bytes()))
    log = start()
    assert "Compiling" in log and "cannot be cached" in log
    assert set(copy.iterdir()) <= entries
