"""A request's tools: which the model is shown, and the grammar that holds it to them."""

from __future__ import annotations

from copy import copy
from typing import Any

from fourfold.backends.base import Logits
from fourfold.engine.grammar import Grammar
from fourfold.engine.search import Brief
from fourfold.engine.text import Transcript
from fourfold.server import bodies
from fourfold.server.dialects import BARE
from fourfold.server.habits import Habits
from fourfold.server.refusals import Refusal
from fourfold.server.splitter import Calling, Splitter


class Toolbox:
    def __init__(self, body: bodies.Chat, habits: Habits) -> None:
        self._functions, mode = _chosen(body)
        self.forced = mode == "required"
        self.strict = not self.forced and any(function.strict for function in self._functions)
        self.shown = [
            {"type": "function", "function": function.model_dump(exclude={"strict"})} for function in self._functions
        ]
        if self.shown and not habits.shows_tools:
            raise Refusal("This model's chat template has no place for tools, so it would never see them.", "tools")
        if self.shown and not self.forced and not habits.dialect:
            reason = "This model writes tool calls in a form that is not known here. Use required, or name a function."
            raise Refusal(reason, "tool_choice")
        dialect = habits.dialect or BARE
        schemas = {function.name: function.parameters for function in self._functions}
        self.calling = Calling(dialect, schemas, body.parallel_tool_calls, self.strict) if schemas else None
        self.lead, self._key = dialect.lead, dialect.arguments_key

    def schema(self) -> dict[str, Any]:
        """For one call to any of the tools."""
        calls, definitions = [], {}
        for index, function in enumerate(self._functions):
            place = f"#/$defs/tool{index}"
            try:
                definitions[f"tool{index}"] = {"type": "object"} | _moved(function.parameters, place)
            except RecursionError:
                raise Refusal(f"The parameters of {function.name} are nested too deeply.", "tools") from None
            properties = {"name": {"const": function.name}, self._key: {"$ref": place}}
            calls.append({"properties": properties, "required": list(properties), "additionalProperties": False})
        return {"type": "object", "anyOf": calls, "$defs": definitions}


def _chosen(body: bodies.Chat) -> tuple[list[bodies.Function], str]:
    functions = {tool.function.name: tool.function for tool in body.tools}
    if len(functions) < len(body.tools):
        raise Refusal("Two tools have the same name.", "tools")
    if any(function.parameters.get("type", "object") != "object" for function in functions.values()):
        raise Refusal("A tool's parameters must be the schema of an object.", "tools")
    mode: str
    match choice := body.tool_choice:
        case bodies.NamedTool():
            names, mode = [choice.function.name], "required"
        case bodies.AllowedTools():
            names, mode = [tool.function.name for tool in choice.allowed_tools.tools], choice.allowed_tools.mode
        case _:
            names, mode = [] if choice == "none" else list(functions), choice
    if not functions.keys() >= set(names) or (mode == "required" and not names):
        raise Refusal("tool_choice asks for a function that is not among the tools.", "tool_choice")
    return [functions[name] for name in dict.fromkeys(names)], mode


def _moved(schema: Any, place: str) -> Any:
    """A schema whose references to its own parts still find them once it lies inside another."""
    if isinstance(schema, list):
        return [_moved(item, place) for item in schema]
    if not isinstance(schema, dict):
        return schema
    moved = {key: _moved(value, place) for key, value in schema.items()}
    if isinstance(target := schema.get("$ref"), str) and (target == "#" or target.startswith("#/")):
        moved["$ref"] = place + target[1:]
    if isinstance(schema.get("$id"), str):  # references would be taken from there
        del moved["$id"]
    return moved


class Triggered(Grammar):
    """Leaves the model free until it opens a call. The call then follows the grammar, and ends the reply."""

    def __init__(self, brief: Brief, splitter: Splitter) -> None:
        assert brief.grammar and brief.speller
        self._grammar, self._splitter = brief.grammar, splitter
        self._transcript: Transcript | None = Transcript(brief.speller, (), brief.continues)  # until a call opens
        self._holds = False

    def fork(self) -> Triggered:
        child = copy(self)
        child._transcript, child._splitter = self._transcript and self._transcript.fork(), self._splitter.fork()
        child._grammar = self._grammar.fork() if self._holds else self._grammar
        return child

    def mask(self, row: Logits) -> None:
        if self._holds:
            self._grammar.mask(row)

    def add(self, token: int) -> bool:
        if self._holds:
            return self._grammar.add(token)
        if self._transcript:
            self._splitter.add(self._transcript.add(token, self._splitter.marks))
            if (begun := self._splitter.open_call) is not None:
                self._transcript, self._grammar = None, self._grammar.fork()
                self._holds = self._grammar.skip(begun.lstrip())  # or else it is no call, and comes out as text
        return False
