"""Our own checkpoints: the config holds the spec itself, and the tensors have the model's names."""

from collections.abc import Iterator
from typing import Any

from fourfold.errors import CheckpointError
from fourfold.families.family import Config, Family
from fourfold.spec import ModelSpec, deepseek, from_json, to_json

FORMAT_VERSION = 1

_DEEPSEEK_PARTS = {
    name for name, kind in vars(deepseek).items() if getattr(kind, "__module__", "") == deepseek.__name__
}


def config_for(spec: ModelSpec) -> dict[str, Any]:
    """What `config.json` must hold for this model."""
    return {"model_type": "fourfold", "format_version": FORMAT_VERSION, "spec": to_json(spec)}


def own(config: Config) -> ModelSpec:
    if (version := getattr(config, "format_version", None)) != FORMAT_VERSION:
        raise CheckpointError(
            f"This checkpoint has format_version {version!r}, but only {FORMAT_VERSION} can be read. Upgrade fourfold."
        )
    if _DEEPSEEK_PARTS.intersection(_types(config.spec)):
        # How they fit together is checked as that family's config is read, and kernels rely on it.
        raise CheckpointError("This spec has parts of DeepSeek-V4.1. Save that model with model_type deepseek_v41.")
    return from_json(config.spec)


def _types(data: Any) -> Iterator[str]:
    if isinstance(data, dict):
        yield str(data.get("type"))
    for item in data.values() if isinstance(data, dict) else data if isinstance(data, list) else ():
        yield from _types(item)


OWN = Family(own, names=None)
