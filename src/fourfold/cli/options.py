"""Every option, declared once. `--max-tokens` is the Python argument `max_tokens`.

An option that is not given is not passed on, so defaults and ranges stay with the library.
"""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from fourfold.files.readers import FORMATS, checked_delimiter, checked_encoding


@dataclass(frozen=True)
class Option:
    name: str
    help: str
    metavar: str = "TEXT"
    parse: Callable[[str], Any] = str  # a ValueError from it is a usage error
    form: Literal["value", "repeated", "flag", "switch", "argument", "arguments"] = "value"  # a switch has --no-NAME
    short: str | None = None
    panel: str = "Task"

    @property
    def spellings(self) -> list[str]:
        dashed = self.name.rstrip("_").replace("_", "-")  # a keyword, such as from_, ends in one
        long = f"--{dashed}/--no-{dashed}" if self.form == "switch" else f"--{dashed}"
        return [long, f"-{self.short}"] if self.short else [long]

    @property
    def usage(self) -> str:
        if self.form in ("argument", "arguments"):
            return self.metavar
        return ", ".join(self.spellings) + ("" if self.form in ("flag", "switch") else f" {self.metavar}")


def chosen(options: Iterable[Option], given: Mapping[str, Any]) -> dict[str, Any]:
    return {option.name: given[option.name] for option in options if option.name in given}


def group(panel: str, *options: Option) -> tuple[Option, ...]:
    return tuple(replace(option, panel=panel) for option in options)


def _number(kind: Callable[[str], Any], description: str, least: int | None = None) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if least is None or kind(text) >= least:
                return kind(text)
        except ValueError:
            pass
        raise ValueError(f"{text!r} is not {description}.")

    return parse


integer = _number(int, "a whole number")
count = _number(int, "a whole number of at least 1", least=1)
real = _number(float, "a number")


def token_ids(text: str) -> list[int]:
    return [integer(each) for each in text.strip().strip("[]").replace(",", " ").split()]


def _flag(name: str, help: str, short: str | None = None) -> Option:
    return Option(name, help, form="flag", short=short)


def _one_of(*choices: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text not in choices:
            raise ValueError(f"{text!r} is not one of {', '.join(choices)}.")
        return text

    return parse


def _truth_or_text(text: str) -> bool | str:
    return {"true": True, "false": False}.get(text.lower(), text)


def _path(text: str) -> Path:
    if not text:
        raise ValueError("the name is empty.")
    return Path(os.path.expanduser(text))


def _printable(text: str) -> str:
    if not text.isprintable():
        raise ValueError(f"{text!r} has characters that cannot be printed.")
    return text


def json_object(text: str) -> Any:
    """The JSON itself, or the file that holds it."""
    try:
        return json.loads(text if text.lstrip().startswith("{") else Path(text).read_bytes())
    except OSError as error:
        raise ValueError(f"cannot read {text}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"this is not JSON: {error}.") from None


MODEL = Option("model", "A Hugging Face name or a folder.", "MODEL", form="argument")

LOAD = group(
    "Loading",
    Option("precision", "float32, bfloat16, int8 or int4. Default: the checkpoint's own.", "NAME"),
    Option("device", "cpu, cuda or cuda:N. Default: a GPU if there is one.", "NAME"),
    Option("threads", "Default: the cores that this process may use.", "N", count),
    Option("backend", "native (default), reference for plain PyTorch, or triton for GPU kernels.", "NAME"),
    Option("adapter", "A LoRA adapter in PEFT's layout.", "FOLDER"),
    Option("kv", "The format of cached keys and values: float32, bfloat16, int8, fp8 or fp4.", "NAME"),
    Option("replay", "What a causal encoder-decoder runs of a prompt: exact (default), window or full.", "NAME"),
    Option(
        "prefix_cache", "Reuse shared starts of prompts: true (default), false or a folder.", "VALUE", _truth_or_text
    ),
    Option("speculate", "Guess tokens ahead: false (default), lookup, self or a draft model.", "VALUE", _truth_or_text),
    Option("cache_memory", "For cached keys and values, such as 2GB. Default: a third of memory.", "SIZE"),
    Option("prefix_memory", "How much of that the prefix cache may keep. Default: a quarter.", "SIZE"),
    Option("prefix_disk", "How much the prefix cache's folder may hold. Default: 10GiB.", "SIZE"),
    _flag("shard", "Share out DeepSeek-V4.1's experts and tables among the processes of torchrun."),
)

GENERATION = group(
    "Generation (defaults are the checkpoint's)",
    Option("max_tokens", "The most new tokens.", "N", integer),
    Option("min_tokens", "The fewest new tokens.", "N", integer),
    Option("temperature", "0 is greedy.", "X", real),
    Option("top_k", "Sample among this many tokens.", "N", integer),
    Option("top_p", "Sample among the likeliest tokens that sum to this.", "X", real),
    Option("min_p", "Sample among tokens at least this fraction as likely as the best.", "X", real),
    Option("seed", "Makes sampling repeatable.", "N", integer),
    Option("stop", "End before this text. May be repeated.", form="repeated"),
    Option("n", "Outputs for each input.", "N", integer, short="n"),
    Option("beams", "The width of a beam search.", "N", integer),
    Option("length_penalty", "Above 0, beam search favours longer outputs.", "X", real),
    Option("early_stopping", "End a beam search once it has enough finished outputs.", form="switch"),
    Option("repetition_penalty", "Above 1, tokens already seen are less likely.", "X", real),
    Option("frequency_penalty", "Taken from a token's logit for each time that it has been written.", "X", real),
    Option("presence_penalty", "Taken from a token's logit once it has been written.", "X", real),
    Option("logit_bias", 'Added to logits, by token id, as {"13": -100}.', "JSON", json_object),
    Option("no_repeat_ngram_size", "Never repeat a run of this many tokens.", "N", integer),
    Option("logprobs", "Report each token's log-probability, with this many alternatives.", "N", integer),
    Option("json_schema", "Write JSON that fits this schema: a file, or the JSON itself.", "SCHEMA", json_object),
    Option("cache_salt", "Share cached prefixes only with prompts that give the same."),
)

INPUT = Option(
    "input", "A .txt, .csv, .tsv, .jsonl or .parquet file, or - for standard input.", "FILE", _path, short="i"
)
COLUMN = Option("column", "The column that holds the text.", "NAME")
READING = group(
    "Input",
    Option(
        "format",
        "text (one input a line), document (all one input), csv, tsv, jsonl or parquet. Default: by the extension.",
        "NAME",
        _one_of(*FORMATS),
    ),
    Option("encoding", "Default: utf-8.", "NAME", checked_encoding),
    Option("delimiter", "Default: the one that the header uses.", "CHAR", checked_delimiter),
    Option("header_line", "The line that names the columns.", "N", count),
    _flag("no_quotes", "Quotes in the table are ordinary characters."),
)
SOURCE = group("Input", INPUT, COLUMN, *READING)

PRINTING = group(
    "Output",
    _flag("json", "Print JSON with the Python field names, one object for each input."),
    _flag("quiet", "Show no notices or progress.", short="q"),
)
BULK = group(
    "Output",
    Option(
        "output", "A .jsonl, .csv, .tsv, .parquet or .npy file. An unfinished one resumes.", "FILE", _path, short="o"
    ),
    _flag("overwrite", "Replace the output file, unless it is this job's and unfinished."),
    Option("result_prefix", "Put this before the name of each result's column.", parse=_printable),
    _flag("keep_going", "Give a bad row an error field and go on. The exit status is then 3."),
    Option("batch_size", "Inputs handed to the model, and saved, at a time.", "N", count),
)
CLUSTER = group(
    "Cluster",
    Option("ray", "Run on a Ray cluster that is already up: its address, or auto.", "ADDRESS"),
    Option("workers", "Copies of the model, each with --threads cores. Default: all that fit.", "N", count),
)
