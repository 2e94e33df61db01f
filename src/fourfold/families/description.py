"""The slow half of opening a checkpoint: its configs read with transformers' defaults, down to plain JSON data."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from fourfold.errors import CheckpointError, Error
from fourfold.families import files, sentence
from fourfold.families.family import Config, require, unsupported
from fourfold.families.heads import narrow
from fourfold.families.registry import family_of
from fourfold.families.validation import LARGEST, validate
from fourfold.families.weights import Stored
from fourfold.spec import Head, ModelSpec, to_json

_MOST_LAYERS = 1024
_LAYER_COUNTS = (
    *("num_hidden_layers", "n_layer", "n_layers", "num_layers", "num_decoder_layers"),
    *("encoder_layers", "decoder_layers"),
)
_SIZES = (
    *("vocab_size", "hidden_size", "n_embd", "dim", "d_model", "head_dim", "d_kv", "intermediate_size", "d_ff"),
    *("num_attention_heads", "num_key_value_heads", "n_head", "n_heads", "num_heads", "encoder_attention_heads"),
    *("decoder_attention_heads", "max_position_embeddings", "n_positions", "num_labels"),
)
_TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id", "decoder_start_token_id", "forced_eos_token_id")
_NOT_GENERATION = ("_", "transformers_version", "use_cache", "output_", "return_dict")


def describe(folder: Path, modules: list[sentence.Module], weights: bool = True) -> dict[str, Any]:
    """The fields of a Checkpoint that follow from the configs. Without `weights`, the architectures are believed."""
    model_folder = modules[0][1]
    raw = read_config(model_folder)
    family = family_of(raw.get("model_type"))
    with blaming(model_folder):
        config = with_defaults(raw) if family.names else SimpleNamespace(**raw)
        spec = family.translate(config)
        validate(spec)
        require(config, is_causal=spec.decoder is not None)
    stored = Stored(family, model_folder) if weights and not family.layout else None
    with blaming(folder):
        if family.names:
            spec = narrow(spec, raw.get("architectures") or [], stored, embeds=len(modules) > 1)
        if "embedding" not in spec.heads:
            spec = replace(spec, heads=spec.heads | {"embedding": _embedding_head(spec, modules, raw["model_type"])})
        validate(spec)
        table = [stored.tensors[name].dtype for name in stored.find("tokens")] if stored else []
        dtype = str(raw.get("dtype") or raw.get("torch_dtype") or table)
        return {
            "family": raw["model_type"],
            "spec": to_json(spec),
            "precision": "bfloat16" if "bfloat16" in dtype else "float32",
            "stated_limit": _stated_limit(modules),
            "trained_length": raw.get("n_positions", 512) if raw["model_type"] in ("t5", "mt5") else spec.context,
            "generation": _generation(model_folder, raw, config, spec),
            "task_settings": _task_settings(raw),
            "labels": _labels(raw, spec),
            "padding": getattr(config, "pad_token_id", None) if spec.architecture == "decoder" else None,
            "problem_type": raw.get("problem_type"),
            "score_activation": sentence.score_activation(folder, raw),
            "pipeline": asdict(sentence.pipeline(folder, modules)),
            "in_place": family.layout is not None,
            "image_token": _image_token(raw) if family.layout else None,
        }


def read_config(folder: Path) -> dict[str, Any]:
    if not files.has(folder, "config.json"):
        raise CheckpointError(f"{folder} has no config.json. Give a model's folder.")
    if files.has(folder, "adapter_config.json"):  # transformers would apply it, but only if PEFT is installed
        raise CheckpointError(
            f"{folder} holds both a model and an adapter. Move the adapter's files to a folder of their own, "
            "and give that as `adapter` if it should be applied."
        )
    raw = files.read_json(folder / "config.json")
    family = family_of(raw.get("model_type"))
    if (raw.get("quantization_config") and not family.layout) or raw.get("quantization"):
        raise CheckpointError(
            f"{folder} is already quantised (its config has a quantization_config), which is not supported. "
            "Load the original, with precision='int8' if it should be small."
        )
    if raw.get("per_layer_config") and not raw["model_type"].startswith("gemma4"):  # which checks its own
        raise unsupported("per_layer_config", raw["per_layer_config"], "the same settings for every layer")
    for part in (raw, raw.get("text_config")):
        if isinstance(part, dict):
            _check_counts(part, folder)
    return raw


def _check_counts(settings: dict[str, Any], folder: Path) -> None:
    for name in _LAYER_COUNTS + _SIZES:
        if (value := settings.get(name)) is None:
            continue
        most = _MOST_LAYERS if name in _LAYER_COUNTS else LARGEST
        by_layer = name == "intermediate_size" and isinstance(value, list)  # as Gemma 3n has it
        for count in value if by_layer else [value]:
            if not (type(count) is int and 0 < count <= most):
                raise CheckpointError(f"{folder}/config.json has {name} {count!r}. Make it a count from 1 to {most}.")


@contextmanager
def blaming(folder: Path) -> Iterator[None]:
    """Configs are anyone's JSON, and both transformers and the translations raise what they happen to on nonsense."""
    try:
        yield
    except (Error, ImportError):
        raise
    except Exception as error:
        cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else " ".join(str(error).split())
        raise CheckpointError(f"The config in {folder} cannot be used: {cause}. Correct that setting.") from error


def with_defaults(raw: dict[str, Any]) -> Config:
    from transformers import CONFIG_MAPPING

    config = CONFIG_MAPPING[raw["model_type"]].from_dict(copy.deepcopy(raw))
    # T5's config now always claims to be tied. One that says otherwise must not get by without its own matrix.
    if raw.get("tie_word_embeddings") is False:
        config.tie_word_embeddings = False
    return config


def _embedding_head(spec: ModelSpec, modules: list[sentence.Module], family: str) -> Head:
    layers = tuple(map(sentence.dense, sentence.dense_folders(modules)))
    on_encoder = spec.architecture in ("encoder", "encoder-decoder")
    if family == "bart" and len(modules) > 1 and spec.decoder:  # sentence-transformers runs all of this one
        on_encoder = False
    return Head("encoder" if on_encoder else "decoder", layers, sentence.pooling(modules))


def _stated_limit(modules: list[sentence.Module]) -> int | None:
    limit = sentence.text_settings(modules).get("max_seq_length")
    if limit is not None and (type(limit) is not int or limit < 1):
        raise ValueError(f"max_seq_length is {limit!r}, not a positive count")
    return limit


def _image_token(raw: dict[str, Any]) -> int | None:
    if (token := raw.get("image_token_id")) is not None and type(token) is not int:
        raise ValueError(f"image_token_id is {token!r}, not a token's id")
    return token


def _task_settings(raw: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Some checkpoints keep notes of their own there, which are no task's settings."""
    stated = dict(raw.get("task_specific_params") or {})
    return {task: settings for task, settings in stated.items() if isinstance(settings, dict)}


def _generation(folder: Path, raw: dict[str, Any], config: Config, spec: ModelSpec) -> dict[str, Any]:
    if spec.decoder is None:
        return {}
    if files.has(folder, "generation_config.json"):
        settings = files.read_json(folder / "generation_config.json")
    else:  # older checkpoints keep these among the model's settings
        from transformers import GenerationConfig

        configs = (getattr(config, "text_config", None), config)
        settings = {
            name: value for c in configs for name in _TOKEN_IDS if (value := getattr(c, name, None)) is not None
        }
        settings |= {name: raw[name] for name in GenerationConfig().to_dict() if raw.get(name) is not None}
    if spec.architecture == "encoder-decoder" and settings.get("decoder_start_token_id") is None:
        start = getattr(config, "decoder_start_token_id", None)
        settings["decoder_start_token_id"] = getattr(config, "pad_token_id", None) if start is None else start
    return {
        name: value for name, value in settings.items() if value is not None and not name.startswith(_NOT_GENERATION)
    }


def _labels(raw: dict[str, Any], spec: ModelSpec) -> list[str]:
    head = spec.heads.get("classes") or spec.heads.get("tags")
    if head is None:
        return []
    count = head.layers[-1].width if head.layers else spec.width
    names = raw.get("id2label") or {str(index): f"LABEL_{index}" for index in range(count)}
    if set(names) != set(map(str, range(count))):
        raise ValueError(f"id2label must name each of the ids 0 to {count - 1}")
    return [str(names[str(index)]) for index in range(count)]
