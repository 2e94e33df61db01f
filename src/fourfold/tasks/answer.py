"""Answers that a model points at in their context."""

import numpy as np
from numpy.typing import NDArray

from fourfold.engine import Input
from fourfold.errors import InputError
from fourfold.tasks.arguments import count
from fourfold.tasks.findings import Span
from fourfold.tasks.reader import Array, Reader, best, softmax
from fourfold.tasks.windows import overlapping, room_beside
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

    def prepare(pair: tuple[list[int], str]) -> tuple[list[Input], tuple[Words, list[range], int]]:
        question, context = pair
        words = split_words(reader.frames.tokenizer, context)
        room = room_beside("The question", len(question), len(words.ids), reader.limit - frame.size)
        windows = overlapping(len(words.ids), room) if len(words.firsts) else []
        offset = len(frame.before) + len(question) + len(frame.between)
        inputs = [
            reader.input(
                frame.wrap(question, words.ids[window.start : window.stop]),
                range(offset + len(window)),
                frame.segments(len(question), len(window)),
            )
            for window in windows
        ]
        return inputs, (words, windows, offset)

    results = reader.run(zip(reader.encode(questions), contexts, strict=True), prepare)
    return [
        _spans(context, words, _chances(outputs, windows, offset), top_k, max_tokens) if windows else []
        for context, (outputs, (words, windows, offset)) in zip(contexts, results, strict=True)
    ]


def _chances(outputs: list[Array], windows: list[range], offset: int) -> NDArray[np.float64]:
    """For each token of the context, the probabilities that the answer starts and ends there.

    One softmax spans the whole context: window by window, one with no answer in it could still be sure of something.
    A token in two windows keeps its higher logits, since only one of them may hold the evidence. A model says "no
    answer" by pointing at its input's first token, and the window that believes this least speaks for all.
    """
    logits = np.full((1 + windows[-1].stop, 2), -np.inf, np.float32)
    logits[0] = min((rows[0] for rows in outputs), key=np.sum)
    for rows, window in zip(outputs, windows, strict=True):
        part = logits[1 + window.start : 1 + window.stop]
        np.maximum(part, rows[offset:], out=part)
    return softmax(logits, axis=0)[1:]


def _spans(context: str, words: Words, chances: NDArray[np.float64], top_k: int, max_tokens: int) -> list[Span]:
    """The likeliest runs of whole words."""
    starts, ends = np.maximum.reduceat(chances, words.firsts).T
    stops = np.append(words.firsts[1:], len(chances))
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
