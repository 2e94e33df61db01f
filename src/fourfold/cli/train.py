"""`fourfold train`: the options of `fourfold.train`, a progress bar, and how to use the result."""

from __future__ import annotations

import logging
import os
import shlex
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

import fourfold
from fourfold.cli import options, terminal
from fourfold.cli.options import Option, count, group, integer, real
from fourfold.errors import InputError

if TYPE_CHECKING:
    from fourfold.training import Progress, Trained

HELP = (
    "Fine-tune a checkpoint, or train a new model.\n\n"
    "The result goes in the folder OUT. If a run stops, the same command resumes it."
)
USAGE = "OUT (--from MODEL | --architecture NAME | --config FILE) --objective NAME --data FILE [OPTIONS]"


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",")]


OPTIONS = (
    Option("out", "The folder for the result.", "OUT", form="argument"),
    Option("objective", "mlm, next-token, seq2seq, classify, tag or distill.", "NAME"),
    Option("from_", "The Hugging Face name or folder to start from.", "MODEL"),
    Option("lora", "Train a LoRA adapter of this rank, such as 16, and leave the weights as they are.", "RANK", count),
    Option("teacher", "The model that distill learns from.", "MODEL"),
    Option("temperature", "Softens the teacher's and the student's predictions. Default: 2.", "X", real),
    *group(
        "A new model",
        Option("architecture", "encoder, decoder, encoder-decoder or causal-encoder-decoder.", "NAME"),
        Option("config", "In place of --architecture and its sizes: the config.json of a DeepSeek-V4.1 model.", "FILE"),
        Option("size", "tiny (default), small, base or large.", "NAME"),
        Option("width", "A multiple of 64, in place of the size's.", "N", count),
        Option("layers", "In all, in place of the size's.", "N", count),
        Option("feed_forward", "The inner width. Default: as many weights as 4 widths without a gate.", "N", count),
        Option("vocabulary", "The size of the tokenizer that is trained on the data. Default: 32 widths.", "N", count),
        Option("tokenizer", "Borrow this model's tokenizer instead.", "MODEL"),
    ),
    *group(
        "Data",
        Option("data", "A .txt, .csv, .tsv, .jsonl or .parquet file. May be repeated.", "FILE", form="repeated"),
        Option("validation", "Default: a twentieth of the data is held out. May be repeated.", "FILE", form="repeated"),
        Option("no_validation", "Train on all the data.", form="flag"),
        Option("column", "The column of the text, prompt, source, messages or words.", "NAME"),
        Option("pair_column", "The column of a pair's second text, or of a prompt's context.", "NAME"),
        Option("target_column", "The column of the label, answer, target or tags.", "NAME"),
        Option("labels", "The labels in order, which also names numbered ones.", "A,B,...", _names),
        Option("prefix", "Put this before each source, as in 'summarize: '."),
        Option("span_corruption", "Have seq2seq restore hidden spans of the text, with no target.", form="flag"),
        Option(
            "max_length", "The most tokens in an example. Default: the model's, or 512 of running text.", "N", count
        ),
        Option("truncate", "Cut what is longer, rather than read it in windows or refuse it.", form="flag"),
        *options.READING,
    ),
    *group(
        "Learning",
        Option("epochs", "Times through the data. Default: 3, or 5 for a new model.", "X", real),
        Option("steps", "Updates, in place of --epochs.", "N", count),
        Option("batch_size", "Examples in an update, over all processes. Default: about 2,048 tokens.", "N", count),
        Option("learning_rate", "The peak. Default: by the model.", "X", real),
        Option("warmup", "The share of the steps over which the rate rises. Default: 0.1.", "X", real),
        Option("weight_decay", "Default: 0.01.", "X", real),
        Option("clip", "The largest norm of a gradient. Default: 1.", "X", real),
        Option("dropout", "Default: as the model's config says.", "X", real),
        Option("seed", "Default: 0.", "N", integer),
        Option("precision", "float32 or bfloat16. Default: bfloat16 where the hardware has it.", "NAME"),
        Option("validate_every", "Steps between validations. Default: up to ten in a run.", "N", count),
    ),
    *group(
        "Running",
        *(option for option in options.LOAD if option.name in ("device", "threads")),
        Option(
            "pass_tokens", "Tokens run at once; fewer need less memory. Default: 1,024, or 16,384 on a GPU.", "N", count
        ),
        Option("save_every", "Steps between checkpoints. Default: those of two minutes.", "N", count),
        Option("overwrite", "Replace what OUT holds, unless it is this run and unfinished.", form="flag"),
        Option("json", "Print the losses and totals as one JSON object.", form="flag"),
        *(option for option in options.PRINTING if option.name == "quiet"),
    ),
)


def run_train(given: dict[str, Any]) -> int:
    if missing := [name for name in ("objective", "data") if name not in given]:
        raise InputError(f"--{missing[0]} is missing. Usage: fourfold train {USAGE}")
    passed = {name: value for name, value in given.items() if name not in ("from_", "no_validation", "json", "quiet")}
    if "no_validation" in given and passed.setdefault("validation", False):
        raise InputError("--validation and --no-validation disagree. Give one of them.")
    leads = os.environ.get("RANK", "0") == "0"  # under torchrun
    with progress_shown(bar=leads) as show:
        trained = fourfold.train(**passed, source=given.get("from_"), on_step=show)
    if leads and "json" in given:
        from fourfold.files.jsontext import to_json

        terminal.write(to_json(asdict(trained)) + "\n")
    elif leads:
        terminal.write(_summary(trained))
    return 0


def _summary(trained: Trained) -> str:
    steps = len(trained.losses)
    lines = [
        f"Trained for {steps:,} step{'s' * (steps > 1)} on {trained.tokens:,} tokens in {_clock(trained.seconds)} "
        f"({trained.tokens / trained.seconds:,.0f} tokens/s)."
    ]
    if trained.validations:
        first, last = trained.validations[0], trained.validations[-1]
        accuracy = "" if last.accuracy is None else f", and accuracy from {first.accuracy:.1%} to {last.accuracy:.1%}"
        lines.append(f"Validation loss went from {first.loss:.4f} to {last.loss:.4f}{accuracy}.")
    model = [trained.base, "--adapter", str(trained.folder)] if trained.base else [str(trained.folder)]
    return "\n".join([*lines, f"Loss plot: {trained.folder / 'loss.svg'}", f"Use it as MODEL: {shlex.join(model)}\n"])


def _clock(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


def _describe(progress: Progress) -> str:
    return (
        f"step {progress.step:,}/{progress.steps:,}  loss {progress.loss:.4f}  "
        f"{progress.tokens_per_second:,.0f} tokens/s  {_clock(progress.seconds_left)} left"
    )


@contextmanager
def progress_shown(bar: bool) -> Iterator[Callable[[Progress], None]]:
    logged = time.monotonic()

    def write_line(progress: Progress) -> None:
        nonlocal logged
        if time.monotonic() - logged > terminal.LOG_SECONDS:
            logged = time.monotonic()
            terminal.log.info("%s", _describe(progress))

    if not (bar and sys.stderr.isatty() and terminal.log.isEnabledFor(logging.INFO)):
        yield write_line
        return
    from rich.console import Console
    from rich.progress import BarColumn
    from rich.progress import Progress as Bars

    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    with Bars(BarColumn(20), "{task.description}", console=console, transient=True, refresh_per_second=2) as bars:
        task = bars.add_task("preparing", total=None)
        yield lambda now: bars.update(task, description=_describe(now), completed=now.step, total=now.steps)
