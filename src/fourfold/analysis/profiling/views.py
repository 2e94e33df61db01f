"""A profile as text and as a page."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from html import escape

from fourfold.analysis.profiling.report import Limits, Op, Phase, Profile
from fourfold.pages import charts, shell, tables
from fourfold.pages.charts import Axis
from fourfold.pages.tables import Table, duration, metric, size

LATENCIES = {
    "first_token_cold": "first token, cold",
    "first_token_warm": "first token, warm prefix",
    "output_token": "each later token",
    "result": "result",
}
_LEAST_SHARE = 0.01  # of a phase's time, for an op to have a row of its own
_STYLE = """
.columns { grid-template-columns: repeat(auto-fit, minmax(min(520px, 100%), 1fr)); }
td { white-space: pre; }
.words-2 :is(td, th) { padding: 4px 0 4px 10px; font-size: 12px; }
.words-2 tr > :first-child { padding-left: 0; }
"""


def text(report: Profile) -> str:
    ops = (_ops(name, phase) for name, phase in report.phases.items())
    shown = tables.text([_phases(report), _latency(report), *_reuse(report), *ops])
    return "\n".join([*_heading(report), "", shown])


def page(report: Profile, more: Sequence[Table] = ()) -> str:
    title, *conditions = _heading(report)
    roofline = _roofline(report)
    left = [_phases(report).html(), *(table.html() for table in _reuse(report))]
    right = [f'<section class="card"><h2>Against the limits</h2>{roofline}</section>' if roofline else ""]
    right.append(_latency(report).html())
    ops = [_ops(name, phase).html(_op_bars(phase)) for name, phase in report.phases.items()]
    body = [
        f'<header><h1>{escape(title)}</h1><p class="muted">{"<br>".join(map(escape, conditions))}</p></header>',
        *(table.html() for table in more),
        f'<div class="columns"><div>{"".join(left)}</div><div>{"".join(right)}</div>{"".join(ops)}</div>',
    ]
    return shell.document(f"Profile of {title}", "\n".join(body), style=charts.STYLE + _STYLE)


def _heading(report: Profile) -> list[str]:
    at = report.conditions
    model = [at.precision, f"kv {at.kv}", f"{at.backend} on {at.device}", f"threads {at.threads}"]
    model += [f"replay {at.replay}"] * bool(report.replay)
    model += [f"{name} {value}" for name, value in (("speculate", at.speculate), ("adapter", at.adapter)) if value]
    written = f", then {at.max_tokens} new" if at.max_tokens else ""
    return [
        f"{at.model} ({at.architecture})",
        ", ".join(model),
        f"{at.prompt_tokens:,.0f} tokens of {at.prompts}{written}; batch {at.batch}, concurrency {at.concurrency}; "
        f"cache {at.cache_state}",
        "; ".join(", ".join(f"{name} {value}" for name, value in each.items()) for each in (at.hardware, at.versions)),
    ]


def _flops(value: float) -> str:
    return metric(value, "FLOP")


def _rate(amount: float, seconds: float, unit: str) -> str:
    return metric(amount / seconds, f"{unit}/s") if amount and seconds else "-"


def _phases(report: Profile) -> Table:
    def limit(show: Callable[[Limits], str]) -> Callable[[Phase], str]:
        return lambda phase: show(phase.limits) if phase.limits else "-"

    def experts(phase: Phase) -> str:
        return f"{phase.experts.routed:.1f} of {phase.experts.of}" if phase.experts else "-"

    cells: dict[str, Callable[[Phase], str]] = {
        "tokens a second": lambda phase: f"{phase.tokens_per_second:,.1f}",
        "tokens measured": lambda phase: f"{phase.tokens:,}",
        "steps": lambda phase: f"{phase.steps:,}",
        "work for a token": lambda phase: _flops(phase.flops / max(1, phase.tokens)),
        "weights touched in a step": lambda phase: size(phase.weight_bytes / max(1, phase.steps)),
        "experts used in a layer's step": experts,
        "cache touched in a step": lambda phase: size(phase.cache_bytes / max(1, phase.steps)),
        "compute": lambda phase: _rate(phase.flops, phase.seconds, "FLOP"),
        "  of this machine's": limit(lambda at: f"{at.compute_share:.0%} of {metric(at.flops_per_second, 'FLOP/s')}"),
        "bandwidth": lambda phase: _rate(phase.weight_bytes + phase.cache_bytes, phase.seconds, "B"),
        "  of this machine's ": limit(lambda at: f"{at.bandwidth_share:.0%} of {metric(at.bytes_per_second, 'B/s')}"),
        "share of the ceiling": limit(lambda at: f"{at.ceiling_share:.0%}"),
    }
    rows = [[name, *map(cell, report.phases.values())] for name, cell in cells.items()]
    return Table("Phases", list(report.phases), [row for row in rows if set(row[1:]) != {"-"}])


def _latency(report: Profile) -> Table:
    rows = [
        [LATENCIES.get(name, name), *map(duration, (each.p50, each.p95, each.p99)), f"{each.samples:,}"]
        for name, each in report.latency.items()
    ]
    few = any(each.samples < 100 for each in report.latency.values())
    note = "Under 100 samples, p99 is the slowest one; under 20, so is p95. More repeats give more." if few else ""
    return Table("Time to", ["p50", "p95", "p99", "samples"], rows, note)


def _reuse(report: Profile) -> list[Table]:
    rows = []
    if prefix := report.prefix:
        rows.append(["prompt tokens from the prefix cache, cold", f"{prefix.cold_cached_tokens:,.0f}"])
        rows.append(["prompt tokens from the prefix cache, warm", f"{prefix.warm_cached_tokens:,.0f}"])
        if prefix.warm_replayed_tokens:
            rows.append(["replayed after that hit", f"{prefix.warm_replayed_tokens:,.0f}"])
    if replay := report.replay:
        rows += [
            ["prompt tokens that the decoder replays", f"{replay.length:,.0f}"],
            ["its work, of running them all", f"{replay.layer_share:.1%}"],
            ["likeliest token as in a full pass", f"{replay.same_tokens} of {replay.tokens}"],
            ["largest difference in log-probability", f"{replay.max_logprob_difference:.2g}"],
        ]
    if drafts := report.speculation:
        rate = "" if drafts.acceptance_rate is None else f" ({drafts.acceptance_rate:.0%})"
        rows.append(["drafted tokens accepted", f"{drafts.accepted_tokens:,} of {drafts.drafted_tokens:,}{rate}"])
    return [Table("Work saved", [""], rows)] if rows else []


def _listed(phase: Phase) -> list[Op]:
    """The ops that matter, and the rest as one. A fallback to PyTorch among kernels always matters."""
    native = any(op.runs_in == "kernel" for op in phase.ops)
    listed = [
        op for op in phase.ops if op.seconds >= _LEAST_SHARE * phase.seconds or (native and op.runs_in == "PyTorch")
    ]
    if rest := [op for op in phase.ops if op not in listed]:
        totals = (sum(getattr(op, field) for op in rest) for field in ("seconds", "flops", "bytes"))
        listed.append(Op(f"{len(rest)} more", "", *totals))
    return listed


def _share(op: Op, phase: Phase) -> str:
    return f"{op.seconds / phase.seconds:.1%}" if phase.seconds else "-"


def _ops(name: str, phase: Phase) -> Table:
    rows = [
        [
            *(op.name, op.runs_in, _share(op, phase), duration(op.seconds / max(1, phase.tokens))),
            *(_rate(op.flops, op.seconds, "FLOP"), _rate(op.bytes, op.seconds, "B")),
        ]
        for op in _listed(phase)
    ]
    return Table(f"Ops in {name}", ["runs in", "share", "a token", "compute", "bandwidth"], rows, words=2)


def _op_bars(phase: Phase) -> str:
    places = list(dict.fromkeys(op.runs_in for op in _listed(phase) if op.runs_in))
    rows = [
        (op.name, [op.seconds * (op.runs_in == place) for place in places], _share(op, phase))
        for op in _listed(phase)
        if op.runs_in
    ]
    return charts.bars(rows, places)


def _roofline(report: Profile) -> str:
    """No phase can lie above the line: bandwidth bounds it on the left, and arithmetic on the right."""
    points, limits = {}, []
    for name, phase in report.phases.items():
        if phase.limits and (touched := phase.weight_bytes + phase.cache_bytes) and phase.seconds:
            points[name] = phase.flops / touched, phase.flops / phase.seconds
            limits.append(phase.limits)
    if not (bandwidth := max((at.bytes_per_second for at in limits), default=0)):
        return ""
    ridge = max(at.flops_per_second for at in limits) / bandwidth
    across = [ridge, *(intensity for intensity, _ in points.values())]
    roof = [(x, min(x, ridge) * bandwidth) for x in (min(across) / 2, ridge, max(across) * 2)]
    series = {name: [point] for name, point in points.items()} | {"this machine's limits": roof}
    rate = Axis("FLOPs a second", lambda value: metric(value, ""), log=10)
    return charts.lines(series, Axis("FLOPs for each byte touched", "{:,.6g}".format, log=10), rate)
