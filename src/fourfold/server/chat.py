"""/v1/chat/completions."""

import json
from collections.abc import Sequence
from typing import Any

from fourfold.engine.options import resolve
from fourfold.families.tokenizer import Tokenizer
from fourfold.server import bodies
from fourfold.server.catalog import can
from fourfold.server.choices import LEAST_LOGPROB, Delta, new_call_id
from fourfold.server.habits import Habits, habits_of
from fourfold.server.refusals import Refusal
from fourfold.server.responses import Json
from fourfold.server.splitter import Splitter, Thoughts
from fourfold.server.tools import Toolbox, Triggered
from fourfold.server.visit import Visit
from fourfold.server.writing import Reply
from fourfold.tasks.abilities import require, tokenizer_of
from fourfold.tasks.chat import chat_options, chat_text, encode_chat
from fourfold.tasks.generate import encode_prompts

_SET_BY_THE_SERVER = {"messages", "tools", "add_generation_prompt"}


class ChatReply(Reply[bodies.Chat]):
    ID, WHOLE, CHUNK = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, visit: Visit, body: bodies.Chat) -> None:
        super().__init__(visit, body)
        checkpoint = self.checkpoint
        if not can(checkpoint, "chat"):
            require(checkpoint, "chat")
        tokenizer = tokenizer_of(checkpoint)
        habits = habits_of(tokenizer)
        toolbox, given = Toolbox(body, habits), self._given()
        messages = [_for_template(message, index, habits) for index, message in enumerate(body.messages)]
        variables = self._variables(habits) | ({"tools": toolbox.shown} if toolbox.shown else {})
        structured = "json_schema" in given
        if structured and toolbox.shown and not toolbox.forced:
            reason = "With response_format the model could not call a tool. Set tool_choice to none or required."
            raise Refusal(reason, "response_format")
        if toolbox.forced or toolbox.strict:
            given["json_schema"] = toolbox.schema()
        if not tokenizer.chat_template:
            self._prepare(encode_prompts(checkpoint, [_as_source(messages)]), resolve(checkpoint, given), reply=True)
            return
        options, text = chat_options(checkpoint, given), chat_text(checkpoint, messages, variables)
        text, splitter = _begin_reply(text, tokenizer, habits.thoughts, toolbox, structured)
        (search, *_) = self._prepare([encode_chat(checkpoint, text)], options, reply=True, splitter=splitter)
        if toolbox.strict and splitter:
            search.brief.grammar = Triggered(search.brief, splitter.fork())

    def _given(self) -> Json:
        body, given = self.body, super()._given()
        if body.max_completion_tokens is not None:
            if body.max_tokens not in (None, body.max_completion_tokens):
                raise Refusal("max_tokens and max_completion_tokens differ. Give one of them.", "max_tokens")
            given["max_tokens"] = body.max_completion_tokens
        if body.top_logprobs and not body.logprobs:
            raise Refusal("top_logprobs needs logprobs set to true.", "top_logprobs")
        return given | ({"logprobs": body.top_logprobs or 0} if body.logprobs else {})

    def _variables(self, habits: Habits) -> Json:
        effort = self.body.reasoning_effort
        variables = self.body.chat_template_kwargs | ({} if effort is None else {"reasoning_effort": effort})
        for name in variables.keys() - (habits.variables - _SET_BY_THE_SERVER):
            param = name if name == "reasoning_effort" else "chat_template_kwargs"
            raise Refusal(f"This model's chat template takes no {name!r:.100}. Leave it out.", param)
        return variables

    def _opening(self) -> list[Json]:
        """The openai client needs to meet the choices in order."""
        delta = {"role": "assistant", "content": ""}
        return [{"index": n, "delta": delta, "logprobs": None, "finish_reason": None} for n in range(self.body.n)]

    def _choice(self, delta: Delta) -> Json:
        parts, streamed = delta.parts, self.body.stream
        said: Json = {"content": parts.text} if parts.text else {}
        if not streamed:
            said = {"role": "assistant", "content": parts.text or (None if parts.calls else ""), "refusal": None}
        if parts.reasoning:
            said["reasoning_content"] = parts.reasoning
        if parts.calls:
            said["tool_calls"] = [
                ({"index": index} if streamed else {})
                | {"id": new_call_id(), "type": "function", "function": call._asdict()}
                for index, call in enumerate(parts.calls, delta.calls_before)
            ]
        logprobs = None
        if self.body.logprobs:
            entries = [
                self._token(token, logprob) | {"top_logprobs": [self._token(other, value) for value, other in top]}
                for _, (token, logprob, top) in delta.logprobs
            ]
            logprobs = {"content": entries, "refusal": None}
        name = "delta" if streamed else "message"
        return {"index": delta.index, name: said, "logprobs": logprobs, "finish_reason": delta.finish}

    def _token(self, token: int, logprob: float) -> Json:
        assert self.speller
        text, data = self.speller.token(token), self.speller.token_bytes(token)
        return {"token": text, "logprob": max(logprob, LEAST_LOGPROB), "bytes": list(data)}


def _begin_reply(
    prompt: str, tokenizer: Tokenizer, thoughts: Thoughts | None, toolbox: Toolbox, structured: bool
) -> tuple[str, Splitter | None]:
    """The prompt with whatever the reply has to start with, and a splitter if the reply may be more than text."""
    opened = thoughts if thoughts and prompt.rstrip().endswith(thoughts.opener.rstrip()) else None  # by the template
    if toolbox.forced:
        prompt += (opened.closer if opened else "") + toolbox.lead
        return prompt, Splitter(tokenizer, None, toolbox.calling, "call")
    if structured or not (thoughts or toolbox.shown):
        return prompt, None
    return prompt, Splitter(tokenizer, thoughts, toolbox.calling, "thought" if opened else "start")


def _for_template(message: bodies.Message, index: int, habits: Habits) -> Json:
    """The message as the library takes it. Templates know no developer, and expect content even beside tool calls."""
    param = f"messages[{index}]"
    if message.content is None and message.role != "assistant":
        raise Refusal(f"{param}.content is required.", f"{param}.content", code="missing_required_parameter")
    content = "".join(part.text for part in message.content) if isinstance(message.content, list) else message.content
    plain: Json = {"role": "system" if message.role == "developer" else message.role, "content": content or ""}
    for name in ("name", "reasoning_content", "tool_call_id"):
        if (value := getattr(message, name)) is not None:
            plain[name] = value
    if (message.tool_calls and not habits.writes_calls) or (message.role == "tool" and not habits.writes_results):
        reason = f"This model's chat template would leave out the tool call or result in {param}. Write it as text."
        raise Refusal(reason, param)
    if message.tool_calls:
        plain["tool_calls"] = [
            {"id": call.id, "type": "function", "function": _function(call.function, habits, param)}
            for call in message.tool_calls
        ]
    return plain


def _function(function: bodies.CalledFunction, habits: Habits, param: str) -> Json:
    arguments: Any = function.arguments
    if not habits.arguments_as_text:
        try:
            arguments = json.loads(arguments or "{}")
        except (ValueError, RecursionError):
            arguments = None
        if not isinstance(arguments, dict):
            raise Refusal(f"The arguments of a tool call in {param} are not a JSON object.", f"{param}.tool_calls")
    return {"name": function.name, "arguments": arguments}


def _as_source(messages: Sequence[Json]) -> str:
    """For an encoder-decoder with no template. Only a dialogue needs to say who spoke."""
    if all(message["role"] != "assistant" for message in messages):
        return "\n\n".join(message["content"] for message in messages)
    return "".join(f"{message['role'].title()}: {message['content']}\n" for message in messages) + "Assistant:"
