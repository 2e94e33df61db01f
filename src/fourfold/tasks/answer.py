"""Answers that a model points at in their context."""

import numpy as np
from numpy.typing import NDArray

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

    def prepare(pair: tuple[list[int], str]) -> tuple[list[Input], tuple[Words, list[int]]]:
        question, context = pair
        words = split_words(reader.frames.tokenizer, context)
        room = room_beside("The question", len(question), len(words.ids), reader.limit - frame.size)
        inputs, firsts = reader.every_token(frame, words.ids, room, question), []
        for window in inputs:  # the first token is read too: a model points there when it sees no answer
            assert window.read
            firsts.append(window.read.start)
            window.read = range(window.read.stop)
        return inputs, (words, firsts)

    results = reader.run(zip(reader.encode(questions), contexts, strict=True), prepare)
    return [
        _spans(context, words, _chances(outputs, firsts), top_k, max_tokens) if len(words.firsts) else []
        for context, (outputs, (words, firsts)) in zip(contexts, results, strict=True)
    ]


def _chances(outputs: list[Array], firsts: list[int]) -> NDArray[np.float64]:
    """For each token of the context, the probabilities that the answer starts and ends there.

    One softmax spans the whole context: window by window, one with no answer in it could still be sure of something.
    "No answer" takes part too, as judged by the window that believes it least.
    """
    nothing = min((rows[:1] for rows in outputs), key=np.sum)
    logits = np.concatenate([nothing, *(rows[first:] for rows, first in zip(outputs, firsts, strict=True))])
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
