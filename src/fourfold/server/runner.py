"""The one thread that runs every served model's steps, by turns, and wakes whoever waits for them."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache
from queue import SimpleQueue
from time import perf_counter

from fourfold.engine import Engine
from fourfold.engine.driver import Driver
from fourfold.engine.requests import Job
from fourfold.engine.search import Search


class Abandoned(Exception):
    """Ends the library call of a client who has left."""


@dataclass(eq=False)
class Work:
    """One request's jobs, and the moments at which its phases began. A moment that has not come is 0."""

    jobs: dict[Job, Seat] = field(default_factory=dict)
    salt: str | None = None
    abandoned: bool = False
    submitted: float = 0.0
    started: float = 0.0
    first_token: float = 0.0
    ended: float = 0.0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    written_tokens: int = 0
    longest_output: int = 0

    def abandon(self) -> None:
        self.abandoned = True
        for job, seat in list(self.jobs.items()):
            seat.cancel(job)

    def note(self, job: Job, step_began: float, now: float) -> bool:
        """After each step. True once the job is over."""
        if not self.started and len(job.waiting) < len(job.requests):
            self.started = step_began
        first = job.requests[0]
        if not self.first_token and isinstance(first, Search) and _has_written(first):
            self.first_token = now
        if not job.cancelled and not job.ended():
            return False
        self.ended = now
        del self.jobs[job]
        return True


def _has_written(search: Search) -> bool:
    return search.done or any(len(draft.tokens) > search.prompt_length for draft in search.histories)


WORK: ContextVar[Work] = ContextVar("work")  # whose library calls these are


@dataclass(eq=False, slots=True)
class Watch:
    """Its bell is rung after each step that leaves `news()` true. That is called between steps, on their thread."""

    news: Callable[[], object]
    bell: asyncio.Event | threading.Event
    loop: asyncio.AbstractEventLoop | None = None
    failure: BaseException | None = None

    def check(self) -> None:
        if self.failure:
            raise RuntimeError("The scheduler failed.") from self.failure


class Seat(Driver):
    """Stands in for an engine's driver, so that its callers leave the steps to the runner."""

    def __init__(self, engine: Engine) -> None:
        self._driver, self.scheduler = engine.driver, engine.scheduler
        self._watches: dict[Watch, tuple[Job, Work] | None] = {}  # one with no job is rung once
        self.seconds = 0.0  # spent on steps
        self.standing = 0.0  # the same, plus what it did not claim while idle. The lowest goes next

    @classmethod
    def of(cls, engine: Engine) -> Seat:
        if not isinstance(engine.driver, Seat):
            engine.driver = cls(engine)
        return engine.driver

    def submit(self, job: Job, work: Work, watch: Watch) -> None:
        """The watch lasts until the job has ended or is cancelled."""
        if work.salt is not None:  # here, because an embedding or a score can leave prefixes too
            for request in job.requests:
                request.salt = work.salt
        work.submitted = work.submitted or perf_counter()
        work.jobs[job], self._watches[watch] = self, (job, work)
        if work.abandoned:  # after the line above, so that `abandon` cannot miss the job
            job.cancelled = True
        self.scheduler.submit(job)
        _runner().put(self)

    def cancel(self, job: Job) -> None:
        self.scheduler.cancel(job)
        _runner().put(self)

    def run(self, job: Job) -> None:
        if not job.requests:
            return
        work, bell = WORK.get(None) or Work(), threading.Event()
        work.prompt_tokens += sum(len(each.source or each.histories[0].tokens) for each in job.requests)
        watch = Watch(lambda: job.cancelled or job.ended(), bell)
        try:
            self.submit(job, work, watch)
            bell.wait()
            watch.check()
        except BaseException:
            self.cancel(job)
            raise
        if job.cancelled:
            raise Abandoned
        if job.error:
            raise job.error

    def wait(self, ready: Callable[[], object]) -> None:
        bell = threading.Event()
        watch = Watch(ready, bell)
        try:
            self._watches[watch] = None
            _runner().put(self)
            bell.wait()
        finally:
            self._watches.pop(watch, None)
        watch.check()

    def step(self) -> bool:
        began, worked, failure = perf_counter(), False, None
        try:
            worked = self._driver.step()
        except BaseException as error:  # no request's fault, such as no memory for pages. The thread must outlive it
            failure = error
        now, due = perf_counter(), []
        for watch, followed in self._watches.copy().items():
            try:
                over = followed is not None and followed[1].note(followed[0], began, now)
                news, watch.failure = watch.news(), failure
            except Exception as error:
                over, news, watch.failure = True, True, error
            if news or failure:
                due.append(watch)
            if over or failure or (news and not followed):
                self._watches.pop(watch, None)
        _ring(due)
        spent = perf_counter() - began
        self.seconds += spent
        self.standing += spent
        return worked


def _ring(watches: list[Watch]) -> None:
    """Waking an event loop is a system call, so each is woken once for all its bells."""
    by_loop: dict[asyncio.AbstractEventLoop, list[Watch]] = {}
    for watch in watches:
        if watch.loop:
            by_loop.setdefault(watch.loop, []).append(watch)
        else:
            watch.bell.set()
    for loop, theirs in by_loop.items():
        with suppress(RuntimeError):  # the loop has closed
            loop.call_soon_threadsafe(_set_bells, theirs)


def _set_bells(watches: list[Watch]) -> None:
    for watch in watches:
        watch.bell.set()


@cache
def _runner() -> SimpleQueue[Seat]:
    """Takes the seats that may have work. There is one in a process, because its models share the same cores."""
    woken: SimpleQueue[Seat] = SimpleQueue()
    threading.Thread(target=_take_turns, args=(woken,), name="fourfold-steps", daemon=True).start()
    return woken


def _take_turns(woken: SimpleQueue[Seat]) -> None:
    """Busy models get equal time, not equal numbers of steps, so one with long steps cannot starve the others."""
    busy: dict[Seat, None] = {}
    floor = 0.0
    while True:
        while not busy or not woken.empty():
            seat = woken.get()
            seat.standing, busy[seat] = max(seat.standing, floor), None
        seat = min(busy, key=lambda each: each.standing)
        floor = seat.standing
        if not seat.step():
            del busy[seat]
        del seat  # or an idle runner would keep its last model in memory
