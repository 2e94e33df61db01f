"""A checkpoint as the rest of the package sees it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fourfold.families.tokenizer import Tokenizer
from fourfold.spec import ModelSpec, Precision

if TYPE_CHECKING:
    from torch import Tensor

Shapes = Mapping[str, tuple[int, ...]]


@dataclass(frozen=True)
class Pipeline:
    """What sentence-transformers' files say about text on its way in and vectors on their way out."""

    normalize: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # the text, not its name
    include_prompt: bool = True  # whether the prompt's tokens are pooled
    lower_case: bool = False


@dataclass(frozen=True)
class Checkpoint:
    source: str  # as the user gave it
    folder: Path
    family: str  # the config's model_type
    spec: ModelSpec
    precision: Precision  # the checkpoint's own
    fingerprint: str  # follows the content of the config and the weights, and the code that reads them
    tokenizer: Tokenizer | None
    input_limit: int  # the most tokens that an encoder reads at once, special tokens included
    generation: dict[str, Any]  # the settings that the checkpoint states, under transformers' names
    task_settings: dict[str, dict[str, Any]]  # the config's task_specific_params
    labels: tuple[str, ...]  # of the "classes" or "tags" head
    problem_type: str | None  # the config's
    score_activation: str | None  # a cross-encoder's stated activation: "identity" or "sigmoid"
    pipeline: Pipeline

    def weights(self, shapes: Shapes) -> dict[str, Tensor]:
        """Every weight by its name in our model. One that is missing, misshapen or left over is an error."""
        raise NotImplementedError


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter in PEFT's layout."""

    source: str
    fingerprint: str

    def updates(self, shapes: Shapes) -> dict[str, tuple[Tensor, Tensor]]:
        """By the name of our Linear, float32 (down [rank, inputs], up [outputs, rank]) with the scaling in `up`."""
        raise NotImplementedError


def open_checkpoint(source: str | Path) -> Checkpoint:
    raise NotImplementedError


def open_adapter(source: str | Path, checkpoint: Checkpoint) -> Adapter:
    raise NotImplementedError
