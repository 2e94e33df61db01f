"""What a comparison found."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from fourfold.pages.saving import Page
from fourfold.spec import Architecture


@dataclass(frozen=True)
class Spread:
    mean: float
    deviation: float | None  # the sample's standard deviation; one value has none
    values: tuple[float, ...]


@dataclass(frozen=True)
class Gap:
    """How far one contender is behind another, in the metric's units."""

    size: float
    margin: float | None  # half of the 95% interval, from the seeds and the held-out rows; one seed gives none

    @property
    def is_clear(self) -> bool:
        return self.margin is not None and self.size > self.margin


@dataclass(frozen=True)
class Result:
    architecture: Architecture
    parameters: int
    feed_forward: int  # the inner width that gave it that many
    tokens: int  # that a run read, with special ones. An encoder-decoder reads a text to classify twice
    quality: Spread  # over the seeds
    behind_best: Gap
    speed: Spread  # the comparison's `unit` a second, over rounds of timing
    training_tokens_per_second: float  # of text
    cache_bytes: int  # of keys and values, for one request of the timed length
    losses: tuple[float, ...]  # in training, by step: the mean of the seeds


@dataclass(frozen=True)
class Recommendation:
    architecture: Architecture
    decided_by: str  # "quality", "speed", "cache", or "nothing" if no measure tells the leaders apart
    tied: tuple[Architecture, ...]  # the best, and those whose quality is within the spread of it
    text: str


@dataclass(frozen=True)
class Conditions:
    seeds: tuple[int, ...]
    width: int
    layers: int
    vocabulary: int
    steps: int
    batch_size: int
    tokens: int  # of text in a run
    training_rows: int
    held_out_rows: int
    prompt_tokens: int  # in a timed request, on average
    reply_tokens: int
    device: str
    threads: int


@dataclass(frozen=True)
class Comparison(Page):
    task: str
    metric: str
    higher_is_better: bool
    unit: str
    baseline: float  # the quality of `baseline_method`
    baseline_method: str
    results: tuple[Result, ...]
    left_out: dict[Architecture, str]  # those that cannot do the task, and why
    recommendation: Recommendation
    conditions: Conditions

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        from fourfold.analysis.comparison.report import text

        return text(self)

    def html(self) -> str:
        from fourfold.analysis.comparison.report import page

        return page(self)
