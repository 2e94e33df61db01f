"""One model's engine: it checks what callers ask for, and turns it into the scheduler's jobs."""

from collections.abc import Iterable
from typing import Any

from numpy.typing import NDArray

from fourfold.backends import Backend
from fourfold.batch import pages_for
from fourfold.engine.driver import Driver
from fourfold.engine.inputs import Input, checked_read, checked_segments, checked_tokens, vocabulary
from fourfold.engine.pages import Ints, PagePool
from fourfold.engine.passes import Pass, Reducer
from fourfold.engine.requests import Job
from fourfold.engine.scheduler import Scheduler
from fourfold.errors import InputError, TaskError
from fourfold.families import Adapter, Checkpoint

_STEP_LOGITS = 2**23  # 32 MB of them: a big vocabulary gets fewer rows a step
_FEWEST_ROWS = 32


class Engine:
    """Safe to call from several threads, whose work is then batched together."""

    def __init__(self, checkpoint: Checkpoint, backend: Backend) -> None:
        self.checkpoint, self.backend = checkpoint, backend
        self.spec = checkpoint.spec
        token_rows = max(_FEWEST_ROWS, _STEP_LOGITS // self.spec.vocabulary)
        self.scheduler = Scheduler(PagePool(backend), backend.step_tokens, token_rows)
        self.driver = Driver(self.scheduler, backend)

    def forward(
        self, program: str, inputs: Iterable[Input], adapter: Adapter | None = None, reduce: Reducer | None = None
    ) -> list[NDArray[Any]]:
        """A head's output for each input: [positions read, width], or one row if the head pools.

        With `reduce`, what is kept is its result on each step's rows, so the whole output never exists at once.
        """
        spec = self.spec
        head = spec.heads.get(program)  # type: ignore[call-overload]
        if head is None:
            raise TaskError(f"{self.checkpoint.source} has no {program!r} head. It has: {', '.join(spec.heads)}.")
        paged, pooled = head.stack == "decoder", bool(head.pooling)
        stack = spec.decoder if paged else spec.encoder
        assert stack is not None
        count = vocabulary(spec, stack)
        passes = []
        for index, item in enumerate(inputs):
            tokens = checked_tokens(item.tokens, count, spec.context)
            source = self._checked_source(item.source, paged)
            request = Pass(tokens, source, checked_read(item.read, len(tokens)), index, reduce)
            request.paged, request.pooled, request.whole = paged, pooled, pooled or not paged
            if item.segments is not None:
                kinds = stack.embedding.segments if stack.embedding else 0
                request.segments = checked_segments(item.segments, kinds, len(tokens))
            if paged:
                self._check_pages(pages_for(len(tokens)) + pages_for(len(source or ())), "Shorten the input.")
            passes.append(request)
        self.driver.run(Job(program, adapter, list(passes)))
        return [request.output for request in passes]

    def _checked_source(self, source: Any, on_decoder: bool) -> "Ints | None":
        spec = self.spec
        if on_decoder and spec.architecture == "encoder-decoder":
            if source is None:
                raise InputError("An encoder-decoder's decoder reads a source. Give the source's token ids too.")
            return checked_tokens(source, vocabulary(spec, spec.encoder), spec.context, "source")
        if source is not None:
            raise InputError("Only an encoder-decoder's decoder reads a source. Leave it out.")
        return None

    def _check_pages(self, pages: int, fix: str) -> None:
        """A request that fits when it is alone always ends, since the oldest one is never preempted."""
        if pages > self.backend.page_limit:
            raise InputError(
                f"This request may need {pages} pages of KV cache, but memory holds {self.backend.page_limit}. {fix}"
            )
