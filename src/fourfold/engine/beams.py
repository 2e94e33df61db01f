"""Beam search, which keeps and ranks hypotheses as transformers 5 does."""

from operator import attrgetter

from fourfold.backends.base import Logits
from fourfold.engine.cache import Cache
from fourfold.engine.search import Brief, Draft, Search, dead_end

_score = attrgetter("score")


class Beams(Search):
    """A live beam's score is its log-probability. A finished one's is divided by length ** length_penalty."""

    def __init__(self, brief: Brief) -> None:
        super().__init__(brief, brief.options.beams)
        self._finished: list[Draft] = []  # best first

    def advance(self, rows: Logits, cache: Cache) -> None:
        parents, options = self.histories, self.options
        written = len(parents[0].tokens) + 1 - self.prompt_length
        if written == 1:
            self._equip(parents[0])
        odds = None if options.logprobs is None else [self._odds(row) for row in rows]
        live: list[Draft] = []
        for rank, (score, place) in enumerate(zip(*self._candidates(rows), strict=True)):
            parent, token = divmod(place, rows.shape[1])
            child = parents[parent].fork(cache)
            child.score = score
            if odds:
                odds[parent].record(child, token)
            self._append(child, token)
            if child.finish:
                cache.release(child)
                if rank < self.width:  # the candidates after these only stand in for those that end
                    child.score /= written**options.length_penalty
                    self._finished = sorted([*self._finished, child], key=_score, reverse=True)[: self.width]
            else:
                live.append(child)
                if len(live) == self.width:
                    break
        ended = not live or not self._can_improve(live[0], written)
        if ended:
            cache.keep(parents[0], parents[0].cached)
        # With its parent gone, the last child to write to a shared page finds that it is its own, and copies nothing.
        for draft in parents:
            cache.release(draft)
        self.histories = live
        if ended:
            if not self._finished:
                raise dead_end()
            self.outputs = self._finished[: options.n]
            self.done = True

    def repair(self) -> None:
        self.histories, self._finished = [self._blank()], []

    def _candidates(self, rows: Logits) -> tuple[list[float], list[int]]:
        """The best ways to go on, best first: their scores, and beam * vocabulary + token."""
        parents, reductions = self.histories, self.brief.reductions
        scores = [draft.score for draft in parents]
        forced = self.rules.forced.get(len(parents[0].tokens))
        if forced is not None:
            return scores, [beam * rows.shape[1] + forced for beam in range(len(parents))]
        zeros = reductions.log_sum_exp(rows)
        for beam, zero in enumerate(zeros):
            self._restrict(rows[beam], parents[beam], float(zero))
        if self.options.renormalize_logits:
            zeros = reductions.log_sum_exp(rows)
        count = max(2, 1 + len(self.options.end)) * self.width  # enough to go on even if every beam can end
        return reductions.top(rows, count, [score - float(zero) for score, zero in zip(scores, zeros, strict=True)])

    def _can_improve(self, best: Draft, written: int) -> bool:
        if len(self._finished) < self.width:
            return True
        early_stopping, penalty = self.options.early_stopping, self.options.length_penalty
        if early_stopping is True:
            return False
        length = self.rules.max_length - self.prompt_length if early_stopping == "never" and penalty > 0 else written
        return best.score / length**penalty > self._finished[-1].score
