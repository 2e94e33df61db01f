"""Our own checkpoints: the config holds the spec itself, and the tensors have the model's names."""

from typing import Any

from fourfold.errors import CheckpointError
from fourfold.families.family import Config, Family
from fourfold.spec import ModelSpec, from_json, to_json

FORMAT_VERSION = 1


def config_for(spec: ModelSpec) -> dict[str, Any]:
    """What `config.json` must hold for this model."""
    return {"model_type": "fourfold", "format_version": FORMAT_VERSION, "spec": to_json(spec)}


def own(config: Config) -> ModelSpec:
    if (version := getattr(config, "format_version", None)) != FORMAT_VERSION:
        raise CheckpointError(
            f"This checkpoint has format_version {version!r}, but only {FORMAT_VERSION} can be read. Upgrade fourfold."
        )
    return from_json(config.spec)


OWN = Family(own, names=None)
