"""The `fourfold` command: a thin caller of `fourfold.load`, and the handling of files around it."""

from __future__ import annotations

import atexit
import gc
import io
import os
import sys
from collections.abc import Sequence

from fourfold.errors import Error

INTERRUPTED, PIPE_CLOSED = 130, 141  # what a shell reports for SIGINT and SIGPIPE


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    if arguments is None:  # as the program: collecting garbage on the way out would be a seventh of a short run
        atexit.register(gc.freeze)
    _prepare_streams()
    from fourfold.cli import terminal

    try:
        from fourfold.cli.app import dispatch

        with terminal.notices():
            return dispatch(list(sys.argv[1:] if arguments is None else arguments))
    except KeyboardInterrupt as stop:
        terminal.notify(" ".join(["Interrupted.", *getattr(stop, "__notes__", ())]))
        return INTERRUPTED
    except terminal.OutputClosed as closed:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # or Python would fail to flush it at exit
        if isinstance(closed.__cause__, BrokenPipeError):
            return PIPE_CLOSED
        terminal.notify(f"Error: cannot write to standard output: {closed.__cause__}")
    except Error as error:
        terminal.notify("\n".join([f"Error: {error}", *getattr(error, "__notes__", ())]))
    except OSError as error:  # the system refused something, and its message names the file
        terminal.notify(f"Error: {error}")
    except MemoryError:
        terminal.notify("Error: out of memory. Try --precision int8, or a smaller --batch-size.")
    return 1


def _prepare_streams() -> None:
    """Results are UTF-8 in any locale. A stream that the caller has closed is taken to be empty."""
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream, errors in ((sys.stdout, "replace"), (sys.stderr, "backslashreplace")):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding="utf-8", errors=errors)
