"""What every entrant gets the same of: the rows, the tokenizer, the steps and the number of parameters."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from fourfold.analysis.comparison.contests import PASSAGE_CHARACTERS, Contest
from fourfold.errors import InputError
from fourfold.spec import Architecture, ModelSpec
from fourfold.training.job import prepare
from fourfold.training.options import checked
from fourfold.training.records import Record
from fourfold.training.scratch import parameters

_HELD_SHARE = 10  # one text in this many
_STEP_TOKENS = 512
_FEWEST_STEPS, _MOST_EPOCHS = 40, 5
_CHARACTERS_PER_TOKEN = 8  # more than a tokenizer of this size manages
_WIDTH_STEP = 8


def held_out(records: list[Record], most: int) -> tuple[list[Record], list[Record]]:
    """The rows to train on and those to mark. A text that occurs twice is on one side only."""
    texts = list(dict.fromkeys(_text(record) for record in records))
    if len(texts) < _HELD_SHARE:
        raise InputError(
            f"The data has too few different rows to hold a tenth out: {len(texts)}, where running text counts as "
            f"a row for each {PASSAGE_CHARACTERS:,} characters. Give at least {_HELD_SHARE}, or give --validation."
        )
    order = np.random.default_rng(0).permutation(len(texts))
    chosen = {texts[index] for index in order[: min(most, len(texts) // _HELD_SHARE)]}
    return [each for each in records if _text(each) not in chosen], [each for each in records if _text(each) in chosen]


def _text(record: Record) -> tuple[str, str]:
    return record.input, str(record.pair or "")


def enough(records: list[Record], tokens: int) -> list[Record]:
    """A random sample with more text than a run reads, so that a huge file costs no more than a large one."""
    order = np.random.default_rng(0).permutation(len(records))
    sizes = np.cumsum([len(records[index].input) for index in order])
    return [records[index] for index in np.sort(order[: np.searchsorted(sizes, tokens * _CHARACTERS_PER_TOKEN) + 1])]


def schedule(contest: Contest, tokens: int | None, batch_size: int | None) -> tuple[int, int]:
    """The steps and their size. Left to choose, it does not go round a small file for long."""
    each = contest.tokens_each
    if batch_size and batch_size * each > (most := tokens or contest.usual_tokens):
        raise InputError(
            f"One step of {batch_size:,} examples is more than the {most:,} tokens of a whole run. Lower --batch-size, "
            "or raise --tokens."
        )
    batch_size = batch_size or min(max(4, round(_STEP_TOKENS / each)), 64, contest.examples)
    if tokens is None:
        tokens = min(contest.usual_tokens, max(_MOST_EPOCHS * contest.tokens, round(_FEWEST_STEPS * batch_size * each)))
    return math.ceil(tokens / each / batch_size), batch_size


def equal_sizes(lessons: Mapping[Architecture, dict[str, Any]], workspace: Path) -> dict[Architecture, int]:
    """The feed-forward width that brings each model to the size of the largest."""
    specs = {}
    for architecture, lesson in lessons.items():
        (folder := workspace / architecture).mkdir()
        options = checked({name: value for name, value in lesson.items() if name != "data"})
        specs[architecture] = prepare(lesson["data"], False, options, folder).student.spec
    target, widths = max(map(parameters, specs.values())), {}
    for architecture, spec in specs.items():
        steps = (target - parameters(spec)) / (parameters(_widened(spec)) - parameters(spec))
        widths[architecture] = feed_forward(spec) + _WIDTH_STEP * round(steps)
    return widths


def feed_forward(spec: ModelSpec) -> int:
    return next(iter(spec.stacks.values())).layers[0].feed_forward.width


def _widened(spec: ModelSpec) -> ModelSpec:
    def widened(layer: Any) -> Any:
        return replace(layer, feed_forward=replace(layer.feed_forward, width=layer.feed_forward.width + _WIDTH_STEP))

    stacks: dict[str, Any] = {name: replace(s, layers=tuple(map(widened, s.layers))) for name, s in spec.stacks.items()}
    return replace(spec, **stacks)
