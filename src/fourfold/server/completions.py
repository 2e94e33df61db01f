"""/v1/completions: a decoder continues each prompt, and an encoder-decoder responds to it."""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from numpy.typing import NDArray

from fourfold.engine import Input
from fourfold.engine.feed import Odds
from fourfold.engine.inputs import blaming, checked_tokens, vocabulary
from fourfold.engine.options import resolve
from fourfold.server import bodies
from fourfold.server.choices import LEAST_LOGPROB, Delta
from fourfold.server.refusals import Refusal
from fourfold.server.responses import Json
from fourfold.server.visit import Visit
from fourfold.server.writing import Reply
from fourfold.tasks.abilities import require, tokenizer_of
from fourfold.tasks.arguments import Text
from fourfold.tasks.generate import encode_prompts

Entry = tuple[int, tuple[int, float | None, list[tuple[float, int]]]]  # a prompt's first token has no log-probability


class CompletionReply(Reply[bodies.Completion]):
    ID, WHOLE, CHUNK = "cmpl", "text_completion", "text_completion"

    def __init__(self, visit: Visit, body: bodies.Completion) -> None:
        super().__init__(visit, body)
        require(self.checkpoint, "generate")
        if body.best_of not in (None, body.n):
            raise Refusal("best_of is supported only when it equals n. Use beams to search for the best.", "best_of")
        if body.echo and self.engine.spec.architecture == "encoder-decoder":
            raise Refusal("An encoder-decoder's output does not continue its prompt. Leave echo out.", "echo")
        texts = bodies.listed(body.prompt)
        visit.limit_inputs(len(texts) * body.n, "n", "choices")
        visit.limit_texts((texts, body.n * (1 + (body.logprobs or 0)) if body.echo else 1))
        prompts = encode_prompts(self.checkpoint, texts)
        self._only_echoes = body.echo and body.max_tokens == 0  # which is how evaluation harnesses score a text
        given = self._given() | {"logprobs": body.logprobs} | ({"max_tokens": None} if self._only_echoes else {})
        options = resolve(self.checkpoint, given)
        if not self._only_echoes:
            self._prepare(prompts, options, reply=False)
        self._echoes = self._echo(texts, prompts) if body.echo else []
        visit.work.prompt_tokens = sum(map(len, prompts))

    def _choice(self, delta: Delta) -> Json:
        text, entries = delta.parts.text, list[Entry](delta.logprobs)
        if self._echoes:
            prompt, its_entries = self._echoes[delta.index // self.body.n]
            entries = [(len(prompt) + place, odds) for place, odds in entries]
            if delta.first:
                text, entries = prompt + text, its_entries + entries
        return {"index": delta.index, "text": text, "logprobs": self._logprobs(entries), "finish_reason": delta.finish}

    def _opening(self) -> list[Json]:
        echoes = [echo for echo in self._echoes for _ in range(self.body.n)] if self._only_echoes else []
        return [
            {"index": index, "text": text, "logprobs": self._logprobs(entries), "finish_reason": "length"}
            for index, (text, entries) in enumerate(echoes)
        ]

    def _logprobs(self, entries: list[Entry]) -> Json | None:
        if self.body.logprobs is None:
            return None
        spell = self.speller.token if self.speller else str
        tops: list[dict[str, float] | None] = []
        for _, (token, logprob, top) in entries:
            best: dict[str, float] = {}
            for value, other in () if logprob is None else [*top, (logprob, token)]:
                best.setdefault(spell(other), max(value, LEAST_LOGPROB))  # tokens that read alike: the likelier
            tops.append(best or None)
        return {
            "tokens": [spell(token) for _, (token, _, _) in entries],
            "token_logprobs": [logprob and max(logprob, LEAST_LOGPROB) for _, (_, logprob, _) in entries],
            "top_logprobs": tops,
            "text_offset": [place for place, _ in entries],
        }

    def _echo(self, texts: list[Text], prompts: list[Sequence[int]]) -> list[tuple[str, list[Entry]]]:
        spec, tokenizer, speller = self.engine.spec, tokenizer_of(self.checkpoint), self.speller
        assert speller
        echoes = []
        for index, (text, ids) in enumerate(zip(texts, prompts, strict=True)):
            with blaming(index):
                checked_tokens(ids, vocabulary(spec, spec.decoder), spec.context, "prompt")
            echoes.append(text if isinstance(text, str) else tokenizer.decode(list(ids)))
        if self.body.logprobs is None:
            return [(echo, []) for echo in echoes]
        results: list[tuple[str, list[Entry]]] = []
        for text, echo, ids, odds in zip(texts, echoes, prompts, self._prompt_odds(prompts), strict=True):
            if isinstance(text, str):
                places = [start for start, _ in tokenizer.backend.encode(text).offsets]
            else:
                places = [0, *accumulate(len(speller.token(token)) * (token not in speller.special) for token in ids)]
            results.append((echo, list(zip(places, [(ids[0], None, []), *odds], strict=False))))
        return results

    def _prompt_odds(self, prompts: list[Sequence[int]]) -> list[list[Odds]]:
        """For each token after a prompt's first."""
        count, long = self.body.logprobs or 0, [ids for ids in prompts if len(ids) > 1]

        def reduce(rows: NDArray[np.float32], index: int, positions: range) -> NDArray[np.float32]:
            """A row becomes the next token's log-probability, the highest log-probabilities, and their tokens."""
            kept = np.empty((len(rows), 1 + 2 * count), np.float32)
            zeros = np.fromiter(self.engine.reductions.log_sum_exp(rows), np.float32)
            for into, row, zero, position in zip(kept, rows, zeros, positions, strict=True):
                values, tokens = self.engine.reductions.top(row[None], count, [0.0]) if count else ([], [])
                into[:] = row[long[index][position + 1]], *values, *tokens
                into[: 1 + count] -= zero
            return kept

        inputs = [Input(ids[:-1]) for ids in long]
        outputs = iter(self.engine.forward("tokens", inputs, self.visit.served.adapter, reduce) if long else ())
        return [
            [
                (token, row[0], list(zip(row[1 : 1 + count], map(int, row[1 + count :]), strict=True)))
                for token, row in zip(ids[1:], next(outputs).tolist() if len(ids) > 1 else (), strict=True)
            ]
            for ids in prompts
        ]
