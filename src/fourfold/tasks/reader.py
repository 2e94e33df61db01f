"""Feeds windows of text to one of a model's heads, a bounded amount at a time."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from fourfold.engine import Engine, Input
from fourfold.errors import CheckpointError, Error, InputError
from fourfold.families import Adapter
from fourfold.spec import HeadName, ModelSpec
from fourfold.tasks.windows import STRETCH, Frames, stretches

T = TypeVar("T")
U = TypeVar("U")
Array = NDArray[np.float32]

CHARACTERS_AT_ONCE = 2**18  # for the tokenizer
TOKENS_AT_ONCE = 2**16  # for the engine: many steps' worth, so that few run part full
VALUES_AT_ONCE = 2**24  # of output, which matters when a row is as wide as the vocabulary


class Reader:
    """One call's use of one head."""

    def __init__(self, engine: Engine, frames: Frames, head: HeadName, adapter: Adapter | None, truncate: bool) -> None:
        self.engine = engine
        self.checkpoint = engine.checkpoint
        self.frames = frames
        self.adapter = adapter
        self.truncate = truncate
        self.program = head
        spec = self.checkpoint.spec
        self.head = spec.heads[head]
        self.width = head_width(spec, head)
        self.limit = self.checkpoint.input_limit
        self._has_source = self.head.stack == "decoder" and spec.architecture == "encoder-decoder"

    def encode(self, texts: list[str]) -> Iterator[list[int]]:
        """Each text's token ids, with no special tokens."""
        tokenizer, start, characters = self.frames.tokenizer, 0, 0
        for stop, text in enumerate(texts, 1):
            characters += len(text) + 1
            if len(text) > STRETCH:
                yield from tokenizer.encode_batch(texts[start : stop - 1], False)
                yield [token for _, part in stretches(text) for token in tokenizer.encode(part, False)]
                start, characters = stop, 0
            elif characters >= CHARACTERS_AT_ONCE or stop == len(texts):
                yield from tokenizer.encode_batch(texts[start:stop], False)
                start, characters = stop, 0

    def pooled(self, tokens: list[int], segments: list[int] | None = None, skip: int = 0) -> Input:
        """An input whose tokens, past the first `skip`, are pooled. Only those that the pooling uses are read."""
        if not tokens:
            raise InputError("The text has no tokens, and this model adds none of its own. Leave empty texts out.")
        if self.program == "classes":
            tokens = self.checkpoint.unpadded(tokens)
        read = range(min(skip, len(tokens) - 1), len(tokens))
        if self.head.pooling == ("first",):
            read = read[:1]
        elif self.head.pooling == ("last",):
            read = read[-1:]
        return self.input(tokens, read, segments)

    def input(self, tokens: list[int], read: range, segments: list[int] | None = None) -> Input:
        if not self._has_source:
            return Input(tokens, read, segments)
        # An encoder-decoder reads the text twice: as its source, and one step late in its decoder.
        start = self.checkpoint.generation.get("decoder_start_token_id")
        if start is None:
            raise CheckpointError(f"{self.checkpoint.source} needs a decoder_start_token_id in its config.")
        return Input([start, *tokens[:-1]], read, source=tokens)

    def run(self, items: Iterable[T], prepare: Callable[[T], tuple[list[Input], U]]) -> Iterator[tuple[list[Array], U]]:
        """For each item in order, the outputs of the inputs that `prepare` makes of it, and what else it gave."""
        waiting: list[tuple[list[Input], U]] = []
        tokens = rows = done = 0
        for index, item in enumerate(items):
            try:
                waiting.append(prepared := prepare(item))
            except Error as error:
                error.index = index
                raise
            for window in prepared[0]:
                tokens += len(window.tokens)
            rows += 1
            if tokens >= TOKENS_AT_ONCE or rows * self.width >= VALUES_AT_ONCE:
                yield from self._forward(waiting, done)
                waiting, tokens, rows, done = [], 0, 0, index + 1
        yield from self._forward(waiting, done)

    def _forward(self, waiting: list[tuple[list[Input], U]], first_index: int) -> Iterator[tuple[list[Array], U]]:
        inputs = [window for windows, _ in waiting for window in windows]
        try:
            outputs = self.engine.forward(self.program, inputs, self.adapter) if inputs else []
        except Error as error:
            if error.index is not None:  # the engine counts windows, and the caller items
                owners = [index for index, (windows, _) in enumerate(waiting, first_index) for _ in windows]
                error.index = owners[error.index]
            raise
        start = 0
        for windows, note in waiting:
            yield outputs[start : start + len(windows)], note
            start += len(windows)


def head_width(spec: ModelSpec, name: HeadName) -> int:
    head = spec.heads[name]
    return head.layers[-1].width if head.layers else spec.width * len(head.pooling)


def softmax(logits: NDArray[np.floating], axis: int = -1) -> NDArray[np.float64]:
    weights = np.exp(logits - logits.max(axis, keepdims=True), dtype=np.float64)
    return weights / weights.sum(axis, keepdims=True)


def sigmoid(logits: NDArray[np.floating]) -> NDArray[np.float64]:
    return np.exp(-np.logaddexp(0, -logits, dtype=np.float64))


def mean_by_tokens(rows: NDArray[np.floating], windows: Sequence[range]) -> NDArray[np.floating]:
    """The mean of one row per window, each weighted by its window's tokens."""
    return rows[0] if len(windows) == 1 else np.average(rows, axis=0, weights=[len(window) for window in windows])


def best(scores: NDArray[np.floating], count: int) -> NDArray[np.intp]:
    """The indices of the highest scores, best first. Of equal scores, the earlier comes first."""
    if count < len(scores):
        kept = np.flatnonzero(scores >= np.partition(scores, -count)[-count])
        return kept[np.argsort(-scores[kept], kind="stable")[:count]]
    return np.argsort(-scores, kind="stable")
