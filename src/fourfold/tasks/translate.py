"""Translation. Each kind of model is told the languages in its own way."""

import re
from collections.abc import Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

from fourfold.engine import Engine
from fourfold.engine.options import resolve
from fourfold.errors import InputError, TaskError
from fourfold.families import Adapter, Checkpoint
from fourfold.families.files import read_first
from fourfold.tasks.abilities import require, tokenizer_of
from fourfold.tasks.chat import REPLY_TOKENS
from fourfold.tasks.documents import Instruction, cut, input_limit, rewrite
from fourfold.tasks.generate import shaped
from fourfold.tasks.languages import LETTERS, NAMES, code_of, conflicts, name_of

# An encoder-decoder gets a sentence at a time: given three at once, t5-small leaves one out about half the time.
# An instruction-tuned decoder is better with whole paragraphs. These are the longest pieces for each.
_SENTENCE_TOKENS = 160
_PASSAGE_TOKENS = 768

_PAIR = re.compile(r"translation_(\w+)_to_(\w+)")
_OTHER_MODEL = "Use a Marian model for the pair (Helsinki-NLP/opus-mt-SOURCE-TARGET) or a multilingual chat model."


def translate(
    engine: Engine,
    texts: Sequence[str],
    *,
    source: str | None = None,
    target: str | None = None,
    adapter: Adapter | None = None,
    **given: Any,
) -> list[Any]:
    checkpoint = engine.checkpoint
    require(checkpoint, "translate")
    settings = _settings(checkpoint, code_of(source, "source"), code_of(target, "target"))
    options = resolve(checkpoint, given, settings)
    chats = checkpoint.spec.architecture != "encoder-decoder"
    if chats:
        options.fallback_tokens = REPLY_TOKENS
    limit = min(input_limit(engine, options), _PASSAGE_TOKENS if chats else _SENTENCE_TOKENS)
    results = rewrite(Instruction(engine, settings.get("prefix") or "", limit), texts, options, adapter, not chats)
    return shaped([[cut(engine, result, options.max_tokens) for result in each] for each in results], options)


def _settings(checkpoint: Checkpoint, source: str | None, target: str | None) -> dict[str, Any]:
    """The generation settings for a pair of languages, with the `prefix` that goes before each text."""
    spec = checkpoint.spec
    if spec.architecture != "encoder-decoder":
        route = _route(checkpoint, source, target, " from {}", " into {}")
        return {"prefix": f"Translate this text{route}. Reply with the translation only.\n\n"}
    listed = {
        pair.groups(): settings
        for name, settings in checkpoint.task_settings.items()
        if (pair := _PAIR.fullmatch(name))
    }
    matches = [pair for pair in listed if source in (None, pair[0]) and target in (None, pair[1])]
    if len(matches) == 1:
        return listed[matches[0]]
    # flan-t5 inherited the first T5's list but follows any instruction. Its gated feed-forward tells the two apart.
    if listed and not (spec.decoder and spec.decoder.layers[0].feed_forward.gated):
        pairs = ", ".join(" to ".join(pair) for pair in listed)
        if matches:
            raise InputError(f"Give the source and target languages. {checkpoint.source} translates {pairs}.")
        raise _cannot(checkpoint, source, target, f"it was trained on {pairs}")
    if "t5" in checkpoint.family:
        return {"prefix": f"translate{_route(checkpoint, source, target, ' {}', ' to {}')}: "}
    if checkpoint.task_settings and all(name.startswith("summarization") for name in checkpoint.task_settings):
        raise _cannot(checkpoint, source, target, "its config lists summarisation as its only task")
    return {"prefix": _marian_prefix(checkpoint, source, target)}


def _route(checkpoint: Checkpoint, source: str | None, target: str | None, out_of: str, into: str) -> str:
    """The languages in words, for a model that follows instructions."""
    if target is None:
        raise InputError("Give the language to translate into, as in target='fr'.")
    tokenizer = tokenizer_of(checkpoint)
    for code in filter(None, (source, target)):
        letters = LETTERS.get(code, "")
        if letters not in tokenizer.decode(tokenizer.encode(letters, special_tokens=False)):
            raise _cannot(checkpoint, source, target, f"its vocabulary lacks the letters of {name_of(code)}")
    return (out_of.format(name_of(source)) if source else "") + into.format(name_of(target))


def _marian_prefix(checkpoint: Checkpoint, source: str | None, target: str | None) -> str:
    """Such a model has its languages built in. If it writes several, a token such as >>fr<< chooses."""
    stated = _stated_languages(checkpoint.folder)
    for asked, own in zip((source, target), stated, strict=True):
        if asked and own and conflicts(asked, own):
            raise _cannot(checkpoint, source, target, f"it was trained on {stated[0]} to {stated[1]}")
    if checkpoint.family != "marian" or stated[1] in NAMES:
        return ""
    vocabulary = tokenizer_of(checkpoint).backend.get_vocab()
    choices = {token[2:-2].lower(): token for token in vocabulary if token.startswith(">>") and token.endswith("<<")}
    if target in choices:
        return f"{choices[target]} "
    if len(choices) > 1:
        raise InputError(f"{checkpoint.source} needs one of these as the target: {', '.join(sorted(choices))}.")
    return ""


@lru_cache
def _stated_languages(folder: Path) -> tuple[str | None, str | None]:
    config = read_first(folder, "tokenizer_config.json")
    return config.get("source_lang"), config.get("target_lang")


def _cannot(checkpoint: Checkpoint, source: str | None, target: str | None, reason: str) -> TaskError:
    route = (f" from {source}" if source else "") + (f" to {target}" if target else "")
    return TaskError(
        f"{checkpoint.source} ({checkpoint.spec.architecture}) cannot translate{route}: {reason}. {_OTHER_MODEL}"
    )
