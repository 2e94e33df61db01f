"""What runs in each step: continuous batching, chunked prefill and preemption. Plain Python, with no tensors.

A step runs one program with one adapter, so each such pair has a lane, and the lanes take turns. Within a step,
every decoding sequence gets its one token first, and prompts fill what is left. `submit` and `cancel` may be called
from any thread; the rest is for one caller at a time, who alternates `plan` and `finish`.
"""

from array import array
from collections import deque
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from fourfold.batch import PAGE_TOKENS, Span, pages_for
from fourfold.engine.pages import PagePool
from fourfold.engine.requests import History, Job, Request
from fourfold.families import Adapter

_NONE, _ONE = range(0), range(1)


@dataclass(slots=True)
class Step:
    program: str
    adapter: Adapter | None
    tokens_left: int
    rows_left: int
    spans: list[Span]
    readers: list[tuple[Request, int]]  # each request in the step, with its number of output rows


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
    def __init__(self, pool: PagePool, step_tokens: int, token_rows: int) -> None:
        """`token_rows` bounds the rows that one step reads from the "tokens" head, each as wide as the vocabulary."""
        self.pool, self.step_tokens, self.token_rows = pool, step_tokens, token_rows
        self.max_width = max(1, min(step_tokens // 2, token_rows))  # half of a step is kept for prompts
        self.preemptions = 0
        self._jobs: dict[Job, None] = {}  # all else can be rebuilt from these
        self._inbox: deque[Job] = deque()  # submitted or cancelled since the last step
        self._lanes: dict[Hashable, _Lane] = {}  # in the order of their turns
        self._holders: dict[Request, None] = {}  # the requests that hold pages, oldest first
        self._starved: _Lane | None = None  # it waits for pages, so no other lane may start a request with them
        self._last_served: _Lane | None = None  # it was given pages last, so it cannot hold up the others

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
        first = 0
        for request, rows in step.readers:
            if rows and request.job.error is None:
                try:
                    request.advance(output[first : first + rows], self.pool)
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
        """Rebuild the queues and the pool after a step was cut short at any point. The cache is computed again."""
        self.pool.clear()
        self._lanes, self._holders, self._starved = {}, {}, None
        for job in list(self._jobs):
            for request in () if job.cancelled or job.error else job.requests:
                if not request.done:
                    request.repair()
                request.source_pages = array("i")
                for history in request.histories:
                    history.pages, history.cached = array("i"), 0
            job.waiting = deque(request for request in job.requests if not request.done)
            job.unfinished = len(job.waiting)
            if job.cancelled or job.ended():
                del self._jobs[job]
            else:
                self._enqueue(job)

    def _plan_lane(self, lane: _Lane) -> Step:
        if lane.has_sources and lane.queue and not (lane.just_encoded and lane.running):
            step = self._plan_sources(lane)
            if step.spans:
                lane.just_encoded = True
                return step
        lane.just_encoded = False
        rows = self.token_rows if lane.program == "tokens" else self.step_tokens
        step = Step(lane.program, lane.adapter, self.step_tokens, rows, [], [])
        behind = []
        for request in list(lane.running):
            if not request.decoding:
                behind.append(request)
            elif request in lane.running:  # an older one may just have taken its pages
                self._add_next_tokens(step, request)
        for request in behind:
            if request in lane.running:
                self._add_chunk(step, request)
        while lane.queue and not lane.has_sources and step.tokens_left > 0 and step.rows_left > 0:
            request = lane.queue[0].waiting[0]
            if request.whole and step.spans and not self._fits_whole(step, request):
                break
            if not self._start(lane, request):
                break
            (self._add_next_tokens if request.decoding else self._add_chunk)(step, request)
        return step

    def _plan_sources(self, lane: _Lane) -> Step:
        step = Step("source", lane.adapter, self.step_tokens, 0, [], [])
        # A long queue would otherwise get a poorly filled step for each request that ends.
        if lane.width > self.max_width - self.max_width // 8:
            return step
        while lane.queue:
            request = lane.queue[0].waiting[0]
            assert request.source is not None
            if (step.spans and len(request.source) > step.tokens_left) or not self._start(lane, request):
                break
            step.spans.append(Span(request.source, _NONE, 0, request.source_pages))
            step.readers.append((request, 0))
            step.tokens_left -= len(request.source)
        return step

    @staticmethod
    def _fits_whole(step: Step, request: Request) -> bool:
        assert request.read is not None
        return len(request.histories[0].tokens) <= step.tokens_left and len(request.read) <= step.rows_left

    def _add_next_tokens(self, step: Step, request: Request) -> None:
        histories = request.histories
        for history in histories:
            while not self.pool.open(history.pages, history.cached):
                youngest = next(reversed(self._holders))
                self._preempt(youngest)
                if youngest is request:
                    return
        length = len(request.source) if request.source else 0
        for history in histories:
            start = history.cached
            step.spans.append(
                Span(history.tokens[start:], _ONE, start, history.pages, None, length, request.source_pages)
            )
            history.cached = start + 1
        count = len(histories)
        step.readers.append((request, count))
        step.tokens_left -= count
        step.rows_left -= count

    def _add_chunk(self, step: Step, request: Request) -> None:
        history = request.histories[0]
        end, wanted = len(history.tokens), request.read
        if len(request.histories) > 1:
            # Beams or samples that were preempted catch up one by one, then take their last tokens together.
            end, wanted = end - 1, _NONE
            history = next(each for each in request.histories if each.cached < end)
        elif wanted is None:
            wanted = range(end - 1, end)
        start = history.cached
        first = max(start, wanted.start)
        if request.whole:
            if step.spans and not self._fits_whole(step, request):
                return
        else:
            end = min(end, start + step.tokens_left, first + step.rows_left if wanted else end)
            if end <= start:
                return
        last = min(end, wanted.stop)
        read = range(first - start, last - start) if first < last else _NONE
        segments = request.segments and request.segments[start:end]
        length = len(request.source) if request.source else 0
        step.spans.append(
            Span(history.tokens[start:end], read, start, history.pages, segments, length, request.source_pages)
        )
        step.readers.append((request, 1 if request.pooled else len(read)))
        step.tokens_left -= end - start
        step.rows_left -= len(read)
        history.cached = end
        if request.read is None:
            request.decoding = all(each.cached >= len(each.tokens) - 1 for each in request.histories)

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
        """Pages for all its present tokens at once, so that a prompt never stalls halfway."""
        if self._starved not in (None, lane):
            return False
        leader, *others = request.histories
        length, source = len(leader.tokens), len(request.source or ())
        shared = [_common_pages(leader, other) for other in others]
        needed = pages_for(source) + pages_for(length) * len(request.histories) - sum(shared)
        # A spare page for each request that is running keeps this one from being preempted straight away.
        if needed + len(self._holders) > self.pool.available:
            if lane is not self._last_served:
                self._starved = lane
            return False
        self._starved, self._last_served = None, lane
        self.pool.extend(request.source_pages, source)
        self.pool.extend(leader.pages, length)
        for other, pages in zip(others, shared, strict=True):
            other.pages, other.cached = self.pool.share(leader.pages, pages), pages * PAGE_TOKENS
            self.pool.extend(other.pages, length)
        request.decoding = request.read is None and length == 1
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
            self.pool.release(request.source_pages)
            for history in request.histories:
                self.pool.release(history.pages)
                history.cached = 0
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
            self._stop(request)
        if job.waiting:
            lane.queue.remove(job)
            job.waiting.clear()
        if self._starved is lane:
            self._starved = None
        del self._jobs[job]


def _common_pages(first: History, second: History) -> int:
    """How many whole pages two sequences of one length agree on, short of their last token."""
    most = (len(first.tokens) - 1) // PAGE_TOKENS
    for page in range(most):
        tokens = slice(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS)
        if first.tokens[tokens] != second.tokens[tokens]:
            return page
    return most
