"""Text shown as it is written: one reply, or a conversation."""

from __future__ import annotations

import logging
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any

from fourfold.bulk import conversation
from fourfold.cli import terminal
from fourfold.cli.tasks import Task
from fourfold.errors import InputError

if TYPE_CHECKING:
    from fourfold.api import Model

log = logging.getLogger("fourfold")


def can_stream(task: Task, options: dict[str, Any]) -> bool:
    """Several outputs, or one with its log-probabilities, are not one text."""
    return task.name in ("generate", "chat") and options.get("n", 1) == 1 and "logprobs" not in options


def reply(model: Model, task: Task, said: Any, **options: Any) -> str:
    """Print the answer to a prompt, or to a list of messages, and return it."""
    if not can_stream(task, options):
        result = task.work.call(model, {"text": [said]}, **options)[0]
        terminal.write(task.show(result, model) + "\n")
        return result["text"]
    if task.name == "chat":
        pieces = model.stream_chat(conversation(said, options.pop("system", None)), **options)
    else:
        pieces = model.stream(said, **options)
    text = ""
    with closing(pieces):
        try:
            for piece in pieces:
                terminal.write(piece)
                text += piece
        finally:
            terminal.write("\n" if text else "")
    if pieces.result and pieces.result.finish_reason == "length" and "max_tokens" not in options:
        log.info("This reached the length limit. --max-tokens sets it.")
    return text


def converse(model: Model, task: Task, **options: Any) -> None:
    with suppress(ImportError):
        import readline  # noqa: F401  # gives `input` line editing and a history

    log.info("Ctrl-C stops a reply, /clear forgets the conversation, and /exit or Ctrl-D ends it.")
    history: list[dict[str, str]] = []
    while (said := _ask()) not in (None, "/exit"):
        if said == "/clear":
            history = []
        elif said:
            asked = [*history, {"role": "user", "content": said}]
            try:
                history = [*asked, {"role": "assistant", "content": reply(model, task, asked, **options)}]
            except KeyboardInterrupt:
                terminal.notify("Stopped. That turn is left out of the conversation.")
            except InputError as error:
                fix = " /clear starts a new conversation." if history else ""
                terminal.notify(f"Error: {error.reason}{fix}")
            terminal.write("\n")


def _ask() -> str | None:
    """What the user says next. A line that ends in a backslash goes on."""
    try:
        lines = [input("> ")]
        while lines[-1].endswith("\\"):
            lines[-1:] = lines[-1][:-1], input("  ")
    except EOFError:
        terminal.write("\n")
        return None
    except UnicodeDecodeError:
        terminal.notify("That has bytes that are not text in this terminal's locale. Type it again.")
        return ""
    return "\n".join(lines).strip()
