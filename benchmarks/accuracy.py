"""How far an engine's outputs are from those of transformers in float32."""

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
    shifted = logits - logits.max(axis=1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def compare(model: str, output: np.ndarray, reference: np.ndarray) -> dict[str, float]:
    output, reference = output.astype(np.float64), reference.astype(np.float64)
    if model in ("minilm", "bert"):
        lengths = np.linalg.norm(output, axis=1) * np.linalg.norm(reference, axis=1)
        return {"cosine": float(((output * reference).sum(axis=1) / lengths).mean())}
    expected, actual = _log_softmax(reference), _log_softmax(output)
    return {
        "kl": float((np.exp(expected) * (expected - actual)).sum(axis=1).mean()),
        "top1": float((expected.argmax(axis=1) == actual.argmax(axis=1)).mean()),
    }
