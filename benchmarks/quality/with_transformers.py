"""Each case's predictions from transformers in float32, by its pipeline where it has one. None of our code runs."""

from typing import Any

import torch
from sentence_transformers import SentenceTransformer
from transformers import (
    AutoModelForCausalLM,
    AutoModelForQuestionAnswering,
    AutoModelForSeq2SeqLM,
    AutoTokenizer,
    pipeline,
)

from benchmarks.quality.cases import TRANSLATION_TOKENS, Row

ANSWER_TOKENS = 30


@torch.inference_mode()
def predict(task: str, name: str, rows: list[Row], threads: int) -> list[Any]:
    torch.set_num_threads(threads)
    return globals()[task](name, rows)


def classify(name: str, rows: list[Row]) -> list[str]:
    classifier = pipeline("text-classification", name, device="cpu", dtype=torch.float32)
    return [found["label"] for found in _by_length(classifier, [row["text"] for row in rows], 16)]


def embed(name: str, rows: list[Row]) -> list[float]:
    model = SentenceTransformer(name, device="cpu")
    first, second = (model.encode([row[key] for row in rows]) for key in ("sentence1", "sentence2"))
    return model.similarity_pairwise(first, second).tolist()


def tag(name: str, rows: list[Row]) -> list[list[list[Any]]]:
    tagger = pipeline("token-classification", name, aggregation_strategy="first", device="cpu", dtype=torch.float32)
    found = _by_length(tagger, [row["text"] for row in rows], 16)
    return [[[entity["start"], entity["end"], entity["entity_group"]] for entity in entities] for entities in found]


def answer(name: str, rows: list[Row]) -> list[str]:
    """The usual decoding: the highest sum of start and end logits over strided windows, widened to whole words."""
    tokenizer, model = _load(AutoModelForQuestionAnswering, name)
    answers = []
    for row in rows:
        windows = tokenizer(
            row["question"], row["context"], truncation="only_second", stride=128, return_overflowing_tokens=True
        )
        candidates = []
        for window in windows.encodings:
            output = model(input_ids=torch.tensor([window.ids]))
            inside = torch.tensor([part == 1 for part in window.sequence_ids])
            allowed = (inside[:, None] & inside).triu().tril(ANSWER_TOKENS - 1)
            sums = (output.start_logits.T + output.end_logits).masked_fill(~allowed, -torch.inf)
            first, last = (window.word_ids[token] for token in divmod(int(sums.argmax()), len(inside)))
            start, end = window.word_to_chars(first, 1)[0], window.word_to_chars(last, 1)[1]
            candidates.append((float(sums.max()), row["context"][start:end]))
        answers.append(max(candidates)[1])
    return answers


def translate(name: str, rows: list[Row]) -> list[str]:
    prompts = [f"translate English to German: {row['en']}" for row in rows]
    return _generate(name, prompts, 32, num_beams=1, max_new_tokens=TRANSLATION_TOKENS)


def summarize(name: str, rows: list[Row]) -> list[str]:
    return _generate(name, [row["text"] for row in rows], 3)


def score(name: str, rows: list[Row]) -> list[list[float]]:
    tokenizer, model = _load(AutoModelForCausalLM, name)
    logprobs = []
    for row in rows:
        ids = tokenizer(row["text"], return_tensors="pt").input_ids
        logprobs.append(model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0].tolist())
    return logprobs


def _load(auto: Any, name: str) -> tuple[Any, Any]:
    return AutoTokenizer.from_pretrained(name), auto.from_pretrained(name, dtype=torch.float32)


def _generate(name: str, prompts: list[str], batch_size: int, **settings: Any) -> list[str]:
    tokenizer, model = _load(AutoModelForSeq2SeqLM, name)

    def run(texts: list[str], batch_size: int) -> list[str]:
        outputs = []
        for start in range(0, len(texts), batch_size):
            batch = tokenizer(texts[start : start + batch_size], padding=True, return_tensors="pt")
            outputs += tokenizer.batch_decode(model.generate(**batch, **settings), skip_special_tokens=True)
        return outputs

    return _by_length(run, prompts, batch_size)


def _by_length(run: Any, texts: list[str], batch_size: int) -> list[Any]:
    """Batch texts of like length, which wastes least on padding."""
    ordered = sorted(texts, key=len)
    results = dict(zip(ordered, run(ordered, batch_size=batch_size), strict=True))
    return [results[text] for text in texts]
