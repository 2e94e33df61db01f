"""The results as Markdown."""

from collections.abc import Sequence
from typing import Any

from benchmarks.cases import GEOMETRIC_MEAN_TARGET, START_TARGET, Case
from benchmarks.command import table_head, table_row
from benchmarks.comparison import Entry, Row, mean_ratio

MISSING = "-"
HEADINGS = {
    "int8": "int8, against the fastest peer of 8 bits or more",
    "int4": "int4, against the fastest 4-bit peer",
    "bfloat16": "bfloat16, against the fastest peer of 16 bits or more",
    "float32": "float32, against the fastest float32 peer",
}
NOTES = {
    "†": "† From an earlier run on this machine, so not measured side by side.",
    "‡": "‡ Other processes were using the CPU, so the figure is too slow and its ratio is not to be trusted.",
}


def _table(header: Sequence[str], lines: Sequence[Sequence[str]]) -> str:
    return "\n".join([table_head(header), *(table_row(*cells) for cells in lines)])


def _figure(case: Case, entry: Entry | None) -> str:
    if entry is None:
        return MISSING
    value = case.in_unit(entry.measurement.median)
    number = f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
    memory = f" s, {entry.measurement.peak_mb:,.0f} MB" if entry.measurement.peak_mb else ""
    return number + memory + "†" * entry.earlier + "‡" * entry.measurement.busy


def _times(ratio: float | None) -> str:
    return f"{ratio:.2f}x" if ratio else MISSING


def _accuracy(entry: Entry | None) -> str:
    if entry is None or not entry.accuracy:
        return MISSING
    if "cosine" in entry.accuracy:
        return f"cos {entry.accuracy['cosine']:.5f}"
    return f"KL {abs(entry.accuracy['kl']):.5f}"


def _name(entry: Entry | None) -> str:
    return entry.variant.name if entry else MISSING


def _verdict(target: float, met: bool | None, *compared: Entry | None) -> str:
    if met is None or any(entry and entry.measurement.busy for entry in compared):
        return f"{target:g}x"
    return f"{target:g}x, {'met' if met else '**missed**'}"


def _speed_line(row: Row) -> list[str]:
    target = row.case.target(row.precision) or 1.0
    return [
        row.case.title,
        row.case.unit,
        _figure(row.case, row.transformers),
        _name(row.peer),
        _figure(row.case, row.peer),
        _figure(row.case, row.fourfold),
        _times(row.ratio),
        _verdict(target, row.ratio >= target if row.ratio else None, row.fourfold, row.peer),
        _accuracy(row.peer),
        _accuracy(row.fourfold),
    ]


def _speed_section(precision: str, rows: list[Row]) -> str:
    header = ["Case", "Unit", "transformers", "Fastest peer", "Its result", "fourfold", "Ratio", "Target"]
    header += ["Peer's accuracy", "fourfold's accuracy"]
    section = f"## {HEADINGS[precision]}\n\n{_table(header, [_speed_line(row) for row in rows])}"
    compared = sum(row.ratio is not None for row in rows)
    if compared > 1:
        target = f" (target {GEOMETRIC_MEAN_TARGET:g}x)" if precision == "int8" else ""
        section += f"\n\nGeometric mean of {compared} ratios: **{_times(mean_ratio(rows))}**{target}."
    return section


def _start_line(row: Row) -> list[str]:
    speedup = row.speedup(row.transformers)
    share = 1 / speedup if speedup else None
    return [
        row.case.title,
        _figure(row.case, row.transformers),
        _name(row.peer),
        _figure(row.case, row.peer),
        _figure(row.case, row.fourfold),
        _times(share),
        _verdict(START_TARGET, share <= START_TARGET if share else None, row.fourfold, row.transformers),
    ]


def _start_section(rows: list[Row]) -> str:
    header = ["Case", "transformers", "Fastest peer", "Its result", "fourfold int8", "Of transformers' time", "Target"]
    return f"## Process start to first result, and peak memory\n\n{_table(header, [_start_line(row) for row in rows])}"


def render_tables(rows: Sequence[Row]) -> str:
    sections = []
    for precision in HEADINGS:
        if timed := [row for row in rows if row.precision == precision and not row.case.starts_a_process]:
            sections.append(_speed_section(precision, timed))
    if starts := [row for row in rows if row.case.starts_a_process]:
        sections.append(_start_section(starts))
    notes = [note for mark, note in NOTES.items() if any(mark in section for section in sections)]
    return "\n\n".join(sections + notes)


def render_page(rows: Sequence[Row], conditions: dict[str, Any]) -> str:
    introduction = (
        "Figures are medians, and transformers' is at its faster dtype. A ratio is fourfold's speed over the fastest "
        "peer's. Accuracy is the model's mean cosine or KL divergence against transformers in float32."
    )
    facts = [[name.capitalize(), str(value)] for name, value in conditions.items() if name != "versions"]
    for engine, packages in conditions["versions"].items():
        facts.append([engine, ", ".join(f"{package} {version}" for package, version in packages.items())])
    return f"# CPU benchmark\n\n{introduction}\n\n{render_tables(rows)}\n\n## Conditions\n\n{_table(['', ''], facts)}\n"
