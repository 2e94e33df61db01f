"""What each sequence holds of the KV cache, from the moment that its request starts until it lets go."""

from __future__ import annotations

from array import array
from dataclasses import dataclass

from fourfold.backends import Backend
from fourfold.batch import PAGE_TOKENS, Span, pages_for
from fourfold.engine import replay
from fourfold.engine.pages import Ints, PagePool
from fourfold.engine.prefix_folder import PrefixFolder
from fourfold.engine.prefixes import first_name
from fourfold.engine.replay import Mode
from fourfold.engine.requests import History, Job, Request
from fourfold.engine.reuse import Reuse
from fourfold.engine.windows import Window, WindowPool
from fourfold.spec import ModelSpec


@dataclass(frozen=True)
class Caching:
    replay: Mode = "exact"
    memory_bytes: int | None = None  # for all pages. None: what the backend offers
    prefixes: bool = False
    prefix_bytes: int | None = None  # of that memory. None: a quarter
    folder: PrefixFolder | None = None
    identity: str = ""  # of the weights, formats and code, where other processes share the folder


class Cache:
    def __init__(self, spec: ModelSpec, backend: Backend, caching: Caching) -> None:
        self._reach, self._lookback, self.caching = spec.reach, spec.lookback, caching
        room = backend.cache_bytes if caching.memory_bytes is None else caching.memory_bytes
        page_bytes, window_bytes = backend.pages.page_bytes, backend.windows.page_bytes
        window_room = 0 if not window_bytes else room // 3 if page_bytes else room
        self.pool = PagePool(backend.pages, (room - window_room) // page_bytes if page_bytes else 2**31)
        self.windows = WindowPool(backend.windows, self._reach.window, window_room // max(1, window_bytes))
        self._windowed = window_bytes > 0
        # A step's own tokens take window pages too: a quarter of them at most, so that little memory still batches.
        self.step_tokens = backend.step_tokens
        if self._windowed and spec.decoder:
            self.step_tokens = min(self.step_tokens, max(1, self.windows.limit // 4) * PAGE_TOKENS)
        self._promised: dict[Request, int] = {}  # window pages
        self._spare_windows = self._all_windows = max(0, self.windows.limit - pages_for(self.step_tokens))
        self.reuse: Reuse | None = None
        if caching.prefixes and spec.architecture in ("decoder", "causal-encoder-decoder"):
            limit = room // 4 if caching.prefix_bytes is None else caching.prefix_bytes
            self.reuse = Reuse(self.pool, self.windows, limit, caching.folder)
        self.prompt_tokens = self.cached_tokens = self.replayed_tokens = 0

    def most_sequences(self, tokens: int) -> int:
        """How many of that length can decode together, for their windows' sake."""
        return self._all_windows // self.windows.pages_to_decode(tokens) if self._windowed else 2**31

    def most_tokens(self, sequences: int, whole: bool = False) -> int:
        """How long that many sequences can get, for their windows' sake. A `whole` one is run in one step."""
        if not self._windowed or (not whole and self.most_sequences(2**31) >= sequences):
            return 2**31
        return (self.windows.limit if whole else self._all_windows) // sequences * PAGE_TOKENS

    def admit(self, request: Request, job: Job, spare: int) -> bool:
        """Give a request pages for all its present tokens at once, so that a prompt never stalls halfway.

        False if that would leave fewer than `spare`.
        """
        windows = self._windows_wanted(request)
        if self._promised and windows > self._spare_windows:
            return False
        leader, *others = request.histories
        length, source, reusable = len(leader.tokens), len(request.source or ()), request.first_read // PAGE_TOKENS
        reuse = None if request.whole or request.segments else self.reuse
        if reuse:
            leader.names = leader.names or [self._first_name(request, job)]
            reuse.share_pages(leader, reusable)
        found, shared = len(leader.pages), [_common_pages(leader, other) for other in others]
        needed = pages_for(source) + pages_for(length) * len(request.histories) - sum(shared) - found
        if not self._make_room(needed + spare):
            self.pool.release(leader.pages)
            return False

        self._promised[request] = windows
        self._spare_windows -= windows
        self.pool.extend(request.source_pages, source)
        self.pool.extend(leader.pages, length)
        for other, pages in zip(others, shared, strict=True):
            other.pages = self.pool.share(leader.pages, pages)
            self.pool.extend(other.pages, length)
        if reuse:
            found = reuse.load_pages(leader, found, reusable)
            leader.marks = self._marks(found, reusable)
        self._plan_replay(request, job.program, [PAGE_TOKENS * pages for pages in (found, *shared)])
        self._count(request)
        return True

    def open(self, history: History, stop: int) -> bool:
        """Make a decoding sequence's next positions, up to `stop`, writable. False if no page is left."""
        position = max(history.cached, history.replay.kept)
        while position < stop:
            if self.pool.open(history.pages, position):
                position += PAGE_TOKENS - position % PAGE_TOKENS
            elif not self._make_room(1):
                return False
        return True

    def span(self, request: Request, history: History, tokens: Ints, read: range) -> Span:
        """A sequence's next tokens, which count as cached from now on."""
        start, plan = history.cached, history.replay
        history.cached = stop = start + len(tokens)
        span = Span(tokens, read, start, history.pages, kept=plan.kept, needed=plan.needed, floors=plan.floors)
        if request.source:
            span.source_length, span.source_pages = len(request.source), request.source_pages
        if request.segments:
            span.segments = request.segments[start:stop]
        if self._lookback:
            span.before = history.tokens[max(0, start - self._lookback) : start]
        if self._windowed and request.paged:
            self.windows.trim(history.window, start)
            if self.reuse:  # saved windows give way to these tokens'
                self.reuse.memory.free_windows(self.windows.limit - pages_for(len(tokens)) - 1)
            self.windows.open(history.window, start, stop)
            span.windows = history.window.table
        return span

    def filled(self, request: Request, history: History) -> None:
        """A step has run a piece of a prompt. Others may use its pages from now on."""
        if self.reuse and history.names:
            # What a forward pass reads, it would have to run again, so only what comes before is worth keeping.
            self.reuse.save(history, min(history.cached, request.prompt_length) // PAGE_TOKENS)
        if self._windowed:
            self.windows.trim(history.window, history.cached)

    def keep(self, history: History, tokens: int) -> None:
        """A sequence has ended: offer its first tokens to later ones."""
        if not self.reuse or not history.names:
            return
        pages = tokens // PAGE_TOKENS
        if self._windowed and pages > max(history.marks, default=0):
            history.marks += (pages,)
        self.reuse.save(history, pages)
        self.reuse.persist(history, pages)

    def fork(self, parent: History, child: History) -> None:
        child.pages, child.cached, child.replay = self.pool.share(parent.pages), parent.cached, parent.replay
        if self._windowed:
            child.window, child.marks = self.windows.share(parent.window), parent.marks
        child.names = parent.names[:]

    def release(self, history: History) -> None:
        self.pool.release(history.pages)
        history.cached = 0
        if self._windowed:
            self.windows.release(history.window)

    def dismiss(self, request: Request) -> None:
        """Take back all that a request holds."""
        self.pool.release(request.source_pages)
        for history in request.histories:
            self.release(history)
        self._spare_windows += self._promised.pop(request, 0)

    def recover(self) -> None:
        """Free every page but the prefix cache's. Each request that held any must then be told to `forget` them."""
        self._promised, self._spare_windows = {}, self._all_windows
        if self.reuse:
            self.reuse.memory.recover()
        else:
            self.pool.recount(())
            self.windows.recount(())

    @staticmethod
    def forget(request: Request) -> None:
        request.source_pages = array("i")
        for history in request.histories:
            history.pages, history.cached, history.window = array("i"), 0, Window()

    def _make_room(self, pages: int) -> bool:
        if self.reuse:
            self.reuse.memory.free_pages(pages)
        return pages <= self.pool.available

    def _windows_wanted(self, request: Request) -> int:
        if not self._windowed:
            return 0
        if request.whole:
            return pages_for(request.max_length)
        return request.width * self.windows.pages_to_decode(request.max_length)

    def _mode(self, request: Request) -> Mode:
        """A forward pass is never approximate."""
        return "exact" if request.read and self.caching.replay == "window" else self.caching.replay

    def _first_name(self, request: Request, job: Job) -> bytes:
        adapter = job.adapter and job.adapter.fingerprint
        return first_name(self.caching.identity, job.program, adapter, self._mode(request), request.salt)

    def _marks(self, found: int, last: int) -> tuple[int, ...]:
        """The pages after which windows are to be saved: the prompt's last, and where it left a known prefix.

        Prompts that share that much are likely to come again. But a decoder that would skip what follows, does.
        """
        near = not self._reach.upper or (last - found) * PAGE_TOKENS <= self._reach.window + PAGE_TOKENS
        return tuple(sorted({found * near, last} - {0})) if self._windowed else ()

    def _plan_replay(self, request: Request, program: str, kept: list[int]) -> None:
        """Decide where each sequence starts to run, given how many positions its pages hold already."""
        (leader, *others), reach, mode = request.histories, self._reach, self._mode(request)
        drafter = reach.drafter if program == "verify" else 0
        saving = leader.marks if reach.upper or drafter else ()  # windows can be saved only where every layer has run
        wanted = min([request.first_read, *(PAGE_TOKENS * mark for mark in saving)]) - drafter
        if request.approximation:
            request.approximation = replay.repeatable(reach, request.approximation, kept[0])
            plan = replay.again(reach, kept[0], wanted, request.approximation.floors)
        else:
            plan = replay.plan(reach, mode, kept[0], wanted, request.prompt_length)
            if self.reuse and leader.names and self._windowed:
                plan = self.reuse.restore_windows(leader, plan, mode)
            request.approximation = plan if mode == "window" else None
        leader.replay, leader.cached = plan, plan.start
        floors = request.approximation.floors if request.approximation else (0, 0)
        for other, positions in zip(others, kept[1:], strict=True):
            other.replay = replay.again(reach, positions, wanted, floors)
            other.cached, other.marks = other.replay.start, ()

    def _count(self, request: Request) -> None:
        if request.cached_tokens is not None:  # it was preempted, and is only catching up
            return
        plan, length = request.histories[0].replay, len(request.histories[0].tokens)
        request.cached_tokens = plan.kept if self.pool.store.page_bytes else plan.start
        self.prompt_tokens += len(request.source or ()) or length
        self.cached_tokens += request.cached_tokens
        decoded = length - max(plan.start, plan.floors[1], plan.needed - self._reach.upper)
        self.replayed_tokens += max(plan.kept - plan.start, decoded if self._reach.levels else 0)


def _common_pages(first: History, second: History) -> int:
    """How many whole pages two sequences of one length agree on, short of their last token."""
    most = (len(first.tokens) - 1) // PAGE_TOKENS
    for page in range(most):
        tokens = slice(page * PAGE_TOKENS, (page + 1) * PAGE_TOKENS)
        if first.tokens[tokens] != second.tokens[tokens]:
            return page
    return most
