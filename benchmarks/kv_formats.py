"""What each cache format costs in quality, and gains in speed: `python -m benchmarks.kv_formats quality|speed FILE`.

FILE is prose of at least 50 kB.
"""

import argparse
import math
from itertools import pairwise
from pathlib import Path

import numpy as np

import fourfold
from benchmarks import accuracy
from benchmarks.command import new_parser, read_text, table_head, table_row
from benchmarks.inputs import TRANSLATION_PREFIX
from benchmarks.text import encode, first_tokens, split_sentences
from benchmarks.timing import generation_seconds, step_seconds
from benchmarks.workspace import CHECKPOINTS
from fourfold.engine.reductions import log_sum_exp

FORMATS = ["bfloat16", "int8", "fp8", "fp4"]
DEPTHS = (4096, 8000)
_STEPS, _ROUNDS = 16, 5

Example = tuple[list[int] | None, list[int]]  # a source if there is one, and the tokens to predict, after the first


def _examples(name: str, exact: fourfold.Model, text: str, tokens: int) -> list[Example]:
    """A decoder reads the text. An encoder-decoder follows its own translations or summaries of it."""
    if exact.architecture != "encoder-decoder":
        ids, length = first_tokens(exact, text, tokens + 1), min(tokens, exact.checkpoint.spec.context - 1)
        return [(None, ids[start : start + length + 1]) for start in range(0, tokens - length + 1, length)]
    if name == "t5":
        sources = [TRANSLATION_PREFIX + sentence for sentence in split_sentences(text)[: tokens // 64]]
    else:
        sources = [text[at : at + 1500] for at in range(0, tokens * 2, 1500)]
    start = accuracy.T5_START if name == "t5" else accuracy.BART_START
    results = exact.generate(sources, max_tokens=64, beams=1)
    return [
        (encode(exact, source), [start, *result.token_ids]) for source, result in zip(sources, results, strict=True)
    ]


def _logits(model: fourfold.Model, examples: list[Example]) -> np.ndarray:
    return np.concatenate(
        [model.logits(source, ids[:-1]) if source else model.logits(ids[:-1]) for source, ids in examples]
    )


def _perplexity(logits: np.ndarray, targets: list[int]) -> float:
    return math.exp((log_sum_exp(logits) - logits[range(len(logits)), targets]).mean())


def quality(name: str, text: str, arguments: argparse.Namespace) -> None:
    exact = _load(name, "float32", arguments)
    examples = _examples(name, exact, text, arguments.tokens)
    expected, targets = _logits(exact, examples), [token for _, ids in examples for token in ids[1:]]
    print(table_head([f"{name}, {len(targets)} tokens"], ["KL", "Same top token", "Perplexity ratio"]))
    for kv in arguments.formats:
        logits = _logits(_load(name, kv, arguments), examples)
        found = accuracy.divergence(logits, expected)
        ratio = _perplexity(logits, targets) / _perplexity(expected, targets)
        print(table_row(kv, f"{found['kl']:.5f}", f"{found['top1']:.1%}", f"{ratio:.4f}"), flush=True)


def speed(name: str, text: str, arguments: argparse.Namespace) -> None:
    """The formats take turns, since the machine drifts. Each prompt continues the last from the prefix cache."""
    models = {kv: _load(name, None if kv == "default" else kv, arguments) for kv in arguments.formats}
    ids, prefill = first_tokens(models[arguments.formats[0]], text, max(DEPTHS)), dict.fromkeys(models, 0.0)
    for model in models.values():
        generation_seconds(model, ids[:8], 2)
    print(table_head([name], ["Depth", "Prefill, tokens/s", "Decode, tokens/s"]))
    for reached, depth in pairwise((0, *DEPTHS)):
        for part in (*range(reached + 1024, depth, 1024), depth):
            for kv, model in models.items():
                prefill[kv] += generation_seconds(model, ids[:part], 1)
        rounds = [[step_seconds(model, ids[:depth], _STEPS) for model in models.values()] for _ in range(_ROUNDS)]
        for kv, step in zip(models, np.median(rounds, axis=0), strict=True):
            print(table_row(kv, depth, f"{depth / prefill[kv]:.0f}", f"{1 / step:.1f}"), flush=True)


def _load(name: str, kv: str | None, arguments: argparse.Namespace) -> fourfold.Model:
    source = CHECKPOINTS.get(name, name)
    return fourfold.load(source, precision=arguments.precision, device="cpu", threads=arguments.threads, kv=kv)


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("measure", choices=["quality", "speed"])
    parser.add_argument("file", type=Path)
    parser.add_argument("--models", nargs="+", default=["smollm"], help="smollm, gpt2, t5, bart, or a decoder's source")
    parser.add_argument("--formats", nargs="+", default=FORMATS, help="for speed, 'default' too")
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--tokens", type=int, default=2048, help="for quality (default: %(default)s)")
    arguments = parser.parse_args()
    text = read_text(arguments.file)
    for name in arguments.models:
        (quality if arguments.measure == "quality" else speed)(name, text, arguments)


if __name__ == "__main__":
    main()
