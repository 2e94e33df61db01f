"""Results on standard output; notices and progress on standard error. No text here is ever read as markup."""

from __future__ import annotations

import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import TextIO

LOG_SECONDS = 30  # between lines of progress, where no bar can be drawn

# Text from a file or a model must not move the cursor, or retitle the window.
_CONTROLS = {code: f"\\x{code:02x}" for code in (*range(32), *range(127, 160)) if chr(code) not in "\n\t"}

log = logging.getLogger("fourfold")


class OutputClosed(Exception):
    """Standard output takes no more: its reader has gone, or its disk is full."""


def _shown(text: str, stream: TextIO) -> str:
    return text.replace("\r\n", "\n").translate(_CONTROLS) if stream.isatty() else text


def write(text: str) -> None:
    try:
        sys.stdout.write(_shown(text, sys.stdout))
        sys.stdout.flush()
    except OSError as error:
        raise OutputClosed from error


def prints_to_file() -> bool:
    """Otherwise results may reach the screen, even through a pipe, and a bar would be drawn over them."""
    return not sys.stdout.isatty() and sys.stdout.seekable()


def notify(text: str) -> None:
    with suppress(OSError):
        print(_shown(text, sys.stderr), file=sys.stderr, flush=True)


class _Notices(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        notify(record.getMessage())  # finds sys.stderr anew, which a progress bar replaces while it is drawn


@contextmanager
def notices() -> Iterator[None]:
    handler, level, propagate = _Notices(), log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


def be_quiet() -> None:
    log.setLevel(logging.WARNING)
    os.environ["HF_HUB_DISABLE_PROGRESS_BARS"] = "1"


@contextmanager
def progress(start: int, estimate: Callable[[], int | None], bar: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function to call with the number of rows done. `estimate` is asked for the total only if it is shown."""
    began = logged = time.monotonic()

    def rate(done: int) -> str:
        return f"{(done - start) / max(time.monotonic() - began, 1e-9):,.1f} rows/s"

    def write_line(done: int) -> None:
        nonlocal logged
        if time.monotonic() - logged > LOG_SECONDS:
            logged = time.monotonic()
            log.info("%s rows done, %s", f"{done:,}", rate(done))

    if not (bar and sys.stderr.isatty() and log.isEnabledFor(logging.INFO)):
        yield write_line
    else:
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TaskProgressColumn, TimeRemainingColumn

        counts = "{task.completed:,.0f} rows  {task.fields[rate]}"
        columns = (BarColumn(), TaskProgressColumn(), counts, TimeRemainingColumn())
        console = Console(stderr=True, markup=False, highlight=False, emoji=False)
        with Progress(*columns, console=console, transient=True, redirect_stdout=False, refresh_per_second=4) as shown:
            task = shown.add_task("", total=estimate(), completed=start, rate="")
            yield lambda done: shown.update(task, completed=done, rate=rate(done))
