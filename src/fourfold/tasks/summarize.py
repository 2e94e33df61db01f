"""Summaries of documents of any length."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from fourfold.engine import Engine, Generation
from fourfold.engine.options import Options, resolve
from fourfold.families import Adapter, Checkpoint
from fourfold.tasks.abilities import require
from fourfold.tasks.documents import Instruction, cut, input_limit, rewrite
from fourfold.tasks.generate import shaped

_CHAT_SUMMARY_TOKENS = 512


def summarize(engine: Engine, texts: Sequence[str], *, adapter: Adapter | None = None, **given: Any) -> list[Any]:
    """A long document gives its pieces' summaries in order, summarised again only as far as `max_tokens` requires."""
    checkpoint = engine.checkpoint
    require(checkpoint, "summarize")
    settings = _settings(checkpoint)
    options = resolve(checkpoint, given, settings)
    if checkpoint.spec.architecture != "encoder-decoder":
        options.fallback_tokens = _CHAT_SUMMARY_TOKENS
    instruction = Instruction(engine, settings.get("prefix") or "", input_limit(engine, options))
    results = rewrite(instruction, texts, options, adapter)
    return shaped([[_shortened(instruction, each, options, adapter) for each in group] for group in results], options)


def _settings(checkpoint: Checkpoint) -> dict[str, Any]:
    if checkpoint.spec.architecture != "encoder-decoder":
        return {"prefix": "Summarize this text in a few sentences.\n\n"}
    if "t5" in checkpoint.family:
        return {"prefix": "summarize: "} | checkpoint.task_settings.get("summarization", {})
    return checkpoint.task_settings.get("summarization", {})


def _shortened(instruction: Instruction, result: Generation, options: Options, adapter: Adapter | None) -> Generation:
    while options.max_tokens and len(result.token_ids) > options.max_tokens:
        ((shorter,),) = rewrite(instruction, [result.text], options, adapter)
        if len(shorter.token_ids) > max(options.max_tokens, 0.8 * len(result.token_ids)):
            return cut(instruction.engine, result, options.max_tokens)  # more rounds would not end
        result = replace(shorter, prompt_tokens=result.prompt_tokens + shorter.prompt_tokens)
    return result
