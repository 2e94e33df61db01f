"""Learning to label whole texts and words, framed and split just as the tasks will read them."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from fourfold.engine.options import start_token
from fourfold.errors import InputError
from fourfold.tasks.arguments import string
from fourfold.tasks.tag import OUTSIDE, parse_tag
from fourfold.tasks.windows import truncated_pair
from fourfold.tasks.words import split_words
from fourfold.training.examples import Dataset, Example, ids
from fourfold.training.objectives.labels import Labels, values
from fourfold.training.objectives.preparer import Preparer
from fourfold.training.records import Record, Table


def classes(table: Table, preparer: Preparer, labels: Labels | None) -> Dataset:
    """Each window of a long text has the text's label. With no `labels`, a teacher will give the targets."""
    texts, targets, examples = [], [], []
    for record in table.records:
        with record.blamed():
            texts += [record.text(), record.text("pair")] if table.has_pairs else [record.text()]
            targets.append(labels.target(record.target) if labels else ids([0]))
    encoded = iter(preparer.encode(texts))
    frame = preparer.frames.pair if table.has_pairs else preparer.frames.single
    room = preparer.limit - frame.size
    for record, target in zip(table.records, targets, strict=True):
        first, second = next(encoded).tolist(), next(encoded).tolist() if table.has_pairs else []
        with record.blamed():
            if table.has_pairs and preparer.cut("The pair", len(first) + len(second) + frame.size):
                kept = truncated_pair(len(first), len(second), room)
                first, second = first[: kept[0]], second[: kept[1]]
            if not first and not second and not frame.size:
                raise InputError("The text has no tokens. Remove the row.")
        for window in preparer.windows(len(first), room):
            tokens = preparer.checkpoint.unpadded(frame.wrap(first[window], second))
            if preparer.has_source:  # it reads the text twice: as its source, and one step late in its decoder
                examples.append(
                    Example(ids([start_token(preparer.checkpoint), *tokens[:-1]]), target, None, ids(tokens))
                )
            else:
                examples.append(Example(ids(tokens), target, segments=frame.segments(len(first[window]), len(second))))
    return Dataset(examples)


def tags(table: Table, preparer: Preparer, labels: Labels | None) -> Dataset:
    """A word's first token has its tag. With no `labels`, a teacher will give the targets."""
    examples: list[Example] = []
    for record in table.records:
        with record.blamed():
            examples += _tagged(record, preparer, labels)
    return Dataset(examples)


def _tagged(record: Record, preparer: Preparer, labels: Labels | None) -> Iterator[Example]:
    given = [string(word, "Each word") for word in values(record, "input")]
    words = split_words(preparer.tokenizer, " ".join(given))
    if not len(words.firsts):
        raise InputError("The row has no words. Remove it.")
    firsts, targets = ids(words.firsts), np.zeros(len(words.firsts), np.int32)
    if labels:
        places = [labels.place(tag) for tag in values(record)]
        if len(places) != len(given):
            raise InputError(f"The row has {len(given)} words but {len(places)} tags. Give one tag for each word.")
        # `tag` may see several words in one of the data's, such as "U.S.". The later ones continue its span.
        owners = np.searchsorted(np.cumsum([len(word) + 1 for word in given]), words.starts, side="right")
        later = np.diff(owners, prepend=-1) == 0
        targets = ids(
            [
                _continued(places[o], labels) if is_later else places[o]
                for o, is_later in zip(owners, later, strict=True)
            ]
        )
        firsts, targets = firsts[targets >= 0], targets[targets >= 0]
    frame = preparer.frames.single
    for window in preparer.windows(len(words.ids), preparer.limit - frame.size):
        if (inside := (firsts >= window.start) & (firsts < window.stop)).any():
            scored = firsts[inside] - window.start + len(frame.before)
            yield Example(ids(frame.wrap(words.ids[window])), targets[inside], scored)


def _continued(place: int, labels: Labels) -> int:
    """The tag for the rest of a word; -1 if the labels have none."""
    label = labels.names[place]
    position, _ = parse_tag(label)
    inside = f"I{label[1:]}" if position == "B" else label
    usable = label == OUTSIDE or (position in "BI" and not label.isdigit() and inside in labels.names)
    return labels.names.index(inside) if usable else -1
