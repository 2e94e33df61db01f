"""Generated tokens as text: all at once, or piece by piece as they come."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from copy import copy
from functools import cached_property

from fourfold.families.tokenizer import Tokenizer

_BROKEN = "\ufffd"  # what decoding gives for part of a character
_LOOSE_END = re.compile(r" [ n'vr]*\Z")  # a space that the next token may close up, as in " ." and " n't"
_MOST_PENDING = 64  # after this many tokens, the rest of a character is not coming
_NO_MARKS: Mapping[int, str] = {}

# A byte-level vocabulary spells the printable bytes as themselves, and the others in order from U+0100.
_UNPRINTABLE = [byte for byte in range(256) if byte < 33 or 127 <= byte <= 160 or byte == 173]
_BYTE_LETTERS = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Speller:
    """Decodes one model's output."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self._spelt: dict[int, str] = {}

    @cached_property
    def special(self) -> frozenset[int]:
        added = self.tokenizer.backend.get_added_tokens_decoder()
        return frozenset(token for token, entry in added.items() if entry.special)

    @cached_property
    def _word(self) -> list[int]:
        return self.tokenizer.encode("a", special_tokens=False)

    def lead(self, continues: bool) -> list[int]:
        """Tokens to decode before new ones. SentencePiece drops a text's first space, which a continuation needs."""
        return self._word if continues else []

    def token(self, token: int) -> str:
        """One token as it reads in the middle of a text; a special one by its name."""
        if token in self.special:
            return self.tokenizer.backend.id_to_token(token) or ""
        if token not in self._spelt:
            self._spelt[token] = self.after(self._word, [token])
        return self._spelt[token]

    def token_bytes(self, token: int) -> bytes:
        """The same in UTF-8, which can hold part of a character."""
        text, name = self.token(token), self.tokenizer.backend.id_to_token(token) or ""
        if _BROKEN not in text or _BROKEN in name:
            return text.encode()
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", name):
            return bytes.fromhex(byte[1])
        return name.translate(_BYTE_LETTERS).encode("latin-1", "replace")

    def whole(self, tokens: list[int], stops: Sequence[str], continues: bool) -> str:
        """What a Transcript's pieces join to."""
        text = self.after(self.lead(continues), tokens)
        if _BROKEN not in text:
            return text[: _first_stop(text, stops)]
        # Some decoders spoil a whole run of bytes for one bad byte, where a stream has sent the good ones already.
        transcript = Transcript(self, stops, continues)
        return "".join(map(transcript.add, tokens)) + transcript.close()

    def after(self, lead: list[int], tokens: list[int]) -> str:
        decode = self.tokenizer.decode
        return decode(lead + tokens)[len(decode(lead)) :] if lead else decode(tokens)


class Transcript:
    """Gives out text once it is certain: whole characters that are no part of a stop string.

    Only the last few tokens are ever decoded, so each token costs the same however long the text is.
    """

    def __init__(self, speller: Speller, stops: Sequence[str], continues: bool) -> None:
        self._speller, self._stops = speller, stops
        self._before = speller.lead(continues)  # tokens whose text is out, as context for the next
        self._pending: list[int] = []
        self._held = ""  # it may be the start of a stop string
        self.length = 0  # of the text so far, what is held included
        self.stopped = False

    def add(self, token: int, marks: Mapping[int, str] = _NO_MARKS) -> str:
        """Special tokens are left out, except that `marks` are written by their names. A name can be a stop string."""
        if token in self._speller.special and self._speller.token(token) in self._stops:
            text, self.stopped = self.close(), True
            return text
        if token in marks and token in self._speller.special:
            return self._mark(marks[token])
        if self.stopped or token in self._speller.special or self._speller.tokenizer.backend.id_to_token(token) is None:
            return ""
        self._pending = [*self._pending, token]  # a new list, so that forks can share the old one
        text = self._speller.after(self._before, self._pending)
        if len(self._pending) < _MOST_PENDING and self._may_change(text):
            return ""
        self._before, self._pending = self._pending, []
        self.length += len(text)
        return self._release(text, final=False) if self._stops else text

    def close(self) -> str:
        """Whatever was still held back."""
        return "" if self.stopped else self._release(self._speller.after(self._before, self._pending), final=True)

    def fork(self) -> Transcript:
        return copy(self)

    def _mark(self, name: str) -> str:
        self.length -= len(self._held)
        text = self.close()
        text += "" if self.stopped else name
        self._before, self._pending, self._held = self._speller.lead(continues=True), [], ""
        self.length += len(text)
        return text

    def _may_change(self, text: str) -> bool:
        if not text or text.endswith(_BROKEN):
            return True
        tokenizer = self._speller.tokenizer
        return tokenizer.cleans_spaces and bool(
            _LOOSE_END.search(tokenizer.backend.decode(self._before + self._pending))
        )

    def _release(self, text: str, final: bool) -> str:
        text = self._held + text
        end = _first_stop(text, self._stops)
        self.stopped = end is not None
        if end is None and not final:
            end = min(overlap(text, stop) for stop in self._stops)
            self._held = text[end:]
        return text[:end]


def _first_stop(text: str, stops: Sequence[str]) -> int | None:
    return min((place for stop in stops if (place := text.find(stop)) >= 0), default=None)


def overlap(text: str, stop: str) -> int:
    """Where the longest ending of the text that begins the stop string starts."""
    place = text.find(stop[0], max(0, len(text) - len(stop)))
    while place >= 0 and not stop.startswith(text[place:]):
        place = text.find(stop[0], place + 1)
    return len(text) if place < 0 else place
