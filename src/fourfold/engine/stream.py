"""One generation, read while it is written."""

from collections.abc import Generator, Iterator

from fourfold.engine.driver import Driver
from fourfold.engine.requests import Job
from fourfold.engine.results import Generation
from fourfold.engine.sampling import Sampling
from fourfold.engine.search import Search
from fourfold.engine.text import Transcript
from fourfold.families import Adapter


class Stream(Iterator[str]):
    """Pieces of text that join to what `generate` gives. Closing it, or dropping it, stops the work.

    The reader turns tokens into text, and holds nothing between pieces, so a slow one delays nobody else.
    """

    def __init__(self, driver: Driver, search: Search, adapter: Adapter | None, program: str) -> None:
        self._search = search
        self._pieces = _pieces(driver, search, adapter, program)

    def __next__(self) -> str:
        return next(self._pieces)

    def close(self) -> None:
        self._pieces.close()

    @property
    def result(self) -> Generation | None:
        """The whole generation with its finish_reason, once the last piece has been read."""
        return self._search.results()[0] if self._search.done else None


def _pieces(driver: Driver, search: Search, adapter: Adapter | None, program: str) -> Generator[str, None, None]:
    job, brief = Job(program, adapter, [search]), search.brief
    if not isinstance(search, Sampling):  # the best beam is not known until the end
        driver.run(job)
        yield from filter(None, [search.results()[0].text])
        return
    assert brief.speller is not None
    transcript = Transcript(brief.speller, brief.options.stop, brief.continues)
    position = len(brief.prompt)

    def has_token() -> bool:
        return len(search.outputs[0].tokens) > position

    def ready() -> bool:
        return has_token() or job.ended()

    try:
        driver.scheduler.submit(job)
        while True:
            driver.wait(ready)
            if not has_token():
                break
            token = search.outputs[0].tokens[position]
            position += 1
            if token not in brief.options.end and (piece := transcript.add(token)):
                yield piece
    finally:
        if not job.ended():
            driver.cancel(job)
    if job.error:
        raise job.error
    if piece := transcript.close():
        yield piece
