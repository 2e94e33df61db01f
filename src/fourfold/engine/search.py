"""What sampling and beam search share: a prompt, and the drafts that grow from it."""

from __future__ import annotations

from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fourfold.backends.base import Logits, Reductions
from fourfold.engine.cache import Cache
from fourfold.engine.options import Options
from fourfold.engine.pages import Ints
from fourfold.engine.requests import History, Request
from fourfold.engine.results import FinishReason, Generation, TokenLogprob
from fourfold.engine.rules import Rules
from fourfold.engine.text import Speller, Transcript
from fourfold.errors import Error

if TYPE_CHECKING:
    from fourfold.engine.grammar import Grammar


@dataclass(slots=True)
class Draft(History):
    """A prompt and the tokens written after it."""

    finish: FinishReason | None = None
    score: float = 0.0
    transcript: Transcript | None = None  # only to watch for stop strings
    grammar: Grammar | None = None
    logprobs: Any = None  # (the last token's, all before it): a linked list, which forks share

    def fork(self, cache: Cache) -> Draft:
        child = Draft(self.tokens[:], self.pages, window=self.window, score=self.score, logprobs=self.logprobs)
        child.transcript, child.grammar = (
            self.transcript and self.transcript.fork(),
            self.grammar and self.grammar.fork(),
        )
        cache.fork(self, child)
        return child


@dataclass(slots=True)
class Brief:
    """Everything that decides one prompt's outputs."""

    prompt: Ints  # the decoder's
    source: Ints | None
    options: Options
    rules: Rules
    speller: Speller | None
    grammar: Grammar | None
    continues: bool  # whether the new text carries on from the prompt's
    reductions: Reductions


class Search(Request):
    histories: list[Draft]
    outputs: list[Draft]  # once it is done

    def __init__(self, brief: Brief, width: int) -> None:
        self.brief, self.width = brief, width
        self.options, self.rules = brief.options, brief.rules
        super().__init__(self._blank(), brief.source)
        self.max_length, self.salt = self.rules.max_length, self.options.cache_salt

    def results(self) -> list[Generation]:
        brief, results = self.brief, []
        for draft in self.outputs:
            assert draft.finish is not None
            tokens = draft.tokens[self.prompt_length :].tolist()
            spoken = tokens[:-1] if tokens[-1] in self.options.end else tokens
            text = brief.speller.whole(spoken, self.options.stop, brief.continues) if brief.speller else ""
            logprobs = None if self.options.logprobs is None else self._logprobs(draft)
            counts = len(brief.source or brief.prompt), self.cached_tokens or 0
            results.append(Generation(text, tokens, draft.finish, *counts, logprobs))
        return results

    def _blank(self) -> Draft:
        return Draft(self.brief.prompt[:], array("i"))

    def _equip(self, draft: Draft) -> None:
        """Left until its first token, so that a long queue holds no parsers."""
        brief = self.brief
        if brief.speller and self.options.stop:
            draft.transcript = Transcript(brief.speller, self.options.stop, brief.continues)
        draft.grammar = brief.grammar and brief.grammar.fork()

    def _restrict(self, row: Logits, draft: Draft, zero: float = 0.0) -> None:
        self.rules.apply(row, draft.tokens, zero)
        if draft.grammar:
            draft.grammar.mask(row)

    def _append(self, draft: Draft, token: int) -> None:
        position = len(draft.tokens)
        draft.tokens.append(token)
        forced = position in self.rules.forced
        last = position + 1 == self.rules.max_length
        stopped = token in self.options.end and not (forced and last)  # an end forced by the limit is still a cut
        if not stopped and not forced:
            if draft.transcript:
                draft.transcript.add(token)
                stopped = draft.transcript.stopped
            if draft.grammar:
                stopped |= draft.grammar.add(token)
        if stopped or last:
            draft.finish = "stop" if stopped else "length"
            draft.transcript = draft.grammar = None

    def _odds(self, row: Logits) -> Odds:
        return Odds(row, self.options.logprobs or 0, self.brief.reductions)

    def _logprobs(self, draft: Draft) -> list[TokenLogprob]:
        spell = self.brief.speller.token if self.brief.speller else lambda token: ""
        entries, link = [], draft.logprobs
        while link:
            (token, logprob, top), link = link
            alternatives = tuple(TokenLogprob(other, spell(other), value) for value, other in top)
            entries.append(TokenLogprob(token, spell(token), logprob, alternatives))
        return entries[::-1]


class Odds:
    """The model's own distribution at one position, kept from before the rules change its row."""

    def __init__(self, row: Logits, alternatives: int, reductions: Reductions) -> None:
        (zero,) = reductions.log_sum_exp(row[None])
        self._logprobs = row - zero
        best = reductions.top(self._logprobs[None], alternatives, [0.0]) if alternatives else ([], [])
        self._top = list(zip(*best, strict=True))

    def record(self, draft: Draft, token: int) -> None:
        draft.logprobs = (token, self._logprobs.item(token), self._top), draft.logprobs


def dead_end() -> Error:
    return Error(
        "No token can come next: either the options rule out every one (loosen min_tokens, no_repeat_ngram_size or "
        "json_schema), or the model's output is not finite (check its weights, or try precision='float32')."
    )
