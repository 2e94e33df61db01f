"""Every variant's latest measurement on this machine and text, from which the winners are chosen."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from benchmarks.cases import Case
from benchmarks.variants import VARIANTS, Variant

BUSY_CORES = 0.25  # other processes' load above which a timing is not to be trusted


@dataclass
class Measurement:
    samples: list[float] = field(default_factory=list)  # seconds for each item; empty after a failure
    run_seconds: float = 0.0
    batch_size: int | None = None
    busy_cores: float = 0.0
    peak_mb: float | None = None
    failure: str | None = None
    run: str = ""  # when the benchmark that took it began
    fastest_ever: float | None = None  # interference only adds time, so this ranks variants best
    settled: bool = False  # whether it has ever been tried on a quiet machine

    @property
    def median(self) -> float:
        return statistics.median(self.samples)

    @property
    def busy(self) -> bool:
        return self.busy_cores > BUSY_CORES


class History:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._read()

    def _read(self) -> None:
        stored = json.loads(self.path.read_text()) if self.path.exists() else {}
        self.measurements = {
            case: {variant: Measurement(**fields) for variant, fields in by_variant.items()}
            for case, by_variant in stored.get("measurements", {}).items()
        }
        self.accuracy: dict[str, dict[str, dict[str, float]]] = stored.get("accuracy", {})  # by model, then variant
        self.versions: dict[str, dict[str, str]] = stored.get("versions", {})  # by engine

    def _write(self) -> None:
        measurements = {
            case: {variant: asdict(measurement) for variant, measurement in by_variant.items()}
            for case, by_variant in self.measurements.items()
        }
        draft = self.path.with_suffix(".draft")
        draft.write_text(
            json.dumps({"measurements": measurements, "accuracy": self.accuracy, "versions": self.versions})
        )
        draft.replace(self.path)

    def get(self, case: Case, variant: Variant) -> Measurement | None:
        return self.measurements.get(case.name, {}).get(variant.name)

    def add(self, case: Case, variant: Variant, measurement: Measurement) -> None:
        self._read()  # another run may have added to the file
        fastest = min([*measurement.samples, self.cost(case, variant)])
        measurement.fastest_ever = fastest if fastest < math.inf else None
        earlier = self.get(case, variant)
        measurement.settled = not measurement.busy or (earlier is not None and earlier.settled)
        self.measurements.setdefault(case.name, {})[variant.name] = measurement
        self._write()

    def add_accuracy(self, model: str, variant: Variant, accuracy: dict[str, float]) -> None:
        self._read()
        self.accuracy.setdefault(model, {})[variant.name] = accuracy
        self._write()

    def add_versions(self, engine: str, versions: dict[str, str]) -> None:
        self._read()
        self.versions[engine] = versions
        self._write()

    def cost(self, case: Case, variant: Variant) -> float:
        measurement = self.get(case, variant)
        return measurement.fastest_ever if measurement and measurement.fastest_ever else math.inf

    def ranked(self, case: Case, variants: Iterable[Variant]) -> list[Variant]:
        """Those that have finished the case, fastest first."""
        finished = [variant for variant in variants if self.cost(case, variant) < math.inf]
        return sorted(finished, key=lambda variant: self.cost(case, variant))

    def rival_seconds(self, case: Case, variant: Variant) -> float | None:
        """How long a run takes the fastest other variant that competes in every row that this one does."""
        if variant.engine == "fourfold":
            return None
        engines = {"transformers"} if variant.engine == "transformers" else {v.engine for v in VARIANTS.values()}
        rivals = [
            other
            for other in VARIANTS.values()
            if other != variant and other.engine in engines - {"fourfold"}
            if (other.bits == 4 if variant.bits == 4 else other.bits >= variant.bits)
        ]
        runs = [self.measurements[case.name][rival.name].run_seconds for rival in self.ranked(case, rivals)]
        return next(filter(None, runs), None)
