"""CTranslate2, which takes token strings where it generates."""

import sys
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.engines.base import Engine, Notify, Rows, Search, Setup

RUNTIME_CLASSES = {"smollm": "Generator", "t5": "Translator", "bart": "Translator"}


class CTranslate2(Engine):
    def __init__(self, setup: Setup) -> None:
        # Its converters import these when they are installed; someone who only runs models would not wait for that.
        sys.modules.update(dict.fromkeys(("torch", "transformers")))
        import ctranslate2

        super().__init__(setup)
        runtime = getattr(ctranslate2, RUNTIME_CLASSES.get(setup.model, "Encoder"))
        compute_type = {"f32": "float32", "int8": "int8"}[setup.weights]
        self.model = runtime(str(self.path), compute_type=compute_type, inter_threads=1, intra_threads=self.threads)

    def _spell(self, rows: Rows) -> list[list[str]]:
        return [[self.tokenizer.id_to_token(token_id) for token_id in row] for row in rows]

    def forward(self, rows: Rows) -> np.ndarray:
        return np.array(self.model.forward_batch(rows).last_hidden_state)

    def generate(self, prompts: Rows, count: int, on_first_token: Notify | None = None) -> Rows:
        def watch(result: Any) -> bool:
            if on_first_token and result.step == 0:
                on_first_token()
            return False  # keep going

        results = self.model.generate_batch(
            self._spell(prompts),
            min_length=count,
            max_length=count,
            include_prompt_in_result=False,
            callback=watch if on_first_token else None,
        )
        return [result.sequences_ids[0] for result in results]

    def transduce(self, rows: Rows, search: Search) -> Rows:
        results = self.model.translate_batch(
            self._spell(rows),
            beam_size=search.beams,
            min_decoding_length=search.min_tokens,
            max_decoding_length=search.max_tokens,
            no_repeat_ngram_size=search.no_repeat_ngram_size,
            length_penalty=search.length_penalty,
        )
        return [[self.tokenizer.token_to_id(token) for token in result.hypotheses[0]] for result in results]

    def logits(self, token_ids: list[int], decoder_ids: list[int] | None = None) -> np.ndarray | None:
        return None if decoder_ids else np.array(self.model.forward_batch([token_ids]))[0]


class Classifier(CTranslate2):
    """The converter leaves DistilBERT's head out, so NumPy applies it."""

    def __init__(self, setup: Setup) -> None:
        from safetensors import safe_open

        super().__init__(setup)
        with safe_open(Path(setup.checkpoint) / "model.safetensors", "np") as stored:
            names = stored.keys()
            self.head = {name: stored.get_tensor(name) for name in names if "classifier" in name}

    def _linear(self, name: str, x: np.ndarray) -> np.ndarray:
        return x @ self.head[f"{name}.weight"].T + self.head[f"{name}.bias"]

    def forward(self, rows: Rows) -> np.ndarray:
        return self._linear("classifier", self._linear("pre_classifier", super().forward(rows)[:, 0]).clip(min=0))


def load(setup: Setup) -> Engine:
    return Classifier(setup) if setup.model == "distilbert" else CTranslate2(setup)
