"""Learning from text alone: the next token, masked tokens and corrupted spans."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from itertools import count, takewhile
from typing import Any

import numpy as np

from fourfold.engine.options import start_token
from fourfold.errors import TaskError
from fourfold.tasks.windows import Frame
from fourfold.training.examples import Dataset, Example, Ids, ids
from fourfold.training.objectives.preparer import Preparer, following
from fourfold.training.records import Table

MASKED_SHARE = 0.15
MEAN_SPAN = 3


def next_tokens(table: Table, preparer: Preparer) -> Dataset:
    """Windows overlap by a token, so that each is predicted once. None holds parts of two documents."""
    before, examples = ids(preparer.frames.single.before), []
    for document in _documents(table, preparer):
        document = np.append(document, ids([preparer.end]))
        for window in preparer.windows(len(document) - 1, preparer.window - len(before)):
            tokens = np.concatenate([before, document[window.start : window.stop + 1]])
            if scored := range(max(0, len(before) - (window.start == 0)), len(tokens) - 1):
                examples.append(following(tokens, scored))
    return Dataset(examples)


def masked_tokens(table: Table, preparer: Preparer) -> Dataset:
    mask, frame = preparer.special("mask"), preparer.frames.single
    if mask is None:
        raise TaskError(
            f"{preparer.checkpoint.source} has no mask token, so it cannot learn masked tokens. Use another."
        )
    vocabulary = min(preparer.tokenizer.backend.get_vocab_size(), preparer.checkpoint.spec.vocabulary)
    return Dataset(list(_windows(table, preparer, frame.size)), partial(_mask, frame, mask, vocabulary))


def _mask(frame: Frame, mask: int, vocabulary: int, example: Example, generator: np.random.Generator) -> Example:
    """BERT's recipe: of the chosen tokens, 80% become the mask, 10% a random token, and 10% stay."""
    tokens, length = ids(frame.wrap(example.tokens.tolist())), len(example.tokens)
    chosen = max(1, int(length * MASKED_SHARE + generator.random()))
    scored = ids(np.sort(generator.choice(length, chosen, replace=False)) + len(frame.before))
    targets, draws = tokens[scored], generator.random(chosen)
    tokens[scored] = np.select([draws < 0.8, draws < 0.9], [mask, generator.integers(vocabulary, size=chosen)], targets)
    return Example(tokens, targets, scored)


def corrupted_spans(table: Table, preparer: Preparer) -> Dataset:
    """T5's objective where the tokenizer has its sentinels. With a mask token instead, BART's: restore the text."""
    found = (preparer.tokenizer.backend.token_to_id(f"<extra_id_{index}>") for index in count())
    sentinels, mask = list(takewhile(lambda token: token is not None, found)), preparer.special("mask")
    if not sentinels and mask is None:
        raise TaskError(f"{preparer.checkpoint.source} has neither <extra_id_0> nor a mask token to mark a span with.")
    frame, start, end = preparer.frames.single, start_token(preparer.checkpoint), preparer.end

    def corrupt(example: Example, generator: np.random.Generator) -> Example:
        text, done = example.tokens.tolist(), 0
        source: list[Any] = []
        target: list[Any] = []
        for index, span in enumerate(_spans(len(text), len(sentinels) or len(text), generator)):
            marker = sentinels[index] if sentinels else mask
            source += [*text[done : span.start], marker]
            target, done = [*target, marker, *text[span]], span.stop
        target = [start, *(target if sentinels else frame.before + text), end]
        return following(ids(target), range(len(target) - 1), ids(frame.wrap(source + text[done:])))

    return Dataset(list(_windows(table, preparer, len(frame.before) + max(1, len(frame.after)))), corrupt)


def _spans(length: int, most: int, generator: np.random.Generator) -> Iterator[slice]:
    """Spans in order, none touching another."""
    hidden = max(1, round(length * MASKED_SHARE))
    spans = min(max(1, round(hidden / MEAN_SPAN)), most)
    ends = [0, *np.sort(generator.choice(hidden - 1, spans - 1, replace=False) + 1), hidden]
    kept_before = np.sort(generator.choice(length - hidden + 1, spans, replace=False))
    return (slice(kept + ends[index], kept + ends[index + 1]) for index, kept in enumerate(kept_before))


def _documents(table: Table, preparer: Preparer) -> list[Ids]:
    texts = []
    for record in table.records:
        with record.blamed():
            if not isinstance(record.input, str) or record.input.strip():  # a blank row has nothing to lose
                texts.append(record.text())
    return preparer.encode(texts)


def _windows(table: Table, preparer: Preparer, reserved: int) -> Iterator[Example]:
    """Bare text, which its noise gives a frame and targets."""
    for document in filter(len, _documents(table, preparer)):
        for window in preparer.windows(len(document), preparer.window - reserved):
            yield Example(document[window], document[:0])
