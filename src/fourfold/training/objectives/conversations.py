"""A row's conversation as its model's chat template writes it, with nothing left out."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from fourfold.errors import InputError
from fourfold.families import Checkpoint
from fourfold.tasks.arguments import describe
from fourfold.tasks.chat import chat_text
from fourfold.training.records import Record, Table

_ROLES = ("system", "user", "assistant", "tool")
_WITHOUT_TOOLS = "Write that in the messages' content instead, or start from a model whose template has tools."


@dataclass(frozen=True)
class Conversation:
    checkpoint: Checkpoint
    messages: list[Any]
    tools: list[Any] | None = None

    def text(self, turns: int | None = None, prompting: bool = False) -> str:
        variables = {"add_generation_prompt": prompting, "tools": self.tools}
        return chat_text(self.checkpoint, self.messages[:turns], variables)

    def replies(self) -> Iterator[tuple[str, str]]:
        """For each of the assistant's turns, the prompt that it will get, and the text up to that turn's end."""
        turns = [index for index, message in enumerate(self.messages) if index and message["role"] == "assistant"]
        if not turns:
            raise InputError("The conversation has no reply from the assistant to learn. Add one, or remove the row.")
        for turn in turns:
            answered, message = self.text(turn + 1), self.messages[turn]
            if message.get("tool_calls"):
                silent = {name: value for name, value in message.items() if name != "tool_calls"}
                if self._reads_as(answered, [*self.messages[:turn], silent], self.tools):
                    raise InputError(f"The chat template would leave out the call in message {turn}. {_WITHOUT_TOOLS}")
            yield self.text(turn, prompting=True), answered.rstrip()  # what follows a turn's end is never generated

    def check(self) -> Conversation:
        text = self.text()  # refuses what is not a conversation
        for role in (message["role"] for message in self.messages):
            if role not in _ROLES and (usual := role.strip().casefold()) in _ROLES:
                raise InputError(f"The role {role!r} would not be taken for {usual!r}. Spell it that way.")
        if self.tools and self._reads_as(text, self.messages, None):
            raise InputError(f"The chat template would leave out the tools. {_WITHOUT_TOOLS}")
        return self

    def _reads_as(self, text: str, messages: list[Any], tools: list[Any] | None) -> bool:
        with suppress(InputError):
            return Conversation(self.checkpoint, messages, tools).text() == text
        return False


def read_conversation(record: Record, table: Table, checkpoint: Checkpoint) -> Conversation:
    if not isinstance(record.input, list):
        raise InputError(f"The input is {describe(record.input)}, but the first row's is a list of messages.")
    messages, tools = list(map(_filled, record.input)), _decoded(record.pair) or None
    if tools is not None and not isinstance(tools, list):
        raise InputError(f"The tools are {describe(tools)}. Give a list of them, or remove the column.")
    answered = any(isinstance(last, Mapping) and last.get("role") == "assistant" for last in messages[-1:])
    if table.has_targets and (table.has_prompts or (record.target and not answered)):  # the reply is kept apart
        reply = record.target if isinstance(record.target, list) else [{"role": "assistant", "content": record.target}]
        messages += map(_filled, reply)
    # OpenAI's format has a call's arguments as text, which most templates would quote. The server decodes them too.
    if (decoded := list(map(_with_arguments_decoded, messages))) != messages:
        with suppress(InputError):  # a few templates take only text
            return Conversation(checkpoint, decoded, tools).check()
    return Conversation(checkpoint, messages, tools).check()


def _filled(message: Any) -> Any:
    """Parquet gives each message the fields of all, as nulls, and a template may ask only whether one is there."""
    if not isinstance(message, Mapping):
        return message
    fields = {name: value for name, value in message.items() if value is not None}
    return {"content": ""} | fields if fields.get("tool_calls") else fields


def _with_arguments_decoded(message: Any) -> Any:
    try:
        calls = [
            call | {"function": call["function"] | {"arguments": _decoded(call["function"]["arguments"])}}
            for call in message["tool_calls"]
        ]
    except (KeyError, TypeError):  # no calls, or some in a form that is the template's own
        return message
    return message | {"tool_calls": calls}


def _decoded(value: Any) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(value) if isinstance(value, str) else value
    return value
