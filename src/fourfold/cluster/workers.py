"""A copy of a model in another process, and a crew of them for the command line's batches."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from queue import SimpleQueue
from typing import Any

import ray

from fourfold.api import Model, load
from fourfold.bulk import WORK, Result, Texts
from fourfold.cluster.placement import connected, place, portable
from fourfold.errors import CheckpointError, Error

ATTEMPTS = 4  # at a batch. One that kills its worker every time must not be tried for ever
_QUEUED = 2  # batches for each worker, so that it never waits for its next


class Worker:
    def __init__(
        self, task: str, source: str, fingerprint: str, loading: Mapping[str, Any], options: Mapping[str, Any]
    ) -> None:
        self.work, self._options = WORK[task], options
        self._source, self._fingerprint, self._loading = source, fingerprint, loading

    @cached_property
    def model(self) -> Model:
        """Loaded by the first batch, so that a failure is that batch's error and not the worker's death."""
        model = load(self._source, **self._loading)
        if model.checkpoint.fingerprint != self._fingerprint:
            raise CheckpointError(
                f"A worker's {self._source} differs from this machine's. "
                "Give every node the same files, and the same versions of fourfold and transformers."
            )
        return model

    def run(self, texts: Texts) -> list[Result]:
        return self.work.call(self.model, texts, **self._options)

    def answer(self, texts: Texts) -> list[Result] | Error:
        """An error as a value, which Ray passes on unchanged."""
        try:
            return self.run(texts)
        except Error as error:
            return error


@contextmanager
def crew(
    address: str, task: str, model: Model, count: int | None, loading: Mapping[str, Any], options: Mapping[str, Any]
) -> Iterator[tuple[Callable[[Texts], list[Result]], int]]:
    """A function that runs a batch on a free worker, and how many threads should call it.

    If a worker dies, Ray starts another and gives it the batch. Only the caller writes results, so each comes once.
    """
    with connected(address):
        placement, checkpoint = place(count, loading), model.checkpoint
        actor = ray.remote(max_restarts=-1, max_task_retries=ATTEMPTS - 1, **placement.resources)(Worker)
        given = task, portable(checkpoint.source), checkpoint.fingerprint, placement.loading, options
        free: SimpleQueue[Any] = SimpleQueue()
        for worker in [actor.remote(*given) for _ in range(placement.count)] * _QUEUED:
            free.put(worker)

        def run(texts: Texts) -> list[Result]:
            worker = free.get()
            try:
                answer = ray.get(worker.answer.remote(texts))
            except ray.exceptions.RayError as error:
                raise Error(f"A batch failed on the Ray cluster: {error} Try a smaller --batch-size.") from None
            finally:
                free.put(worker)
            if isinstance(answer, Error):
                raise answer
            return answer

        yield run, _QUEUED * placement.count
