"""Writes results.json, results.md and results.svg."""

import json
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks import machine
from benchmarks.cases import Case
from benchmarks.chart import render_chart
from benchmarks.comparison import Entry, Row, mean_ratio
from benchmarks.history import History
from benchmarks.runner import Runner
from benchmarks.tables import render_page


def _entry_json(row: Row, entry: Entry | None) -> dict[str, Any] | None:
    if entry is None:
        return None
    return {
        "variant": entry.variant.name,
        "median": row.case.in_unit(entry.measurement.median),
        "best": row.case.in_unit(min(entry.measurement.samples)),
        "runs": len(entry.measurement.samples),
        "batch_size": entry.measurement.batch_size,
        "peak_mb": entry.measurement.peak_mb,
        "accuracy": entry.accuracy,
        "earlier_run": entry.earlier,
        "busy_cores": entry.measurement.busy_cores,
    }


def _row_json(row: Row) -> dict[str, Any]:
    return {
        "case": row.case.name,
        "precision": row.precision,
        "unit": row.case.unit,
        "ratio": row.ratio,
        "target": row.case.target(row.precision),
        "fourfold": _entry_json(row, row.fourfold),
        "peer": _entry_json(row, row.peer),
        "transformers": _entry_json(row, row.transformers),
    }


def _medians(case: Case, history: History) -> dict[str, float | None]:
    """The latest figure of each variant that has been tried; None if it failed or was given up."""
    tried = history.measurements.get(case.name, {})
    return {variant: case.in_unit(found.median) if found.samples else None for variant, found in tried.items()}


def write_report(folder: Path, rows: Sequence[Row], runner: Runner, text_name: str) -> None:
    conditions = {
        "date": runner.began,
        "processor": machine.cpu_name(),
        "instructions": ", ".join(machine.cpu_features()),
        "threads": runner.threads,
        "system": f"{platform.system()} {platform.machine()}, Python {platform.python_version()}",
        "text": f"{text_name}, {len(runner.text):,} characters",
        "versions": runner.history.versions,
    }
    timed = [row for row in rows if not row.case.starts_a_process]
    results = {
        "conditions": conditions,
        "geometric_means": {
            precision: mean_ratio([row for row in timed if row.precision == precision])
            for precision in dict.fromkeys(row.precision for row in timed)
        },
        "rows": [_row_json(row) for row in rows],
        "every_variant": {row.case.name: _medians(row.case, runner.history) for row in rows},
    }
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.json").write_text(json.dumps(results, indent=1) + "\n", encoding="utf-8")
    (folder / "results.md").write_text(render_page(rows, conditions), encoding="utf-8")
    (folder / "results.svg").unlink(missing_ok=True)
    compared = [entry for row in timed if row.precision == "int8" for entry in (row.fourfold, row.peer) if entry]
    warning = "; some timings shared the CPU" if any(entry.measurement.busy for entry in compared) else ""
    if chart := render_chart(rows, f"{machine.cpu_name()}, {runner.threads} threads{warning}"):
        (folder / "results.svg").write_text(chart, encoding="utf-8")
