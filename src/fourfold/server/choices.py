"""One output's tokens as the parts of an OpenAI choice. Streamed or whole, they go the same way."""

import secrets
import string
from collections import deque
from dataclasses import dataclass
from typing import Any

from fourfold.engine.feed import Odds, Written
from fourfold.engine.search import Brief
from fourfold.engine.text import Transcript
from fourfold.server.runner import Work
from fourfold.server.splitter import Parts, Splitter

LEAST_LOGPROB = -9999.0  # OpenAI's stand-in for minus infinity, which JSON lacks


def new_id(kind: str) -> str:
    return f"{kind}-{secrets.token_hex(12)}"


def new_call_id() -> str:
    """Nine letters or digits, because Mistral's templates refuse any other."""
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))


def usage(work: Work) -> dict[str, Any]:
    return {
        "prompt_tokens": work.prompt_tokens,
        "completion_tokens": work.written_tokens,
        "total_tokens": work.prompt_tokens + work.written_tokens,
        "prompt_tokens_details": {"cached_tokens": work.cached_tokens},
    }


@dataclass(slots=True)
class Delta:
    index: int
    first: bool
    parts: Parts
    calls_before: int
    logprobs: list[tuple[int, Odds]]  # each with the place in the text where its token starts
    token_ids: list[int]
    finish: str | None


class Choice:
    def __init__(self, index: int, brief: Brief, splitter: Splitter | None) -> None:
        self._index, self._brief, self._splitter = index, brief, splitter
        self._transcript = brief.speller and Transcript(brief.speller, brief.options.stop, brief.continues)
        self._marks = splitter.marks if splitter else {}
        self._unsent: deque[tuple[int, Odds]] = deque()  # held back with their text, which may be a stop string
        self._characters = self._calls = self.tokens = 0

    def take(self, written: Written) -> Delta:
        transcript, tokens, finish = self._transcript, written.tokens, written.finish
        spoken = tokens[:-1] if finish and tokens[-1] in self._brief.options.end else tokens
        text, places = "", [0] * len(spoken)
        if transcript:
            for index, token in enumerate(spoken):
                places[index] = transcript.length
                text += transcript.add(token, self._marks)
            text += transcript.close() if finish else ""
        self._characters += len(text)
        logprobs = []
        if written.logprobs:
            self._unsent.extend(zip(places, written.odds(), strict=False))
            everything = not transcript or (finish and not transcript.stopped)
            while self._unsent and (everything or self._unsent[0][0] < self._characters):
                logprobs.append(self._unsent.popleft())
        parts = self._splitter.add(text, final=bool(finish)) if self._splitter else Parts(text)
        delta = Delta(self._index, not self.tokens, parts, self._calls, logprobs, tokens, finish)
        self.tokens += len(tokens)
        self._calls += len(parts.calls)
        if finish == "stop" and self._calls:
            delta.finish = "tool_calls"
        return delta
