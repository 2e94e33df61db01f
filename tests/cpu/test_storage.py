"""The cache folder: whatever happens to it, results stay right."""

import os
import shutil
import subprocess
import sys
import threading
import time

import pytest

from fourfold import Error, storage

LARGE = bytes(range(256)) * 8192


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FOURFOLD_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(storage, "_fallback", [])
    return tmp_path / "cache"


def entry(key="key", content=LARGE):
    return storage.cached("things", key, lambda file: file.write(content))


def test_an_entry_is_made_once():
    assert entry(content=b"first") == entry(content=b"second")
    assert entry().read_bytes() == b"first"


@pytest.mark.parametrize("damaged", [b"", LARGE[:-1], LARGE[:-1] + b"x"], ids=["empty", "cut", "changed"])
def test_a_damaged_entry_is_made_again(damaged):
    entry()
    time.sleep(0.06)
    entry().write_bytes(damaged)  # once its digest has been noted
    assert entry().read_bytes() == LARGE


def test_a_digest_follows_content_even_if_size_and_time_are_put_back(tmp_path):
    (path := tmp_path / "weights").write_bytes(LARGE)
    time.sleep(0.06)
    before, stat = storage.file_digest(path), path.stat()
    path.write_bytes(LARGE[::-1])
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert storage.file_digest(path) != before


def test_a_full_disk_is_a_clear_error_that_leaves_nothing_behind(folder):
    def fail(file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    with pytest.raises(Error, match=r"No space left.*FOURFOLD_CACHE"):
        storage.cached("things", "key", fail)
    assert not list((folder / "things").iterdir())


def test_what_a_killed_process_was_writing_is_removed_but_not_what_a_living_one_is(folder):
    def write(file):
        file.write(LARGE)
        (folder / "things" / "killed.partial").write_bytes(LARGE)
        entry("another")

    assert storage.cached("things", "key", write).read_bytes() == LARGE
    assert not list(folder.glob("things/*.partial"))


def test_the_folder_may_be_deleted_during_a_write(folder):
    deletions = [folder]

    def write(file):
        file.write(b"whole")
        if deletions:
            shutil.rmtree(deletions.pop())

    assert storage.cached("things", "key", write).read_bytes() == b"whole"


def test_the_folder_may_start_from_home(monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("FOURFOLD_CACHE", "~/elsewhere")
    assert entry().is_relative_to(tmp_path / "elsewhere")


def test_a_folder_that_cannot_be_written_still_works(folder):
    folder.write_text("a file is in the way")
    assert entry(content=b"first").read_bytes() == entry(content=b"second").read_bytes() == b"first"


def test_two_first_runs_at_once_both_get_a_whole_entry():
    both, found = threading.Barrier(2), []

    def write(file):
        both.wait()
        file.write(LARGE)

    runs = [threading.Thread(target=lambda: found.append(storage.cached("things", "key", write))) for _ in range(2)]
    for action in ("start", "join"):
        for each in runs:
            getattr(each, action)()
    assert [path.read_bytes() for path in found] == [LARGE, LARGE]


def test_the_least_recently_used_entry_is_evicted(monkeypatch):
    monkeypatch.setattr(storage, "LIMIT_BYTES", 2 * len(LARGE))
    used, unused = entry("a"), entry("b")
    for path in (used, unused):
        os.utime(path.parent, (1, 1))
    entry("a")
    newest = entry("c")
    assert (used.exists(), unused.exists(), newest.exists()) == (True, False, True)


def test_a_process_that_outlives_an_upgrade_shares_no_entries(monkeypatch):
    current = storage.code_digest.__wrapped__("spec")
    with monkeypatch.context() as upgraded:
        upgraded.setattr(storage, "_STARTED", 0)
        assert storage.code_digest.__wrapped__("spec") != current
        entry(content=b"made by old code")
    assert entry(content=b"made by new code").read_bytes() == b"made by new code"


@pytest.mark.parametrize(("setup", "shown"), [("pass", "Packing it.\n"), ("logging.basicConfig()", "")])
def test_a_pause_is_explained_unless_the_program_has_chosen_what_to_log(setup, shown):
    script = f"import logging; from fourfold import storage; {setup}; storage.announce('Packing %s.', 'it')"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stderr == shown
