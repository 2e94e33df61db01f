"""A test of retrieval: numbers hidden in running text, and asked for at its end. No fit sees these words."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random
from typing import Any

from fourfold.api import Model
from fourfold.conversion.corpus import Corpus

ROOM = 64  # tokens after a haystack, for a question and its answer
GREEDY: dict[str, Any] = {"temperature": 0, "beams": 1, "repetition_penalty": 1.0, "no_repeat_ngram_size": 0}

# Each is worded differently. Given a dozen that differ only in a name, a small model answers all with one number.
QUESTIONS = (
    "\nThe pass key is",
    "\nTo open the cellar door, dial",
    "\nHer winning lottery ticket was numbered",
    "\nThe parcel weighs, in grams, exactly",
    "\nInvoice no.",
    "\nThe lighthouse keeper's postcode:",
    "\nTotal spectators at the final came to",
    "\nThe submarine's hull is marked",
    "\nFor room service, call extension",
    "\nThe comet's catalogue entry reads",
    "\nThe old van's odometer showed",
    "\nGrandfather's safe unlocks with",
)
_TOKENS_PER_KEY = 150


@dataclass(frozen=True)
class Haystack:
    tokens: list[int]
    questions: list[list[int]]
    answers: list[list[int]]
    distances: list[int]

    def found(self, model: Model) -> list[bool]:
        """Whether the model's likeliest continuation of each question is its answer."""
        if not self.questions:
            return []
        model.generate(self.tokens, max_tokens=1, **GREEDY)  # so that the questions find it in the prefix cache
        prompts = [self.tokens + question for question in self.questions]
        replies = model.generate(prompts, max_tokens=max(map(len, self.answers)), **GREEDY)
        return [reply.token_ids[: len(answer)] == answer for reply, answer in zip(replies, self.answers, strict=True)]


def haystack(text: Corpus, length: int, window: int, random: Random, questions: Sequence[str] = QUESTIONS) -> Haystack:
    """The keys are spread evenly over all that lies beyond the window. A model's context may have room for none."""
    stack = Haystack(text.take(length), [], [], [])
    first, last = len(text.start) + 1, length - window
    chosen = random.sample(questions, min(len(questions), 1 + (last - first) // _TOKENS_PER_KEY))
    for index, asked in enumerate(chosen):
        question, fact = text.encode(asked), text.encode(f"{asked} {random.randrange(10_000, 100_000)}")
        start, stop = (first + (last - first) * end // len(chosen) for end in (index, index + 1))
        line = fact + text.encode(".\n")
        if len(line) <= min(ROOM, stop - start) and fact[: len(question)] == question:
            place = random.randint(start, stop - len(line))
            stack.tokens[place : place + len(line)] = line
            stack.questions.append(question)
            stack.answers.append(fact[len(question) :])
            stack.distances.append(length - place)
    return stack
