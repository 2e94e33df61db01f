"""The slow half of opening a tokenizer: transformers reads whatever files it ships, and we keep the result."""

import codecs
import json
import re
import tempfile
from pathlib import Path
from typing import Any

from fourfold.errors import CheckpointError
from fourfold.families import files

_NO_LIMIT = 10**9  # tokenizers with no limit state 1e30


def convert(paths: list[Path]) -> bytes:
    folder = paths[0].parent
    # transformers sees copies of these files and nothing else, so the result depends only on what keys the cache.
    with tempfile.TemporaryDirectory() as copies:
        for path in paths:
            if path.suffix == ".json":
                files.read_json(path)
            files.read_start(path)
            copy = Path(copies, path.relative_to(folder))
            copy.parent.mkdir(exist_ok=True)
            copy.write_bytes(path.read_bytes().removeprefix(codecs.BOM_UTF8))
        try:
            settings, backend = _load(copies)
        except Exception as error:  # the `tokenizers` library raises plain Exception
            cause = " ".join(str(error).replace(copies, str(folder)).split())
            raise CheckpointError(
                f"The tokenizer in {folder} cannot be read: {cause}. Download or save it again, with a tokenizer.json."
            ) from error
    if settings["chat_template"] is None:  # where multimodal checkpoints once kept it
        settings["chat_template"] = files.read_first(folder, "chat_template.json").get("chat_template")
    backend.no_padding()
    backend.no_truncation()
    return f"{json.dumps(settings)}\n{backend.to_str()}".encode()


def _load(folder: str) -> tuple[dict[str, Any], Any]:
    import warnings

    from transformers import AutoTokenizer, PreTrainedConfig

    raw = files.read_json(Path(folder, "config.json"))
    config = {"config": PreTrainedConfig()} if raw["model_type"] in ("fourfold", "deepseek_v41") else {}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*sacremoses")  # recommended by Marian's tokenizer, and never used by it
        loaded = AutoTokenizer.from_pretrained(folder, trust_remote_code=False, local_files_only=True, **config)
    if len(loaded) <= len(loaded.all_special_tokens):
        raise ValueError(f"none of its files is the vocabulary of a {type(loaded).__name__}")
    settings: dict[str, Any] = {
        "special_tokens": {name: str(t) for name, t in loaded.special_tokens_map.items() if not isinstance(t, list)},
        "chat_template": _one_template(loaded.chat_template),
        "uses_segments": "token_type_ids" in loaded.model_input_names,
        "max_length": int(loaded.model_max_length) if 0 < loaded.model_max_length < _NO_LIMIT else None,
        "cleans_spaces": bool(loaded.clean_up_tokenization_spaces),
        "split_special_tokens": bool(loaded.split_special_tokens),
    }
    if hasattr(loaded, "spm_source"):
        from fourfold.families.marian_tokenizer import convert_marian

        settings["marian"], backend = convert_marian(loaded)
        return settings, backend
    if not hasattr(loaded, "backend_tokenizer"):
        raise ValueError(f"{type(loaded).__name__} has no form that the `tokenizers` library can run")
    backend = loaded.backend_tokenizer
    kind = type(backend.model).__name__
    if kind == "WordPiece" and backend.model.token_to_id(backend.model.unk_token) is None:
        raise ValueError(f"its vocabulary lacks {backend.model.unk_token}, which stands for any unknown word")
    settings["cleans_spaces"] &= kind != "BPE"  # whose spaces are the text's own
    return settings, backend


def _one_template(templates: str | dict[str, str] | None) -> str | None:
    """Of several named templates, transformers uses "tool_use" when it is given tools, and otherwise "default"."""
    if not isinstance(templates, dict):
        return templates
    if not templates.keys() >= {"tool_use", "default"}:
        return templates.get("default")
    # Jinja drops a template's last newline, and the first one after a tag. "+" keeps the spaces before a tag.
    with_tools, without = (re.sub(r"\r?\n\Z", "", templates[name]) for name in ("tool_use", "default"))
    return "{% if tools is defined and tools is not none %}\n" + with_tools + "{%+ else %}\n" + without + "{%+ endif %}"
