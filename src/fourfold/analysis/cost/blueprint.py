"""A model with no weights: its spec, parameters and plans. Only the first look at a config imports PyTorch."""

from __future__ import annotations

import json
import math
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from fourfold import spec as specs
from fourfold import storage
from fourfold.backends import plan
from fourfold.backends.plan import Plan
from fourfold.errors import CheckpointError, Error
from fourfold.families import files, hub
from fourfold.families.checkpoint import Checkpoint, read_settings
from fourfold.spec import ModelSpec, Precision

_CODE = (
    "spec",
    "batch.py",
    "families",
    "model",
    "backends/capture.py",
    "backends/plan.py",
    "analysis/cost/blueprint.py",
)


@dataclass(frozen=True)
class Blueprint:
    spec: ModelSpec
    parameters: dict[str, int]  # how many values each stands for
    stored: dict[str, int]  # the bytes, with scales, of those that are used as the checkpoint packs them
    plans: dict[str, Plan]


@dataclass(frozen=True)
class Config:
    family: str
    spec: ModelSpec
    precision: Precision
    limit: int  # the most tokens that it is meant to read
    in_place: bool = False  # as `Checkpoint.in_place`

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Config:
        return cls(
            checkpoint.family, checkpoint.spec, checkpoint.precision, checkpoint.input_limit, checkpoint.in_place
        )


def read_config(source: str | os.PathLike[str]) -> Config:
    """From a hub name, a folder or a config file. No weights are downloaded or read."""
    path = Path(os.path.expanduser(source))
    if os.path.isfile(path):
        return _read_file(path)
    if path.suffix == ".json" and not os.path.isdir(path):
        raise CheckpointError(f"There is no file {source}. Give a model's config.json, its folder or its hub name.")
    found = read_settings(hub.locate(source if isinstance(source, str) else Path(source), hub.settings_only))
    spec = specs.from_json(found["spec"])
    limit = min(found["stated_limit"] or found["trained_length"], spec.context)
    return Config(found["family"], spec, found["precision"], limit, found["in_place"])


def _read_file(path: Path) -> Config:
    if path.name == "config.json":
        return read_config(path.absolute().parent)
    if path.suffix != ".json":
        raise CheckpointError(f"{path} is not a config. Give a model's config.json, its folder or its hub name.")
    files.read_json(path)
    try:
        with tempfile.TemporaryDirectory(prefix="fourfold-") as folder:
            copy = shutil.copyfile(path, Path(folder) / "config.json")
            return read_config(folder)
    except CheckpointError as error:
        raise CheckpointError(error.reason.replace(str(copy), str(path)).replace(folder, str(path))) from error
    except OSError as error:
        raise Error(f"Cannot copy {path} to a temporary folder: {error.strerror}. Free some space.") from error


def blueprint(config: Config) -> Blueprint:
    key = storage.digest(config.family, specs.to_json(config.spec), storage.code_digest(*_CODE))
    found = json.loads(storage.cached("blueprints", key, lambda file: file.write(_drawn(config))).read_bytes())
    plans = {program: plan.from_json(steps) for program, steps in found["plans"].items()}
    return Blueprint(config.spec, found["parameters"], found["stored"], plans)


def _drawn(config: Config) -> bytes:
    storage.log.info("Working out this model's layout. Later runs reuse the result.")
    from fourfold.backends.capture import capture
    from fourfold.families.mapped import ITEM_BYTES, stored_as
    from fourfold.families.registry import family_of
    from fourfold.model import Transformer

    model, layout = Transformer.unallocated(config.spec), family_of(config.family).layout
    plans = {program: plan.to_json(capture(model, program)[0]) for program in config.spec.programs}
    parameters, stored = {}, {}
    for name, shape in model.shapes().items():
        if not name.endswith(".engram.classes"):  # worked out from the tokenizer, not learned
            parameters[name] = math.prod(shape)
        if layout:
            names, format = layout(config.spec, name)
            each = sum(math.prod(size) * ITEM_BYTES[dtype] for _, dtype, size in stored_as(name, format, shape[-2:]))
            stored[name] = len(names) * each
    return json.dumps({"parameters": parameters, "stored": stored, "plans": plans}).encode()
