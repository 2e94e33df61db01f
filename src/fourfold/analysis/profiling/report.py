"""What `profile` finds, and its file. `--json` prints the same fields."""

from __future__ import annotations

import json
import os
import sys
from dataclasses import MISSING, asdict, dataclass, is_dataclass
from pathlib import Path
from types import NoneType, UnionType
from typing import TYPE_CHECKING, Any, get_args, get_origin, get_type_hints

from fourfold.errors import InputError
from fourfold.pages.saving import File, Page, is_page, write

if TYPE_CHECKING:
    from fourfold.analysis.profiling.comparison import Comparison

FORMAT, FORMAT_VERSION = "fourfold-profile", 1
_MOST_BYTES = 2**24  # far more than any report


@dataclass(frozen=True)
class Conditions:
    model: str
    architecture: str
    adapter: str | None
    precision: str
    kv: str
    replay: str
    speculate: str | None
    backend: str
    device: str
    threads: int
    prompts: str  # where they came from
    prompt_tokens: float  # their mean length
    max_tokens: int
    batch: int  # prompts that are submitted together
    concurrency: int  # the most sequences that one step served
    cache_state: str
    hardware: dict[str, str]
    versions: dict[str, str]


@dataclass(frozen=True)
class Latency:
    """In seconds. Each percentile is one of the samples: the smallest that that share of them do not exceed."""

    p50: float
    p95: float
    p99: float
    samples: int


@dataclass(frozen=True)
class Op:
    name: str
    runs_in: str  # "kernel", "PyTorch" or "Python"; or "backend" for a whole step, where ops cannot be timed
    seconds: float
    flops: float
    bytes: float


@dataclass(frozen=True)
class Limits:
    """This machine's, as measured, and how near a phase comes to them."""

    flops_per_second: float  # for the phase's own mix of products by weights and attention
    bytes_per_second: float  # when reading as much as one of the phase's steps does
    compute_share: float
    bandwidth_share: float
    ceiling_share: float  # the least time, if each step were held up by the tighter limit alone, over the time taken


@dataclass(frozen=True)
class Experts:
    routed: float  # the distinct ones that a layer's step used, on average
    of: int


@dataclass(frozen=True)
class Phase:
    """Sums over every run."""

    tokens: int
    steps: int
    seconds: float
    tokens_per_second: float
    flops: float
    weight_bytes: float
    cache_bytes: float
    experts: Experts | None
    limits: Limits | None  # None on a GPU, and on a processor that the kernels do not run on
    ops: tuple[Op, ...]  # the slowest first


@dataclass(frozen=True)
class Prefix:
    """The mean tokens of a prompt that came from the prefix cache, and that were run again to rebuild windows."""

    cold_cached_tokens: float
    warm_cached_tokens: float
    warm_replayed_tokens: float


@dataclass(frozen=True)
class Replay:
    length: float  # the mean tokens of a cold prompt that enter the decoder's layers
    layer_share: float  # the decoder's work on a cold prompt, in token-layers, over that of running every token
    tokens: int  # that were compared with a pass of every layer over every token
    same_tokens: int  # for which both find the same token likeliest
    max_logprob_difference: float


@dataclass(frozen=True)
class Speculation:
    drafted_tokens: int
    accepted_tokens: int
    acceptance_rate: float | None  # None: nothing was drafted


@dataclass(frozen=True)
class Profile(Page):
    conditions: Conditions
    phases: dict[str, Phase]  # "prefill", and "decode" for a model that generates
    latency: dict[str, Latency]  # "first_token_cold", "first_token_warm" and "output_token"; or else "result"
    prefix: Prefix | None
    replay: Replay | None
    speculation: Speculation | None

    def to_json(self) -> dict[str, Any]:
        return {"format": FORMAT, "format_version": FORMAT_VERSION} | asdict(self)

    def save(self, path: File, overwrite: bool = False) -> Path:
        """As JSON, which `load` reads; or as a page, if the name ends in .html."""
        if is_page(path):
            return super().save(path, overwrite)
        return write(path, json.dumps(self.to_json(), indent=1) + "\n", overwrite)

    @classmethod
    def load(cls, path: File) -> Profile:
        fix = "Give a file that `fourfold profile --output NAME.json` wrote."
        try:
            with open(os.path.expanduser(path), "rb") as file:
                data = json.loads(file.read(_MOST_BYTES))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. {fix}") from error
        except (ValueError, TypeError, RecursionError) as error:
            raise InputError(f"{path} is not JSON. {fix}") from error
        if not isinstance(data, dict) or data.get("format") != FORMAT:
            raise InputError(f"{path} is not a profile. {fix}")
        if (version := data.get("format_version")) != FORMAT_VERSION:
            raise InputError(
                f"{path} has format_version {version!r:.40}, but only {FORMAT_VERSION} can be read. Upgrade fourfold."
            )
        try:
            return _typed(cls, data, "the report")
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}. Profile the model again.") from error

    def against(self, baseline: Profile | File) -> Comparison:
        """How this differs from another report, or a saved one. Conditions that differ are logged as a warning."""
        from fourfold.analysis.profiling.comparison import compare

        return compare(baseline if isinstance(baseline, Profile) else Profile.load(baseline), self)

    def __str__(self) -> str:
        from fourfold.analysis.profiling.views import text

        return text(self)

    def html(self) -> str:
        from fourfold.analysis.profiling.views import page

        return page(self)


def _typed(kind: Any, value: Any, name: str) -> Any:
    """JSON data as the type that an annotation names."""
    origin, inner = get_origin(kind), get_args(kind)
    if origin is UnionType:
        return None if value is None and NoneType in inner else _typed(inner[0], value, name)
    if isinstance(kind, type) and is_dataclass(kind) and isinstance(value, dict):
        return kind(*(_typed(hint, value.get(key, MISSING), key) for key, hint in get_type_hints(kind).items()))
    if origin is dict and isinstance(value, dict):
        return {key: _typed(inner[1], item, f"{key:.40}") for key, item in value.items()}
    if origin is tuple and isinstance(value, list):
        return tuple(_typed(inner[0], item, name) for item in value)
    if kind is str and isinstance(value, str):
        return value
    if kind in (int, float) and type(value) in (int, kind) and 0 <= value <= sys.maxsize * 1e9:
        return value
    raise ValueError(f"{name} is {'missing' if value is MISSING else f'{value!r:.40}'}")
