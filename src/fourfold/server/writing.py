"""What chat and completions share: a job, followed from the event loop, and its response, whole or as events."""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Sequence
from typing import ClassVar, Generic, TypeVar

from starlette.responses import Response

from fourfold.engine.feed import Feed, Written, output_count
from fourfold.engine.options import Options
from fourfold.engine.requests import Job
from fourfold.engine.search import Search
from fourfold.server import bodies
from fourfold.server.choices import Choice, Delta, new_id, usage
from fourfold.server.refusals import Refusal
from fourfold.server.responses import EventStream, Json, as_json, events
from fourfold.server.runner import Watch
from fourfold.server.splitter import Splitter
from fourfold.server.visit import Visit

B = TypeVar("B", bound=bodies.Writing)


class Reply(Generic[B]):
    """A subclass is made on the request's own thread, where it builds prompts and calls `_prepare`."""

    ID: ClassVar[str]
    WHOLE: ClassVar[str]  # the names of its objects
    CHUNK: ClassVar[str]

    def __init__(self, visit: Visit, body: B) -> None:
        self.visit, self.body = visit, body
        self.engine, self.checkpoint = visit.served.model.engine, visit.served.model.checkpoint
        self.speller = visit.served.desk.speller
        if body.stream_options and not body.stream:
            raise Refusal("stream_options is only for a request with stream set to true.", "stream_options")
        kind = self.CHUNK if body.stream else self.WHOLE
        self._head = {"id": new_id(self.ID), "object": kind, "created": int(time.time()), "model": visit.served.name}
        self._groups: list[list[Search]] = []  # for each prompt
        self._choices: list[Choice] = []
        self._sends_ids = body.return_token_ids or self.speller is None

    @classmethod
    async def respond(cls, visit: Visit, body: B) -> Response:
        reply = await visit.call(cls, visit, body)
        if body.stream:
            return EventStream(reply._stream())
        written = [each async for news in reply._follow() for each in news]
        return await visit.call(reply._whole, written)

    def _choice(self, delta: Delta) -> Json:
        raise NotImplementedError

    def _opening(self) -> list[Json]:
        """Choices to stream before the first token's."""
        return []

    def _given(self) -> Json:
        """The library's options, as far as both routes spell them alike."""
        given, layout = self.body.options() | {"n": self.body.n}, self.body.response_format
        if layout and (layout.type == "json_schema") != (layout.json_schema is not None):
            raise Refusal("response_format has a json_schema exactly when that is its type.", "response_format")
        if layout and layout.type != "text":
            given["json_schema"] = layout.json_schema.value if layout.json_schema else {"type": "object"}
        return given

    def _prepare(
        self, prompts: Sequence[Sequence[int]], options: Options, reply: bool, splitter: Splitter | None = None
    ) -> list[Search]:
        visit = self.visit
        visit.limit_inputs(len(prompts) * options.n, "n", "choices")
        if self.body.ignore_eos:
            if options.json_schema is not None:
                raise Refusal("Output that follows a schema has to end, so leave ignore_eos out.", "ignore_eos")
            options.end = frozenset()
        self._groups = self.engine.prepare(prompts, options, reply)
        searches = [search for group in self._groups for search in group]
        visit.work.prompt_tokens = sum(map(len, prompts))
        room = sum(search.width * (search.max_length - search.prompt_length) for search in searches)
        visit.limit_tokens(visit.work.prompt_tokens + room * (1 + (options.logprobs or 0)))
        briefs = [search.brief for search in searches for _ in range(output_count(search))]
        self._choices = [Choice(index, brief, splitter and splitter.fork()) for index, brief in enumerate(briefs)]
        self._job, self._feed = Job(self.engine.program, visit.served.adapter, list(searches)), Feed(searches)
        return searches

    async def _follow(self) -> AsyncIterator[list[Written]]:
        """The engine never waits for this: what a slow client has yet to read piles up, and is sent together."""
        if not self._groups:
            return
        job, feed, seat, streamed = self._job, self._feed, self.visit.served.desk.seat, self.body.stream
        news: deque[list[Written] | None] = deque()

        def look() -> bool:
            ended = job.ended()
            written = list(feed.take()) if (streamed or ended) and not job.error else []
            news.extend([written, None] if ended else [written] if written else ())
            return ended or bool(written)

        bell = asyncio.Event()
        watch = Watch(look, bell, asyncio.get_running_loop())
        seat.submit(job, self.visit.work, watch)
        while True:
            await bell.wait()
            bell.clear()
            watch.check()
            batches = [news.popleft() for _ in range(len(news))]
            yield [each for written in batches for each in written or ()]
            if None in batches:
                break
        if job.error:
            raise job.error

    def _deltas(self, news: list[Written]) -> list[Json]:
        work, choices = self.visit.work, []
        for written in news:
            choice = self._choices[written.output]
            delta = choice.take(written)
            if delta.first and not delta.index % self.body.n:
                work.cached_tokens += self._groups[delta.index // self.body.n][0].cached_tokens or 0
            work.written_tokens += len(written.tokens)
            work.longest_output = max(work.longest_output, choice.tokens)
            if delta.parts or delta.first or delta.finish or delta.logprobs or self._sends_ids:
                choices.append(self._choice(delta) | ({"token_ids": delta.token_ids} if self._sends_ids else {}))
        return choices

    def _whole(self, written: list[Written]) -> Response:
        choices = self._deltas(written) if self._groups else self._opening()
        return as_json(self._head | {"choices": choices, "usage": usage(self.visit.work)})

    async def _stream(self) -> AsyncIterator[bytes]:
        work, asked = self.visit.work, self.body.stream_options or bodies.StreamOptions()
        head = self._head | ({"usage": None} if asked.include_usage else {})
        choices = self._opening()
        async for news in self._follow():
            if choices := choices + self._deltas(news):
                if asked.continuous_usage_stats:
                    head["usage"] = usage(work)
                yield events(head | {"choices": [choice]} for choice in choices)
                choices = []
        last = [head | {"choices": [choice]} for choice in choices]
        yield events(last + ([head | {"choices": [], "usage": usage(work)}] if asked.include_usage else []))
