"""What a run reports: as it goes, and when it ends."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Validation:
    step: int  # 0 is before any training
    loss: float  # the mean over the targets
    accuracy: float | None = None  # for classes and tags


@dataclass(frozen=True)
class Progress:
    step: int
    steps: int
    loss: float
    tokens_per_second: float
    seconds_left: float
    validation: Validation | None  # the latest


@dataclass
class History:
    losses: list[float] = field(default_factory=list)  # one for each step
    validations: list[Validation] = field(default_factory=list)
    tokens: int = 0  # that the model has read in training
    seconds: float = 0.0  # in training steps, without validation and saving


@dataclass(frozen=True)
class Trained:
    """A finished run. Load `folder` as a model, or if `base` is set, as an adapter on that."""

    folder: Path
    base: str | None
    losses: tuple[float, ...]
    validations: tuple[Validation, ...]
    tokens: int
    seconds: float
