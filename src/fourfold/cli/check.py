"""`fourfold check`: the report of `analysis.check`, as a table or JSON."""

from __future__ import annotations

from typing import Any

from fourfold.bulk import Role
from fourfold.cli import options, terminal
from fourfold.cli.batches import BadRow
from fourfold.cli.inputs import Inputs
from fourfold.cli.options import Option, chosen

DISAGREES = 4

HELP = (
    "Compare a checkpoint here with transformers.\n\n"
    f"Reports agreement and speed. The exit status is {DISAGREES} if they differ by more than the precision explains."
)
_LOAD = tuple(option for option in options.LOAD if option.name != "adapter")
_TEXTS = Option("texts", "The text to compare on. Default: a built-in sample.", "TEXT", form="arguments")
OPTIONS = (options.MODEL, _TEXTS, *options.SOURCE, *options.PRINTING, *_LOAD)


def run_check(given: dict[str, Any]) -> int:
    from fourfold.analysis.check import check
    from fourfold.files.jsontext import to_json

    report = check(given["model"], given_texts(given), **chosen(_LOAD, given))
    terminal.write(f"{to_json(report.to_json()) if 'json' in given else report}\n")
    return 0 if report.agrees else DISAGREES


def given_texts(given: dict[str, Any]) -> list[str] | None:
    """Those of the arguments or of a file. None if neither was given."""
    if not given.keys() & {option.name for option in (_TEXTS, *options.SOURCE)}:
        return None
    inputs = Inputs([Role("text", ("text",))], given)
    rows = list(inputs.rows())
    if bad := next((row for row in rows if row.problem), None):
        raise BadRow(bad)
    return inputs.texts(rows).get("text", [])
