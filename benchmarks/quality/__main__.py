"""Run whatever the work folder lacks, then print the table of everything in it."""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.command import new_parser, table_head, table_row
from benchmarks.quality.cases import CASES, Case, Row
from fourfold.backends.machine import cores
from fourfold.storage import digest, folder

ENGINES = ("transformers", "float32", "int8")


def predict(task: str, engine: str, rows: list[Row], threads: int) -> list[Any]:
    if engine == "transformers":
        from benchmarks.quality import with_transformers

        return with_transformers.predict(task, CASES[task].model, rows, threads)
    from benchmarks.quality import with_fourfold

    return with_fourfold.predict(task, CASES[task].model, rows, threads, engine)


def saved(work: Path, task: str, engine: str, rows: list[Row]) -> Path:
    """Named by its rows too, so that predictions for other rows are never scored against these."""
    return work / f"{task}-{engine}-{digest(CASES[task].model, rows)[:8]}.json"


def table_lines(case: Case, rows: list[Row], predictions: dict[str, list[Any]]) -> Iterator[str]:
    same = [agreement(case, predictions.get("transformers"), predictions.get(engine)) for engine in ENGINES[1:]]
    about = [case.title, case.model.partition("/")[2], f"{len(rows):,}"]
    for name, metric in case.metrics.items():
        scores = [f"{metric(rows, predictions[engine]):.2f}" if engine in predictions else "" for engine in ENGINES]
        yield table_row(*about, name, *scores, *same)
        about, same = [""] * len(about), [""] * len(same)


def agreement(case: Case, theirs: list[Any] | None, ours: list[Any] | None) -> str:
    if not (case.decision and theirs and ours):
        return ""
    return f"{fmean(case.decision(a) == case.decision(b) for a, b in zip(theirs, ours, strict=True)):.1%}"


def main() -> None:
    parser = new_parser(__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the folder of data sets: see docs/quality.md")
    parser.add_argument("--work", type=Path, default=folder() / "quality", help="where predictions are kept")
    parser.add_argument("--tasks", nargs="+", choices=list(CASES), default=list(CASES))
    parser.add_argument("--engines", nargs="*", choices=ENGINES, default=ENGINES, help="none: only print the table")
    parser.add_argument("--again", action="store_true", help="replace the kept predictions of those tasks and engines")
    parser.add_argument("--threads", type=int, default=cores())
    options = parser.parse_args()
    if missing := [CASES[task].file for task in options.tasks if not (options.data / CASES[task].file).is_file()]:
        parser.error(f"{options.data} lacks {', '.join(missing)}.")
    options.work.mkdir(parents=True, exist_ok=True)

    lines = [table_head(["Data", "Model", "Rows", "Metric"], [*ENGINES, "Same in float32", "Same in int8"])]
    for task in options.tasks:
        rows = CASES[task].rows(options.data)
        paths = {engine: saved(options.work, task, engine, rows) for engine in ENGINES}
        for engine in options.engines:
            if options.again or not paths[engine].exists():
                began = time.process_time()
                partial = paths[engine].with_suffix(".partial")
                partial.write_text(json.dumps(predict(task, engine, rows, options.threads)))
                partial.replace(paths[engine])
                print(f"{task}, {engine}: {time.process_time() - began:.0f} s of CPU time", file=sys.stderr)
        predictions = {engine: json.loads(path.read_text()) for engine, path in paths.items() if path.exists()}
        lines += table_lines(CASES[task], rows, predictions)
    (options.work / "table.md").write_text(table := "\n".join(lines) + "\n")
    print(table, end="")


if __name__ == "__main__":
    main()
