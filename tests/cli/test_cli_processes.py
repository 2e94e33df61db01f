"""What only a real process shows: signals, pipes, terminals, a full disk, and what is imported."""

import json
import os
import pty
import resource
import select
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

COMMAND = [sys.executable, "-m", "fourfold"]
TEXTS = [f"the cat sleeps {number}" for number in range(3000)]


@pytest.fixture
def folder(cli, tiny):
    """An encoder that has run before, so that a new process starts warm."""
    Path("in.txt").write_text("\n".join(TEXTS))
    assert cli("embed", tiny("bert"), "a").status == 0
    return str(tiny("bert"))


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def test_a_job_survives_sigkill_ctrl_c_and_a_full_disk(cli, folder, loaded):
    arguments = ["embed", folder, "-o", "out.npy", "--batch-size", "100"]
    journal = Path("out.npy.fourfold-journal")
    # Its input is a pipe that stays open, so the job cannot end before the signal comes.
    for stop, batches, status in ((signal.SIGKILL, 5, -signal.SIGKILL), (signal.SIGINT, 12, 130)):
        with subprocess.Popen([*COMMAND, *arguments], stdin=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
            job.stdin.write("\n".join(TEXTS[: (batches + 3) * 100]) + "\n")
            job.stdin.flush()
            wait_for(lambda: journal.exists() and journal.read_text().count("\n") > batches)  # noqa: B023
            job.send_signal(stop)
            assert job.wait(60) == status
            assert "Traceback" not in job.stderr.read()

    def limit_files():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    full = subprocess.run(
        [*COMMAND, *arguments, "-i", "in.txt"], capture_output=True, text=True, preexec_fn=limit_files
    )
    assert full.returncode == 1 and "Cannot write out.npy" in full.stderr and "Traceback" not in full.stderr
    assert "after 2,000 rows" in cli(*arguments, "-i", "in.txt").err
    np.testing.assert_array_equal(np.load("out.npy"), loaded(folder).embed(TEXTS))


def test_a_closed_pipe_ends_quietly(folder):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*COMMAND, "embed", folder, "-i", "in.txt", "--json", "--quiet"], **pipes) as job:
        assert len(json.loads(job.stdout.readline())["embedding"]) == 48
        job.stdout.close()
        assert (job.wait(60), job.stderr.read()) == (141, b"")


def test_closed_streams_are_empty_ones(folder):
    def closed(redirection, *arguments):
        shell = ["sh", "-c", f'"$@" {redirection}', "sh"]
        return subprocess.run([*shell, *COMMAND, "embed", folder, *arguments], capture_output=True, text=True)

    assert "standard input has no rows" in closed("<&-").stderr
    assert closed(">&- 2>&-", "a", "-o", "out.npy").returncode == 0
    assert np.load("out.npy").shape == (1, 48)


def imported(*arguments):
    script = "import sys; from fourfold.cli import main; assert not main(); print(*sys.modules, file=sys.stderr)"
    run = subprocess.run([sys.executable, "-c", script, *arguments], capture_output=True, text=True, check=True)
    return {name.partition(".")[0] for name in run.stderr.split()}


def test_a_short_run_imports_only_what_it_needs(folder):
    heavy = {"torch", "transformers", "huggingface_hub", "pyarrow", "rich", "pydantic"}
    assert imported("embed", folder, "A cat", "--device", "cpu", "--json") & heavy == set()
    assert imported("generate", "--help") & {*heavy, "numpy"} == set()


class Terminal:
    def __init__(self, *arguments):
        self.fd, theirs = pty.openpty()
        streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
        self.process = subprocess.Popen([*COMMAND, *map(str, arguments)], env=os.environ | {"TERM": "xterm"}, **streams)
        os.close(theirs)

    def read_until(self, marker):
        text = b""
        while marker.encode() not in text:
            assert select.select([self.fd], [], [], 120)[0], text
            text += os.read(self.fd, 4096)
        return text.decode().replace("\r\n", "\n")

    def say(self, text, until="\n> "):
        os.write(self.fd, text.encode())
        return self.read_until(until)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        os.close(self.fd)


def test_a_conversation_on_a_terminal(tiny, loaded):
    from fourfold.cli.terminal import _CONTROLS

    model = loaded(str(tiny("llama")))
    history, replies = [], []
    for said in ("Hello", "Tea?"):
        history.append({"role": "user", "content": said})
        history.append({"role": "assistant", "content": model.chat(history, max_tokens=8).text})
        replies.append(history[-1]["content"].translate(_CONTROLS))
    assert replies[1] != model.chat(history[2:3], max_tokens=8).text.translate(_CONTROLS)
    with Terminal("chat", tiny("llama"), "--max-tokens", 8) as terminal:
        terminal.read_until("> ")
        assert replies[0] in terminal.say("Hello\n")
        assert "/clear" in terminal.say("word " * 300 + "\n", until="conversation.\r\n\r\n")  # too long: left out
        assert replies[1] in terminal.say("Tea?\n", until=replies[1].replace("\n", "\r\n"))
        assert replies[0] in terminal.say("/clear\nHello\n/exit\n", until=replies[0].replace("\n", "\r\n"))
        assert terminal.process.wait(60) == 0


def test_a_terminal_gets_a_progress_bar_and_no_control_codes_from_the_input(folder):
    Path("in.csv").write_text("id,text\n" + "1,a\n" * 5 + "2,b,c\n")
    os.rename("in.csv", name := "[red]\x1b[2J.csv")
    with Terminal("embed", folder, "-i", name, "-o", "out.csv", "--batch-size", 1) as terminal:
        shown = terminal.read_until("--keep-going")
        assert terminal.process.wait(60) == 1
    assert "5 rows" in shown and "rows/s" in shown
    assert "[red]\\x1b[2J.csv, line 7" in shown
