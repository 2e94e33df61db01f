"""One model's engine: it checks what callers ask for, and turns it into the scheduler's jobs."""

from __future__ import annotations

import os
from array import array
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from fourfold.backends import Backend
from fourfold.backends.base import Reductions
from fourfold.batch import PAGE_TOKENS, pages_for
from fourfold.engine import reductions
from fourfold.engine.beams import Beams
from fourfold.engine.cache import Cache, Caching
from fourfold.engine.driver import Driver
from fourfold.engine.inputs import Input, blaming, checked_read, checked_segments, checked_tokens, vocabulary
from fourfold.engine.options import Options
from fourfold.engine.pages import Ints
from fourfold.engine.passes import Pass, Reducer
from fourfold.engine.requests import Job
from fourfold.engine.results import Generation
from fourfold.engine.rules import Rules
from fourfold.engine.sampling import Sampling
from fourfold.engine.scheduler import Scheduler
from fourfold.engine.search import Brief, Search
from fourfold.engine.speculation import Guesser
from fourfold.engine.stream import Stream
from fourfold.engine.text import Speller
from fourfold.engine.usage import Usage
from fourfold.errors import InputError, TaskError
from fourfold.families import Adapter, Checkpoint
from fourfold.spec import Head, Stack

if TYPE_CHECKING:
    from fourfold.engine.grammar import Grammar, GrammarCompiler

_STEP_LOGITS = 2**23  # 32 MB of them: a big vocabulary gets fewer rows a step
_FEWEST_ROWS = 32


class Engine:
    """Safe to call from several threads, whose work is then batched together."""

    def __init__(
        self, checkpoint: Checkpoint, backend: Backend, caching: Caching | None = None, guesser: Guesser | None = None
    ) -> None:
        self.checkpoint, self.backend = checkpoint, backend
        self.spec = checkpoint.spec
        token_rows = max(_FEWEST_ROWS, _STEP_LOGITS // self.spec.vocabulary)
        self.cache = Cache(self.spec, backend, caching or Caching())
        self.scheduler = Scheduler(self.cache, self.cache.step_tokens, token_rows, guesser)
        self.program = guesser.program if guesser else "tokens"  # the one that generation runs
        self.driver = Driver(self.scheduler, backend)
        self._speller = Speller(checkpoint.tokenizer) if checkpoint.tokenizer else None
        self.reductions: Reductions = getattr(backend, "reductions", None) or reductions
        self._compiler: GrammarCompiler | None = None

    def usage(self) -> Usage:
        cache, guesser = self.cache, self.scheduler.guesser
        prefixes, (running, waiting) = cache.reuse and cache.reuse.memory, self.scheduler.counts()
        return Usage(
            running=running,
            waiting=waiting,
            pages=cache.pool.used,
            page_limit=cache.pool.limit,
            window_pages=cache.windows.used,
            cache_bytes=sum(pool.used * pool.store.page_bytes for pool in (cache.pool, cache.windows)),
            prefix_pages=prefixes.pages if prefixes else 0,
            prefix_window_pages=prefixes.window_pages if prefixes else 0,
            prefix_bytes=prefixes.bytes if prefixes else 0,
            preemptions=self.scheduler.preemptions,
            prompt_tokens=cache.prompt_tokens,
            cached_tokens=cache.cached_tokens,
            replayed_tokens=cache.replayed_tokens,
            drafted_tokens=guesser.drafted if guesser else 0,
            accepted_tokens=guesser.accepted if guesser else 0,
        )

    def forward(
        self, program: str, inputs: Iterable[Input], adapter: Adapter | None = None, reduce: Reducer | None = None
    ) -> list[NDArray[Any]]:
        """A head's output for each input: [positions read, width], or one row if the head pools.

        With `reduce`, what is kept is its result on each step's rows, so the whole output never exists at once.
        """
        head = self.spec.heads.get(program)  # type: ignore[call-overload]
        if head is None:
            names = ", ".join(self.spec.heads)
            raise TaskError(f"{self.checkpoint.source} has no {program!r} head. It has: {names}.")
        stack = self.spec.stacks[head.stack]
        passes = [self._pass(head, stack, item, index, reduce) for index, item in enumerate(inputs)]
        self.driver.run(Job(program, adapter, list(passes)))
        return [request.output for request in passes]

    def generate(
        self, prompts: Iterable[Sequence[int]], options: Options, adapter: Adapter | None = None, reply: bool = False
    ) -> list[list[Generation]]:
        """Each prompt's `n` outputs. An encoder-decoder's prompt is its source. A `reply` starts a text of its own."""
        searches = self.prepare(prompts, options, reply)
        self.driver.run(Job(self.program, adapter, [search for group in searches for search in group]))
        return [[result for search in group for result in search.results()] for group in searches]

    def stream(
        self, prompt: Sequence[int], options: Options, adapter: Adapter | None = None, reply: bool = False
    ) -> Stream:
        if options.n > 1:
            raise InputError(f"A stream is one text, so n cannot be {options.n}. Use generate for several.")
        (search,) = self._searches(self._brief(prompt, options, self._grammar(options), reply))
        return Stream(self.driver, search, adapter, self.program)

    def prepare(self, prompts: Iterable[Sequence[int]], options: Options, reply: bool = False) -> list[list[Search]]:
        """Each prompt's checked requests, for a caller who submits the job and runs `driver.step` itself."""
        grammar, searches = self._grammar(options), []
        for index, prompt in enumerate(prompts):
            with blaming(index):
                searches.append(self._searches(self._brief(prompt, options, grammar, reply)))
        return searches

    def _pass(self, head: Head, stack: Stack, item: Input, index: int, reduce: Reducer | None) -> Pass:
        paged, pooled = head.stack == "decoder", bool(head.pooling)
        tokens = checked_tokens(item.tokens, vocabulary(self.spec, stack), self.spec.context)
        self._refuse_images(tokens)
        source, length = self._checked_source(item.source, paged), len(tokens)
        request = Pass(tokens, source, checked_read(item.read, length), index, reduce)
        request.paged, request.pooled, request.whole = paged, pooled, pooled or not paged
        if item.segments is not None:
            kinds = stack.embedding.segments if stack.embedding else 0
            request.segments = checked_segments(item.segments, kinds, length)
        if paged:
            pages = pages_for(length) + pages_for(len(source or ()))
            self._check_memory(pages, length, self.cache.most_tokens(1, whole=pooled), "Shorten the input")
        return request

    def _brief(self, ids: Sequence[int], options: Options, grammar: Grammar | None, reply: bool) -> Brief:
        spec, speller = self.spec, self._speller
        if options.start is None:
            prompt, source = checked_tokens(ids, vocabulary(spec, spec.decoder), spec.context, "prompt"), None
            self._refuse_images(prompt)
        else:
            prompt, source = array("i", [options.start]), self._checked_source(ids, on_decoder=True)
        if options.stop and not speller:
            raise TaskError(f"{self.checkpoint.source} has no tokenizer, so it cannot look for stop strings.")
        rules = Rules(options, prompt, source, self._max_tokens(options, len(prompt), len(source or ())))
        continues = bool(speller and not reply and source is None and not speller.special.issuperset(prompt))
        return Brief(prompt, source, options, rules, speller, grammar, continues, self.reductions)

    def _max_tokens(self, options: Options, prompt: int, source: int) -> int:
        """The caller's limit must fit. Any other gives way to the context and to memory."""
        context, tokens = self.spec.context, options.max_tokens
        if tokens is None:
            stated = options.max_new_tokens or max(0, (options.max_length or 0) - prompt)
            shared = prompt // PAGE_TOKENS
            pages = shared + (self.cache.pool.limit - pages_for(source) - shared) // options.beams
            room = min(context, pages * PAGE_TOKENS + 1, self.cache.most_tokens(options.beams)) - prompt
            tokens = max(1, options.min_tokens, min(room, stated or max(options.fallback_tokens, 3 * source)))
        if prompt + tokens > context:
            name = "max_tokens" if options.max_tokens else "the fewest new tokens"
            start = "decoder's start" if source else "prompt"
            raise InputError(
                f"The {start} ({prompt} tokens) plus {name} ({tokens}) exceeds this model's context of {context}. "
                f"Remove {prompt + tokens - context} tokens."
            )
        return tokens

    def _searches(self, brief: Brief) -> list[Search]:
        options = brief.options
        length, whole_pages = brief.rules.max_length, len(brief.prompt) // PAGE_TOKENS
        shared, each = whole_pages + pages_for(len(brief.source or ())), pages_for(length - 1) - whole_pages
        fix = "Shorten the prompt, lower max_tokens or beams"
        self._check_memory(shared + options.beams * each, length, self.cache.most_tokens(options.beams), fix)
        if options.beams > 1:
            return [Beams(brief)]
        seed = options.seed if options.seed is not None or not options.temperature else int.from_bytes(os.urandom(16))
        fit = (self.cache.pool.limit - shared) // each if each else options.n
        together = min(self.scheduler.max_width, fit, self.cache.most_sequences(length))
        samples = range(options.n)
        return [Sampling(brief, samples[first : first + together], seed or 0) for first in samples[::together]]

    def _grammar(self, options: Options) -> Grammar | None:
        if options.json_schema is None:
            return None
        if self._speller is None:
            raise TaskError(f"{self.checkpoint.source} has no tokenizer, so it cannot follow a JSON schema.")
        if self._compiler is None:
            from fourfold.engine.grammar import GrammarCompiler  # llguidance is kept off a warm start

            width = self.spec.heads["tokens"].layers[-1].width
            self._compiler = GrammarCompiler(self._speller.tokenizer, width, options.end)
        return self._compiler.compile(options.json_schema)

    def _refuse_images(self, tokens: Ints) -> None:
        if (image := self.checkpoint.image_token) is not None and image in tokens:
            raise InputError(
                f"The token {image} at position {tokens.index(image)} stands for an image, but only this model's text "
                "is supported. Remove the image."
            )

    def _checked_source(self, source: Any, on_decoder: bool) -> Ints | None:
        spec = self.spec
        if on_decoder and spec.architecture == "encoder-decoder":
            if source is None:
                raise InputError("An encoder-decoder's decoder reads a source. Give the source's token ids too.")
            return checked_tokens(source, vocabulary(spec, spec.encoder), spec.context, "source")
        if source is not None:
            raise InputError("Only an encoder-decoder's decoder reads a source. Leave it out.")
        return None

    def _check_memory(self, pages: int, tokens: int, most_tokens: int, fix: str) -> None:
        """A request that fits when it is alone always ends, since the oldest one is never preempted."""
        fix = f"{fix}, or load the model with more cache_memory."
        if pages > (limit := self.cache.pool.limit):
            raise InputError(
                f"This request may need {pages} pages of KV cache, but memory holds {limit}, of {PAGE_TOKENS} tokens "
                f"each. {fix}"
            )
        if tokens > most_tokens:
            raise InputError(
                f"This request may reach {tokens} tokens, but memory holds the windows of {most_tokens}. {fix}"
            )
