"""Greedy and sampled generation."""

import math
from collections.abc import Iterator
from hashlib import blake2b
from itertools import count

import numpy as np

from fourfold.backends.base import Logits, Reductions
from fourfold.engine.cache import Cache
from fourfold.engine.options import Options
from fourfold.engine.reductions import draw
from fourfold.engine.search import Brief, Draft, Search, dead_end


def uniforms(seed: int, sample: int, position: int) -> Iterator[float]:
    """Random numbers in [0, 1) that depend on nothing else: not on the batch, nor on a step being run again."""
    for attempt in count():
        digest = blake2b(b"%x %x %x %x" % (seed, sample, position, attempt), digest_size=6).digest()
        yield int.from_bytes(digest) / 2**48


def sample(row: Logits, options: Options, randoms: Iterator[float], reductions: Reductions) -> int:
    """Draw a token after temperature, top_k, top_p and min_p, in that order. The row is overwritten."""
    tokens = None
    if 0 < options.top_k < len(row):
        values, tokens = reductions.top(row[None], options.top_k, [0.0])
        row = np.array(values, np.float32)
    weights = reductions.weights(row, options.temperature)
    nucleus = options.top_p * float(weights.sum()) if options.top_p < 1 else None
    if options.min_p:
        weights *= weights >= options.min_p
    while True:
        index = draw(weights, next(randoms))
        if nucleus is None:
            break
        # A token is in the nucleus if the likelier ones do not fill it. If they do, draw again among them alone.
        # That gives the nucleus's own distribution in a few rounds, with no sort.
        likelier = weights > weights[index]
        likelier[:index] |= weights[:index] == weights[index]
        weights *= likelier
        if float(weights.sum()) < nucleus:
            break
    return tokens[index] if tokens else index


class Sampling(Search):
    """Some of a prompt's `n` samples. They share its pages."""

    def __init__(self, brief: Brief, samples: range, seed: int) -> None:
        super().__init__(brief, len(samples))
        self._samples, self._seed = samples, seed
        self.speculative = self.width == 1
        self.outputs = list(self.histories)
        self._numbers = list(samples)  # of those still being written

    def advance(self, rows: Logits, cache: Cache) -> None:
        drafts = self.histories
        if len(drafts[0].tokens) == self.prompt_length:
            self._equip(drafts[0])
            if self.width > 1:
                drafts += [drafts[0].fork(cache) for _ in range(self.width - 1)]
                self.outputs = list(drafts)
                for draft, number in zip(drafts, self._numbers, strict=True):
                    self._extend(draft, rows[0].copy(), number)
                return self._sweep(cache)
        finished = False
        for index, draft in enumerate(drafts):
            self._extend(draft, rows[index], self._numbers[index])
            if self.guess:
                self._verify(draft, rows[1:])
            finished = finished or draft.finish is not None
        if finished:
            self._sweep(cache)

    def repair(self) -> None:
        old, draft = self.outputs[0], self._blank()
        if self.width == 1:
            # A stream may have shown these tokens, so they are kept. Whatever followed from them is worked out again.
            written = old.tokens[self.prompt_length :]
            self._equip(draft)
            for token in written:
                self._append(draft, token)
            draft.logprobs = old.logprobs
            if _depth(old.logprobs) > len(written):
                draft.logprobs = old.logprobs[1]
        self.outputs, self.histories, self._numbers = [draft], [draft], list(self._samples)
        self.done = draft.finish is not None

    def _verify(self, draft: Draft, rows: Logits) -> None:
        """Go on while the token just chosen is the one that was guessed. What the rest wrote will be overwritten."""
        for guess, row in zip(self.guess, rows, strict=True):
            if draft.finish or draft.tokens[-1] != guess:
                break
            self._extend(draft, row, self._numbers[0])
        draft.cached = len(draft.tokens) - 1

    def _extend(self, draft: Draft, row: Logits, number: int) -> None:
        options, position = self.options, len(draft.tokens)
        odds = None if options.logprobs is None else self._odds(row)
        token = self.rules.forced.get(position)
        if token is None:
            self._restrict(row, draft)
            token = int(row.argmax())
            if not math.isfinite(row[token]):
                raise dead_end()
            if options.temperature:
                token = sample(row, options, uniforms(self._seed, number, position), self.brief.reductions)
        if odds:
            odds.record(draft, token)
        self._append(draft, token)

    def _sweep(self, cache: Cache) -> None:
        live = [index for index, draft in enumerate(self.histories) if not draft.finish]
        for draft in self.histories:
            if draft.finish:
                cache.keep(draft, draft.cached)
                cache.release(draft)
        self.histories = [self.histories[index] for index in live]
        self._numbers = [self._numbers[index] for index in live]
        self.done = not live


def _depth(link: tuple | None) -> int:
    depth = 0
    while link:
        depth, link = depth + 1, link[1]
    return depth
