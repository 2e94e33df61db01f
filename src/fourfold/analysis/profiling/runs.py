"""Runs one batch of prompts through the engine, and notes when each token comes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from time import monotonic_ns

from fourfold.analysis.cost.workloads import main_head, positions_read
from fourfold.analysis.profiling.recorder import Ran
from fourfold.api import Model
from fourfold.engine import Input
from fourfold.engine.options import Options, resolve, start_token
from fourfold.engine.requests import Job
from fourfold.engine.search import Search
from fourfold.families import Adapter

Prompts = Sequence[Sequence[int]]


@dataclass(frozen=True)
class Turn:
    """One step of the scheduler with the backend's steps in it, which are several if the model drafts."""

    start: int
    end: int
    steps: Sequence[Ran]
    written: Sequence[int]  # by each request, so far


@dataclass
class Run:
    name: str
    prompt_tokens: int
    start: int
    turns: list[Turn] = field(default_factory=list)
    cached_tokens: int = 0
    replayed_tokens: int = 0
    firsts: list[int] = field(default_factory=list)  # when each request had its first token, or its result

    @property
    def waits(self) -> list[float]:
        return [(first - self.start) / 1e9 for first in self.firsts]

    def decoding(self) -> list[tuple[Turn, list[int]]]:
        """The turns that began with no prompt left to read, and the tokens that each request gained in them."""
        return [
            (turn, [now - then for then, now in zip(before.written, turn.written, strict=True)])
            for before, turn in pairwise(self.turns)
            if all(before.written)
        ]


def greedy(model: Model, tokens: int, salt: str, **more: object) -> Options:
    """Exactly that many tokens."""
    given = {"max_tokens": tokens, "min_tokens": tokens, "temperature": 0, "beams": 1, "n": 1, "cache_salt": salt}
    options = resolve(model.checkpoint, given | more)
    options.stop = ()
    return options


def generate(model: Model, name: str, prompts: Prompts, options: Options, steps: list[Ran]) -> Run:
    engine, before = model.engine, model.engine.usage()
    steps.clear()
    run = Run(name, sum(map(len, prompts)), monotonic_ns())
    searches = [search for (search,) in engine.prepare(prompts, options)]
    job = _Watched(engine.program, model.adapters.choose(None), searches, steps)
    engine.driver.run(job)
    start, done = run.start, 0
    for end, count, *lengths in job.marks:
        if count > done:
            written = [length - each.prompt_length for length, each in zip(lengths, searches, strict=True)]
            run.turns.append(Turn(start, end, steps[done:count], written))
            start, done = end, count
    run.firsts = [next(turn.end for turn in run.turns if turn.written[index]) for index in range(len(searches))]
    after = engine.usage()
    run.cached_tokens = after.cached_tokens - before.cached_tokens
    run.replayed_tokens = after.replayed_tokens - before.replayed_tokens
    return run


class _Watched(Job):
    """The driver asks a job whether it has ended after every step."""

    def __init__(self, program: str, adapter: Adapter | None, searches: Sequence[Search], steps: list[Ran]) -> None:
        super().__init__(program, adapter, list(searches))
        self.marks: list[tuple[int, ...]] = []  # the clock, the backend's steps so far, and each request's length
        self._steps, self._tokens = steps, [each.outputs[0].tokens for each in searches]

    def ended(self) -> bool:
        self.marks.append((monotonic_ns(), len(self._steps), *map(len, self._tokens)))
        return Job.ended(self)


def forward(model: Model, prompts: Prompts, steps: list[Ran]) -> Run:
    """For a model that does not generate. All the results come at once."""
    spec = model.checkpoint.spec
    head, adapter = main_head(spec), model.adapters.choose(None)
    inputs = [Input(prompt, positions_read(spec, len(prompt))) for prompt in prompts]
    if spec.architecture == "encoder-decoder" and spec.heads[head].stack == "decoder":
        first = start_token(model.checkpoint)
        inputs = [Input([first, *each.tokens[:-1]], each.read, source=each.tokens) for each in inputs]
    steps.clear()
    start = monotonic_ns()
    model.engine.forward(head, inputs, adapter)
    end = monotonic_ns()
    turn = Turn(start, end, steps[:], [1] * len(prompts))
    return Run("prefill", sum(map(len, prompts)), start, [turn], firsts=[end] * len(prompts))
