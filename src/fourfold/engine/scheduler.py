"""What runs in each step: continuous batching, chunked prefill and preemption. Plain Python, with no tensors.

A step runs one program with one adapter, so each such pair has a lane, and the lanes take turns. Within a step,
every decoding sequence gets its one token first, and prompts fill what is left. `submit` and `cancel` may be called
from any thread; the rest is for one caller at a time, who alternates `plan` and `finish`.
"""

import sys
from collections import deque
from collections.abc import Hashable
from itertools import filterfalse
from typing import Any

from fourfold.engine.cache import Cache
from fourfold.engine.pages import Ints
from fourfold.engine.requests import Job, Request
from fourfold.engine.speculation import Guesser
from fourfold.engine.steps import Step, lacks_only_last

_GUESSING_TOKENS = 24  # a decoding step of more is limited by arithmetic, so wrong guesses would cost their full price


class _Lane:
    def __init__(self, job: Job) -> None:
        self.program, self.adapter = job.program, job.adapter
        self.has_sources = job.requests[0].source is not None
        self.queue: deque[Job] = deque()  # those with waiting requests
        self.running: dict[Request, None] = {}  # oldest first
        self.width = 0  # of the running requests together
        self.just_encoded = False


def _lane_key(job: Job) -> Hashable:
    return job.program, id(job.adapter), job.alone and id(job)


class Scheduler:
    def __init__(self, cache: Cache, step_tokens: int, token_rows: int, guesser: Guesser | None = None) -> None:
        """`token_rows` bounds the rows that one step reads from the "tokens" head, each as wide as the vocabulary."""
        self.cache, self.step_tokens, self.token_rows, self.guesser = cache, step_tokens, token_rows, guesser
        self.max_width = max(1, min(step_tokens // 2, token_rows))  # half of a step is kept for prompts
        self.prompt_tokens = step_tokens  # the most in a step that also decodes: fewer keep decoding steadier
        self.preemptions = 0
        self._jobs: dict[Job, None] = {}  # all else can be rebuilt from these
        self._inbox: deque[Job] = deque()  # submitted or cancelled since the last step
        self._lanes: dict[Hashable, _Lane] = {}  # in the order of their turns
        self._holders: dict[Request, None] = {}  # the requests that hold pages, oldest first
        self._starved: _Lane | None = None  # it waits for pages, so no other lane may start a request with them
        self._last_served: _Lane | None = None  # it was given pages last, so it cannot hold up the others

    def counts(self) -> tuple[int, int]:
        """How many requests are running, and how many wait. For any thread."""
        jobs = {*self._jobs.copy(), *self._inbox.copy()}
        running = sum(len(lane.running) for lane in list(self._lanes.values()))
        return running, sum(len(job.waiting) for job in jobs if not job.cancelled)

    def submit(self, job: Job) -> None:
        self._inbox.append(job)

    def cancel(self, job: Job) -> None:
        job.cancelled = True
        self._inbox.append(job)

    def settle(self) -> None:
        """Take in the jobs that were submitted, and drop those that were cancelled."""
        while self._inbox:
            job = self._inbox[0]
            if job.cancelled:
                self._drop(job)
            elif job not in self._jobs and not job.ended():
                self._jobs[job] = None
                self._enqueue(job)
            self._inbox.popleft()  # last, so that an interruption loses no job

    def plan(self) -> Step | None:
        """The next step, or None if there is no work."""
        self.settle()
        lanes = self._lanes
        # Twice round, because a lane that gives up its pages makes room for one that has had its turn.
        for _ in range(2 * len(lanes)):
            if not lanes:
                break
            key = next(iter(lanes))
            lane = lanes.pop(key)
            if lane.running or lane.queue:
                lanes[key] = lane
                step = self._plan_lane(lane)
                if step.spans:
                    return step
        return None

    def finish(self, step: Step, output: Any) -> None:
        """Hand each request its rows of the step's output."""
        for request, history in step.pieces:
            self.cache.filled(request, history)
        first = 0
        for request, rows in step.readers:
            if rows and request.job.error is None:
                try:
                    self._advance(request, output[first : first + rows])
                except Exception as error:
                    request.job.error = error
                    self._drop(request.job)
                else:
                    if request.done:
                        self._retire(request)
            first += rows
        self.settle()

    def fail(self, step: Step, error: Exception) -> None:
        """A step could not be run. If it served several jobs, they try again apart, so only the one at fault fails."""
        jobs = {request.job for request, _ in step.readers}
        for job in jobs:
            job.alone = True
            if len(jobs) == 1:
                job.error = error
        self.recover()

    def recover(self) -> None:
        """Rebuild the queues and the pools after a step was cut short at any point, as if all had been preempted."""
        self.cache.recover()
        if self.guesser:
            self.guesser.recover()
        self._lanes, self._holders, self._starved = {}, {}, None
        for job in list(self._jobs):
            for request in () if job.cancelled or job.error else job.requests:
                if not request.done:
                    request.repair()
                self.cache.forget(request)
                request.guess = ()
            job.waiting = deque(request for request in job.requests if not request.done)
            job.unfinished = len(job.waiting)
            if job.cancelled or job.ended():
                del self._jobs[job]
            else:
                self._enqueue(job)

    def _advance(self, request: Request, rows: Any) -> None:
        if not (self.guesser and request.guess):
            return request.advance(rows, self.cache)
        tokens = request.histories[0].tokens
        length = len(tokens)
        request.advance(rows, self.cache)
        self.guesser.note(request, len(request.guess), len(tokens) - length - 1)
        request.guess = ()

    def _plan_lane(self, lane: _Lane) -> Step:
        if lane.has_sources and lane.queue and not (lane.just_encoded and lane.running):
            step = self._plan_sources(lane)
            if step.spans:
                lane.just_encoded = True
                return step
        lane.just_encoded = False
        rows = self.token_rows if lane.program in ("tokens", "verify") else self.step_tokens
        step = Step(lane.program, lane.adapter, self.cache, self.step_tokens, rows)
        behind, guesses = [], self._guesses(lane, step)
        for request in list(lane.running):
            if not request.decoding:
                behind.append(request)
            elif request in lane.running:  # an older one may just have taken its pages
                self._add_next_tokens(step, request, guesses.get(request))
        if step.spans:
            step.tokens_left = min(step.tokens_left, self.prompt_tokens)
        if behind and not self._is_short(behind[0]):
            # Short prompts may take half of the step, or they would wait for all of a long one.
            tokens, rows = step.tokens_left // 2, step.rows_left // 2
            step.tokens_left, step.rows_left = step.tokens_left - tokens, step.rows_left - rows
            short, behind = list(filter(self._is_short, behind)), list(filterfalse(self._is_short, behind))
            self._add_prompts(lane, step, short, only_short=True)
            step.tokens_left, step.rows_left = step.tokens_left + tokens, step.rows_left + rows
        self._add_prompts(lane, step, behind)
        return step

    def _is_short(self, request: Request) -> bool:
        history = request.histories[0]
        return len(history.tokens) - history.cached <= self.step_tokens

    def _add_prompts(self, lane: _Lane, step: Step, behind: list[Request], only_short: bool = False) -> None:
        for request in behind:
            if request in lane.running:
                step.add_chunk(request)
        while lane.queue and not lane.has_sources and step.tokens_left > 0 and step.rows_left > 0:
            if only_short:
                job = next((job for job in lane.queue if self._is_short(job.waiting[0])), None)
                if job is None:
                    break
                lane.queue.remove(job)
                lane.queue.appendleft(job)
            request = lane.queue[0].waiting[0]
            if not (step.can_take(request) and self._start(lane, request)):
                break
            if request.decoding:
                self._add_next_tokens(step, request)
            else:
                step.add_chunk(request)

    def _guesses(self, lane: _Lane, step: Step) -> dict[Request, Ints]:
        room = min(_GUESSING_TOKENS, step.tokens_left, step.rows_left) - lane.width
        if not self.guesser or room <= 0:
            return {}
        return self.guesser.guess([each for each in lane.running if each.decoding and each.speculative], room)

    def _plan_sources(self, lane: _Lane) -> Step:
        step = Step("source", lane.adapter, self.cache, self.step_tokens, 0)
        # A long queue would otherwise get a poorly filled step for each request that ends.
        if lane.width > self.max_width - self.max_width // 8:
            return step
        while lane.queue:
            request = lane.queue[0].waiting[0]
            assert request.source is not None
            if (step.spans and len(request.source) > step.tokens_left) or not self._start(lane, request):
                break
            step.add_source(request, request.source)
        return step

    def _add_next_tokens(self, step: Step, request: Request, guess: Ints | None = None) -> None:
        for history in request.histories:
            while not self.cache.open(history, history.cached + 1):
                youngest = next(reversed(self._holders))
                self._preempt(youngest)
                if youngest is request:
                    return
        step.add_last_tokens(request, guess)

    def _start(self, lane: _Lane, request: Request) -> bool:
        """Move the request at the head of the lane's queue to those running, if there is room for it."""
        if request.paged:
            if (lane.running and lane.width + request.width > self.max_width) or not self._give_pages(lane, request):
                return False
            self._holders[request] = None
        job = request.job = lane.queue.popleft()
        job.waiting.popleft()
        if job.waiting:
            lane.queue.append(job)
        lane.running[request] = None
        lane.width += request.width
        return True

    def _give_pages(self, lane: _Lane, request: Request) -> bool:
        if self._starved not in (None, lane):
            return False
        # A spare page for each request that is running keeps this one from being preempted straight away.
        if not self.cache.admit(request, lane.queue[0], spare=len(self._holders)):
            if lane is not self._last_served:
                self._starved = lane
            return False
        self._starved, self._last_served = None, lane
        request.decoding = lacks_only_last(request)
        return True

    def _enqueue(self, job: Job) -> None:
        key = _lane_key(job)
        if key not in self._lanes:
            self._lanes[key] = _Lane(job)
        self._lanes[key].queue.append(job)

    def _stop(self, request: Request) -> _Lane:
        lane = self._lanes[_lane_key(request.job)]
        del lane.running[request]
        lane.width -= request.width
        if request.paged:
            del self._holders[request]
            self.cache.dismiss(request)
        if self.guesser:
            self.guesser.dismiss(request)
        return lane

    def _preempt(self, request: Request) -> None:
        self.preemptions += 1
        lane, job = self._stop(request), request.job
        if job.waiting:
            lane.queue.remove(job)
        job.waiting.appendleft(request)
        lane.queue.appendleft(job)

    def _retire(self, request: Request) -> None:
        self._stop(request)
        job = request.job
        del request.job  # a cycle would keep the job's results until the collector ran
        job.unfinished -= 1
        if not job.unfinished:
            del self._jobs[job]

    def _drop(self, job: Job) -> None:
        if job not in self._jobs:
            return
        lane = self._lanes[_lane_key(job)]
        for request in [request for request in lane.running if request.job is job]:
            # A caller who left may go on from what it had read. But no file can be opened while Python exits.
            if request.decoding and not job.error and not sys.is_finalizing():
                self.cache.keep(request.histories[0], request.histories[0].cached)
            self._stop(request)
        if job.waiting:
            lane.queue.remove(job)
            job.waiting.clear()
        if self._starved is lane:
            self._starved = None
        del self._jobs[job]
