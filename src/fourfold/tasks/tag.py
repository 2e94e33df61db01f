"""Entities, or any other spans that a model labels word by word."""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from fourfold.engine import Input
from fourfold.tasks.findings import Span
from fourfold.tasks.reader import Reader, softmax
from fourfold.tasks.windows import centres, overlapping
from fourfold.tasks.words import Words, split_words

OUTSIDE = "O"

# BIO, BIOES and BILOU: Begin, Inside, End or Last, Single or Unit.
_TAG = re.compile(r"(?:([BIELSU])[-_](?=.))?(.*)", re.DOTALL)


def tag(reader: Reader, texts: list[str]) -> list[list[Span]]:
    frame = reader.frames.single
    tags = [parse_tag(label) for label in reader.checkpoint.labels]

    def prepare(text: str) -> tuple[list[Input], Words]:
        words = split_words(reader.frames.tokenizer, text)
        if not words.ids:
            return [], words
        # Each token is read once, in the window that shows most on either side of it.
        windows, inputs = overlapping(len(words.ids), reader.limit - frame.size), []
        for window, centre in zip(windows, centres(windows), strict=True):
            shift = len(frame.before) - window.start
            read = range(centre.start + shift, centre.stop + shift)
            inputs.append(reader.input(frame.wrap(words.ids[window.start : window.stop]), read))
        return inputs, words

    results: list[list[Span]] = []
    for text, (outputs, words) in zip(texts, reader.run(texts, prepare), strict=True):
        # Training labels a word's first token and ignores the rest.
        scores = softmax(np.concatenate(outputs)[words.firsts]) if outputs else np.empty((0, reader.width))
        chosen, confidence = scores.argmax(axis=1).tolist(), scores.max(axis=1).tolist()
        results.append([])
        for first, last, name in entities([tags[index] for index in chosen]):
            start, end = words.starts.item(first), words.ends.item(last)
            score = sum(confidence[first : last + 1]) / (last + 1 - first)
            results[-1].append(Span(text[start:end], start, end, name, score))
    return results


def parse_tag(label: str) -> tuple[str, str]:
    """A label's place in its span and its name. One that states no place continues a span of the same name."""
    match = _TAG.fullmatch(label)
    assert match
    return match[1] or "I", match[2]


def entities(tags: Sequence[tuple[str, str]]) -> Iterator[tuple[int, int, str]]:
    """The first word, last word and name of each span."""
    first = 0
    for index, (place, name) in enumerate(tags):
        next_place, next_name = tags[index + 1] if index + 1 < len(tags) else ("B", name)
        if place in "ELSU" or next_place in "BSU" or next_name != name:
            if name != OUTSIDE:
                yield first, index, name
            first = index + 1
