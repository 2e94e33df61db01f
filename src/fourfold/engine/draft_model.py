"""Guesses from a second, smaller model, which follows each sequence with a cache of its own."""

from __future__ import annotations

from array import array
from collections.abc import Mapping

from fourfold.backends import Backend
from fourfold.batch import Batch, Span
from fourfold.engine.cache import Cache, Caching
from fourfold.engine.inputs import vocabulary
from fourfold.engine.pages import Ints
from fourfold.engine.requests import History, Job, Request
from fourfold.engine.speculation import MOST_GUESSES, Guesser
from fourfold.spec import ModelSpec

_NONE, _JOB = range(0), Job("tokens", None, [])


class _Follower(Request):
    def __init__(self, request: Request) -> None:
        super().__init__(History(request.histories[0].tokens[:], array("i")), request.source)
        self.salt, self.max_length = request.salt, request.max_length
        self.agreed = self.prompt_length  # its tokens up to here are the request's, and the rest are guesses
        self.unread = request.source  # until it has been encoded

    @property
    def behind(self) -> int:
        """How many tokens before its last have still to be run."""
        history = self.histories[0]
        return len(history.tokens) - 1 - history.cached


class DraftModel(Guesser):
    """It needs no adapter and no rules: whatever it gets wrong costs only time."""

    def __init__(self, spec: ModelSpec, backend: Backend, caching: Caching, served: ModelSpec) -> None:
        super().__init__()
        self._backend, self._context = backend, spec.context
        self._cache = Cache(spec, backend, caching)
        self._vocabulary = min(vocabulary(each, each.decoder) for each in (spec, served))
        self._source_vocabulary = vocabulary(spec, spec.encoder or spec.decoder)
        self._followers: dict[Request, _Follower] = {}

    def dismiss(self, request: Request) -> None:
        super().dismiss(request)
        if follower := self._followers.pop(request, None):
            self._cache.dismiss(follower)

    def recover(self) -> None:
        super().recover()
        self._followers = {}
        self._cache.recover()

    def _propose(self, most: Mapping[Request, int]) -> dict[Request, Ints]:
        counts = {request: min(limit, self._luck[request].length) for request, limit in most.items()}
        ready = self._prefill([request for request, count in counts.items() if self._follow(request, count)])
        guesses = {request: array("i") for request in ready}
        going = list(guesses)
        while going:
            followers = [self._followers[request] for request in going]
            rows = self._backend.run("tokens", Batch([self._span(follower, None) for follower in followers]))
            for request, follower, token in zip(going, followers, rows[:, : self._vocabulary].argmax(1), strict=True):
                follower.histories[0].tokens.append(token)
                guesses[request].append(token)
            going = [request for request in going if len(guesses[request]) < counts[request]]
        return guesses

    def _follow(self, request: Request, guesses: int) -> bool:
        """Give a follower the request's tokens in place of its guesses, and pages for more. False if it cannot."""
        tokens, follower = request.histories[0].tokens, self._followers.get(request)
        new = tokens[follower.agreed :] if follower else tokens
        if len(tokens) + guesses > self._context or max(new, default=0) >= self._vocabulary:
            return False
        if follower is None and (follower := self._start(request)) is None:
            return False
        history, agreed = follower.histories[0], follower.agreed
        while agreed < min(history.cached, len(tokens) - 1) and history.tokens[agreed] == tokens[agreed]:
            agreed += 1
        history.cached = min(history.cached, agreed, len(tokens) - 1)
        history.tokens[follower.agreed :] = tokens[follower.agreed :]
        follower.agreed = len(tokens)
        return self._cache.open(history, len(tokens) + guesses - 1)

    def _prefill(self, requests: list[Request]) -> list[Request]:
        """Run one step's worth of what followers lack, and return the requests whose followers have caught up.

        The others go on without guesses for now, so that a long prompt holds up nobody.
        """
        ready, room = [], self._cache.step_tokens
        for request in requests:
            follower = self._followers[request]
            if follower.unread and room > 0:
                self._backend.run("source", Batch([Span(follower.unread, _NONE, 0, follower.source_pages)]))
                room, follower.unread = room - len(follower.unread), None
            if follower.behind > MOST_GUESSES and (count := min(follower.behind, room)) > 0:
                self._backend.run("tokens", Batch([self._span(follower, count)]))
                self._cache.filled(follower, follower.histories[0])
                room -= count
            if not follower.unread and follower.behind <= MOST_GUESSES:
                ready.append(request)
        return ready

    def _start(self, request: Request) -> _Follower | None:
        source, follower = request.source, _Follower(request)
        if source and (len(source) > self._context or max(source) >= self._source_vocabulary):
            return None
        if follower.max_length > self._cache.most_tokens(1):
            return None
        if not self._cache.admit(follower, _JOB, spare=len(self._followers)):
            return None
        self._followers[request] = follower
        return follower

    def _span(self, follower: _Follower, count: int | None) -> Span:
        """Its next `count` tokens, or all the rest with the last one read."""
        history = follower.histories[0]
        tokens = history.tokens[history.cached :][:count]
        return self._cache.span(follower, history, tokens, _NONE if count else range(len(tokens) - 1, len(tokens)))
