"""The three tasks: how each architecture is given the data, and how its answers are marked and timed."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, get_args

import numpy as np
from numpy.typing import NDArray

from fourfold.api import Model
from fourfold.errors import InputError
from fourfold.families import Checkpoint
from fourfold.spec import Architecture
from fourfold.tasks.abilities import tokenizer_of
from fourfold.tasks.pieces import split
from fourfold.training.objectives.labels import NUMBER, ONE, SEVERAL, find_labels
from fourfold.training.options import Options
from fourfold.training.records import Record, Table

Marks = NDArray[np.float64]  # one for each held-out row

_LONGEST = 512  # tokens in an example, unless max_length says otherwise
PASSAGE_CHARACTERS = 4000
_TIMED_TOKENS = 4096  # read in one round of timing
_TIMED_REPLIES = 16


class Contest(ABC):
    """Built once the tokenizer exists. `held` are the rows that no model is trained on."""

    reads_as: ClassVar[str]  # the objective whose columns the data has
    left_out: ClassVar[dict[Architecture, str]] = {}
    usual_tokens: ClassVar[int]  # for each run, so that all of them take a few minutes on two cores
    most_held: ClassVar[int] = 1000
    unit: ClassVar[str]  # what speed is counted in
    metric: str
    higher_is_better = True
    baseline: str  # what `guesses` does

    def __init__(self, table: Table, kept: list[Record], held: list[Record], lender: Checkpoint, options: Options):
        self.table, self.kept, self.held, self.lender, self.options = table, kept, held, lender, options
        self.tokenizer = tokenizer_of(lender)
        self.weights = np.ones(len(held))  # of the rows, in the mean of their marks
        self.examples, self.tokens = len(kept), 0  # in training; the tokens are the text's, with no special ones
        self.context = self.prompt = 0  # the most tokens in an example; how many a timed request has
        self.reply = 0  # how many tokens a timed request writes
        self._survey()

    @property
    def tokens_each(self) -> float:
        """In a training example, on average."""
        return self.tokens / self.examples

    @classmethod
    def entrants(cls) -> list[Architecture]:
        return [each for each in get_args(Architecture) if each not in cls.left_out]

    @classmethod
    def checked(cls, table: Table) -> list[Record]:
        """A bad row is reported here, while its file and line are known."""
        for record in table.records:
            with record.blamed():
                cls._texts(table, record)
        return table.records

    @staticmethod
    @abstractmethod
    def _texts(table: Table, record: Record) -> list[str]: ...

    def _lengths(self, records: Sequence[Record]) -> NDArray[np.int64]:
        """[records, texts in each]"""
        texts = [text for record in records for text in self._texts(self.table, record)]
        return np.array([len(ids) for ids in self.tokenizer.encode_batch(texts, False)]).reshape(len(records), -1)

    def _refuse_long(self, lengths: NDArray[np.int64], limit: int) -> None:
        for record, length in zip(self.kept + self.held, lengths, strict=True):
            if length > limit:
                raise InputError(
                    f"{record.place}: The two texts make {length:,} tokens, and the limit is {limit:,}. Shorten them, "
                    "or raise --max-length."
                )

    @abstractmethod
    def _survey(self) -> None: ...

    @abstractmethod
    def lesson(self, architecture: Architecture) -> dict[str, Any]:
        """The arguments of `train` that give it the data."""

    @abstractmethod
    def marks(self, model: Model) -> Marks: ...

    @abstractmethod
    def guesses(self) -> Marks:
        """The marks of something that has learnt next to nothing."""

    @abstractmethod
    def workload(self, model: Model) -> tuple[Callable[[], object], int]:
        """The same work for every architecture, and how many units it is."""

    def _replies(self, model: Model, prompts: list[Any]) -> tuple[Callable[[], object], int]:
        length: dict[str, Any] = {"min_tokens": self.reply, "max_tokens": self.reply}
        return lambda: model.generate(prompts, temperature=0, **length), len(prompts)


class Classify(Contest):
    reads_as, usual_tokens, unit = "classify", 160_000, "texts"

    @classmethod
    def checked(cls, table: Table) -> list[Record]:
        table.require_targets("the labels")
        return super().checked(table)

    @staticmethod
    def _texts(table: Table, record: Record) -> list[str]:
        return [record.text(), record.text("pair")] if table.has_pairs else [record.text()]

    def _survey(self) -> None:
        everything = replace(self.table, records=self.table.records + self.held)
        self.labels = find_labels(everything, "classes", self.options.labels, self.lender)
        targets = []
        for record in self.kept + self.held:
            with record.blamed():
                targets.append(self.labels.target(record.target)[0])
        self._taught, self._truth = np.array(targets[: len(self.kept)]), np.array(targets[len(self.kept) :])
        self.higher_is_better = self.labels.problem != NUMBER
        self.metric, self.baseline = {
            ONE: ("accuracy", "always giving the commonest label"),
            SEVERAL: ("exact match", "always giving the usual labels"),
            NUMBER: ("squared error", "always giving the mean"),
        }[self.labels.problem]
        lengths, marks = self._lengths(self.kept + self.held).sum(1), 1 + self.table.has_pairs
        limit = self.options.max_length or _LONGEST
        if self.table.has_pairs:
            self._refuse_long(lengths + marks, limit)
        self.context = max(8, min(limit, int(lengths.max()) + marks))
        kept, held = np.split(lengths, [len(self.kept)])
        self.examples, self.tokens = int(np.ceil(kept / (self.context - marks)).sum()), int(kept.sum())
        self.prompt = min(self.context, round(held.mean()) + marks)

    def lesson(self, architecture: Architecture) -> dict[str, Any]:
        names = ("text", "text_pair") if self.table.has_pairs else ("text",)
        rows = [dict(zip(names, (each.input, each.pair), strict=False), label=each.target) for each in self.kept]
        labels = self.labels.names if len(self.labels.names) > 1 else None
        # An encoder has a special token more, and its windows must hold as much text as the others'.
        limit = self.context + (architecture == "encoder")
        return {"objective": "classify", "data": rows, "labels": labels, "max_length": limit}

    def _inputs(self) -> list[Any]:
        return [(each.input, each.pair) if self.table.has_pairs else each.input for each in self.held]

    def marks(self, model: Model) -> Marks:
        found = [{each.label: each.score for each in labels} for labels in model.classify(self._inputs())]
        return self._marked(np.array([[scores[name] for name in self.labels.names] for scores in found]))

    def guesses(self) -> Marks:
        one = self.labels.problem == ONE
        usual = np.bincount(self._taught) if one else self._taught.mean(0)
        return self._marked(np.tile(usual, (len(self.held), 1)))

    def _marked(self, scores: NDArray[np.floating]) -> Marks:
        if self.labels.problem == NUMBER:
            return ((scores - self._truth) ** 2).mean(1, dtype=float)
        right = scores.argmax(1) == self._truth if self.labels.problem == ONE else (scores > 0.5) == self._truth
        return 100.0 * right.reshape(len(scores), -1).all(1)

    def workload(self, model: Model) -> tuple[Callable[[], object], int]:
        texts = _repeated(self._inputs(), math.ceil(_TIMED_TOKENS / self.prompt))
        return lambda: model.classify(texts), len(texts)


class LanguageModel(Contest):
    reads_as, usual_tokens, most_held, unit = "mlm", 300_000, 50, "requests"
    left_out: ClassVar = {
        "encoder": "every token sees the whole text, so it has no next token to predict",
        "encoder-decoder": "it writes a target for a source, and running text has no source",
    }
    metric, higher_is_better, baseline = "loss", False, "predicting each token by its frequency"

    @classmethod
    def checked(cls, table: Table) -> list[Record]:
        """As passages, so that part of a single document can be held out."""
        written = [each for each in table.records if not isinstance(each.input, str) or each.input.strip()]
        return [
            replace(record, input=passage)
            for record in super().checked(replace(table, records=written))
            for passage in split(record.input, lambda texts: list(map(len, texts)), PASSAGE_CHARACTERS)
            if passage.strip()
        ]

    @staticmethod
    def _texts(table: Table, record: Record) -> list[str]:
        return [record.text()]

    def _survey(self) -> None:
        self._taught = self.tokenizer.encode_batch([each.input for each in self.kept], False)
        self._truth = self.tokenizer.encode_batch([each.input for each in self.held], False)
        self.weights = np.array([len(ids) for ids in self._truth], float)
        lengths = np.array([len(ids) for ids in self._taught])
        self.context = self.options.max_length or max(8, min(256, int(max(lengths.max(), self.weights.max())) + 1))
        self.examples, self.tokens = int(np.ceil(lengths / (self.context - 1)).sum()), int(lengths.sum())
        self.reply = self.context // 8
        self.prompt = self.context - self.reply

    def lesson(self, architecture: Architecture) -> dict[str, Any]:
        rows = [{"text": each.input} for each in self.kept]
        return {"objective": "next-token", "data": rows, "max_length": self.context}

    def marks(self, model: Model) -> Marks:
        return np.array([-np.mean(score.logprobs) for score in model.score([each.input for each in self.held])])

    def guesses(self) -> Marks:
        counts = np.bincount(np.concatenate(self._taught), minlength=self.lender.spec.vocabulary) + 1
        return np.array([-np.log(counts[ids] / counts.sum()).mean() for ids in self._truth])

    def workload(self, model: Model) -> tuple[Callable[[], object], int]:
        text = [token for ids in self._truth for token in ids]
        return self._replies(model, np.resize(text, (_TIMED_REPLIES, self.prompt)).tolist())


class Translate(Contest):
    reads_as, usual_tokens, most_held, unit = "seq2seq", 240_000, 500, "translations"
    left_out: ClassVar = {"encoder": "it gives a vector for each token that it reads, and writes no text"}
    metric, baseline = "chrF", "copying the source"

    @classmethod
    def checked(cls, table: Table) -> list[Record]:
        table.require_targets("the translations")
        return super().checked(table)

    @staticmethod
    def _texts(table: Table, record: Record) -> list[str]:
        return [record.prompt(), record.text("target")]

    def _survey(self) -> None:
        lengths = self._lengths(self.kept + self.held)
        self._refuse_long(lengths.sum(1) + 2, self.options.max_length or _LONGEST)
        kept, held = np.split(lengths, [len(self.kept)])
        self.tokens, (self.prompt, self.reply) = int(kept.sum()), (round(mean) + 1 for mean in held.mean(0))
        self._most_written = int(lengths[:, 1].max()) + 1
        self.context = max(8, int(lengths[:, 0].max()) + 2 + self._most_written)

    def _prompts(self, architecture: Architecture, records: list[Record]) -> list[str]:
        """An end token parts a decoder's source from its target. Then all read the same tokens, and learn the same."""
        end = "" if architecture == "encoder-decoder" else self.tokenizer.special_tokens["eos_token"]
        return [record.prompt() + end for record in records]

    def lesson(self, architecture: Architecture) -> dict[str, Any]:
        pairs = zip(self._prompts(architecture, self.kept), self.kept, strict=True)
        return {
            "objective": "seq2seq" if architecture == "encoder-decoder" else "next-token",
            "data": [{"prompt": prompt, "target": record.target} for prompt, record in pairs],
            "max_length": self.context,
        }

    def marks(self, model: Model) -> Marks:
        written = model.generate(self._prompts(model.architecture, self.held), max_tokens=self._most_written)
        return np.array([chrf(each.text, record.target) for each, record in zip(written, self.held, strict=True)])

    def guesses(self) -> Marks:
        return np.array([chrf(record.prompt(), record.target) for record in self.held])

    def workload(self, model: Model) -> tuple[Callable[[], object], int]:
        return self._replies(model, self._prompts(model.architecture, _repeated(self.held, 4 * _TIMED_REPLIES)))


CONTESTS: dict[str, type[Contest]] = {"classify": Classify, "language-model": LanguageModel, "translate": Translate}


def _repeated(items: list[Any], count: int) -> list[Any]:
    return [items[index % len(items)] for index in range(count)]


def chrf(written: str, reference: str) -> float:
    """Popović's F-score of character n-grams up to six long, from 0 to 100, as sacreBLEU gives it for a sentence."""
    texts, precisions, recalls = ["".join(text.split()) for text in (written, reference)], [], []
    for n in range(1, min(6, *map(len, texts)) + 1):
        ours, theirs = (Counter(text[start : start + n] for start in range(len(text) - n + 1)) for text in texts)
        precisions.append((ours & theirs).total() / ours.total())
        recalls.append((ours & theirs).total() / theirs.total())
    if not any(recalls):
        return 0.0
    precision, recall = np.mean(precisions), np.mean(recalls)
    return float(100 * 5 * precision * recall / (4 * precision + recall))  # recall counts twice as much
