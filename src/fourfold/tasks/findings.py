"""What the tasks that read text, and generate none, give back."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Label:
    """A class, or a token that fills a mask, with its probability."""

    label: str
    score: float


@dataclass(frozen=True, slots=True)
class Ranked:
    """A document's place in the list that was given, and its relevance to the query."""

    index: int
    score: float


@dataclass(frozen=True, slots=True)
class Span:
    """A piece of the input: `text == input[start:end]`.

    `start` and `end` are None only for an answer that a generating model wrote in words of its own.
    """

    text: str
    start: int | None
    end: int | None
    label: str
    score: float
