"""Learning to answer: conversations, prompts with completions, and sources with targets. Only answers are scored."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from fourfold.engine.options import start_token
from fourfold.errors import InputError
from fourfold.tasks.arguments import describe
from fourfold.tasks.chat import chat_text
from fourfold.training.examples import Dataset, Example, ids
from fourfold.training.objectives.preparer import Preparer, following
from fourfold.training.records import Table

# For a model that learns conversations without ever having had a template.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '### ' + message['role'] + '\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### assistant\\n' }}{% endif %}"
)
_ROLES = ("system", "user", "assistant", "tool")


def answers(table: Table, preparer: Preparer) -> Dataset:
    """For a causal model. A prompt becomes a user's message if the model has a chat template."""
    examples: list[Example] = []
    for record in table.records:
        with record.blamed():
            if table.has_chats:
                messages = record.input
                if table.has_prompts and table.has_targets and isinstance(messages, list):  # the reply is kept apart
                    reply = record.target
                    messages = messages + (
                        reply if isinstance(reply, list) else [{"role": "assistant", "content": reply}]
                    )
                examples += _conversation(messages, preparer, record.pair if isinstance(record.pair, list) else None)
            elif preparer.tokenizer.chat_template:
                turns = {"user": record.prompt(), "assistant": record.text("target")}
                examples += _conversation([{"role": role, "content": text} for role, text in turns.items()], preparer)
            else:
                prompt = preparer.tokenizer.encode(record.prompt())
                tokens = [*prompt, *preparer.tokenizer.encode(record.text("target"), False), preparer.end]
                examples += _answered(tokens, list(range(len(prompt), len(tokens))), preparer)
    return Dataset(examples)


def _conversation(messages: Any, preparer: Preparer, tools: Any = None) -> Iterator[Example]:
    """One example, unless the template rewrites earlier turns: each answer must follow just the prompt it will get."""

    def rendered(turns: int, prompting: bool) -> str:
        return chat_text(preparer.checkpoint, messages[:turns], {"add_generation_prompt": prompting, "tools": tools})

    chat_text(preparer.checkpoint, messages, {"tools": tools})  # refuses what is not a conversation
    for role in (message["role"] for message in messages):
        if role not in _ROLES and (usual := role.strip().casefold()) in _ROLES:
            raise InputError(f"The role {role!r} would not be taken for {usual!r}. Spell it that way.")
    turns = [index for index, message in enumerate(messages) if index and message["role"] == "assistant"]
    if not turns:
        raise InputError("The conversation has no reply from the assistant to learn. Add one, or remove the row.")
    text = ""
    spans: list[range] = []
    for turn in turns:
        prompt, answered = rendered(turn, True), rendered(turn + 1, False)
        if not answered.startswith(text):
            yield from _tokenized(text, spans, preparer)
            spans = []
        start = len(prompt if answered.startswith(prompt) else os.path.commonprefix([prompt, answered]))  # noqa: RUF071
        text = answered.rstrip()  # what follows the token that ends a turn is never generated
        spans.append(range(start, len(text)))
    yield from _tokenized(text, spans, preparer)


def _tokenized(text: str, spans: list[range], preparer: Preparer) -> Iterator[Example]:
    encoding = preparer.tokenizer.backend.encode(text, add_special_tokens=False)
    tokens, (starts, stops) = encoding.ids, np.array(encoding.offsets).reshape(-1, 2).T
    learnt = np.flatnonzero(np.any([(stops > span.start) & (starts < span.stop) for span in spans], axis=0)).tolist()
    if not tokens or preparer.tokenizer.backend.decode(tokens[-1:]):  # no special token: the model would never stop
        tokens, learnt = [*tokens, preparer.end], [*learnt, len(tokens)]
    return _answered(tokens, learnt, preparer)


def _answered(tokens: list[int], learnt: list[int], preparer: Preparer) -> Iterator[Example]:
    """`learnt` are the places of the answers' tokens. Nothing comes of an example whose answers are all cut off."""
    preparer.cut("The example", len(tokens) - 1)
    if scored := [place - 1 for place in learnt if 0 < place <= preparer.limit]:
        yield following(ids(tokens), ids(scored))
    else:
        preparer.emptied += 1


def pairs(table: Table, preparer: Preparer) -> Dataset:
    """For an encoder-decoder. A list of targets makes an example of each."""
    frame, start, examples = preparer.frames.single, start_token(preparer.checkpoint), []
    for record in table.records:
        with record.blamed():
            source = preparer.tokenizer.encode((preparer.options.prefix or "") + record.prompt())
            if not source:
                raise InputError(f"The input, {describe(record.input)}, has no tokens. Remove the row.")
            if preparer.cut("The input", len(source)):
                source = source[: preparer.limit - len(frame.after)] + frame.after
            for each in record.target if isinstance(record.target, list) and record.target else [record.target]:
                target = [start, *preparer.tokenizer.encode_target(replace(record, target=each).text("target"))]
                if len(target) == 1 or target[-1] != preparer.end:
                    target.append(preparer.end)
                # One that is cut gets no end token, or the model would learn to stop in mid-sentence.
                length = preparer.limit if preparer.cut("The target", len(target) - 1) else len(target) - 1
                examples.append(following(ids(target), range(length), ids(source)))
    return Dataset(examples)
