"""What a run may be told, checked. The names are those of `fourfold.train` and of the command's options."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any, get_args

from fourfold.errors import InputError, shown
from fourfold.families import files
from fourfold.files import readers
from fourfold.spec import Architecture
from fourfold.tasks import arguments
from fourfold.training import checks
from fourfold.training.checks import Check, number, whole

Folder = str | os.PathLike[str]

OBJECTIVES = ("mlm", "next-token", "seq2seq", "classify", "tag", "distill")
SIZES = {"tiny": (256, 4), "small": (512, 8), "base": (768, 12), "large": (1024, 24)}  # width and layers
HEAD_DIM = 64

_FOR_NEW_MODELS = ("size", "width", "layers", "feed_forward", "vocabulary", "tokenizer")
_ONLY_FOR = {
    "teacher": ("distill",),
    "temperature": ("distill",),
    "labels": ("classify", "tag"),
    "pair_column": ("classify", "next-token", "seq2seq", "distill"),
    "target_column": ("classify", "tag", "next-token", "seq2seq", "distill"),
    "span_corruption": ("seq2seq", "distill"),
    "prefix": ("seq2seq", "distill"),
}


@dataclass(frozen=True)
class Options:
    """None leaves the choice to the run, which makes it from the model and the data."""

    objective: str
    # Where the model comes from
    source: Folder | None = None
    architecture: Architecture | None = None
    config: dict[str, Any] | None = None  # of a new DeepSeek-V4.1 model. It may be given as a file or a folder
    size: str | None = None
    width: int | None = None
    layers: int | None = None
    feed_forward: int | None = None  # its inner width
    vocabulary: int | None = None
    tokenizer: Folder | None = None
    lora: int | None = None  # the rank
    teacher: Folder | None = None
    temperature: float | None = None
    # How the data is read
    column: str | None = None
    pair_column: str | None = None
    target_column: str | None = None
    labels: Sequence[str] | None = None
    prefix: str | None = None
    span_corruption: bool = False
    max_length: int | None = None
    truncate: bool = False
    format: str | None = None
    encoding: str = "utf-8"
    delimiter: str | None = None
    header_line: int | None = None
    no_quotes: bool = False
    # How it learns
    epochs: float | None = None
    steps: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    warmup: float = 0.1
    weight_decay: float = 0.01
    clip: float = 1.0
    dropout: float | None = None
    seed: int = 0
    precision: str | None = None
    validate_every: int | None = None
    # How it is carried out
    device: str | None = None
    threads: int | None = None
    pass_tokens: int | None = None
    save_every: int | None = None
    overwrite: bool = False


def checked(given: dict[str, Any]) -> Options:
    arguments.only_known("training", given, [field.name for field in fields(Options)])
    arguments.choice("objective", given.get("objective"), OBJECTIVES)
    given = {name: _CHECKS.get(name, _as_given)(name, value) for name, value in given.items() if value is not None}
    if "config" in given:
        for name in given.keys() & {"source", "architecture", "size", "width", "layers", "feed_forward"}:
            raise InputError(f"config describes the whole of a new model. Leave out {name}.")
        given["architecture"] = "causal-encoder-decoder"
    options = Options(**given)
    if (options.source is None) == (options.architecture is None):
        raise InputError(
            "Give either a model to start from (--from, or source in Python) or the architecture of a new one "
            f"({', '.join(get_args(Architecture))}), or a config."
        )
    for name in _FOR_NEW_MODELS if options.source else ("lora",):
        if name in given:
            wanted = "a new model, made with architecture" if options.source else "a model that is already trained"
            raise InputError(f"{name} is for {wanted}. Leave it out.")
    for name, objectives in _ONLY_FOR.items():
        if given.get(name) and options.objective not in objectives:
            raise InputError(f"{name} is for {' or '.join(objectives)}, not for {options.objective}. Leave it out.")
    for pair in (("epochs", "steps"), ("tokenizer", "vocabulary"), ("teacher", "vocabulary")):
        if given.keys() >= set(pair):
            raise InputError(f"{pair[0]} settles {pair[1]} too. Give only one of them.")
    if options.objective == "distill" and options.teacher is None:
        raise InputError("distill needs a teacher: a Hugging Face name or a folder.")
    return options


def _as_given(name: str, value: Any) -> Any:
    """For what is checked where it is used."""
    return value


def _one_of(*allowed: str) -> Check:
    return lambda name, value: arguments.choice(name, value, allowed)


def _labels(name: str, value: Any) -> list[str]:
    names, single = arguments.strings(value, "Each label")
    if single or len(set(names)) < max(2, len(names)):
        raise InputError(f"labels must be a list of two or more different names, not {shown(value)}.")
    return names


def _config(name: str, value: Any) -> dict[str, Any]:
    if isinstance(value, str | os.PathLike):
        path = checks.path(name, value)
        value = files.read_json(path / "config.json" if os.path.isdir(path) else path)
    if not isinstance(value, dict) or value.get("model_type") != "deepseek_v41":
        raise InputError(
            "config must be a config.json whose model_type is deepseek_v41. For any other new model, give architecture."
        )
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"config may hold only what JSON can: {error}") from None


_CHECKS: dict[str, Check] = {
    "architecture": _one_of(*get_args(Architecture)),
    "config": _config,
    "size": _one_of(*SIZES),
    "precision": _one_of("float32", "bfloat16"),
    "format": _one_of(*readers.FORMATS),
    "width": whole(HEAD_DIM, 2**14, HEAD_DIM),
    "layers": whole(2, 256),
    "feed_forward": whole(HEAD_DIM, 2**16),
    "vocabulary": whole(384, 2**20),
    "lora": whole(1, 1024),
    "max_length": whole(8, 2**20),
    "seed": whole(0, 2**63 - 1),
    "threads": checks.threads,
    "labels": _labels,
    "encoding": lambda _, value: readers.checked_encoding(value),
    "delimiter": lambda _, value: readers.checked_delimiter(value),
    "batch_size": whole(1, 2**20),
    "steps": whole(1, 10**9),
    **dict.fromkeys(("pass_tokens", "save_every", "validate_every", "header_line"), arguments.count),
    **dict.fromkeys(("epochs", "learning_rate", "temperature"), checks.positive),
    "clip": number("above 0, up to 1e30", lambda value: 0 < value <= 1e30),
    **dict.fromkeys(("warmup", "weight_decay", "dropout"), number("from 0 to below 1", lambda value: 0 <= value < 1)),
    **dict.fromkeys(("span_corruption", "truncate", "no_quotes", "overwrite"), arguments.flag),
    **dict.fromkeys(
        ("column", "pair_column", "target_column", "prefix"),
        lambda name, value: arguments.string(value, name),
    ),
}
