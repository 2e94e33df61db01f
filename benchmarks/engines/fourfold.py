"""fourfold, through its public interface only, with the prefix cache off."""

from dataclasses import asdict

import numpy as np

import fourfold
from benchmarks.engines.base import Engine, Notify, Rows, Search, Setup
from benchmarks.workspace import CHECKPOINTS


class Fourfold(Engine):
    batches_itself = True

    def __init__(self, setup: Setup) -> None:
        super().__init__(setup)
        source = CHECKPOINTS.get(setup.model, setup.checkpoint)
        self.model = fourfold.load(
            source, precision=setup.weights, device="cpu", threads=setup.threads, prefix_cache=False
        )

    def embed(self, texts: list[str]) -> np.ndarray:
        return self.model.embed(texts)

    def embed_ids(self, rows: Rows) -> np.ndarray:
        return self.model.embed(rows)

    def classify(self, text: str) -> np.ndarray:
        labels = sorted(self.model.classify(text), key=lambda label: label.label)  # NEGATIVE, POSITIVE
        return np.array([label.score for label in labels])

    def generate(self, prompts: Rows, count: int, on_first_token: Notify | None = None) -> Rows:
        options = {"min_tokens": count, "max_tokens": count, "temperature": 0}
        if on_first_token is None:
            return [list(result.token_ids) for result in self.model.generate(prompts, **options)]
        for index, _ in enumerate(self.model.stream(prompts[0], **options)):
            if index == 0:
                on_first_token()
        return []  # a stream gives text, not ids

    def first_token(self, text: str) -> str:
        return self.model.generate(text, max_tokens=1, temperature=0).text

    def translate(self, texts: list[str], search: Search) -> Rows:
        results = self.model.translate(texts, source="en", target="fr", **_options(search))
        return [list(result.token_ids) for result in results]

    def summarize(self, text: str, search: Search) -> list[int]:
        return list(self.model.summarize(text, **_options(search)).token_ids)

    def logits(self, token_ids: list[int], decoder_ids: list[int] | None = None) -> np.ndarray:
        return self.model.logits(token_ids, decoder_ids)


def _options(search: Search) -> dict[str, float]:
    return asdict(search) | {"temperature": 0, "early_stopping": True}


load = Fourfold
