"""Adds recorded turns up into a phase: time by op, the work that was done, and the share of the machine's limits."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean

import numpy as np

from fourfold.analysis.cost import mechanisms
from fourfold.analysis.cost.meter import Cost, Meter
from fourfold.analysis.profiling.recorder import Label, Ran, step_name
from fourfold.analysis.profiling.report import Experts, Limits, Op, Phase
from fourfold.analysis.profiling.runs import Turn
from fourfold.backends import default_kv
from fourfold.backends.cpu import limits, target
from fourfold.backends.plan import Step
from fourfold.batch import Batch

Costs = dict[str, Cost]  # of one step, by the op's name


def phase(turns: Sequence[Turn], tokens: int, meter: Meter, outside: str) -> Phase:
    """`outside` names the time that is in no op."""
    steps = [ran for turn in turns for ran in turn.steps]
    seconds, by_step = sum(turn.end - turn.start for turn in turns) / 1e9, costs_of(steps, meter)
    by_op: Costs = defaultdict(Cost)
    for name, cost in (each for costs in by_step for each in costs.items()):
        by_op[name] += cost
    times = _times(steps)
    times[Label(outside, "Python")] = max(0, seconds - sum(times.values()))
    ops = [Op(*label, time, by_op[label.name].flops, by_op[label.name].bytes) for label, time in times.items()]
    routed = [(used, step.arguments["gate"].shape[0]) for ran in steps for step, used in _experts(ran, meter) if used]
    total = sum(by_op.values(), Cost())
    return Phase(
        tokens=tokens,
        steps=len(steps),
        seconds=seconds,
        tokens_per_second=tokens / seconds,
        flops=total.flops,
        weight_bytes=total.weight_bytes,
        cache_bytes=total.cache_bytes,
        experts=Experts(fmean(used for used, _ in routed), max(count for _, count in routed)) if routed else None,
        limits=limits_of(by_step, seconds, meter) if meter.settings.device == "cpu" and target.supported() else None,
        ops=tuple(sorted(ops, key=lambda op: -op.seconds)),
    )


def costs_of(steps: Sequence[Ran], meter: Meter) -> list[Costs]:
    found, known = [], {}
    for ran in steps:
        tables = zip(ran.batch.spans, ran.pages, strict=False)
        batch = Batch(
            [replace(span, pages=own, source_pages=source) for span, (own, source) in tables] or ran.batch.spans
        )
        routed = {id(step): used for step, used in _experts(ran, meter)}
        key = ran.program, _shape(batch), tuple(routed.values())
        if key not in known:  # every repeat has the same steps
            known[key] = costs = defaultdict[str, Cost](Cost)
            for step in ran.plan or meter.model.plans[ran.program]:
                work = mechanisms.experts(step, batch, routed[id(step)]) if id(step) in routed else None
                costs[step_name(step)] += meter.cost(step, batch, work)
        found.append(dict(known[key]))
    return found


def limits_of(steps: Sequence[Costs], seconds: float, meter: Meter) -> Limits:
    """A step takes at least the longer of its multiplications at their peak rates, and one read of what it touches."""
    totals = [sum(costs.values(), Cost()) for costs in steps]
    computing = [sum(_least_seconds(name, cost, meter) for name, cost in costs.items()) for costs in steps]
    reading = [cost.bytes / limits.bytes_per_second(round(cost.bytes), meter.settings.threads) for cost in totals]
    total = sum(totals, Cost())
    return Limits(
        flops_per_second=total.flops / sum(computing),
        bytes_per_second=total.bytes / sum(reading),
        compute_share=sum(computing) / seconds,
        bandwidth_share=sum(reading) / seconds,
        ceiling_share=sum(map(max, computing, reading)) / seconds,
    )


def _least_seconds(name: str, cost: Cost, meter: Meter) -> float:
    """At the peak rate of the instructions that the kernels use for this op's weights, and for the cache."""
    settings = meter.settings
    weights: str = target.host().format_for(settings.precision)
    keys = settings.kv
    if meter.model.stored:  # used as the checkpoint packs them: only rounded inputs let experts use integers
        weights, keys = "int8" if name == "experts" and weights != "float32" else "float32", "float32"
    elif keys not in ("float32", "bfloat16"):  # a narrower cache is widened to 16 bits
        keys = default_kv("int8", "cpu")
    work = (cost.weight_flops, weights), (cost.attention_flops, keys)
    return sum(flops / limits.flops_per_second(format, settings.threads) for flops, format in work if flops)


def _shape(batch: Batch) -> tuple[object, ...]:
    """All that a step's cost depends on, but for its routes."""
    spans = batch.spans
    distinct = len({page for span in spans for page in (*span.pages, *span.source_pages)}) if len(spans) > 1 else 0
    return distinct, *((at.start, at.stop, at.read, at.source_length, at.needed, at.floors) for at in spans)


def _experts(ran: Ran, meter: Meter) -> Iterator[tuple[Step, int]]:
    """Each "experts" step, and how many of them its rows chose."""
    if ran.routes:
        steps = [step for step in ran.plan or meter.model.plans[ran.program] if step.op == "experts"]
        for step, routes in zip(steps, ran.routes, strict=True):
            chosen = routes[:, : routes.shape[1] // 2]
            yield step, len(np.unique(chosen[chosen >= 0]))


def _times(steps: Sequence[Ran]) -> dict[Label, float]:
    times: Counter[Label] = Counter()
    for ran in steps:
        if not ran.labels:
            times[Label(f'the program "{ran.program}"', "backend")] += ran.end - ran.start
        for label, time in zip(ran.labels, np.diff(ran.clocks).tolist(), strict=True):
            times[label] += time
    return {label: time / 1e9 for label, time in times.items()}
