"""What each cache format costs in quality, and gains in speed: `python -m benchmarks.kv_formats quality|speed FILE`.

FILE is prose of at least 50 kB.
"""

import argparse
import time
from pathlib import Path
from statistics import median

import numpy as np
from numpy.typing import NDArray

import fourfold
from benchmarks import accuracy
from benchmarks.inputs import TRANSLATION_PREFIX
from benchmarks.text import split_sentences
from benchmarks.workspace import CHECKPOINTS

MODELS = {name: CHECKPOINTS[name] for name in ("smollm", "t5", "bart")} | {"gpt2": "openai-community/gpt2"}
FORMATS = ["bfloat16", "int8", "fp8", "fp4"]
DEPTHS = (4096, 8000)
_DECODED, _ROUNDS = 17, 5

Example = tuple[list[int] | None, list[int]]  # a source if there is one, and the tokens to predict, after the first


def _encode(model: fourfold.Model, text: str) -> list[int]:
    assert model.checkpoint.tokenizer
    return model.checkpoint.tokenizer.encode(text)


def _examples(name: str, exact: fourfold.Model, text: str, tokens: int) -> list[Example]:
    """A decoder reads the text. An encoder-decoder follows its own translations or summaries of it."""
    if exact.architecture != "encoder-decoder":
        ids, length = _encode(exact, text), min(tokens, exact.checkpoint.spec.context - 1)
        return [(None, ids[start : start + length + 1]) for start in range(0, tokens - length + 1, length)]
    if name == "t5":
        start, sources = (
            accuracy.T5_START,
            [TRANSLATION_PREFIX + each for each in split_sentences(text)[: tokens // 64]],
        )
    else:
        start, sources = accuracy.BART_START, [text[at : at + 1500] for at in range(0, tokens * 2, 1500)]
    results = exact.generate(sources, max_tokens=64, beams=1)
    return [
        (_encode(exact, source), [start, *result.token_ids]) for source, result in zip(sources, results, strict=True)
    ]


def _log_probabilities(model: fourfold.Model, examples: list[Example]) -> NDArray[np.float32]:
    logits = np.concatenate(
        [model.logits(source, ids[:-1]) if source else model.logits(ids[:-1]) for source, ids in examples]
    )
    logits -= logits.max(axis=1, keepdims=True)
    logits -= np.log(np.exp(logits).sum(axis=1, keepdims=True))
    return logits


def quality(name: str, text: str, arguments: argparse.Namespace) -> None:
    exact = _load(name, "float32", arguments)
    examples = _examples(name, exact, text, arguments.tokens)
    expected, targets = _log_probabilities(exact, examples), [token for _, ids in examples for token in ids[1:]]
    print(f"| {name}, {len(targets)} tokens | KL | Same top token | Perplexity ratio |\n|---|--:|--:|--:|")
    for kv in arguments.formats:
        found = _log_probabilities(_load(name, kv, arguments), examples)
        same = (found.argmax(axis=1) == expected.argmax(axis=1)).mean()
        lost = np.subtract(expected, found, out=found)
        kl = np.mean([np.exp(row) @ loss for row, loss in zip(expected, lost, strict=True)])
        print(f"| {kv} | {kl:.5f} | {same:.1%} | {np.exp(lost[range(len(lost)), targets].mean()):.4f} |", flush=True)


def speed(name: str, text: str, arguments: argparse.Namespace) -> None:
    """The formats take turns, since the machine drifts. Each prompt continues the last from the prefix cache."""
    models = {kv: _load(name, None if kv == "default" else kv, arguments) for kv in arguments.formats}
    ids, prefill = _encode(models[arguments.formats[0]], text), dict.fromkeys(models, 0.0)

    def seconds(model: fourfold.Model, depth: int, count: int) -> float:
        start = time.perf_counter()
        model.generate(ids[:depth], min_tokens=count, max_tokens=count, temperature=0)
        return time.perf_counter() - start

    for model in models.values():
        seconds(model, 8, 2)
    print(f"| {name} | Depth | Prefill, tokens/s | Decode, tokens/s |\n|---|--:|--:|--:|")
    for reached, depth in zip((0, *DEPTHS), DEPTHS, strict=False):
        for part in (*range(reached + 1024, depth, 1024), depth):
            for kv, model in models.items():
                prefill[kv] += seconds(model, part, 1)
        steps: dict[str, list[float]] = {kv: [] for kv in models}
        for _ in range(_ROUNDS):
            for kv, model in models.items():
                steps[kv].append((seconds(model, depth, _DECODED) - seconds(model, depth, 1)) / (_DECODED - 1))
        for kv in models:
            print(f"| {kv} | {depth} | {depth / prefill[kv]:.0f} | {1 / median(steps[kv]):.1f} |", flush=True)


def _load(name: str, kv: str | None, arguments: argparse.Namespace) -> fourfold.Model:
    source = MODELS.get(name, name)
    return fourfold.load(source, precision=arguments.precision, device="cpu", threads=arguments.threads, kv=kv)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.kv_formats", description=__doc__)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--models", nargs="+", default=["smollm"], help=f"{', '.join(MODELS)}, or a decoder's source")
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="for speed, 'default' too")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=2048, help="for quality (default: %(default)s)")
    arguments = parser.parse_args()
    text = arguments.file.read_text(encoding="utf-8")[:50_000]
    for name in arguments.models:
        (quality if arguments.measure == "quality" else speed)(name, text, arguments)


if __name__ == "__main__":
    main()
