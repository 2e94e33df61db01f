"""What a chat template does with tools and reasoning, found by showing it a small conversation."""

import json
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from fourfold.errors import Error
from fourfold.families.tokenizer import Tokenizer
from fourfold.server.dialects import DIALECTS, HERMES, Dialect
from fourfold.server.splitter import Thoughts
from fourfold.tasks.template import render, variables_of

_THOUGHTS = (
    Thoughts("<think>", "</think>"),
    Thoughts("<|channel>thought\n", "<channel|>"),
    Thoughts("[THINK]", "[/THINK]"),
)

_NAME, _ID, _VALUE, _RESULT = "probe_tool", "probe0001", "probe value", "probe result"
_PARAMETERS = {"type": "object", "properties": {"word": {"type": "string", "description": "A"}}, "required": ["word"]}
_TOOLS = [{"type": "function", "function": {"name": _NAME, "description": "A", "parameters": _PARAMETERS}}]
_QUESTION = {"role": "user", "content": "probe question"}


@dataclass(frozen=True)
class Habits:
    variables: frozenset[str] = frozenset()  # the names that it reads
    thoughts: Thoughts | None = None
    shows_tools: bool = False
    writes_calls: bool = False  # those of earlier turns
    writes_results: bool = False
    arguments_as_text: bool = False  # where most take them as a dict
    dialect: Dialect | None = None


def habits_of(tokenizer: Tokenizer) -> Habits:
    if not tokenizer.chat_template:
        return Habits()
    return _habits(tokenizer.chat_template, tuple(tokenizer.special_tokens.items()))


@lru_cache(maxsize=64)
def _habits(template: str, special_tokens: tuple[tuple[str, str], ...]) -> Habits:
    def written(*messages: dict[str, Any], prompting: bool = True) -> str:
        try:
            variables = dict(special_tokens) | {"tools": _TOOLS, "add_generation_prompt": prompting}
            return render(template, list(messages), variables)
        except Error:
            return ""

    prompt, arguments = written(_QUESTION), {"word": _VALUE}
    for as_text in (False, True):
        function = {"name": _NAME, "arguments": json.dumps(arguments) if as_text else arguments}
        call = {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"id": _ID, "type": "function", "function": function}],
        }
        called = written(_QUESTION, call, prompting=False)
        if writes_calls := _VALUE in called:
            break
    turn = called.rpartition(_QUESTION["content"])[2]
    dialect = next((each for each in DIALECTS if _understands(each, turn, json.dumps(arguments))), None)
    if not writes_calls and HERMES.opener in prompt:  # it only tells the model how
        dialect = HERMES
    result = {"role": "tool", "content": _RESULT, "tool_call_id": _ID, "name": _NAME}
    return Habits(
        variables_of(template),
        next((each for each in _THOUGHTS if each.closer in template), None),
        _NAME in prompt,
        writes_calls,
        _RESULT in written(_QUESTION, call, result),
        as_text and writes_calls,
        dialect,
    )


def _understands(dialect: Dialect, turn: str, arguments: str) -> bool:
    """Whether some stretch of the turn, from the dialect's opener on, reads back as the call that it was made from."""
    start = turn.find(dialect.opener) + len(dialect.opener) if dialect.opener else turn.find("{")
    if dialect.opener not in turn or start < 0 or (not dialect.opener and "tool" in turn[:start].lower()):
        return False
    stretches = (turn[start:stop] for stop in range(start + 1, len(turn) + 1))
    return any(dialect.read(text, {_NAME: _PARAMETERS}) == [(_NAME, arguments)] for text in stretches)
