"""The manual against the product: its links lead somewhere, its commands parse, and its examples are true."""

import doctest
import os
import re
import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import fourfold
from fourfold.cli import app

ROOT = Path(__file__).resolve().parents[2]
PAGES = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), ROOT / "benchmarks/README.md"]
NUMBER = re.compile(r"-?\d+\.\d+(?:e-?\d+)?")
SLOW = re.compile(r"bart-large|fourfold convert|curl |benchmarks")  # gigabytes, minutes, or a server


def blocks(page, *languages):
    fenced = re.findall(r"^```(\w*)\n(.*?)^```", page.read_text(encoding="utf-8"), re.MULTILINE | re.DOTALL)
    return [block for language, block in fenced if language in languages]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def assert_shows(printed, shown):
    """The same words, and each number to the digits shown, or to five of them: processors differ in the last few."""
    words = [NUMBER.sub("#", "".join(text.replace(", dtype=float32", "").split())) for text in (printed, shown)]
    assert words[0] == words[1], printed
    for found, expected in zip(NUMBER.findall(printed), NUMBER.findall(shown), strict=True):
        assert float(found) == pytest.approx(float(expected), abs=10.0 ** -min(5, len(expected.partition(".")[2])))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    for link in re.findall(r'(?:\]\(|src=")(?!https?:)([^)"]+)', prose):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_every_command_parses(monkeypatch):
    ran = []
    for name, command in app.COMMANDS.items():
        monkeypatch.setitem(app.COMMANDS, name, replace(command, run=lambda given: ran.append(given) or 0))
    scripts = "".join(block for page in PAGES for block in blocks(page, "", "sh", "bash", "console")).replace(
        "\\\n", ""
    )
    lines = re.findall(r"(?:^[$ ]*|-m )fourfold (?!.*OPTIONS)(.*)", scripts, re.MULTILINE)
    for line in lines:
        assert app.dispatch(shlex.split(line, comments=True)) == 0, line
    assert len(ran) == len(lines) > 30


@pytest.mark.parametrize(
    "session",
    [block for page in PAGES for block in blocks(page, "console") if not SLOW.search(block)],
    ids=lambda session: "-".join(session.split()[1:3]),
)
def test_a_terminal_session_prints_what_is_shown(session, tmp_path):
    (tmp_path / "reviews.csv").write_text("text\nA joy to watch.\n")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for step in re.split(r"^\$ ", session.replace("\\\n", ""), flags=re.MULTILINE)[1:]:
        command, _, shown = step.partition("\n")
        done = subprocess.run(command, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        notices = [line for line in done.stderr.splitlines(keepends=True) if line in shown]
        if shown:
            assert_shows("".join(notices) + done.stdout, shown)


def test_the_python_examples_give_what_is_shown():
    names, page = {"fourfold": fourfold}, ROOT / "docs/tasks.md"
    checked = 0
    for block in (block for block in blocks(page, "python") if not SLOW.search(block)):
        examples = doctest.DocTestParser().get_examples(block)
        for example in examples or [doctest.Example(block, "")]:
            if not example.want:
                exec(example.source, names)
                continue
            try:
                with np.printoptions(suppress=True):
                    printed = repr(eval(example.source, names))
            except fourfold.Error as error:
                printed = f"{type(error).__name__}: {error}"
            assert_shows(printed, example.want)
            checked += 1
    assert checked > 6
