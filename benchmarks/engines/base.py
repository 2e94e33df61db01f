"""What an engine must do to be timed, and the work around a peer's model that its users would write."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

import numpy as np

from benchmarks.inputs import TRANSLATION_PREFIX, load_tokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer

Rows = list[list[int]]  # token ids, one list for each sequence
Notify = Callable[[], None]


@dataclass(frozen=True)
class Setup:
    engine: str
    weights: str
    options: Sequence[str]
    model: str
    checkpoint: str
    converted: str
    threads: int


@dataclass(frozen=True)
class Search:
    """How an encoder-decoder picks its output. The names are fourfold's options."""

    beams: int = 1
    min_tokens: int = 0
    max_tokens: int = 128
    no_repeat_ngram_size: int = 0
    length_penalty: float = 1.0


def load_engine(setup: Setup) -> "Engine":
    return import_module(f"benchmarks.engines.{setup.engine}").load(setup)


def padded(rows: Rows, pad_id: int = 0) -> dict[str, np.ndarray]:
    lengths = np.array([len(row) for row in rows])
    mask = np.arange(lengths.max()) < lengths[:, None]
    ids = np.full(mask.shape, pad_id, np.int64)
    ids[mask] = np.concatenate(rows)
    return {"input_ids": ids, "attention_mask": mask.astype(np.int64)}


def graph_inputs(rows: Rows, names: Sequence[str]) -> dict[str, np.ndarray]:
    inputs = padded(rows)
    if "token_type_ids" in names:
        inputs["token_type_ids"] = np.zeros_like(inputs["input_ids"])
    return inputs


class Engine:
    """A loaded model. A peer fills in the methods on token ids that its kind of model has."""

    batches_itself = False

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.split = "split" in setup.options
        self.threads = 1 if self.split else setup.threads
        self.path = Path(setup.converted) / setup.weights
        self.batch_size = 16
        self._idle_copies: SimpleQueue[Engine] = SimpleQueue()
        self._pool: ThreadPoolExecutor | None = None

    def forward(self, rows: Rows) -> np.ndarray:
        """An encoder's hidden states [batch, length, width], or a classifier's logits [batch, labels]."""
        raise NotImplementedError

    def generate(self, prompts: Rows, count: int, on_first_token: Notify | None = None) -> Rows:
        """Exactly `count` greedy tokens after each prompt."""
        raise NotImplementedError

    def transduce(self, rows: Rows, search: Search) -> Rows:
        """An encoder-decoder's output for each row."""
        raise NotImplementedError

    def logits(self, token_ids: list[int], decoder_ids: list[int] | None = None) -> np.ndarray | None:
        """[positions, vocabulary], or None if the engine does not give them."""
        return None

    @cached_property
    def tokenizer(self) -> "Tokenizer":
        return load_tokenizer(self.setup.model, Path(self.setup.checkpoint).with_name)

    def mean_states(self, rows: Rows) -> np.ndarray:
        states = self.forward(rows)
        return np.stack([state[: len(row)].mean(axis=0) for state, row in zip(states, rows, strict=True)])

    def embed_ids(self, rows: Rows) -> np.ndarray:
        return np.stack(self._in_batches(rows, lambda engine, batch: engine.mean_states(batch)))

    def embed(self, texts: list[str]) -> np.ndarray:
        vectors = self.embed_ids(self._tokenize(texts))
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def classify(self, text: str) -> np.ndarray:
        """The probability of each label."""
        weights = np.exp(self.forward(self._tokenize([text]))[0])
        return weights / weights.sum()

    def first_token(self, text: str) -> str:
        return self.tokenizer.decode(self.generate(self._tokenize([text]), 1)[0])

    def translate(self, texts: list[str], search: Search) -> Rows:
        return self._rewrite([TRANSLATION_PREFIX + text for text in texts], search)

    def summarize(self, text: str, search: Search) -> list[int]:
        return self._rewrite([text], search)[0]

    def _rewrite(self, texts: list[str], search: Search) -> Rows:
        outputs = self._in_batches(self._tokenize(texts), lambda engine, batch: engine.transduce(batch, search))
        self.tokenizer.decode_batch(outputs)  # timed, because fourfold returns text too
        return outputs

    def _tokenize(self, texts: list[str]) -> Rows:
        return [encoding.ids for encoding in self.tokenizer.encode_batch_fast(texts)]

    def _in_batches(self, rows: Rows, run: Callable[["Engine", Rows], Any]) -> list[Any]:
        """Group rows of similar length, which spares a peer most of its padding."""
        if len(rows) == 1:
            return list(run(self, rows))
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]), reverse=True)
        size = min(self.batch_size, -(-len(rows) // self.setup.threads)) if self.split else self.batch_size
        batches = [[rows[index] for index in order[at : at + size]] for at in range(0, len(rows), size)]
        outputs = self._on_copies(batches, run) if self.split else [run(self, batch) for batch in batches]
        by_index = dict(zip(order, (result for output in outputs for result in output), strict=True))
        return [by_index[index] for index in range(len(rows))]

    def _on_copies(self, batches: list[Rows], run: Callable[["Engine", Rows], Any]) -> list[Any]:
        if self._pool is None:
            run(self, batches[0])  # OpenVINO deadlocks if two threads make its first call together
            self._pool = ThreadPoolExecutor(self.setup.threads)
            for copy in (self, *(type(self)(self.setup) for _ in range(self.setup.threads - 1))):
                self._idle_copies.put(copy)

        def run_on_idle_copy(batch: Rows) -> Any:
            copy = self._idle_copies.get()
            try:
                return run(copy, batch)
            finally:
                self._idle_copies.put(copy)

        return list(self._pool.map(run_on_idle_copy, batches))
