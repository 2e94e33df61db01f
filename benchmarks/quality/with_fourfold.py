"""Each case's predictions from fourfold, through its public interface."""

from typing import Any

import numpy as np

import fourfold
from benchmarks.quality.cases import TRANSLATION_TOKENS, Row
from fourfold import Model


def predict(task: str, name: str, rows: list[Row], threads: int, precision: str) -> list[Any]:
    return globals()[task](fourfold.load(name, precision=precision, device="cpu", threads=threads), rows)


def classify(model: Model, rows: list[Row]) -> list[str]:
    return [labels[0].label for labels in model.classify([row["text"] for row in rows])]


def embed(model: Model, rows: list[Row]) -> list[float]:
    first, second = (model.embed([row[key] for row in rows]) for key in ("sentence1", "sentence2"))
    return np.vecdot(first, second).tolist()  # the checkpoint normalises them


def tag(model: Model, rows: list[Row]) -> list[list[list[Any]]]:
    found = model.tag([row["text"] for row in rows])
    return [[[span.start, span.end, span.label] for span in spans] for spans in found]


def answer(model: Model, rows: list[Row]) -> list[str]:
    found = model.answer([row["question"] for row in rows], [row["context"] for row in rows])
    return [spans[0].text for spans in found]


def translate(model: Model, rows: list[Row]) -> list[str]:
    found = model.translate([row["en"] for row in rows], "en", "de", beams=1, max_tokens=TRANSLATION_TOKENS)
    return [translation.text for translation in found]


def summarize(model: Model, rows: list[Row]) -> list[str]:
    return [summary.text for summary in model.summarize([row["text"] for row in rows])]


def score(model: Model, rows: list[Row]) -> list[list[float]]:
    return [list(map(float, score.logprobs)) for score in model.score([row["text"] for row in rows])]
