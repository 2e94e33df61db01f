"""Learning to answer: conversations, prompts with completions, and sources with targets. Only answers are scored."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import takewhile
from operator import eq

from fourfold.engine.options import start_token
from fourfold.errors import InputError
from fourfold.families.tokenizer import Tokenizer
from fourfold.tasks.arguments import describe
from fourfold.tasks.score import encode_both
from fourfold.training.examples import Dataset, Example, ids
from fourfold.training.objectives.conversations import Conversation, read_conversation
from fourfold.training.objectives.preparer import Preparer, following
from fourfold.training.records import Table

# For a model that learns conversations without ever having had a template.
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ '### ' + message['role'] + '\\n' + message['content'] }}"
    "{{ eos_token if message['role'] == 'assistant' else '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '### assistant\\n' }}{% endif %}"
)


def answers(table: Table, preparer: Preparer) -> Dataset:
    """For a causal model. A prompt becomes a user's message if the model has a chat template."""
    examples: list[Example] = []
    for record in table.records:
        with record.blamed():
            if table.has_chats:
                examples += _turns(read_conversation(record, table, preparer.checkpoint), preparer)
            elif preparer.tokenizer.chat_template:
                turns = {"user": record.prompt(), "assistant": record.text("target")}
                messages = [{"role": role, "content": text} for role, text in turns.items()]
                examples += _turns(Conversation(preparer.checkpoint, messages), preparer)
            else:
                prompt = preparer.tokenizer.encode(record.prompt())
                _, answer = encode_both(preparer.checkpoint, record.text("target"), record.prompt())
                tokens = [*prompt, *answer, preparer.end]
                examples += _answered(tokens, list(range(len(prompt), len(tokens))), preparer)
    return Dataset(examples)


def _turns(conversation: Conversation, preparer: Preparer) -> Iterator[Example]:
    """One example, unless a prompt changes what came before: each answer must follow just the prompt it will get."""
    tokens: list[int] = []
    learnt: list[int] = []
    for prompt, answered in conversation.replies():
        before, answer = _apart(prompt, answered, preparer.tokenizer)
        if before[: len(tokens)] != tokens:
            yield from _ended(tokens, learnt, preparer)
            learnt = []
        tokens = before + answer
        learnt += range(len(before), len(tokens))
    yield from _ended(tokens, learnt, preparer)


def _apart(prompt: str, answered: str, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids of a prompt, and of what its answer adds."""
    before, both = tokenizer.encode_batch([prompt, answered], special_tokens=False)
    if answered.startswith(prompt) and both[: len(before)] != before:  # a token straddles the two
        return before, tokenizer.encode_rest(answered[len(prompt) :])
    shared = sum(takewhile(bool, map(eq, before, both)))
    return both[:shared], both[shared:]


def _ended(tokens: list[int], learnt: list[int], preparer: Preparer) -> Iterator[Example]:
    """A template may close a turn with no token that stops generation, as those of Qwen's base models do."""
    if not tokens or tokens[-1] not in (preparer.end, *preparer.stops):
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
