"""Timers on the wall clock."""

from collections.abc import Callable
from time import perf_counter
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:  # the peers' environments have no fourfold
    from fourfold import Model

T = TypeVar("T")


def timed(call: Callable[..., T], *arguments: Any, **options: Any) -> tuple[float, T]:
    """The seconds that a call takes, and its result."""
    start = perf_counter()
    result = call(*arguments, **options)
    return perf_counter() - start, result


def generation_seconds(model: "Model", prompt: list[int], count: int) -> float:
    """For exactly `count` greedy tokens, the prompt's prefill included."""
    return timed(model.generate, prompt, min_tokens=count, max_tokens=count, temperature=0)[0]


def step_seconds(model: "Model", prompt: list[int], steps: int) -> float:
    """For each decoding step. A long prompt should be in the prefix cache, or its prefill's variation swamps this."""
    return (generation_seconds(model, prompt, 1 + steps) - generation_seconds(model, prompt, 1)) / steps
