"""The benchmarks are too slow to run here, but each must still import, and take the commands that the manual shows."""

import argparse
import re
import runpy
import shlex
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
LISTED = re.findall(r"^\| `(benchmarks\b.*?)`", (ROOT / "benchmarks/README.md").read_text("utf-8"), re.MULTILINE)
MANUAL = "\n".join(page.read_text("utf-8") for page in [*ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"])
COMMANDS = sorted({*LISTED, *map(str.strip, re.findall(r"python -m (benchmarks[^`#\n]*)", MANUAL))})


class Parsed(Exception):
    pass


def test_every_benchmark_is_listed():
    files = [path for path in ROOT.glob("benchmarks/**/*.py") if ".parse_args(" in path.read_text("utf-8")]
    modules = {".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__main__") for path in files}
    assert modules == {command.split()[0] for command in LISTED}


@pytest.mark.parametrize("command", COMMANDS)
@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_a_command_parses(command, monkeypatch):
    module, *words = shlex.split(command)
    if module == "benchmarks.gpu":
        pytest.importorskip("triton")
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser):
        parse(parser, words)
        raise Parsed

    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    with pytest.raises(Parsed):
        runpy.run_module(module, run_name="__main__")
