import functools
import json
from dataclasses import dataclass

import pytest

import fourfold
from fourfold.cli import main


@dataclass
class Outcome:
    status: int
    out: str
    err: str

    @property
    def objects(self):
        assert self.status == 0, self.err
        return [json.loads(line) for line in self.out.splitlines()]

    def fails(self, *phrases, status=1):
        assert self.status == status, self.err
        for phrase in phrases:
            assert phrase in self.err
        assert "Traceback" not in self.err


@pytest.fixture(scope="session")
def loaded():
    """`fourfold.load`, once for each model, which must remember no earlier test. Tiny ones need no second thread."""
    return functools.cache(functools.partial(fourfold.load, threads=1, prefix_cache=False))


@pytest.fixture
def cli(capsys, monkeypatch, tmp_path, loaded):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fourfold, "load", loaded)

    def run(*arguments, stdin=""):
        capsys.readouterr()
        (piped := tmp_path.parent / f"{tmp_path.name}.stdin").write_bytes(stdin.encode())
        with piped.open() as file:
            monkeypatch.setattr("sys.stdin", file)
            status = main([str(argument) for argument in arguments])
        return Outcome(status, *capsys.readouterr())

    return run
