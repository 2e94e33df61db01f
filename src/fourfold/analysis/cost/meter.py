"""Turns the work of a plan's steps into FLOPs and bytes, for one precision and cache format."""

from __future__ import annotations

import math
from dataclasses import astuple, dataclass
from typing import get_args

from fourfold.analysis.cost import mechanisms  # noqa: F401  (it registers its rules)
from fourfold.analysis.cost.blueprint import Config, blueprint
from fourfold.analysis.cost.rules import Work, row_count, work_of
from fourfold.backends import page_bytes
from fourfold.backends.base import KVFormat, Settings
from fourfold.backends.cpu.bundle import forms, precision_of
from fourfold.backends.plan import Step, Weight
from fourfold.batch import PAGE_TOKENS, Batch
from fourfold.spec import CacheRole, ModelSpec, Precision

_BYTES: dict[Precision, float] = {"float32": 4, "bfloat16": 2, "int8": 1, "int4": 0.5}


@dataclass(frozen=True)
class Cost:
    weight_flops: float = 0  # in products by weights. A multiplication and its addition are two
    attention_flops: float = 0
    weight_bytes: float = 0
    cache_bytes: float = 0

    @property
    def flops(self) -> float:
        return self.weight_flops + self.attention_flops

    @property
    def bytes(self) -> float:
        return self.weight_bytes + self.cache_bytes

    def __truediv__(self, count: float) -> Cost:
        return Cost(*(part / count for part in astuple(self)))

    def __add__(self, other: Cost) -> Cost:
        return Cost(
            self.weight_flops + other.weight_flops,
            self.attention_flops + other.attention_flops,
            self.weight_bytes + other.weight_bytes,
            self.cache_bytes + other.cache_bytes,
        )


def token_bytes(spec: ModelSpec, kv: KVFormat) -> dict[str, float]:
    """By owner, what each cache takes for a token, with its scales and padding."""
    roles = get_args(CacheRole)
    pages = {owner: page_bytes(keys, kv, role) for role in roles for owner, keys in spec.caches(role).items()}
    return {owner: page / PAGE_TOKENS if page % PAGE_TOKENS else page // PAGE_TOKENS for owner, page in pages.items()}


class Meter:
    def __init__(self, config: Config, settings: Settings) -> None:
        self.model, self.settings = blueprint(config), settings
        self._table_precision = config.precision
        self._weights: dict[int, tuple[Step, dict[str, float]]] = {}
        self.token_bytes = token_bytes(config.spec, settings.kv)

    def cost(self, step: Step, batch: Batch, work: Work | None = None) -> Cost:
        """`work` stands in for that of the step's rule."""
        if not row_count(step, batch):
            return Cost()
        work = work or work_of(step, batch)
        weights = sum(size * work.shares.get(argument, 1) for argument, size in self.weights(step).items())
        cached = sum(count * self.token_bytes.get(owner, 0) for owner, count in work.cached.items())
        return Cost(2 * work.products, 2 * work.attention, weights, cached)

    def weights(self, step: Step) -> dict[str, float]:
        """The bytes of each of a step's weights, by its argument. Padding and a product's scales are left out."""
        if id(step) not in self._weights:
            self._weights[id(step)] = step, self._sizes(step)  # kept with its step, so that the id is not reused
        return self._weights[id(step)][1]

    def _sizes(self, step: Step) -> dict[str, float]:
        sizes, stored = {}, forms(step)
        for argument, weight in step.arguments.items():
            if isinstance(weight, Weight):
                form = stored.get(argument)
                precision = self._table_precision if form == "table" else "float32"
                precision = precision_of(step, self.settings.precision) if form == "strips" else precision
                sizes[argument] = self.model.stored.get(weight.name) or math.prod(weight.shape) * _BYTES[precision]
        return sizes

    def all_weight_bytes(self) -> int:
        """A tied matrix is counted twice, since it is kept both as a table and packed for its product."""
        arrays = {
            (step.arguments[argument].name, forms(step).get(argument)): size
            for plan in self.model.plans.values()
            for step in plan
            for argument, size in self.weights(step).items()
        }
        return round(sum(arrays.values()))
