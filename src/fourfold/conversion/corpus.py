"""The text of a conversion: the user's files or the model's own writing, with a part held out for the report."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain, cycle, islice, zip_longest
from pathlib import Path
from random import Random
from typing import Any

from fourfold.api import Model
from fourfold.backends.sample import sample_text
from fourfold.conversion.budget import Deadline
from fourfold.errors import InputError
from fourfold.families import Checkpoint
from fourfold.families.weights import listed
from fourfold.files.readers import InputFile
from fourfold.files.rows import Row, find_column
from fourfold.storage import log
from fourfold.tasks.abilities import tokenizer_of
from fourfold.tasks.chat import chat_text
from fourfold.tasks.windows import Frames

_SHORTEST_PASSAGE, _PASSAGE = 200, 20_000  # characters that stay together
_HELD_OUT = 8  # one passage in so many
_TABLES = (".jsonl", ".ndjson", ".csv", ".tsv", ".tab", ".parquet", ".pq")
_WRITERS, _OPENING, _WRITTEN = 24, 12, 1024  # samples at once, and the tokens that they begin with and end at


class Corpus:
    """Running text. It is tokenised as it is taken, and begins again when it runs out."""

    def __init__(self, checkpoint: Checkpoint, passages: list[str]) -> None:
        self.tokenizer, self.passages = tokenizer_of(checkpoint), passages
        self.start = list(Frames(checkpoint).single.before)
        self.size: int | None = None  # in tokens, once it has run out
        self._vocabulary, self._stream = checkpoint.spec.vocabulary, self._tokens()

    def encode(self, text: str) -> list[int]:
        return [token for token in self.tokenizer.encode(text, special_tokens=False) if token < self._vocabulary]

    def take(self, length: int) -> list[int]:
        return [*self.start, *islice(self._stream, length - len(self.start))]

    def once(self, length: int) -> Iterator[list[int]]:
        """All of it from the start, in runs of that length. The last may be shorter."""
        tokens = chain.from_iterable(map(self.encode, self.passages))
        while run := list(islice(tokens, length - len(self.start))):
            yield self.start + run

    def _tokens(self) -> Iterator[int]:
        size = 0
        for passage in self.passages:
            size += len(tokens := self.encode(passage))
            yield from tokens
        if not size:
            raise InputError("The model's tokenizer makes no tokens of the text. Give other text.")
        self.size = size
        for passage in cycle(self.passages):
            yield from self.encode(passage)


def given(checkpoint: Checkpoint, paths: list[Path], most: int, encoding: str) -> list[list[str]]:
    """The passages of each file, within about `most` characters in all. Some files may be empty, as in a package."""
    texts = [read(checkpoint, path, most // len(paths), encoding) for path in paths]
    if empty := [str(path) for path, text in zip(paths, texts, strict=True) if not text.strip()]:
        if len(empty) == len(paths):
            raise InputError(f"{empty[0]} holds no text. Give a file that does, or none: the model can write its own.")
        log.warning("There is no text in %s.", listed(empty))
    return [passages([text]) for text in texts if text.strip()]


def read(checkpoint: Checkpoint, path: Path, most: int, encoding: str = "utf-8") -> str:
    """About the first `most` characters of a file's text."""
    file = InputFile(path, encoding=encoding)
    rows = (_text_of(checkpoint, row) + "\n\n" for row in file.rows())
    parts, size = [], 0
    try:
        for part in rows if path.suffix.lower() in _TABLES else file.lines(newline=None):
            if size >= most:
                log.info("Only the first %s characters of %s are read: there is no time for more.", f"{most:,}", path)
                break
            parts.append(part)
            size += len(part)
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror or error}.") from error
    return "".join(parts)


def _text_of(checkpoint: Checkpoint, row: Row) -> str:
    """Its conversation, or its column named text, or else all its strings."""
    if row.problem:
        raise InputError(f"{row.place}: {row.problem}")
    if isinstance(messages := row.columns.get("messages"), list):
        try:
            return chat_text(checkpoint, messages)
        except InputError as error:
            raise InputError(f"{row.place}: {error.reason}") from None
    named = find_column(("text", "content"), row.columns)
    return "\n".join(value for name, value in row.columns.items() if isinstance(value, str) and named in (name, None))


def write(model: Model, tokens: int, deadline: Deadline, random: Random) -> list[str]:
    """Samples from the model, until there are that many tokens or the time is up. It always writes a little."""
    checkpoint = model.checkpoint
    texts: list[str] = []
    corpus, length = Corpus(checkpoint, []), min(_WRITTEN, checkpoint.spec.context - 1)
    varied = sample_text().split("\n\n")
    openings = [corpus.start + corpus.encode(text)[: min(_OPENING, length // 4)] for text in varied if text.isascii()]
    ordinary: dict[str, Any] = {"temperature": 0.9, "top_p": 0.95, "top_k": 50, "beams": 1, "repetition_penalty": 1.05}
    while not texts or (deadline.left and tokens > 0):
        samples, step = [list(opening) for opening in random.choices(openings, k=_WRITERS)], 4
        while (step := min(step, length - max(map(len, samples)))) > 0:  # the prefix cache carries each call on
            call = Deadline(0)
            results = model.generate(samples, max_tokens=step, min_tokens=step, **ordinary)
            for sample, result in zip(samples, results, strict=True):
                sample += result.token_ids
            tokens -= step * _WRITERS
            step = min(4 * step, 128, int(step * deadline.left / call.spent)) if tokens > 0 else 0
        texts += [corpus.tokenizer.decode(sample) + "\n\n" for sample in samples]
    return texts


def passages(texts: list[str]) -> list[str]:
    """One source's text in pieces, of which there are enough to hold one out unless it is very short."""
    size = max(_SHORTEST_PASSAGE, min(_PASSAGE, sum(map(len, texts)) // _HELD_OUT))
    return list(dict.fromkeys(text[start : start + size] for text in texts for start in range(0, len(text), size)))


def divide(checkpoint: Checkpoint, sources: list[list[str]], random: Random) -> tuple[Corpus, Corpus]:
    """The text to fit on and the text that is held out. Each takes from the sources in turn, whatever their sizes."""
    shuffled = [random.sample(source, len(source)) for source in sources]
    mixed = list(dict.fromkeys(passage for turn in zip_longest(*shuffled) for passage in turn if passage))
    held = {passage for source in shuffled for passage in source[: len(source) // _HELD_OUT]}
    # Short files give none, and the one that a long file gives may be its last few characters.
    missing = sum(map(len, mixed)) / (2 * _HELD_OUT) - sum(map(len, held))
    spare = [passage for passage in mixed if passage not in held]  # it ends with those of the longest source
    while missing > 0:
        held.add(passage := spare.pop())
        missing -= len(passage)
    fitted, held_out = ([passage for passage in mixed if (passage in held) == which] for which in (False, True))
    return Corpus(checkpoint, fitted), Corpus(checkpoint, held_out)
