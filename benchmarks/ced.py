"""A converted model beside its original: `python -m benchmarks.ced CONVERTED --text FILE...`.

Give text that the conversion did not see. The original is the source that the conversion's report names.
"""

import argparse
import json
import math
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import closing
from functools import partial
from itertools import islice
from pathlib import Path
from random import Random

import numpy as np

import fourfold
from benchmarks import accuracy
from benchmarks.command import new_parser, read_text, table_head, table_row
from benchmarks.timing import generation_seconds, step_seconds
from fourfold.batch import Batch, Span, pages_for
from fourfold.conversion.corpus import Corpus, passages
from fourfold.conversion.pass_keys import GREEDY, QUESTIONS, haystack
from fourfold.families import open_checkpoint

SCORED, PREFILLED, DECODED = 2048, 8000, 48
NEAREST, FARTHEST = 2000, 4000
REPLAY_PROMPT, REPLAY_FOLLOWING, REPLAYED = 768, 32, (1, 16, 64, 128, 256)
NAMES = ("Alice", "Boris", "Carmen")


Loaders = list[Callable[..., fourfold.Model]]  # of the original, then of the converted model
Texts = dict[str, Corpus]


def show(name: str, *figures: float, digits: int = 0) -> None:
    original, converted = figures
    ratio = converted / (original or math.nan)
    print(table_row(name, f"{original:,.{digits}f}", f"{converted:,.{digits}f}", f"{ratio:.3f}x"), flush=True)


def perplexity(loaders: Loaders, texts: Texts, options: argparse.Namespace) -> None:
    models, every = [load(prefix_cache=False) for load in loaders], [[], []]
    for name, text in texts.items():
        documents = list(islice(text.once(SCORED), options.documents))
        scores = [[score.logprobs for score in model.score(documents)] for model in models]
        show(f"Perplexity, {name}, {len(documents)} documents", *map(_perplexity, scores), digits=2)
        every = [before + new for before, new in zip(every, scores, strict=True)]
    show(f"Perplexity, all, documents of {SCORED:,} tokens", *map(_perplexity, every), digits=2)
    show("Perplexity, their last 384 tokens", *(_perplexity([each[-384:] for each in one]) for one in every), digits=2)


def _perplexity(documents: Sequence[Sequence[float]]) -> float:
    return math.exp(-sum(map(sum, documents)) / sum(map(len, documents)))


def retrieval(loaders: Loaders, texts: Texts, options: argparse.Namespace) -> None:
    """Each document holds nine keys that are worded differently, and three that differ only in a name."""
    models, random, corpora = [load() for load in loaders], Random(1), list(texts.values())
    alike = [f"\nThe pass key for {name} is" for name in NAMES]
    marks, found = [corpora[0].encode(question) for question in alike], [Counter(), Counter()]
    for number in range(options.haystacks):
        stack = haystack(corpora[number % len(corpora)], FARTHEST, NEAREST, random, [*alike, *QUESTIONS[1:10]])
        for model, count in zip(models, found, strict=True):
            count.update(asked in marks for asked, hit in zip(stack.questions, stack.found(model), strict=True) if hit)
    for name, each, kinds in (("worded differently", 9, [False]), ("alike", 3, [True]), ("in all", 12, [False, True])):
        show(f"Pass keys of {each * options.haystacks}, {name}", *(sum(one[kind] for kind in kinds) for one in found))


def speed(loaders: Loaders, texts: Texts, options: argparse.Namespace) -> None:
    prompt = next(iter(texts.values())).take(PREFILLED)
    models = [*(load() for load in loaders), loaders[1](replay="window")]
    for model in models:
        generation_seconds(model, prompt[:-600:-1], 4)  # a warm-up that shares no prefix with the prompt
    original, exact, window = (PREFILLED / generation_seconds(model, prompt, 1) for model in models)
    show(f"Prefill of {PREFILLED:,} tokens, window replay (tokens/s)", original, window)
    show(f"Prefill of {PREFILLED:,} tokens, exact replay (tokens/s)", original, exact)
    rounds = [[step_seconds(model, prompt, DECODED) for model in models[:2]] for _ in range(5)]
    show("Decoding at that depth (tokens/s, median of 5)", *1 / np.median(rounds, axis=0), digits=1)


def cache(loaders: Loaders, texts: Texts, options: argparse.Namespace) -> None:
    """The pages of a long sequence, and the window pages that the engine holds while it decodes."""
    prompt = next(iter(texts.values())).take(160)

    def held(load: Callable[..., fourfold.Model], kv: str) -> float:
        model = load(kv=kv, prefix_cache=False)
        pages, windows = model.engine.backend.pages, model.engine.backend.windows
        with closing(model.stream(prompt, max_tokens=64, min_tokens=64, **GREEDY)) as stream:
            for _ in islice(stream, 3):
                window_bytes = model.engine.usage().window_pages * windows.page_bytes
        return (pages_for(PREFILLED) * pages.page_bytes + window_bytes) / PREFILLED

    original = held(loaders[0], "bfloat16")
    for kv in ("bfloat16", "fp4"):
        show(f"Cache bytes a token at {PREFILLED:,}, {kv} against bfloat16", original, held(loaders[1], kv))


def replay(loaders: Loaders, texts: Texts, options: argparse.Namespace) -> None:
    """The KL divergence from exact replay, over the tokens that follow a prompt, when the decoder runs only its end."""
    backend, length = loaders[1]().engine.backend, REPLAY_PROMPT + REPLAY_FOLLOWING
    table, divergences = list(range(pages_for(length))), {count: [] for count in REPLAYED}
    backend.pages.reserve(len(table))
    backend.windows.reserve(len(table))

    def logits(tokens: list[int], start: int) -> np.ndarray:
        read = range(REPLAY_PROMPT - 1 - start, length - start)
        span = Span(tokens[start:], read, start, table, windows=table, floors=(0, start))
        return backend.run("tokens", Batch([span])).copy()

    for tokens in (each for text in texts.values() for each in islice(text.once(length), options.documents)):
        exact = logits(tokens, 0)
        for count, found in divergences.items():
            found.append(accuracy.divergence(logits(tokens, REPLAY_PROMPT - count), exact)["kl"])
    for count, found in divergences.items():
        print(table_row(f"KL with {count} tokens replayed, {len(found)} prompts", "", f"{np.mean(found):.5f}", ""))


PARTS = {part.__name__: part for part in (perplexity, retrieval, speed, cache, replay)}


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("converted", type=Path)
    parser.add_argument("--text", nargs="+", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--precision")
    parser.add_argument("--kv", help="of both models")
    parser.add_argument("--threads", type=int)
    parser.add_argument("--documents", type=int, default=4, help="scored from each file")
    parser.add_argument("--haystacks", type=int, default=8)
    options = parser.parse_args()
    sources = json.loads(read_text(options.converted / "conversion.json"))["source"], options.converted
    settings = {"precision": options.precision, "kv": options.kv, "threads": options.threads, "device": "cpu"}
    loaders: Loaders = [partial(fourfold.load, source, **settings) for source in sources]
    checkpoint = open_checkpoint(sources[0])
    pieces = {path.name: passages([read_text(path)]) for path in options.text}
    print(table_head(["Measure"], ["Original", "Converted", "Ratio"]))
    for part in options.only:
        texts = {name: Corpus(checkpoint, Random(0).sample(each, len(each))) for name, each in pieces.items()}
        PARTS[part](loaders, texts, options)


if __name__ == "__main__":
    main()
