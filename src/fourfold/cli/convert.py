"""`fourfold convert`: the options of `fourfold.convert`, and its report as a table."""

from __future__ import annotations

import shlex
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import fourfold
from fourfold.cli import options, terminal
from fourfold.cli.options import Option, count, group, real
from fourfold.errors import InputError

if TYPE_CHECKING:
    from fourfold.conversion import Converted

HELP = (
    "Turn a decoder into a causal encoder-decoder.\n\n"
    "The upper layers of a Llama, Mistral or Qwen model come to share one global cache, so that prompts are read "
    "sooner and take less memory. The result goes in the folder OUT, with a report of what was gained and lost."
)
USAGE = "MODEL OUT [--text FILE...] [--minutes N] [OPTIONS]"

OPTIONS = (
    Option("model", "A Hugging Face name or a folder.", "MODEL", form="argument"),
    Option("out", "The folder for the result.", "OUT", form="argument"),
    Option(
        "text", "Plain text, or a table of texts or chats. Default: the model writes its own.", "FILE", form="repeated"
    ),
    Option("more_text", "More files, after --text.", "FILE...", form="arguments"),
    Option("encoding", "That of the files. Default: utf-8.", "NAME"),
    Option("minutes", "The time for all of it, the report included. Default: 10.", "N", real),
    *group(
        "Shape",
        Option("boundary", "How many layers become the encoder. Default: the fewest that keep retrieval.", "N", count),
        Option("window", "Tokens for which a decoder layer keeps its own keys and values. Default: 128.", "N", count),
        Option("key_dim", "The width of the global cache's keys. Default: two and a half heads'.", "N", count),
        Option("value_dim", "The width of its values. Default: three and a half heads'.", "N", count),
    ),
    *group(
        "Running",
        *(option for option in options.LOAD if option.name == "threads"),
        Option("overwrite", "Replace a model that OUT holds.", form="flag"),
        Option("json", "Print the report as one JSON object.", form="flag"),
        *(option for option in options.PRINTING if option.name == "quiet"),
    ),
)


def run_convert(given: dict[str, Any]) -> int:
    passed = {name: value for name, value in given.items() if name not in ("more_text", "json", "quiet")}
    if more := given.get("more_text"):
        if "text" not in given:
            raise InputError(f"{more[0]!r} is one argument too many. Put --text before the files: {USAGE}")
        passed["text"] = [*given["text"], *more]
    converted = fourfold.convert(**passed)
    if "json" in given:
        from fourfold.files.jsontext import to_json

        terminal.write(to_json(asdict(converted)) + "\n")
    else:
        terminal.write(_summary(converted))
    return 0


def _summary(converted: Converted) -> str:
    report = converted.report
    perplexity, prefill, decode, cache = report.perplexity, report.prefill, report.decode, report.cache_bytes
    name = f"Perplexity, in documents of {perplexity.document_tokens:,} tokens"
    rows = [(name, perplexity.original, perplexity.converted, 2)]  # the last is the number of decimal places
    for band in report.retrieval:
        name = f"Pass keys found of {band.keys}, {band.nearest:,} to {band.farthest:,} tokens back"
        rows.append((name, band.original, band.converted, 0))
    rows += [
        (f"Prefill of {prefill.tokens:,} tokens, exact replay (tokens/s)", prefill.original, prefill.exact, 0),
        (f"Prefill of {prefill.tokens:,} tokens, window replay (tokens/s)", prefill.original, prefill.window, 0),
        ("Decoding after it (tokens/s)", decode.original, decode.converted, 1),
        ("Cache for each token (bytes, at 16 bits)", cache.original, cache.converted, 0),
        ("Windows for each sequence (bytes)", cache.original_windows, cache.converted_windows, 0),
    ]
    width = max(len(row[0]) for row in rows)
    lines = [
        f"{converted.encoder_layers} encoder layers, and {converted.decoder_layers} decoder layers with a window of "
        f"{converted.window} and one global cache of {converted.key_dim} + {converted.value_dim} values a token.",
        f"Fitted on {converted.fitted_tokens:,} tokens of {converted.text} text and distilled on "
        f"{converted.distilled_tokens:,}, in {converted.seconds / 60:.1f} minutes.",
        f"Measured in {report.precision} on {report.threads} thread{'s' * (report.threads > 1)}, with "
        f"{perplexity.tokens:,} held-out tokens scored:\n",
        f"{'':{width}}  {'Original':>11}  {'Converted':>11}  {'Ratio':>7}",
    ]
    for name, before, after, digits in rows:
        ratio = f"{after / before:.3f}x" if before else ""
        lines.append(f"{name:{width}}  {before:>11,.{digits}f}  {after:>11,.{digits}f}  {ratio:>7}".rstrip())
    folder = converted.folder
    return "\n".join(
        [*lines, f"\nReport: {folder / 'conversion.json'}", f"Use it as MODEL: {shlex.quote(str(folder))}\n"]
    )
