"""`fourfold compare`: the options of `fourfold.compare`, a progress bar, and its table."""

from __future__ import annotations

from typing import Any

from fourfold.cli import options, terminal, train
from fourfold.cli.options import Option, count, group, integer, real
from fourfold.errors import InputError

HELP = (
    "Find which architecture suits your data.\n\n"
    "Trains each one that can do the task at equal parameters and tokens, over several seeds, and reports quality, "
    "speed and cache size with a recommendation. The defaults take a few minutes on two cores."
)
USAGE = "--task NAME --data FILE [OPTIONS]"


def _of_train(*names: str) -> list[Option]:
    return [option for name in names for option in train.OPTIONS if option.name == name]


OPTIONS = (
    Option("task", "classify, language-model or translate.", "NAME"),
    Option(
        "architectures", "Default: all that can do the task.", "A,B,...", lambda text: text.replace(",", " ").split()
    ),
    *group(
        "Data",
        *_of_train("data"),
        Option("validation", "Default: a tenth of the data is held out. May be repeated.", "FILE", form="repeated"),
        Option("column", "The column of the text, or of the source.", "NAME"),
        Option("pair_column", "The column of a pair's second text.", "NAME"),
        Option("target_column", "The column of the label, or of the translation.", "NAME"),
        *_of_train("labels"),
        Option("max_length", "The most tokens in an example. Default: 512, or 256 of running text.", "N", count),
        *options.READING,
    ),
    *group(
        "Budget",
        Option("tokens", "The text that each run reads. Default: up to 160,000 to 300,000, by the task.", "N", count),
        Option("seeds", "Runs for each architecture. Default: 3.", "N", count),
        Option("seed", "The first run's. Default: 0.", "N", integer),
        Option("width", "A multiple of 64. Default: 128.", "N", count),
        Option("layers", "In all. Default: 4.", "N", count),
        *_of_train("vocabulary"),
        Option("batch_size", "Examples in an update. Default: about 512 tokens.", "N", count),
        Option("learning_rate", "The peak. Default: as train chooses for each architecture.", "X", real),
        Option("dropout", "Default: 0.", "X", real),
        *_of_train("device", "threads"),
    ),
    *group(
        "Output",
        Option("output", "Write a page of plots.", "FILE.html", short="o"),
        Option("keep", "Keep the trained models in this folder. The same command then resumes.", "FOLDER"),
        Option("overwrite", "Replace an output that is not a page of ours, and kept models.", form="flag"),
        Option("json", "Print the comparison as one JSON object.", form="flag"),
        *_of_train("quiet"),
    ),
)


def run_compare(given: dict[str, Any]) -> int:
    if missing := [name for name in ("task", "data") if name not in given]:
        raise InputError(f"--{missing[0]} is missing. Usage: fourfold compare {USAGE}")
    from fourfold.analysis.comparison import Comparison, compare
    from fourfold.files.jsontext import to_json
    from fourfold.pages.saving import Unsaved

    def show(comparison: Comparison) -> None:
        terminal.write(f"{to_json(comparison.to_json()) if 'json' in given else comparison}\n")

    passed = {name: value for name, value in given.items() if name not in ("json", "quiet")}
    try:
        with train.progress_shown(bar=True) as on_step:
            comparison = compare(**passed, on_step=on_step)
    except Unsaved as error:
        show(error.result)
        raise
    show(comparison)
    if "output" in given:
        terminal.log.info("The plots are in %s.", given["output"])
    return 0
