"""Each case's model, rows and metric. Nothing here runs a model."""

import json
import math
import random
import re
import string
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

Row = dict[str, Any]
Metric = Callable[[list[Row], list[Any]], float]

TRANSLATION_TOKENS = 128
ARTICLE_CHARACTERS = 4000  # so that an article fits BART's 1,024 tokens, and both engines read all of it at once
PARAGRAPH_WORDS = 80  # shorter lines of WikiText are headings and lists


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    file: str
    size: int  # how many rows are drawn
    metrics: dict[str, Metric]
    usable: Callable[[Row], bool] = lambda row: True
    decision: Callable[[Any], object] | None = lambda prediction: prediction  # what two engines can agree on exactly

    def rows(self, data: Path) -> list[Row]:
        with (data / self.file).open(encoding="utf-8", newline="\n") as lines:
            rows = [json.loads(line) if self.file.endswith(".jsonl") else {"text": line.strip()} for line in lines]
        rows = [row for row in rows if self.usable(row)]
        return random.Random(0).sample(rows, min(self.size, len(rows)))


def accuracy(rows: list[Row], labels: list[str]) -> float:
    return 100 * fmean((label == "POSITIVE") == row["label"] for row, label in zip(rows, labels, strict=True))


def spearman(rows: list[Row], cosines: list[float]) -> float:
    from scipy.stats import spearmanr

    return 100 * float(spearmanr([row["score"] for row in rows], cosines).statistic)


def entity_f1(rows: list[Row], predictions: list[list[list[Any]]]) -> float:
    """An entity is right when its characters and its label both are. The data has no MISC."""
    gold = {(index, *entity) for index, row in enumerate(rows) for entity in _entities(row)}
    found = {(index, *entity) for index, entities in enumerate(predictions) for entity in entities}
    found = {entity for entity in found if entity[-1] != "MISC"}
    return 200 * len(gold & found) / (len(gold) + len(found))


def _entities(row: Row) -> list[list[Any]]:
    entities: list[list[Any]] = []
    end = 0
    for token, tag in zip(row["tokens"], row["tags"], strict=True):
        start = row["text"].index(token, end)
        end = start + len(token)
        if tag.startswith("B-"):
            entities.append([start, end, tag[2:]])
        elif tag.startswith("I-"):
            entities[-1][1] = end
    return entities


def squad_f1(rows: list[Row], answers: list[str]) -> float:
    pairs = zip(rows, answers, strict=True)
    return 100 * fmean(max(_word_f1(gold, answer) for gold in row["answers"]) for row, answer in pairs)


def _word_f1(*texts: str) -> float:
    bare = (text.lower().translate(str.maketrans("", "", string.punctuation)) for text in texts)
    gold, found = (Counter(re.sub(r"\b(a|an|the)\b", " ", text).split()) for text in bare)
    return 2 * (gold & found).total() / max(1, gold.total() + found.total())


def bleu(rows: list[Row], translations: list[str]) -> float:
    import sacrebleu

    return sacrebleu.corpus_bleu(translations, [[row["de"] for row in rows]]).score


def rouge(kind: str) -> Metric:
    def metric(rows: list[Row], summaries: list[str]) -> float:
        from rouge_score.rouge_scorer import RougeScorer

        scorer = RougeScorer([kind], use_stemmer=True)
        return 100 * fmean(
            fmean(scorer.score(gold, summary)[kind].fmeasure for gold in row["summaries"])
            for row, summary in zip(rows, summaries, strict=True)
        )

    return metric


def perplexity(rows: list[Row], logprobs: list[list[float]]) -> float:
    return math.exp(-fmean(logprob for paragraph in logprobs for logprob in paragraph))


CASES = {
    "classify": Case(
        "SST-2",
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
        "sst2/validation.jsonl",
        872,
        {"accuracy": accuracy},
    ),
    "embed": Case(
        "STS-B",
        "sentence-transformers/all-MiniLM-L6-v2",
        "stsb/validation.jsonl",
        1500,
        {"Spearman": spearman},
        decision=None,
    ),
    "tag": Case("Universal NER", "dslim/bert-base-NER", "uner_ewt/validation.jsonl", 1000, {"F1": entity_f1}),
    "answer": Case(
        "SQuAD", "distilbert/distilbert-base-cased-distilled-squad", "squad/validation.jsonl", 400, {"F1": squad_f1}
    ),
    "translate": Case("Multi30k", "google-t5/t5-small", "multi30k/validation.jsonl", 600, {"BLEU": bleu}),
    "score": Case(
        "WikiText-2",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        "wikitext2/validation.txt",
        64,
        {"perplexity": perplexity},
        usable=lambda row: len(row["text"].split()) >= PARAGRAPH_WORDS,
        decision=None,
    ),
    "summarize": Case(
        "GUM articles",
        "facebook/bart-large-cnn",
        "articles/validation.jsonl",
        24,
        {"ROUGE-1": rouge("rouge1"), "ROUGE-2": rouge("rouge2"), "ROUGE-L": rouge("rougeL")},
        usable=lambda row: len(row["text"]) <= ARTICLE_CHARACTERS,
        decision=str.strip,
    ),
}
