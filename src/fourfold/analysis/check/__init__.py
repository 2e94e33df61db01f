"""A checkpoint here and in transformers: how closely they agree, and how fast each is."""

from __future__ import annotations

import logging
import math
import os
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from fourfold.analysis.check.report import LIMITS, GreedyReport, HeadReport, Report, Speed
from fourfold.api import Folder, Model, load
from fourfold.engine import Input
from fourfold.engine.inputs import vocabulary
from fourfold.errors import CheckpointError, InputError
from fourfold.spec import HeadName
from fourfold.tasks import arguments
from fourfold.tasks.loading import open_source
from fourfold.tasks.reader import Reader, softmax
from fourfold.tasks.windows import Frames, consecutive

if TYPE_CHECKING:
    from fourfold.analysis.check.oracle import Oracle

T = TypeVar("T")

SAMPLE = (
    "The night train from Vienna reached Trieste forty minutes late, and nobody on board seemed to mind.",
    "Why does bread go stale faster in the refrigerator than on the counter?",
    "I wanted to like this camera, but the battery died after 90 photos and the menus are a maze.",
    "Marta Okafor, who runs the harbour authority in Lagos, said on Tuesday that dredging would begin in March. "
    "The work is expected to cost $12.5 million, and to let ships of up to 14 metres' draught dock at any tide.",
    "Der alte Leuchtturm wurde 1887 gebaut. Aujourd'hui, c'est un petit musée.",
    "def median(values):\n    ordered = sorted(values)\n    return ordered[len(ordered) // 2]",
)
WINDOW_TOKENS = 512  # a longer text is compared in pieces, since its logits may take gigabytes
GREEDY_PROMPTS, GREEDY_TOKENS = 3, 16
_TIMED_SECONDS = 0.3  # a run shorter than this is repeated
_TIMED_RUNS = 5
_ROWS_AT_ONCE = 32  # of logits in float64

log = logging.getLogger("fourfold")


def check(model: Folder | Model, texts: str | Iterable[str] | None = None, **load_arguments: Any) -> Report:
    """Compare every head of a model, and its greedy generation, with transformers in float32.

    `model` is a loaded model, or a source to load with `load_arguments`. `texts` replaces the built-in sample.
    """
    sample = list(SAMPLE) if texts is None else arguments.strings(texts)[0]
    model = _opened(model, load_arguments)
    checkpoint = model.checkpoint
    if texts is not None and checkpoint.tokenizer is None:
        raise InputError(f"{checkpoint.source} has no tokenizer. Leave the text out, to compare on random token ids.")
    if not (sequences := _sequences(model, sample)):
        raise InputError("There is no text to compare on. Give some, or leave it out for the built-in sample.")

    log.info("Running %s in transformers too, on %s tokens.", checkpoint.source, f"{sum(map(len, sequences)):,}")
    from fourfold.analysis.check import oracle

    heads, greedy, same_ids = [], None, None
    with oracle.settings(model.threads):
        if checkpoint.tokenizer:
            same_ids = checkpoint.tokenizer.encode_batch(sample) == oracle.tokenize(checkpoint, sample)
        for head in checkpoint.spec.heads:
            theirs = oracle.Oracle(checkpoint, head, model.device)
            report, largest_error = _compare_head(model, theirs, head, sequences)
            heads.append(report)
            if head == "tokens" and checkpoint.spec.decoder:
                greedy = _compare_greedy(model, theirs, sequences[:GREEDY_PROMPTS], largest_error)
            del theirs  # one of its models in memory at a time
    agrees = same_ids is not False and all(each.agrees for each in (*heads, greedy) if each)
    where = (checkpoint.source, model.architecture, model.precision, model.settings.kv, model.device, model.threads)
    return Report(*where, same_ids, tuple(heads), greedy, LIMITS[model.precision], agrees)


def _opened(model: Folder | Model, load_arguments: dict[str, Any]) -> Model:
    """What cannot be compared is refused before its weights are prepared."""
    if "adapter" in load_arguments:
        raise InputError("check compares the checkpoint alone. Merge the adapter into it first, or leave it out.")
    if isinstance(model, Model) and load_arguments:
        raise InputError(f"This model is already loaded. Give {', '.join(load_arguments)} to `load` instead.")
    # `open_source` refuses an adapter, which `load` would follow.
    checkpoint = model.checkpoint if isinstance(model, Model) else open_source("The model", model)
    if checkpoint.family == "fourfold":
        raise CheckpointError(
            f"{checkpoint.source} is in fourfold's own format, which transformers cannot load, so there is nothing to "
            "compare with. If it was converted, its conversion.json compares it with the original."
        )
    return model if isinstance(model, Model) else load(model, **load_arguments)


def _sequences(model: Model, texts: list[str]) -> list[list[int]]:
    """Token ids with their special tokens, short enough to leave room for the greedy ones."""
    spec, tokenizer = model.checkpoint.spec, model.checkpoint.tokenizer
    limit = min(WINDOW_TOKENS, model.checkpoint.input_limit, max(spec.context - GREEDY_TOKENS, spec.context // 2))
    if tokenizer is None:
        count = min(vocabulary(spec, stack) for stack in spec.stacks.values())
        random = np.random.default_rng(0)  # low ids are padding and the like, which transformers treats apart
        return [random.integers(min(4, count - 1), count, min(length, limit)).tolist() for length in (8, 24, 64)]
    frame = Frames(model.checkpoint).single
    encoded = filter(None, tokenizer.encode_batch([text for text in texts if text.strip()], special_tokens=False))
    return [frame.wrap(ids[w.start : w.stop]) for ids in encoded for w in consecutive(len(ids), limit - frame.size)]


def _timed(run: Callable[[], T], runs: int = _TIMED_RUNS) -> tuple[T, float]:
    """The result and the best time. The first run warms up, and counts only if it is too long to repeat."""
    times: list[float] = []
    while len(times) < runs and sum(times) < (_TIMED_SECONDS if len(times) > 1 else 10 * _TIMED_SECONDS):
        start = time.perf_counter()
        result = run()
        times.append(time.perf_counter() - start)
    return result, min(times)


def _compare_head(model: Model, theirs: Oracle, head: HeadName, sequences: list[list[int]]) -> tuple[HeadReport, float]:
    """The report, and the largest difference in the output's own units."""
    reader = Reader(model.engine, Frames(model.checkpoint), head, None, False)
    measures, seconds, error, scale = [], np.zeros(2), 0.0, 0.0
    for index, ids in enumerate(sequences):
        runs = _TIMED_RUNS if index < len(SAMPLE) else 1  # by then both are warm, and a long text is its own repeat
        item: Input = reader.pooled(ids) if reader.head.pooling else reader.input(ids, range(len(ids)))
        (ours,), our_time = _timed(partial(model.engine.forward, head, [item]), runs)
        expected, their_time = _timed(partial(theirs.forward, item), runs)
        seconds += our_time, their_time
        error = float(np.maximum(error, np.abs(ours - expected).max()))  # which, unlike max, keeps a NaN
        scale = max(scale, float(np.abs(expected).max()))
        if head == "spans":  # its choice is among the positions
            ours, expected = ours.T, expected.T
        for first in range(0, len(ours), _ROWS_AT_ONCE):
            measures.append(
                _measure(head, ours[first : first + _ROWS_AT_ONCE], expected[first : first + _ROWS_AT_ONCE])
            )
    cosine, kl, top1 = np.concatenate(measures, axis=1).mean(axis=1).tolist()
    limits, max_error = LIMITS[model.precision], error / (scale or 1)
    chooses = head != "embedding" and reader.width > 1
    agrees = cosine >= limits.cosine if head == "embedding" else kl <= limits.kl
    if model.precision == "float32" or (head != "embedding" and not chooses):
        agrees = agrees and max_error <= limits.max_error
    speed = Speed(*(sum(map(len, sequences)) / seconds).tolist())
    return HeadReport(head, max_error, cosine, kl if chooses else None, top1 if chooses else None, speed, agrees), error


def _measure(head: HeadName, ours: NDArray[Any], expected: NDArray[Any]) -> NDArray[np.float64]:
    """[3, rows]: the cosine, the KL divergence, and whether the best is the same."""
    p, q = softmax(expected) + 1e-300, softmax(ours) + 1e-300
    kl = np.maximum((p * np.log(p / q)).sum(axis=1), 0)
    a, b = ours.astype(np.float64), expected.astype(np.float64)
    if head != "embedding" and a.shape[1] > 2:  # a shift that all logits share means nothing, and would hide the rest
        a, b = a - a.mean(axis=1, keepdims=True), b - b.mean(axis=1, keepdims=True)
    cosine = ((a * b).sum(axis=1) + 1e-300) / (np.linalg.norm(a, axis=1) * np.linalg.norm(b, axis=1) + 1e-300)
    return np.stack([cosine, kl, ours.argmax(axis=1) == expected.argmax(axis=1)])


def _compare_greedy(model: Model, theirs: Oracle, prompts: Sequence[list[int]], logit_error: float) -> GreedyReport:
    count = min(GREEDY_TOKENS, model.checkpoint.spec.context - max(map(len, prompts)))
    options: dict[str, Any] = {"temperature": 0, "beams": 1, "n": 1, "min_tokens": count, "max_tokens": count}
    same, tokens, seconds, agrees = 0, 0, np.zeros(2), True

    def written(prompt: list[int]) -> list[int]:
        """A repeat must not find its prompt in the prefix cache, since transformers has none."""
        return model.generate(prompt, adapter=False, cache_salt=os.urandom(16).hex(), **options).token_ids

    for prompt in prompts:
        ours, our_time = _timed(partial(written, prompt))
        (expected, scores), their_time = _timed(partial(theirs.greedy, prompt, count))
        seconds += our_time, their_time
        step = next((step for step, token in enumerate(expected) if ours[step : step + 1] != [token]), len(expected))
        same, tokens = same + step, tokens + len(expected)
        if step < len(expected):
            behind = scores[step].max() - scores[step, ours[step]] if step < len(ours) else math.inf
            agrees = agrees and bool(behind <= 2 * logit_error)  # each of the two logits may be out by that much
    return GreedyReport(same, tokens, Speed(*(tokens / seconds).tolist()), agrees)
