"""How far an engine's outputs are from those of transformers in float32."""

from statistics import fmean

import numpy as np

from benchmarks.engines.base import Engine
from benchmarks.inputs import TRANSLATED_PAIRS, TRANSLATION_PREFIX, Inputs
from benchmarks.workloads import bert_rows

T5_START, BART_START = 0, 2


def _seq2seq_logits(engine: Engine, pairs: list[tuple[str, str]], start_id: int) -> np.ndarray | None:
    def encode(text: str) -> list[int]:
        return engine.tokenizer.encode(text).ids

    logits = [engine.logits(encode(source), [start_id, *encode(target)[:-1]]) for source, target in pairs]
    return None if logits[0] is None else np.concatenate(logits)


def probe(engine: Engine, inputs: Inputs) -> np.ndarray | None:
    """One row for each embedding or predicted distribution, or None if the engine cannot give them."""
    match engine.setup.model:
        case "minilm":
            return engine.embed(inputs.sentences[:64])
        case "bert":
            return engine.embed_ids(bert_rows(inputs)[:4])
        case "distilbert":
            return np.log([engine.classify(sentence) for sentence in inputs.sentences[:16]])
        case "smollm":
            return engine.logits(inputs.token_ids[:256])
        case "t5":
            pairs = [(TRANSLATION_PREFIX + source, target) for source, target in TRANSLATED_PAIRS]
            return _seq2seq_logits(engine, pairs, T5_START)
        case _:
            words = inputs.article.split()
            return _seq2seq_logits(engine, [(" ".join(words[:80]), " ".join(words[:40]))], BART_START)


def _log_softmax(logits: np.ndarray) -> np.ndarray:
    shifted = logits.astype(np.float64) - logits.max()
    return shifted - np.log(np.exp(shifted).sum())


def divergence(logits: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    """The mean KL divergence from the reference's rows, and the share of rows with its likeliest token."""
    rows = zip(map(_log_softmax, logits), map(_log_softmax, reference), strict=True)  # all at once takes gigabytes
    return {
        "kl": fmean((np.exp(expected) * (expected - actual)).sum() for actual, expected in rows),
        "top1": float((logits.argmax(axis=1) == reference.argmax(axis=1)).mean()),
    }


def compare(model: str, output: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    if model not in ("minilm", "bert"):
        return divergence(output, reference)
    output, reference = output.astype(np.float64), reference.astype(np.float64)
    lengths = np.linalg.norm(output, axis=1) * np.linalg.norm(reference, axis=1)
    return {"cosine": float(((output * reference).sum(axis=1) / lengths).mean())}
