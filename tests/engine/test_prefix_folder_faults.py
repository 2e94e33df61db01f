"""The prefix cache's folder, when its processes are killed, run out of room or race each other."""

import errno
import os
import random
import signal
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from layered import layered_engine
from toy import generate, ids

from fourfold.engine import prefix_folder
from fourfold.engine.prefix_folder import PrefixFolder
from fourfold.errors import InputError

PROMPTS = [ids(random.Random(seed), 70, 70) for seed in range(6)]


def answers(folder):
    """Each prompt's, from an engine that has only the folder to go by."""
    engines = (layered_engine("deepseek", folder=folder) for _ in PROMPTS)
    return [generate(engine, [prompt], max_tokens=2)[0][0] for engine, prompt in zip(engines, PROMPTS, strict=True)]


def start(code, folder):
    prelude = f"from {Path(__file__).stem} import *; path = {str(folder)!r}; expected = answers(None)\n"
    return subprocess.Popen([sys.executable, "-c", prelude + code], cwd=Path(__file__).parent)


def test_a_process_that_is_killed_within_a_write_leaves_a_miss_and_a_file_that_is_swept_up(tmp_path):
    code = """
def kill(event, arguments):
    if event == "os.rename" and len(os.listdir(path)) == 3:
        os.kill(os.getpid(), signal.SIGKILL)
sys.addaudithook(kill)
answers(PrefixFolder(path))
"""
    assert start(code, tmp_path).wait() == -signal.SIGKILL
    (partial,) = tmp_path.glob("*.partial")
    os.utime(partial, (1, 1))
    found = answers(PrefixFolder(tmp_path))
    assert found == answers(None) and found[0].cached_tokens == 32 and not partial.exists()


def test_processes_that_evict_each_others_files_get_right_answers(tmp_path):
    code = "for _ in range(5): assert answers(PrefixFolder(path, 24 * 4096)) == expected"
    assert [process.wait() for process in [start(code, tmp_path) for _ in range(2)]] == [0, 0]
    assert 0 < len(list(tmp_path.iterdir())) <= 24


def test_a_full_disk_costs_one_warning_and_the_folder_gives_room_back(tmp_path, monkeypatch, caplog):
    def checksum(name, contents, real=prefix_folder._checksum):
        if len(list(tmp_path.iterdir())) > 8:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        return real(name, contents)

    def disk_usage(path):
        return SimpleNamespace(free=4096 * (8 - len(list(tmp_path.iterdir()))))

    monkeypatch.setattr(prefix_folder, "_checksum", checksum)
    monkeypatch.setattr(prefix_folder.shutil, "disk_usage", disk_usage)
    for number in range(6):  # another's, which fill most of the disk
        (tmp_path / f"{number:032x}.page").write_bytes(b"old")
    assert answers(PrefixFolder(tmp_path)) == answers(None)
    assert caplog.text.count("No space left") == 1
    assert len(list(tmp_path.iterdir())) <= 4 and not list(tmp_path.glob("*.partial"))


@pytest.mark.parametrize("name", ["~no-such-user/cache", "a\0b", __file__])
def test_a_name_that_cannot_be_a_folder_is_refused(name):
    with pytest.raises(InputError, match="prefix_cache cannot use"):
        PrefixFolder(name)
