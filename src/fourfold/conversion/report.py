"""What a conversion gained and lost: both models in the engine, on text that was not fitted."""

from __future__ import annotations

import math
import time
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from random import Random

from fourfold.api import Model, load
from fourfold.conversion.budget import Deadline, Pace
from fourfold.conversion.corpus import Corpus
from fourfold.conversion.pass_keys import GREEDY, ROOM, Haystack, haystack
from fourfold.spec import CacheRole, ModelSpec

_SCORED, _PREFILLED = 2048, 8000  # the longest documents
_MOST_SCORED, _MOST_HAYSTACKS = 32, 8
_DECODED = 48
_REPEATS, _TIMED_SECONDS = 3, 0.2


@dataclass(frozen=True)
class Perplexity:
    document_tokens: int
    tokens: int
    original: float
    converted: float


@dataclass(frozen=True)
class Retrieval:
    """Five-digit pass keys that lie some tokens before the question."""

    nearest: int
    farthest: int
    keys: int
    original: int  # found
    converted: int


@dataclass(frozen=True)
class Prefill:
    """Tokens a second."""

    tokens: int
    original: float
    exact: float  # the converted model, by its replay
    window: float


@dataclass(frozen=True)
class Decode:
    """Tokens a second, after the prefill."""

    original: float
    converted: float


@dataclass(frozen=True)
class CacheBytes:
    """At 16 bits a value."""

    original: int  # for each token
    converted: int
    original_windows: int  # for each sequence
    converted_windows: int


@dataclass(frozen=True)
class Report:
    precision: str
    threads: int
    perplexity: Perplexity
    retrieval: tuple[Retrieval, ...]
    prefill: Prefill
    decode: Decode
    cache_bytes: CacheBytes


def measure(original: Model, folder: Path, text: Corpus, window: int, deadline: Deadline) -> Report:
    """With less time, the documents are shorter and fewer. There is always one of each kind."""
    context, random, pace = original.checkpoint.spec.context, Random(0), Pace(original.checkpoint.spec)
    converted, hasty = (
        load(folder, device="cpu", threads=original.threads, replay=replay) for replay in ("exact", "window")
    )
    models, longest = (original, converted), context - min(ROOM, context // 2)
    shortest = min(longest, 3 * window)
    for model in (original, converted, hasty):  # kernels are compiled, and weights paged in
        model.generate(text.take(2), max_tokens=2, **GREEDY)
    with pace.timing(shortest):
        original.generate(text.take(shortest), max_tokens=1, cache_salt="pace", **GREEDY)

    length = pace.tokens(0.13 * deadline.left, shortest, min(longest, _PREFILLED))
    stacks, began = [haystack(text, length, window, random)], time.monotonic()
    prompt, steps = stacks[0].tokens, min(_DECODED, context - length - 1)
    prefill = Prefill(length, *(_prefill(model, prompt) for model in (original, converted, hasty)))
    pace.note(length, length / prefill.original)
    decode = Decode(*(_decode(model, prompt, steps) for model in models))
    found = [[stacks[0].found(model) for model in models]]
    haystack_seconds = 0.8 * (time.monotonic() - began)

    scored_length = pace.tokens(0.3 * deadline.left, shortest, min(context, _SCORED))
    losses: list[list[float]] = [[], []]
    for count, tokens in enumerate(islice(text.once(scored_length), _MOST_SCORED), 1):
        began = time.monotonic()
        for model, loss in zip(models, losses, strict=True):
            loss += model.score(tokens).logprobs if len(tokens) > 1 else []
        seconds = 1.1 * (time.monotonic() - began)
        if count % 3 == 0 and len(stacks) < _MOST_HAYSTACKS and deadline.left > haystack_seconds:
            stacks.append(haystack(text, length, window, random))
            found.append([stacks[-1].found(model) for model in models])
        if deadline.left < seconds:
            break
    perplexities = (math.exp(min(700, -math.fsum(loss) / len(loss))) for loss in losses)
    perplexity = Perplexity(min(scored_length, len(losses[0]) + 1), len(losses[0]), *perplexities)
    specs = [model.checkpoint.spec for model in models]
    windows = (_bytes(spec, "window") * (spec.reach.window + 1) for spec in specs)
    cache = CacheBytes(*(_bytes(spec, "own") for spec in specs), *windows)
    return Report(original.precision, original.threads, perplexity, _by_distance(stacks, found), prefill, decode, cache)


def _seconds(model: Model, prompt: list[int], tokens: int, cold: bool) -> float:
    """To generate that many tokens. A quick call is repeated, and the best time taken."""
    times: list[float] = []
    while not times or (len(times) < _REPEATS and sum(times) < _TIMED_SECONDS):
        salt, began = str(len(times)) if cold and times else None, time.perf_counter()
        model.generate(prompt, max_tokens=tokens, min_tokens=tokens, cache_salt=salt, **GREEDY)
        times.append(time.perf_counter() - began)
    return min(times)


def _prefill(model: Model, prompt: list[int]) -> float:
    return len(prompt) / _seconds(model, prompt, 1, cold=True)


def _decode(model: Model, prompt: list[int], steps: int) -> float:
    """The prefix cache has the prompt but for its last page, whose time is taken off."""
    # The first step that follows a prompt may have to make room for more pages.
    _, first, last = (_seconds(model, prompt, tokens, cold=False) for tokens in (2, 1, 1 + steps))
    return steps / max(last - first, last / 4)


def _by_distance(stacks: list[Haystack], found: list[list[list[bool]]]) -> tuple[Retrieval, ...]:
    """In bands that double, counted back from the documents' length."""
    bands: dict[int, list[tuple[int, bool, bool]]] = {}
    for stack, (original, converted) in zip(stacks, found, strict=True):
        for each in zip(stack.distances, original, converted, strict=True):
            bands.setdefault(min(2, int(math.log2(len(stack.tokens) / each[0]))), []).append(each)
    columns = (list(zip(*bands[band], strict=True)) for band in sorted(bands, reverse=True))
    return tuple(Retrieval(min(far), max(far), len(far), sum(before), sum(after)) for far, before, after in columns)


def _bytes(spec: ModelSpec, role: CacheRole) -> int:
    return sum(2 * keys.heads * (keys.key_dim + keys.value_dim) for keys in spec.caches(role).values())
