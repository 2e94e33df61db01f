"""fourfold against the fastest peer and transformers, one row for each case and precision."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import geometric_mean

from benchmarks.cases import Case
from benchmarks.history import History, Measurement
from benchmarks.variants import VARIANTS, Variant


@dataclass(frozen=True)
class Entry:
    variant: Variant
    measurement: Measurement
    accuracy: dict[str, float]
    earlier: bool  # remembered from another run, so not measured side by side


@dataclass(frozen=True)
class Row:
    case: Case
    precision: str
    fourfold: Entry | None
    peer: Entry | None
    transformers: Entry | None

    def speedup(self, other: Entry | None) -> float | None:
        return other.measurement.median / self.fourfold.measurement.median if self.fourfold and other else None

    @property
    def ratio(self) -> float | None:
        return self.speedup(self.peer)


def mean_ratio(rows: Sequence[Row]) -> float | None:
    ratios = [row.ratio for row in rows if row.ratio]
    return geometric_mean(ratios) if ratios else None


def _row(case: Case, precision: str, history: History, run: str) -> Row:
    entries = [
        Entry(variant, found, history.accuracy.get(case.model, {}).get(variant.name, {}), found.run != run)
        for variant in VARIANTS.values()
        if (found := history.get(case, variant)) and found.samples
    ]

    def fastest(eligible: Callable[[Variant], bool]) -> Entry | None:
        # A remembered figure stands in only when its variant is the known winner and was left out of this run.
        candidates = {entry.variant: entry for entry in entries if eligible(entry.variant)}
        winner = history.ranked(case, candidates)[:1]
        current = [entry for entry in candidates.values() if not entry.earlier or entry.variant in winner]
        return min(current, key=lambda entry: entry.measurement.median, default=None)

    ours = fastest(lambda variant: (variant.engine, variant.weights) == ("fourfold", precision))
    return Row(
        case,
        precision,
        fourfold=ours if ours and not ours.earlier else None,
        peer=fastest(lambda variant: variant.engine != "fourfold" and variant.competes_at(precision)),
        transformers=fastest(lambda variant: variant.engine == "transformers"),
    )


def compare(cases: Sequence[Case], precisions: Sequence[str], history: History, run: str) -> list[Row]:
    return [
        _row(case, precision, history, run)
        for precision in precisions
        for case in cases
        if precision in case.precisions
    ]
