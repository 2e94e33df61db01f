"""`fourfold check`: the report of `analysis.check`, as a table or JSON."""

from __future__ import annotations

from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from fourfold.bulk import Role
from fourfold.cli import options, terminal
from fourfold.cli.batches import BadRow
from fourfold.cli.inputs import Inputs
from fourfold.cli.options import Option, chosen

if TYPE_CHECKING:
    from fourfold.analysis.check import Report, Speed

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
    terminal.write((to_json(asdict(report)) if "json" in given else _describe(report)) + "\n")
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


def _describe(report: Report) -> str:
    def speeds(speed: Speed) -> tuple[str, ...]:
        return f"{speed.fourfold:,.0f}", f"{speed.transformers:,.0f}", f"{speed.fourfold / speed.transformers:.1f}x"

    def verdict(agrees: bool) -> str:
        return "yes" if agrees else "NO"

    table: list[tuple[str, ...]] = [
        ("head", "max error", "cosine", "KL", "top-1", "tokens/s", "theirs", "ratio", "agrees")
    ]
    for head in report.heads:
        choices = ("", "") if head.kl is None else (f"{head.kl:.1e}", f"{head.top1:.1%}")
        errors = (f"{head.max_error:.1e}", f"{head.cosine:.6f}", *choices)
        table.append((head.head, *errors, *speeds(head.speed), verdict(head.agrees)))
    if greedy := report.greedy:
        same = f"{greedy.same_tokens}/{greedy.tokens}"
        table.append(("greedy", "", "", "", same, *speeds(greedy.speed), verdict(greedy.agrees)))
    first, *widths = (max(map(len, column)) for column in zip(*table, strict=True))
    tokenizer = {True: "same token ids", False: "DIFFERENT token ids", None: "none, so the input was random ids"}
    if report.agrees:
        ending = f"They agree, as closely as {report.precision} allows."
    else:
        fix = "Please report it." if report.precision == "float32" else "Try a wider --precision."
        ending = f"They disagree by more than {report.precision} explains. {fix}"
    return "\n".join(
        [
            f"{report.source} ({report.architecture})",
            f"fourfold in {report.precision}, transformers in float32; {report.device}, threads: {report.threads}",
            "",
            *("  ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in table),
            "",
            f"Tokenizer: {tokenizer[report.same_token_ids]}.",
            ending,
        ]
    )
