"""What the objectives share: a checkpoint's way of tokenizing, and its limit on length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import islice

import numpy as np

from fourfold.errors import InputError, TaskError
from fourfold.families import Checkpoint
from fourfold.tasks.windows import Frames, stretches
from fourfold.training.examples import Example, Ids, ids
from fourfold.training.options import Options

WINDOW = 512  # the default length of the pieces that running text is cut into
_STRETCHES_AT_ONCE = 64


class Preparer:
    def __init__(self, checkpoint: Checkpoint, options: Options, limit: int) -> None:
        """`limit` is the most tokens that the model can take."""
        if options.max_length and options.max_length > limit:
            raise InputError(f"max_length is {options.max_length:,}, but the model takes {limit:,} tokens. Lower it.")
        self.checkpoint, self.options = checkpoint, options
        self.frames = Frames(checkpoint)
        self.tokenizer = self.frames.tokenizer
        self.limit = options.max_length or limit
        self.window = options.max_length or min(limit, WINDOW)
        self.has_source = checkpoint.spec.architecture == "encoder-decoder"
        self.truncated = self.emptied = 0  # counts of the examples that were cut, and that had no answer left

    def special(self, name: str) -> int | None:
        token = self.tokenizer.special_tokens.get(f"{name}_token")
        return None if token is None else self.tokenizer.backend.token_to_id(token)

    @cached_property
    def stops(self) -> list[int]:
        """The tokens that stop generation."""
        stated = self.checkpoint.generation.get("eos_token_id")
        return [token for token in (stated if isinstance(stated, list) else [stated]) if token is not None]

    @cached_property
    def end(self) -> int:
        """The one of those that a text is given."""
        own = self.special("eos")
        if self.stops and own not in self.stops:
            return self.stops[0]
        if own is None:
            raise TaskError(
                f"{self.checkpoint.source} has no token to end a text with. Give its tokenizer an eos_token."
            )
        return own

    def encode(self, texts: Iterable[str]) -> list[Ids]:
        """Without special tokens, and in bounded memory however long a text is."""
        found: dict[int, list[Ids]] = {}
        parts = ((index, part) for index, text in enumerate(texts) for _, part in stretches(text))
        while some := list(islice(parts, _STRETCHES_AT_ONCE)):
            encoded = self.tokenizer.encode_batch([part for _, part in some], False)
            for (index, _), tokens in zip(some, encoded, strict=True):
                found.setdefault(index, []).append(ids(tokens))
        return [np.concatenate(pieces) for pieces in found.values()]

    def cut(self, name: str, length: int) -> bool:
        """Whether something that cannot be read in windows must be shortened, which only `truncate` allows."""
        if length > self.limit and not self.options.truncate:
            raise InputError(
                f"{name} has {length:,} tokens, and the limit is {self.limit:,}. Shorten it, raise --max-length if the "
                "model allows, or pass --truncate to cut what is too long."
            )
        self.truncated += length > self.limit
        return length > self.limit

    def windows(self, length: int, room: int) -> Iterator[slice]:
        """Pieces of even size that hold every token once, or under `truncate` as many of the first as fit."""
        if self.options.truncate and length > room:
            self.truncated, length = self.truncated + 1, room
        count = max(1, -(-length // room))
        return (slice(index * length // count, (index + 1) * length // count) for index in range(count))


def following(tokens: Ids, scored: Ids | range, source: Ids | None = None) -> Example:
    """An example in which each scored position is asked for the token after it."""
    targets = tokens[scored.start + 1 : scored.stop + 1] if isinstance(scored, range) else tokens[scored + 1]
    return Example(tokens[: scored[-1] + 1], targets, scored, source)
