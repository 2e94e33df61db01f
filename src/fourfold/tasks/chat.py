"""A conversation's next turn, through the checkpoint's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from fourfold.engine import Engine, Stream
from fourfold.engine.inputs import blaming
from fourfold.engine.options import Options, resolve
from fourfold.errors import InputError
from fourfold.families import Adapter, Checkpoint
from fourfold.tasks.abilities import require, tokenizer_of
from fourfold.tasks.arguments import describe, string
from fourfold.tasks.generate import refuse_huge, shaped

Messages = Sequence[Mapping[str, Any]]

REPLY_TOKENS = 2048  # an instruction-tuned model ends its own turn; this only stops one that never does

_EXAMPLE = '{"role": "user", "content": "Hello"}'


def chat(
    engine: Engine,
    conversations: Sequence[Messages],
    *,
    adapter: Adapter | None = None,
    template_options: Mapping[str, Any] | None = None,
    **given: Any,
) -> list[Any]:
    """The reply in each conversation. `template_options` are variables for the template, such as `tools`."""
    options = chat_options(engine.checkpoint, given)
    prompts = []
    for index, messages in enumerate(conversations):
        with blaming(index):
            prompts.append(chat_prompt(engine.checkpoint, messages, template_options))
    return shaped(engine.generate(prompts, options, adapter, reply=True), options)


def stream_chat(
    engine: Engine,
    messages: Messages,
    *,
    adapter: Adapter | None = None,
    template_options: Mapping[str, Any] | None = None,
    **given: Any,
) -> Stream:
    options = chat_options(engine.checkpoint, given)
    return engine.stream(chat_prompt(engine.checkpoint, messages, template_options), options, adapter, reply=True)


def chat_prompt(checkpoint: Checkpoint, messages: Messages, variables: Mapping[str, Any] | None = None) -> list[int]:
    return encode_chat(checkpoint, chat_text(checkpoint, messages, variables))


def encode_chat(checkpoint: Checkpoint, text: str) -> list[int]:
    """The template writes every special token itself, so the tokenizer adds none: there is one BOS, never two."""
    refuse_huge(checkpoint, text, checkpoint.spec.context)
    return tokenizer_of(checkpoint).encode(text, special_tokens=False)


def chat_text(checkpoint: Checkpoint, messages: Messages, variables: Mapping[str, Any] | None = None) -> str:
    from fourfold.tasks.template import render  # Jinja is kept off a warm start

    if variables is not None and not isinstance(variables, Mapping):
        raise InputError(f"template_options must be a dict, not {describe(variables)}.")
    tokenizer = tokenizer_of(checkpoint)
    text = render(tokenizer.chat_template or "", _checked(messages), {**tokenizer.special_tokens, **(variables or {})})
    return string(text, "The conversation")


def chat_options(checkpoint: Checkpoint, given: Mapping[str, Any]) -> Options:
    require(checkpoint, "chat")
    options = resolve(checkpoint, given)
    options.fallback_tokens = REPLY_TOKENS
    return options


def _checked(messages: Any) -> list[dict[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InputError(f"A conversation is a list of one or more messages like {_EXAMPLE}, not {describe(messages)}.")
    checked = []
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            raise InputError(f"Message {index} must have a role, as {_EXAMPLE} does, but is {describe(message)}.")
        message, content = dict(message), message.get("content")
        for part in content if isinstance(content, list) else ():
            if isinstance(part, Mapping) and "text" not in part and isinstance(kind := part.get("type"), str):
                raise InputError(f"Message {index} has a part of type {kind:.40}, but only text is read. Remove it.")
        if isinstance(content, list) and all(isinstance(part, Mapping) and "text" in part for part in content):
            content = "".join(string(part["text"], f"The text of message {index}") for part in content)
        if content is not None or not message.get("tool_calls"):
            message["content"] = string(content, f"The content of message {index}")
        # Templates disagree on what an earlier turn's reasoning is called.
        if thought := next(filter(None, map(message.get, ("reasoning_content", "thinking", "reasoning"))), None):
            message = {"thinking": thought} | message | {"reasoning_content": thought}
        checked.append(message)
    return checked
