"""sentence-transformers' files: the modules that follow the model, and the settings for text on its way in."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fourfold.errors import CheckpointError
from fourfold.families import files
from fourfold.families.family import unsupported
from fourfold.spec import Activation, Dense, Pooling

# Our name, with the older layout's switch and the newer one's name, in the order that switches are concatenated.
_POOLINGS: dict[Pooling, tuple[str, str]] = {
    "first": ("pooling_mode_cls_token", "cls"),
    "max": ("pooling_mode_max_tokens", "max"),
    "mean": ("pooling_mode_mean_tokens", "mean"),
    "mean_sqrt": ("pooling_mode_mean_sqrt_len_tokens", "mean_sqrt_len_tokens"),
    "weighted_mean": ("pooling_mode_weightedmean_tokens", "weightedmean"),
    "last": ("pooling_mode_lasttoken", "lasttoken"),
}
_ACTIVATIONS: dict[str, Activation | None] = {
    "Identity": None,
    "Tanh": "tanh",
    "ReLU": "relu",
    "GELU": "gelu",
    "SiLU": "silu",
}
# The modules that may follow each one. Dropout does nothing outside training.
_FOLLOWERS = {
    "": ("Transformer",),
    "Transformer": ("Pooling",),
    "Pooling": ("Dense", "Normalize"),
    "Dense": ("Dense", "Normalize"),
    "Normalize": ("Normalize",),
}
_OVERRIDES = ("config_args", "config_kwargs", "tokenizer_args", "processor_kwargs", "processing_kwargs")


@dataclass(frozen=True)
class Pipeline:
    """What sentence-transformers' files say about text on its way in and vectors on their way out."""

    normalize: bool = False
    prompts: dict[str, str] = field(default_factory=dict)
    default_prompt: str | None = None  # the text, not its name
    include_prompt: bool = True  # whether the prompt's tokens are pooled
    lower_case: bool = False


Module = tuple[str, Path]  # its class and its folder


def modules(folder: Path) -> list[Module]:
    """The checkpoint's modules, the Transformer first. A plain checkpoint is that one alone."""
    if not files.has(folder, "modules.json"):
        return [("Transformer", folder)]
    path, found = folder / "modules.json", list[Module]()
    for entry in files.read_json(path, list) or [None]:
        name = str(entry.get("type")) if isinstance(entry, dict) else repr(entry)
        kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else None
        if kind == "Dropout":
            continue
        if kind not in _FOLLOWERS[found[-1][0] if found else ""]:
            raise CheckpointError(
                f"{path} has the module {name}, which is not supported there. Use a model that is a Transformer, "
                "then a Pooling, any Dense modules and a Normalize."
            )
        found.append((str(kind), files.inside(folder, entry.get("path", ""), path)))
    return found or [("Transformer", folder)]


def dense_folders(found: list[Module]) -> list[Path]:
    return [folder for kind, folder in found if kind == "Dense"]


def pooling(found: list[Module]) -> tuple[Pooling, ...]:
    config = _pooling_config(found)
    if "pooling_mode" not in config:
        return tuple(ours for ours, (switch, _) in _POOLINGS.items() if config.get(switch)) or ("mean",)
    ours = {name: pooling for pooling, (_, name) in _POOLINGS.items()}
    modes = config["pooling_mode"] if isinstance(config["pooling_mode"], list) else [config["pooling_mode"]]
    if not modes or not all(mode in ours for mode in modes):
        raise unsupported("pooling_mode", config["pooling_mode"], "any of " + ", ".join(ours))
    return tuple(ours[mode] for mode in modes)


def _pooling_config(found: list[Module]) -> dict[str, Any]:
    return next((files.read_json(folder / "config.json") for kind, folder in found if kind == "Pooling"), {})


def dense(folder: Path) -> Dense:
    config = files.read_json(folder / "config.json")
    if config.get("use_residual"):
        raise unsupported(f"use_residual in {folder.name}", True, "plain Dense modules")
    for setting in ("module_input_name", "module_output_name"):
        if config.get(setting) not in (None, "sentence_embedding"):
            raise unsupported(f"{setting} in {folder.name}", config[setting], "Dense modules on the pooled vector")
    function = config.get("activation_function", "torch.nn.Tanh")
    if not function.startswith("torch.") or (name := function.rpartition(".")[2]) not in _ACTIVATIONS:
        raise unsupported(f"activation_function in {folder.name}", function, "one of " + ", ".join(_ACTIVATIONS))
    return Dense(config["out_features"], config.get("bias", True), _ACTIVATIONS[name])


def text_settings(found: list[Module]) -> dict[str, Any]:
    settings = files.read_first(found[0][1], *files.SENTENCE_SETTINGS)
    for name in _OVERRIDES:
        if settings.get(name):
            raise unsupported(name, settings[name], f"no {name} in sentence_bert_config.json")
    if "message" in settings.get("modality_config", ()):
        raise unsupported("modality_config", "message", "text that is not put through a chat template")
    return settings


def pipeline(folder: Path, found: list[Module]) -> Pipeline:
    config = files.read_first(folder, "config_sentence_transformers.json")
    prompts, default = config.get("prompts") or {}, config.get("default_prompt_name")
    prompts = {name: text or "" for name, text in prompts.items()}
    if not all(isinstance(text, str) for text in prompts.values()) or default not in (None, *prompts):
        raise CheckpointError(
            f"config_sentence_transformers.json has the prompts {prompts} and the default_prompt_name {default!r}. "
            "Each prompt must be text, and the default must be one of them."
        )
    if config.get("truncate_dim"):
        raise unsupported("truncate_dim", config["truncate_dim"], "no truncate_dim, and shorten the vectors yourself")
    include_prompt = bool(_pooling_config(found).get("include_prompt", True))
    if not include_prompt and "weighted_mean" in pooling(found):
        raise unsupported("include_prompt", False, "another pooling than weightedmean, or the prompt included")
    return Pipeline(
        normalize=found[-1][0] == "Normalize",
        prompts=prompts,
        default_prompt=prompts.get(default) or None,
        include_prompt=include_prompt,
        lower_case=bool(text_settings(found).get("do_lower_case")),
    )


def score_activation(folder: Path, config: dict[str, Any]) -> str | None:
    """A cross-encoder's activation, from whichever of three places its version of the library wrote it to."""
    function = (
        files.read_first(folder, "config_sentence_transformers.json").get("activation_fn")
        or (config.get("sentence_transformers") or {}).get("activation_fn")
        or config.get("sbert_ce_default_activation_function")
    )
    if function and (name := function.rpartition(".")[2].lower()) not in ("identity", "sigmoid"):
        raise unsupported("activation_fn", function, "Identity or Sigmoid")
    return name if function else None
