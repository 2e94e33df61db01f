"""What `check` finds. `--json` prints these fields."""

from __future__ import annotations

from dataclasses import asdict, dataclass
from typing import Any

from fourfold.pages.tables import Table

_TOKENIZER = {True: "same token ids", False: "DIFFERENT token ids", None: "none, so the input was random ids"}


@dataclass(frozen=True)
class Limits:
    """The most disagreement that a precision explains. Each head is judged by the measure that suits its output."""

    max_error: float  # a lone score; and at float32, every head
    kl: float  # probabilities
    cosine: float  # vectors


LIMITS = {
    "float32": Limits(max_error=1e-4, kl=1e-4, cosine=0.99999),
    "bfloat16": Limits(max_error=0.05, kl=0.01, cosine=0.999),
    "int8": Limits(max_error=0.1, kl=0.03, cosine=0.995),
    "int4": Limits(max_error=0.4, kl=0.5, cosine=0.9),
}


@dataclass(frozen=True)
class Speed:
    """Tokens a second, one sequence at a time."""

    fourfold: float
    transformers: float


@dataclass(frozen=True)
class HeadReport:
    head: str
    max_error: float  # the largest difference, over the largest magnitude in transformers' output
    cosine: float  # the mean over rows; for logits, once each row's mean is removed
    kl: float | None  # the mean KL divergence from transformers' probabilities, in nats
    top1: float | None  # the share of rows with the same best choice
    speed: Speed
    agrees: bool


@dataclass(frozen=True)
class GreedyReport:
    same_tokens: int  # summed over prompts, each up to its first difference
    tokens: int
    speed: Speed
    agrees: bool  # whether each first difference is a tie, as nearly as the logits' own error can tell


@dataclass(frozen=True)
class Report:
    source: str
    architecture: str
    precision: str
    kv: str
    device: str
    threads: int
    same_token_ids: bool | None  # None: the checkpoint has no tokenizer, and ran on random ids
    heads: tuple[HeadReport, ...]
    greedy: GreedyReport | None
    limits: Limits
    agrees: bool

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def __str__(self) -> str:
        setting = f"fourfold in {self.precision} (kv {self.kv}), transformers in float32"
        return "\n".join(
            [
                f"{self.source} ({self.architecture})",
                f"{setting}; {self.device}, threads: {self.threads}",
                "",
                _table(self).text(),
                "",
                f"Tokenizer: {_TOKENIZER[self.same_token_ids]}.",
                _verdict(self),
            ]
        )


def _table(report: Report) -> Table:
    def ending(part: HeadReport | GreedyReport) -> list[str]:
        ours, theirs = part.speed.fourfold, part.speed.transformers
        return [f"{ours:,.0f}", f"{theirs:,.0f}", f"{ours / theirs:.1f}x", "yes" if part.agrees else "NO"]

    rows = []
    for head in report.heads:
        choices = ("", "") if head.kl is None else (f"{head.kl:.1e}", f"{head.top1:.1%}")
        rows.append([head.head, f"{head.max_error:.1e}", f"{head.cosine:.6f}", *choices, *ending(head)])
    if greedy := report.greedy:
        rows.append(["greedy", "", "", "", f"{greedy.same_tokens}/{greedy.tokens}", *ending(greedy)])
    return Table("Head", ["max error", "cosine", "KL", "top-1", "tokens/s", "theirs", "ratio", "agrees"], rows)


def _verdict(report: Report) -> str:
    if report.agrees:
        return f"They agree, as closely as {report.precision} allows."
    if report.same_token_ids is False:
        return "They disagree on how the text is split into tokens. Please report it."
    narrow = [f"--{name}" for name in ("precision", "kv") if getattr(report, name) != "float32"]
    fix = f"Try a wider {' or '.join(narrow)}." if narrow else "Please report it."
    return f"They disagree by more than {report.precision} explains. {fix}"
