"""Runs as a trace in the JSON format of Chrome's trace events, which Perfetto opens."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from itertools import groupby, pairwise
from typing import Any

from fourfold.analysis.profiling.report import Conditions
from fourfold.analysis.profiling.runs import Run

_ENGINE = 1  # its track. Each request has one after it


def trace(runs: Sequence[Run], conditions: Conditions) -> str:
    """On one track, runs hold steps, which hold ops. On each request's own are its waits for tokens."""
    tracks = ["engine", *(f"request {index}" for index in range(len(runs[0].firsts)))]
    events = [{"name": "process_name", "ph": "M", "pid": 1, "args": {"name": f"fourfold {conditions.model}"}}]
    for number, name in enumerate(tracks, _ENGINE):
        events.append({"name": "thread_name", "ph": "M", "pid": 1, "tid": number, "args": {"name": name}})
    for track, kind, name, start, end, details in (each for run in runs for each in _slices(run)):
        # Eighths of a microsecond are exact as floats, so no rounding can make neighbours overlap.
        first, last = ((time - runs[0].start) // 125 / 8 for time in (start, end))
        times = {"ts": first, "dur": last - first}
        events.append({"name": name, "cat": kind, "ph": "X", "pid": 1, "tid": track, **times, "args": details})
    return json.dumps({"traceEvents": events, "otherData": asdict(conditions)}, separators=(",", ":"))


def _slices(run: Run) -> Iterator[tuple[int, str, str, int, int, dict[str, Any]]]:
    counts = {"prompt_tokens": run.prompt_tokens, "cached_tokens": run.cached_tokens}
    yield _ENGINE, "run", run.name, run.start, run.turns[-1].end, counts
    decoding = {id(turn) for turn, _ in run.decoding()}
    for turn in run.turns:
        for ran in turn.steps:
            sizes = {"sequences": len(ran.batch.spans), "tokens": sum(ran.batch.lengths("tokens"))}
            name = f"{'decode' if id(turn) in decoding else 'prefill'}: {ran.program}"
            yield _ENGINE, "step", name, ran.start, ran.end, sizes
            calls = zip(ran.labels, pairwise(ran.clocks), strict=True)
            for label, alike in groupby(calls, lambda call: call[0]):  # an op may be several calls
                times = [pair for _, pair in alike]
                yield _ENGINE, label.runs_in, label.name, times[0][0], times[-1][1], {}
    for index in range(len(run.firsts)):
        start, had = run.start, 0
        for turn in run.turns:
            if (has := turn.written[index]) > had:
                name = "token" if had else "first token"
                yield _ENGINE + 1 + index, "request", name, start, turn.end, {"tokens": has - had}
                start, had = turn.end, has
