"""Answers that a model points at in their context."""

import numpy as np

from fourfold.engine import Input
from fourfold.errors import InputError
from fourfold.tasks.arguments import count
from fourfold.tasks.findings import Span
from fourfold.tasks.reader import Array, Reader, best, softmax
from fourfold.tasks.windows import room_beside
from fourfold.tasks.words import Words, split_words

LABEL = "answer"
MAX_TOKENS = 30


def answer(
    reader: Reader,
    questions: list[str],
    contexts: list[str],
    top_k: int,
    max_tokens: int = MAX_TOKENS,
    **others: object,
) -> list[list[Span]]:
    if others:
        raise InputError(f"This model points at its answer, and takes only max_tokens. Leave out {', '.join(others)}.")
    max_tokens = count("max_tokens", max_tokens)
    frame = reader.frames.pair

    def prepare(pair: tuple[list[int], str]) -> tuple[list[Input], Words]:
        question, context = pair
        words = split_words(reader.frames.tokenizer, context)
        room = room_beside("The question", len(question), len(words.ids), reader.limit - frame.size)
        return reader.every_token(frame, words.ids, room, question), words

    results = reader.run(zip(reader.encode(questions), contexts, strict=True), prepare)
    return [
        _spans(context, words, np.concatenate(outputs), top_k, max_tokens) if len(words.firsts) else []
        for context, (outputs, words) in zip(contexts, results, strict=True)
    ]


def _spans(context: str, words: Words, logits: Array, top_k: int, max_tokens: int) -> list[Span]:
    """The likeliest runs of whole words. `logits` is [tokens, 2]: that the answer starts, and ends, at each.

    One softmax spans the whole context. Window by window, one with no answer in it would still be sure of something.
    """
    starts, ends = np.maximum.reduceat(softmax(logits, axis=0), words.firsts).T
    stops = np.append(words.firsts[1:], len(logits))
    found = []
    for extra in range(min(max_tokens, len(starts))):  # the words after the first
        scores = starts[: len(starts) - extra] * ends[extra:]
        # One word is never too long, so that every context has an answer.
        allowed = np.flatnonzero((stops[extra:] - words.firsts[: len(scores)] <= max_tokens) | (extra == 0))
        found += [
            (-scores.item(first), first, first + extra) for first in allowed[best(scores[allowed], top_k)].tolist()
        ]
    places = [(words.starts.item(first), words.ends.item(last), -score) for score, first, last in sorted(found)[:top_k]]
    return [Span(context[start:end], start, end, LABEL, score) for start, end, score in places]
