"""Runs steps without a thread of its own: of the callers who are waiting, the first works for them all."""

from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from fourfold.backends import Backend
from fourfold.batch import Batch
from fourfold.engine.requests import Job
from fourfold.engine.scheduler import Scheduler

_LOOK_AGAIN_SECONDS = 0.25  # in case the caller who should have rung the bell was interrupted

_Waiter = tuple["SimpleQueue[None]", Callable[[], object]]  # a bell, and what to ring it for


class Driver:
    """Ctrl-C can land between any two operations, so there is no lock that it could leave held."""

    def __init__(self, scheduler: Scheduler, backend: Backend) -> None:
        self.scheduler, self.backend = scheduler, backend
        self._waiters: list[_Waiter] = []
        self._interrupted = False  # true while the scheduler is being changed, and so after a change was cut short

    def run(self, job: Job) -> None:
        """Do a job, or raise its error."""
        try:
            self.scheduler.submit(job)
            self.wait(job.ended)
        except BaseException:
            self.cancel(job)
            raise
        if job.error:
            raise job.error

    def wait(self, ready: Callable[[], object]) -> None:
        waiters = self._waiters
        me: _Waiter = SimpleQueue(), ready
        try:
            waiters.append(me)
            while not ready():
                if waiters[0] is not me:
                    with suppress(Empty):
                        me[0].get(timeout=_LOOK_AGAIN_SECONDS)
                    continue
                worked = self.step()
                assert worked or ready(), "a caller waits for work that the scheduler does not have"
                for bell, other_ready in waiters[1:]:
                    if other_ready():
                        bell.put(None)
        finally:
            waiters.remove(me)
            self._hand_over()

    def cancel(self, job: Job) -> None:
        """Drop a job: now, or after the step that another caller is running. Never waits."""
        self.scheduler.cancel(job)
        me: _Waiter = SimpleQueue(), bool
        try:
            self._waiters.append(me)
            if self._waiters[0] is me:
                self._begin()
                self.scheduler.settle()
                self._interrupted = False
        finally:
            self._waiters.remove(me)
            self._hand_over()

    def step(self) -> bool:
        """Run one step, for one caller at a time. False if there was nothing to do."""
        self._begin()
        step = self.scheduler.plan()
        if step:
            try:
                output = self.backend.run(step.program, Batch(step.spans), step.adapter)
            except Exception as error:
                self.scheduler.fail(step, error)
            else:
                self.scheduler.finish(step, output)
        self._interrupted = False
        return step is not None

    def _begin(self) -> None:
        if self._interrupted:
            self.scheduler.recover()
        self._interrupted = True

    def _hand_over(self) -> None:
        for bell, _ in self._waiters[:1]:
            bell.put(None)
