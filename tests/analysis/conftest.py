import errno
import functools
import json
from pathlib import Path

import pytest
from deepseek import random_checkpoint

from fourfold.cli import main

_EXPERTS = {"enable_moe_block": True, "num_experts": 5, "top_k_experts": 2, "moe_intermediate_size": 20}


@pytest.fixture(scope="session")
def folder(tiny, tmp_path_factory):
    """`folder(name)` is a tiny checkpoint of that kind."""

    @functools.cache
    def saved(name):
        if name == "deepseek":
            return random_checkpoint.write(tmp_path_factory.mktemp(name))
        if name == "converted":
            return Path(__file__).parents[1] / "conversion" / "samples" / "converted-1"
        if name in ("gemma3n_text", "gemma4_text"):
            with pytest.MonkeyPatch.context() as patch:
                patch.syspath_prepend(Path(__file__).parents[1] / "families")
                import tiny_gemma
            return tiny_gemma.save(tmp_path_factory.mktemp(name), name, **_EXPERTS if name == "gemma4_text" else {})
        return tiny(name, head="tags") if name == "bert" else tiny(name)

    return saved


@pytest.fixture
def full_disk(monkeypatch):
    """After `full_disk(folder)`, nothing that is written there can be finished."""
    replace = Path.replace

    def fill(folder):
        def failing(draft, path):
            if draft.parent == folder:
                raise OSError(errno.ENOSPC, "No space left on device")
            return replace(draft, path)

        monkeypatch.setattr(Path, "replace", failing)

    return fill


@pytest.fixture
def command(capsys):
    """Runs the command line, and gives its status, its output (parsed, with --json) and its notices."""

    def run(*arguments):
        capsys.readouterr()
        status = main(list(map(str, arguments)))
        out, err = capsys.readouterr()
        return status, [json.loads(line) for line in out.splitlines()] if "--json" in arguments else out, err

    return run
