"""Two profiles side by side."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass
from typing import Any

from fourfold.analysis.profiling.report import Profile
from fourfold.analysis.profiling.views import LATENCIES
from fourfold.pages import tables
from fourfold.pages.tables import Table

_LEAST_SHARE = 0.02  # of a phase's time in either report, for an op to be listed
_SHOWN: dict[str, Callable[[float], str]] = {
    "seconds": tables.duration,
    "tokens/s": "{:,.1f}".format,
    "bytes": tables.size,
    "flops": lambda value: tables.metric(value, "FLOP"),
    "share": "{:.0%}".format,
}

log = logging.getLogger("fourfold")


@dataclass(frozen=True)
class Change:
    name: str
    unit: str
    baseline: float | None  # None: that report has no such figure
    current: float | None
    ratio: float | None  # current over baseline


@dataclass(frozen=True)
class Comparison:
    differences: dict[str, tuple[Any, Any]]  # the conditions that differ: the baseline's, then the current one's
    changes: tuple[Change, ...]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def tables(self) -> list[Table]:
        figures = []
        for change in self.changes:
            pair = ("-" if value is None else _SHOWN[change.unit](value) for value in (change.baseline, change.current))
            figures.append([change.name, *pair, "-" if change.ratio is None else f"{change.ratio - 1:+.1%}"])
        conditions = [[name, *map(_condition, pair)] for name, pair in self.differences.items()]
        found = [Table("Against the baseline", ["baseline", "this", "change"], figures)]
        return [Table("Conditions that differ", ["baseline", "this"], conditions), *found] if conditions else found

    def __str__(self) -> str:
        return tables.text(self.tables())


def _condition(value: object) -> str:
    return "-" if value is None else f"{value:,g}" if isinstance(value, float) else str(value)


def compare(baseline: Profile, current: Profile) -> Comparison:
    before, after = _conditions(baseline), _conditions(current)
    pairs = {name: (before.get(name), after.get(name)) for name in before | after}
    differences = {name: pair for name, pair in pairs.items() if pair[0] != pair[1]}
    if differences:
        log.warning("Warning: the two reports were made under different conditions (%s).", ", ".join(differences))
    ops = _slow_ops(baseline) | _slow_ops(current)
    old, new = ({(name, unit): value for name, unit, value in _figures(each, ops)} for each in (baseline, current))
    changes = (
        Change(*key, old.get(key), new.get(key), new[key] / old[key] if key in new and old.get(key) else None)
        for key in new | old
    )
    return Comparison(differences, tuple(changes))


def _conditions(report: Profile) -> dict[str, Any]:
    found = asdict(report.conditions)
    hardware, versions = found.pop("hardware"), found.pop("versions")
    return found | hardware | {f"{name} version": version for name, version in versions.items()}


def _slow_ops(report: Profile) -> set[tuple[str, str]]:
    phases = report.phases.items()
    return {(name, op.name) for name, phase in phases for op in phase.ops if op.seconds >= _LEAST_SHARE * phase.seconds}


def _figures(report: Profile, ops: set[tuple[str, str]]) -> Iterator[tuple[str, str, float]]:
    for name, phase in report.phases.items():
        tokens = max(1, phase.tokens)
        yield f"{name}: tokens a second", "tokens/s", phase.tokens_per_second
        yield f"{name}: work for a token", "flops", phase.flops / tokens
        yield f"{name}: memory touched for a token", "bytes", (phase.weight_bytes + phase.cache_bytes) / tokens
        if phase.limits:
            yield f"{name}: of the ceiling", "share", phase.limits.ceiling_share
    for name, latency in report.latency.items():
        for percentile in ("p50", "p95", "p99"):
            yield f"{LATENCIES.get(name, name)}: {percentile}", "seconds", getattr(latency, percentile)
    if report.speculation and report.speculation.acceptance_rate is not None:
        yield "drafted tokens accepted", "share", report.speculation.acceptance_rate
    for name, phase in report.phases.items():
        for op in phase.ops:
            if (name, op.name) in ops:
                yield f"{name}, for a token: {op.name}", "seconds", op.seconds / max(1, phase.tokens)
