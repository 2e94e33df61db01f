"""What may come next: the bans and penalties that apply before a token is chosen."""

from __future__ import annotations

import numpy as np

from fourfold.backends.base import Logits
from fourfold.engine.options import Options
from fourfold.engine.pages import Ints

_BANNED = -np.inf


class Rules:
    """One prompt's. They depend on a sequence's tokens alone, so a beam that forks has no state of theirs to copy."""

    def __init__(self, options: Options, prompt: Ints, source: Ints | None, max_tokens: int) -> None:
        self.options = options
        self.max_length = len(prompt) + max_tokens
        self.min_length = max(options.min_length, len(prompt) + options.min_tokens)
        self._source, self._starts_at = source or prompt, len(prompt)
        biases = options.logit_bias
        self._biases = (np.array(list(biases)), np.array(list(biases.values()), np.float32)) if biases else None
        self.forced: dict[int, int] = {}  # by position
        if options.forced_first is not None and len(prompt) == 1:
            self.forced[1] = options.forced_first
        self._first_free = len(prompt) + len(self.forced)
        if options.forced_last is not None:
            self.forced[self.max_length - 1] = options.forced_last

    def apply(self, row: Logits, tokens: Ints, zero: float = 0.0) -> None:
        """Change a row in place. The repetition penalty scales distances from `zero`: beams give the log-sum-exp."""
        options, length = self.options, len(tokens)
        if options.repetition_penalty != 1:
            seen = np.array(tokens, np.intp)
            values = row[seen] - zero
            penalty = options.repetition_penalty
            row[seen] = np.where(values < 0, values * penalty, values / penalty) + zero
        if options.frequency_penalty or options.presence_penalty:
            written, counts = np.unique(np.array(tokens[self._starts_at :], np.intp), return_counts=True)
            row[written] -= counts * options.frequency_penalty + options.presence_penalty
        if self._biases:
            row[self._biases[0]] += self._biases[1]
        if options.no_repeat_ngram_size:
            _ban_repeats(row, tokens, tokens, options.no_repeat_ngram_size)
        if options.encoder_no_repeat_ngram_size:
            _ban_repeats(row, tokens, self._source, options.encoder_no_repeat_ngram_size)
        for *ending, last in options.bad_endings:
            if tokens[-len(ending) :].tolist() == ending:
                row[last] = _BANNED
        if length < self.min_length:
            for token in options.end:
                row[token] = _BANNED
        if options.suppressed:
            row.put(options.suppressed, _BANNED)
        if options.suppressed_first and length == self._first_free:
            row.put(options.suppressed_first, _BANNED)


def _ban_repeats(row: Logits, tokens: Ints, earlier: Ints, size: int) -> None:
    """Ban each token that would complete an n-gram of `earlier`. Searching bytes runs at memory speed."""
    if len(tokens) < size - 1:
        return
    if size == 1:
        row[np.array(earlier, np.intp)] = _BANNED
        return
    item = tokens.itemsize
    ending, text = tokens[1 - size :].tobytes(), earlier[:-1].tobytes()
    place = text.find(ending)
    while place >= 0:
        if not place % item:
            row[earlier[place // item + size - 1]] = _BANNED
        place = text.find(ending, place + 1)
