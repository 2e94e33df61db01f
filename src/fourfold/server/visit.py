"""One request, from the gate to its last byte: its place in a model's queue, its limits and its work."""

import asyncio
import contextvars
from collections.abc import Callable, Sequence
from hashlib import sha256
from time import perf_counter
from typing import Any, TypeVar

from fourfold.server.catalog import Served
from fourfold.server.refusals import Refusal
from fourfold.server.runner import WORK, Work
from fourfold.server.settings import Settings
from fourfold.tasks.abilities import tokenizer_of
from fourfold.tasks.arguments import Text
from fourfold.tasks.windows import STRETCH

T = TypeVar("T")


class Visit:
    served: Served  # once it has entered

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.arrived = perf_counter()
        self.key = b""  # the digest of the one that it gave
        self.route = self.model_name = ""
        self.entered = False
        self.work = Work()

    def enter(self, served: Served, salt: str | None) -> None:
        self.model_name, most = served.name, self.settings.max_requests
        if served.desk.requests >= most:
            reason = f"{served.desk.name} already has its limit of {most} requests. Try again shortly."
            raise Refusal(reason, status=429, code="queue_full", headers={"retry-after": "1"})
        served.desk.requests += 1
        self.served, self.entered = served, True
        if self.key or salt is not None:  # prefixes are shared only by requests that agree on both
            self.work.salt = sha256(repr((self.key, salt)).encode()).hexdigest()

    def leave(self) -> None:
        self.work.abandon()
        if self.entered:
            self.served.desk.requests -= 1

    async def call(self, function: Callable[..., T], *arguments: Any) -> T:
        """Off the event loop, which must stay free to pass on everyone's tokens."""
        context = contextvars.Context()
        context.run(WORK.set, self.work)
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self.served.desk.threads, context.run, function, *arguments)

    def limit_inputs(self, count: int, param: str, kind: str) -> None:
        if count > (most := self.settings.max_inputs):
            reason = f"This request has {count} {kind}, and the limit is {most}. Send several smaller requests."
            raise Refusal(reason, param, code="too_many_inputs")

    def limit_tokens(self, count: int) -> None:
        if count > (most := self.settings.max_request_tokens):
            raise Refusal(
                f"This request may read and write {count} tokens or more, and the limit is {most}. "
                "Send fewer or shorter inputs, or lower max_tokens, n or the number of logprobs.",
                code="too_many_tokens",
            )

    def limit_texts(self, *groups: tuple[Sequence[Text], int], written: int = 0) -> None:
        """Each group is some texts, and how often each is read. They are tokenised only until the answer is sure."""
        self.limit_tokens(written)
        pieces = [(piece, times) for texts, times in groups for text in texts for piece in _pieces(text)]
        least, most = written, written + sum(times * _most_tokens(piece) for piece, times in pieces)
        for piece, times in pieces:
            if most <= self.settings.max_request_tokens:
                break
            ids = tokenizer_of(self.served.model.checkpoint).encode(piece, False) if isinstance(piece, str) else piece
            least += times * len(ids)
            most -= times * (_most_tokens(piece) - len(ids))
            self.limit_tokens(least)


def _pieces(text: Text) -> list[Text]:
    return [text[start : start + STRETCH] for start in range(0, len(text), STRETCH)]


def _most_tokens(text: Text) -> int:
    return len(text.encode() if isinstance(text, str) else text)
