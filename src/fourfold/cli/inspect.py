"""`fourfold inspect`: what models cost, from their configs."""

from __future__ import annotations

from typing import Any

from fourfold.cli import options, terminal
from fourfold.cli.options import Option, chosen, group
from fourfold.errors import InputError

USAGE = "MODEL... [OPTIONS]"
HELP = (
    "Show a model's parameters, FLOPs and cache by layer role.\n\n"
    "Only its config is read. Several models are shown side by side."
)
_SIZING = (
    Option("context", "Tokens in a sequence. Default: the most that every MODEL is meant to read.", "N", options.count),
    Option("batch", "Sequences held at once. Default: 1.", "N", options.count),
    Option("memory", "What it should fit in, such as 80GB or 24GiB. Default: this machine's memory.", "SIZE"),
    *(option for option in options.LOAD if option.name in ("precision", "kv", "replay")),
)
OPTIONS = (
    Option("models", "Hugging Face names, folders or config files.", "MODEL...", form="arguments"),
    *_SIZING,
    *options.PRINTING,
    *group(
        "Output",
        Option("output", "Also write a page with charts.", "FILE.html", short="o"),
        Option("overwrite", "Replace a file that is not one of these pages.", form="flag"),
    ),
)


def run_inspect(given: dict[str, Any]) -> int:
    from fourfold.analysis.cost import inspect, views
    from fourfold.files.jsontext import to_json
    from fourfold.pages import saving

    if "models" not in given:
        raise InputError("There is no MODEL. Give a Hugging Face name, a folder or a config file.")
    output, overwrite = given.get("output"), "overwrite" in given
    if output is not None:
        saving.destination(output, overwrite, endings=saving.HTML)
    found = inspect(given["models"], **chosen(_SIZING, given))
    lines = [to_json(each.to_json()) for each in found] if "json" in given else [views.text(found)]
    try:
        terminal.write("\n".join(lines) + "\n")
    finally:  # either may fail, and must not take the other with it
        if output is not None:
            saving.write(output, views.page(found), overwrite)
            terminal.log.info("The page is %s.", output)
    return 0
