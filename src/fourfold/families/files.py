"""The files of a checkpoint folder: which of them matter, and reading them without running anything they hold."""

from __future__ import annotations

import json
import math
import os
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fourfold.errors import CheckpointError

if TYPE_CHECKING:
    from torch import Tensor

# Each in order of preference.
WEIGHTS = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
SENTENCE_SETTINGS = tuple(f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta"))

SETTINGS = (
    *("config.json", "generation_config.json", "adapter_config.json"),
    *("modules.json", "config_sentence_transformers.json", *SENTENCE_SETTINGS),
)
VOCABULARIES = (
    *("tokenizer.json", "vocab.txt", "vocab.json", "merges.txt", "target_vocab.json", "source.spm", "target.spm"),
    *("tokenizer.model", "spiece.model", "spm.model", "sentencepiece.bpe.model"),
)
TOKENIZER = (
    *VOCABULARIES,
    *("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "chat_template.json"),
)
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"

_MOST_JSON_BYTES = 2**27  # several times the index of the largest checkpoint
_LFS_POINTER = b"version https://git-lfs"


class OnlyAdapter(CheckpointError):
    """A model was wanted, and a folder holds just an adapter for one."""

    folder: Path


def refuse_adapter(folder: Path) -> None:
    if has(folder, "adapter_config.json") and not has(folder, "config.json"):
        error = OnlyAdapter(f"{folder} has no config.json. It is an adapter: give its base model, or merge the two.")
        error.folder = folder
        raise error


def has(folder: Path, name: str) -> bool:
    """A broken link is an error. If it counted as absent, the model would run without that file's settings."""
    if os.path.isfile(path := folder / name):
        return True
    if os.path.lexists(path):
        raise CheckpointError(
            f"{path} is not a file, or links to one that is gone. Download it again, or copy it with cp -L."
        )
    return False


def present(folder: Path, names: tuple[str, ...]) -> list[Path]:
    return [folder / name for name in names if has(folder, name)]


def inside(folder: Path, name: object, named_by: Path) -> Path:
    """`folder / name`, for a name that a file gave. Links are followed: the hub's cache is made of them."""
    if not isinstance(name, str) or Path(name).anchor or ".." in Path(name).parts:
        raise CheckpointError(f"{named_by} points to {name!r}, which is not inside its folder. Correct the entry.")
    return folder / name


def unreadable(path: object, error: Exception) -> CheckpointError:
    fix = "Make it readable by this user" if isinstance(error, PermissionError) else "Download or save it again"
    return CheckpointError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}. {fix}.")


def read_start(path: Path, size: int = len(_LFS_POINTER)) -> bytes:
    """Refuses a file that is missing, or that only stands in for its content."""
    try:
        with path.open("rb") as file:
            start = file.read(size)
    except (OSError, ValueError) as error:
        raise unreadable(path, error) from error
    if start.startswith(_LFS_POINTER):
        raise CheckpointError(f"{path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in its folder.")
    return start


def read_json(path: Path, kind: type = dict) -> Any:
    if len(content := read_start(path, _MOST_JSON_BYTES)) == _MOST_JSON_BYTES:
        raise CheckpointError(f"{path} is far too large to be a file of settings. Check that it is the right one.")
    try:
        data = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}. Correct it, or download it again.") from error
    if not isinstance(data, kind):
        raise CheckpointError(f"{path} must hold a JSON {'object' if kind is dict else 'array'}. Correct it.")
    return data


def read_first(folder: Path, *names: str) -> dict[str, Any]:
    """The first of those JSON files that exists, or no settings."""
    return next((read_json(path) for path in present(folder, names)), {})


def weight_files(folder: Path, names: tuple[str, ...] = WEIGHTS) -> list[Path]:
    if not (found := present(folder, names)):
        raise CheckpointError(f"{folder} has no weights. It needs one of {', '.join(names)}.")
    files = found[:1]
    if (index := found[0]).suffix == ".json":
        shards = read_json(index).get("weight_map")
        if not isinstance(shards, dict) or not shards:
            raise CheckpointError(f"{index} has no weight_map. Download or save the checkpoint again.")
        named = {repr(name): name for name in shards.values()}  # a hundred thousand tensors may share a few files
        files = sorted({inside(folder, name, index) for name in named.values()})
    for path in files:
        read_start(path)
    return files


def read_tensors(path: Path) -> dict[str, Tensor]:
    """A file's tensors, mapped rather than read where its format allows."""
    import safetensors.torch
    import torch

    try:
        if path.suffix == ".safetensors":
            return safetensors.torch.load_file(path)
        tensors = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except Exception as error:  # a damaged pickle can raise nearly anything
        # PyTorch's own message suggests turning the protection off.
        cause = "it is not a plain file of tensors" if "weights_only" in str(error) else str(error) or "it ends early"
        raise CheckpointError(
            f"{path} is truncated, damaged or unsafe to load: {cause}. Download it again, or save it as safetensors."
        ) from error
    if not isinstance(tensors, dict) or not all(type(k) is str and torch.is_tensor(v) for k, v in tensors.items()):
        raise CheckpointError(f"{path} is not a table of named tensors. Save the model with save_pretrained.")
    return {name: tensor.detach() for name, tensor in tensors.items()}


def refuse_not_finite(name: str, tensor: Tensor) -> None:
    """One such weight spoils every output. Only a bias has a use for minus infinity, so only the largest is tested."""
    if tensor.is_floating_point() and tensor.element_size() > 1 and tensor.numel() and not tensor.max() < math.inf:
        raise CheckpointError(
            f"{name} holds NaN or infinity. The file is damaged, or its training diverged: use another copy."
        )
