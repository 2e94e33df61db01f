"""A job as each of fourfold's interfaces is asked to do it. Each gives a function of the texts."""

import asyncio
import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import fourfold
from benchmarks import servers
from benchmarks.wide.jobs import QUESTION, Job

Run = Callable[[list[str]], object]

_ASKED = {"rerank": "query", "answer": "question"}  # what these tasks call the text that goes with every input
_ROUTES = {"embed": "embeddings", "generate": "completions", "chat": "chat/completions"}
_FIELDS = {"rerank": "documents", "answer": "context", "generate": "prompt"}


def conversation(text: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": text}]


@contextmanager
def python(job: Job, source: str, precision: str, threads: int) -> Iterator[Run]:
    task = getattr(fourfold.load(source, precision=precision, threads=threads, prefix_cache=False), job.task)
    asked = [QUESTION] if job.task in _ASKED else []
    yield lambda texts: task(*asked, [*map(conversation, texts)] if job.task == "chat" else texts, **job.options)


@contextmanager
def command_line(job: Job, source: str, precision: str, threads: int) -> Iterator[Run]:
    """From the start of the process to its end."""
    command = [sys.executable, "-m", "fourfold", job.task, source, "--json", *_loading(precision, threads)]
    for name, value in _options(job).items():
        command += [f"--{name.replace('_', '-')}", ",".join(value) if isinstance(value, list) else str(value)]
    yield lambda texts: subprocess.run(
        [*command, "--quiet"], input="\n".join(texts).encode(), stdout=subprocess.DEVNULL, check=True
    )


@contextmanager
def http(job: Job, source: str, precision: str, threads: int) -> Iterator[Run]:
    def post(texts: list[str]) -> None:
        inputs = {"messages": conversation(*texts)} if job.task == "chat" else {_FIELDS.get(job.task, "input"): texts}
        route = f"/v1/{_ROUTES.get(job.task, job.task)}"
        status, body = runner.run(servers.request(port, route, inputs | _options(job)))
        if status != 200:
            raise SystemExit(f"{job.name}: {json.loads(body)}")

    command = servers.fourfold_command(source, *_loading(precision, threads), "--prefix-cache", "false")
    with servers.running(command) as port, asyncio.Runner() as runner:
        yield post


def _loading(precision: str, threads: int) -> list[str]:
    return ["--precision", precision, "--threads", str(threads)]


def _options(job: Job) -> dict[str, Any]:
    return job.options | ({_ASKED[job.task]: QUESTION} if job.task in _ASKED else {})
