"""Parts a reply, as it is written, into reasoning, text and tool calls. How it is cut into pieces changes nothing."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from fourfold.engine.text import overlap
from fourfold.families.tokenizer import Tokenizer
from fourfold.server.dialects import Call, Dialect, Schemas

State = Literal["start", "thought", "text", "call", "over"]

CALL_START = '{"name": "'  # of every call that follows the grammar


class Thoughts(NamedTuple):
    """What a model writes round its reasoning."""

    opener: str
    closer: str


@dataclass(frozen=True)
class Calling:
    dialect: Dialect
    schemas: Schemas
    parallel: bool = True
    constrained: bool = False  # whether only what the grammar wrote counts as a call


@dataclass(slots=True)
class Parts:
    text: str = ""
    reasoning: str = ""
    calls: list[Call] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.text or self.reasoning or self.calls)


class Splitter:
    """White space beside a marker is dropped. What looks like a call and is none comes out as text."""

    def __init__(self, tokenizer: Tokenizer, thoughts: Thoughts | None, calling: Calling | None, state: State) -> None:
        self._thoughts, self._calling, self._state = thoughts, calling, state
        dialect = calling.dialect if calling else None
        names = [*(thoughts or ()), *((dialect.opener, dialect.closer, *dialect.marks) if dialect else ())]
        names = [name[: name.find(">") + 1] or name for name in names]  # Gemma's opener is a token and a word
        # Decoding leaves special tokens out, but these have to be seen.
        self.marks = {token: name for name in names if (token := tokenizer.backend.token_to_id(name)) is not None}
        self._held = ""
        self._opening = ""  # of the call that is being written, in case it proves to be none
        self._trims = state == "thought"
        self._searched = 0  # in that call, for its closer

    @property
    def open_call(self) -> str | None:
        """What there is so far of a call that has been opened."""
        return self._held if self._state == "call" else None

    def fork(self) -> Splitter:
        return copy(self)

    def add(self, text: str, final: bool = False) -> Parts:
        self._held += text
        parts = Parts()
        while self._state != "over":
            if self._trims:
                self._held = self._held.lstrip()
                self._trims = not self._held
            state = getattr(self, f"_in_{self._state}")(parts, final)
            if state is None:
                break
            self._state = state
        return parts

    def _in_start(self, parts: Parts, final: bool) -> State | None:
        words = self._held.lstrip()
        if self._thoughts and words.startswith(self._thoughts.opener):
            self._held, self._trims = words.removeprefix(self._thoughts.opener), True
            return "thought"
        if not final and (not words or (self._thoughts and self._thoughts.opener.startswith(words))):
            return None
        is_bare_call = self._calling and not self._calling.dialect.opener and words.startswith("{")
        return "call" if is_bare_call else "text"

    def _in_thought(self, parts: Parts, final: bool) -> State | None:
        assert self._thoughts
        reasoning, closed = self._until(self._thoughts.closer, final)
        parts.reasoning += reasoning
        if not closed:
            return None
        self._thoughts, self._trims = None, True
        return "start"

    def _in_text(self, parts: Parts, final: bool) -> State | None:
        if not self._calling or not self._calling.dialect.opener:
            parts.text += self._held
            self._held = ""
            return None
        text, self._opening = self._until(self._calling.dialect.opener, final)
        parts.text += text
        return "call" if self._opening else None

    def _in_call(self, parts: Parts, final: bool) -> State | None:
        assert self._calling
        closer, held = self._calling.dialect.closer, self._held
        while closer and (end := held.find(closer, self._searched)) >= 0:
            self._searched = end + 1  # it may lie inside an argument
            if calls := self._read(held[:end]):
                return self._called(parts, calls, held[end + len(closer) :])
        if not final:
            return None
        if calls := self._read(held):
            return self._called(parts, calls, "")
        parts.text += self._opening + held
        return "over"

    def _read(self, text: str) -> list[Call]:
        calling = self._calling
        assert calling
        if calling.constrained and not text.lstrip().startswith(CALL_START):
            return []
        return calling.dialect.read(text, calling.schemas)

    def _called(self, parts: Parts, calls: list[Call], rest: str) -> State:
        assert self._calling
        parts.calls += calls if self._calling.parallel else calls[:1]
        self._held, self._trims, self._searched = rest, True, 0
        return "text" if self._calling.parallel else "over"

    def _until(self, marker: str, final: bool) -> tuple[str, str]:
        """Take the text that is certain to come before a marker, and the marker with its white space if it is there."""
        held = self._held
        if (place := held.find(marker)) >= 0:
            before, self._held = held[:place].rstrip(), held[place + len(marker) :]
            return before, held[len(before) : place + len(marker)]
        before = held if final else held[: overlap(held, marker)].rstrip()
        self._held = held[len(before) :]
        return before, ""
