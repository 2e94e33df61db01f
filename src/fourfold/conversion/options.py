"""What can be converted, and the shape of the result where the user fixes none."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from fourfold.errors import InputError, TaskError
from fourfold.families import Checkpoint
from fourfold.tasks.abilities import tokenizer_of
from fourfold.tasks.arguments import count, describe
from fourfold.training import checks

FAMILIES = ("llama", "mistral", "qwen2", "qwen3")

_WINDOW = 128
_KEY_HEADS, _VALUE_HEADS = 2.5, 3.5  # the global cache's widths, in those of a head
_LEAST_CONTEXT, _LEAST_WIDTH = 32, 8


@dataclass(frozen=True)
class Shape:
    boundary: int | None  # None: to be searched for
    window: int
    key_dim: int
    value_dim: int


def shape_of(checkpoint: Checkpoint, boundary: object, window: object, key_dim: object, value_dim: object) -> Shape:
    spec, source = checkpoint.spec, checkpoint.source
    if checkpoint.family not in FAMILIES or "tokens" not in spec.heads:
        kind = (
            "has no head that predicts tokens" if checkpoint.family in FAMILIES else f"is a {checkpoint.family} model"
        )
        raise TaskError(
            f"{source} {kind}, and its architecture is {spec.architecture}. Only Llama, Mistral, Qwen2 and Qwen3 "
            "language models can be converted: give one, such as HuggingFaceTB/SmolLM2-135M-Instruct."
        )
    tokenizer_of(checkpoint)
    assert spec.decoder
    sources = [layer.attention.sources[0] for layer in spec.decoder.layers]
    if len(sources) < 2 or spec.context < _LEAST_CONTEXT:
        raise TaskError(
            f"{source} has {len(sources)} layers and a context of {spec.context}. A conversion needs at least 2 and "
            f"{_LEAST_CONTEXT}: give a larger model."
        )
    fixed = None if boundary is None else _within("boundary", boundary, 1, len(sources) - 1)
    upper = sources[fixed or len(sources) // 2 :]
    reach = min(
        spec.context, max(math.inf if each.visibility.behind is None else each.visibility.behind + 1 for each in upper)
    )
    if reach < 2:
        raise TaskError(f"The upper layers of {source} see only their own token, so there is nothing to convert.")
    widest = min(int(reach) - 1, spec.context // 4)
    near = max(1, min(_WINDOW, int(reach) // 4)) if window is None else _within("window", window, 1, widest)
    dim, most = sources[0].keys.key_dim, max(_LEAST_WIDTH, 2 * spec.width)
    widths = (
        min(most, 16 * math.ceil(heads * dim / 16)) if asked is None else _within(name, asked, _LEAST_WIDTH, most)
        for name, asked, heads in (("key_dim", key_dim, _KEY_HEADS), ("value_dim", value_dim, _VALUE_HEADS))
    )
    return Shape(fixed, near, *widths)


def _within(name: str, value: object, least: int, most: int) -> int:
    if not least <= (number := count(name, value)) <= most:
        raise InputError(f"For this model, {name} must be from {least} to {most}, not {number}.")
    return number


def text_files(text: object) -> list[Path]:
    if text is None:
        return []
    items = text if isinstance(text, Iterable) and not isinstance(text, str | bytes) else [text]
    paths = [checks.path("Each text", item) for item in items]
    for path in paths:
        if not os.path.exists(path) or path.is_dir():
            raise InputError(f"The text {describe(str(path))} is not a file. Give the names of files that hold text.")
    return paths
