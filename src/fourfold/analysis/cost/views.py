"""Inspections as text and as a page: one in detail, or several side by side."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from html import escape
from itertools import groupby
from pathlib import PurePath
from typing import TypeVar

from fourfold.analysis.cost.report import CacheTensor, Inspection, Part
from fourfold.pages import charts, shell, tables
from fourfold.pages.charts import Axis
from fourfold.pages.tables import Table, metric, size

T = TypeVar("T")
Row = tuple[str, Callable[[Inspection], float | None], Callable[[float], str]]

_PHASES = ("prefill", "decode")
_LONGEST_ROLE = 40  # characters. Past it, what all layers have in common is said once
_STYLE = """
.strip { display: flex; flex-wrap: wrap; gap: 3px; align-items: center; margin: 4px 0; }
.strip span { width: 64px; color: var(--muted); font-size: 12px; }
.strip i { width: 22px; height: 26px; border-radius: 4px; }
.strip i { color: var(--card); font: 10px/26px var(--sans); text-align: center; }
th { overflow-wrap: anywhere; }
td { padding-block: 4px; white-space: pre; }
.three svg { overflow: visible; }
.three svg text { font-size: 15px; }
.summary td { padding-block: 3px; }
.summary tr:has(td:last-child:empty) td { padding-top: 12px; font-weight: 650; }
"""


def _count(value: float) -> str:
    return tables.count(value, digits=4)


def _flops(value: float) -> str:
    return metric(value, "FLOP")


def _whole(value: float) -> str:
    return f"{value:,.0f}"


def _exact_size(value: float) -> str:
    return f"{value:,g} B" if value < 1e6 else size(value)


_SUMMARY: dict[str, list[Row]] = {
    "Parameters": [
        ("backbone", lambda each: each.parameters.backbone, _count),
        ("lookup tables", lambda each: each.parameters.engram, _count),
        ("their projections", lambda each: each.parameters.engram_projections, _count),
        ("drafter", lambda each: each.parameters.drafter, _count),
        ("total", lambda each: each.parameters.total, _count),
        ("active in prefill", lambda each: each.parameters.active_prefill, _count),
        ("active in decode", lambda each: each.parameters.active_decode, _count),
    ],
    "Work for each token": [
        ("prefill", lambda each: each.flops.prefill, _flops),
        ("  of which attention", lambda each: each.flops.prefill_attention, _flops),
        ("decode", lambda each: each.flops.decode, _flops),
        ("  of which attention", lambda each: each.flops.decode_attention, _flops),
    ],
    "Cache": [
        ("global, for each token", lambda each: each.cache.global_bytes_per_token, _exact_size),
        ("source, for each token", lambda each: each.cache.source_bytes_per_token, _exact_size),
        ("windows, for each sequence", lambda each: each.cache.window_bytes, size),
        ("pages for the batch", lambda each: each.cache.total_bytes, size),
    ],
    "Memory": [
        ("weights", lambda each: each.memory.weight_bytes, size),
        ("weights and cache", lambda each: each.memory.needed_bytes, size),
    ],
}


def text(found: Sequence[Inspection]) -> str:
    details = [table for each in found for table in (_layers(each, len(found) > 1), *_caches(each, len(found) > 1))]
    return f"{_conditions(found[0])}\n\n{tables.text([_summary(found), *details])}"


def page(found: Sequence[Inspection]) -> str:
    several, names, summary = len(found) > 1, _names(found), _summary(found).html()
    title = "Models side by side" if several else next(iter(names))
    tokens = Axis("context, in tokens", _tokens, log=2 if found[0].context.bit_length() % 2 == 0 else 4)
    cache, work = Axis("Cache for the batch", size, log=2), Axis("Work for each token", _flops, log=10 * several)

    def curve(each: Inspection, field: str) -> charts.Points:
        return [(at.context, getattr(at, field)) for at in each.by_context if getattr(at, field)]

    def across_models(field: str, axis: Axis) -> str:
        return charts.lines({name: curve(each, field) for name, each in names.items()}, tokens, axis)

    if several:
        phases = (across_models(f"{phase}_flops", replace(work, title=f"{work.title} in {phase}")) for phase in _PHASES)
        top = f'<div class="summary">{summary}</div><div class="columns three">'
        top += f"{_cards(across_models('cache_bytes', cache), *phases)}</div>"
    else:
        phase_curves = {phase: points for phase in _PHASES if (points := curve(found[0], f"{phase}_flops"))}
        pictures = _cards(across_models("cache_bytes", cache), charts.lines(phase_curves, tokens, work))
        top = f'<div class="columns"><div class="summary">{summary}</div><div>{pictures}</div></div>'
    body = [f'<header><h1>{escape(title)}</h1><p class="muted">{escape(_conditions(found[0]))}</p></header>', top]
    for each in found:
        body += [_layers(each, several).html(_strip(each)), *(table.html() for table in _caches(each, several))]
    return shell.document(title, "\n".join(body), style=charts.STYLE + _STYLE)


def _cards(*pictures: str) -> str:
    return "".join(f'<section class="card">{picture}</section>' for picture in pictures if picture)


def _tokens(value: float) -> str:
    return f"{value / 2**20:g}M" if value >= 2**20 else f"{value / 2**10:g}K" if value >= 2**10 else f"{value:g}"


def _names(found: Sequence[Inspection]) -> dict[str, Inspection]:
    """The last part of each one's name, unless two would then be alike."""
    short = [PurePath(each.model.removesuffix("/config.json")).name or each.model for each in found]
    if len(set(short)) < len(short):
        short = [f"{number}: {name}" for number, name in enumerate(short, 1)]
    return dict(zip(short, found, strict=True))


def _conditions(first: Inspection) -> str:
    return f"Context {first.context:,}, batch {first.batch:,}. Calculated from the config."


def _summary(found: Sequence[Inspection]) -> Table:
    def row(name: str, cell: Callable[[Inspection], str]) -> list[str]:
        return [name, *map(cell, found)]

    def largest(each: Inspection) -> str:
        return "any" if each.memory.largest_batch is None else _whole(each.memory.largest_batch)

    rows = [
        row("architecture", lambda each: each.architecture),
        row("layers", lambda each: " + ".join(str(len(layers)) for layers in _stacks(each).values())),
        row("precision", lambda each: each.precision),
        row("kv", lambda each: each.kv if each.cache.tensors else "-"),
    ]
    for heading, lines in _SUMMARY.items():
        figures = [(name, [read(each) for each in found], show) for name, read, show in lines]
        shown = [
            [f"  {name}", *(show(n) if n else "-" for n in values)] for name, values, show in figures if any(values)
        ]
        rows += [[heading, *[""] * len(found)], *shown] if shown else []
    rows += [
        row(f"  fits in {size(found[0].memory.available_bytes)}", lambda each: "yes" if each.memory.fits else "NO"),
        row("  largest batch that fits", largest),
        row("  longest context that fits", lambda each: _whole(each.memory.longest_context)),
    ]
    return Table("Model", list(_names(found)), rows)


def _stacks(found: Inspection) -> dict[str, list[Part]]:
    return {name: list(parts) for name, parts in groupby(found.layers, lambda part: part.name.partition(".")[0])}


def _grouped(items: Iterable[T], key: Callable[[T], object]) -> list[list[T]]:
    groups: dict[object, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def _stem(name: str) -> str:
    return " ".join(word for word in name.split(".") if not word.isdigit() and word not in ("layers", "attention"))


def _listed(names: Sequence[str]) -> str:
    """Such as "encoder 0-3, 7"."""
    shown = []
    for alike in _grouped(names, _stem):
        numbers = sorted({int(word) for name in alike for word in name.split(".") if word.isdigit()})
        runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
        spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
        stack, *rest = _stem(alike[0]).split()
        shown.append(" ".join(filter(None, [stack, ", ".join(spans), *rest])))
    return "; ".join(shown)


def _common(found: Inspection) -> list[str]:
    words = [layer.role.split(" + ") for layer in found.layers]
    long = any(len(layer.role) > _LONGEST_ROLE for layer in found.layers)
    return [word for word in words[0] if long and all(word in others for others in words)]


def _role(part: Part, common: list[str]) -> str:
    return " + ".join(word for word in part.role.split(" + ") if word not in common) or "plain" * bool(part.role)


def _layers(found: Inspection, named: bool) -> Table:
    rows, common = [], _common(found)
    for alike in _grouped([*found.layers, *found.other_parts], lambda part: (_stem(part.name), part.role)):
        columns = (
            (sum(part.parameters for part in alike), _count),
            (sum(part.prefill_flops for part in alike), _flops),
            (sum(part.decode_flops for part in alike), _flops),
            (sum(part.cache_bytes for part in alike), size),
        )
        names = _listed([part.name for part in alike])
        rows.append([names, _role(alike[0], common), *(show(value) if value else "-" for value, show in columns)])
    title = f"Layers of {found.model}" if named else "Layers"
    note = "Each row is the sum over its layers. Work is for one token, and the cache for one sequence."
    note = f"Every layer also has: {', '.join(common)}. {note}" if common else note
    return Table(title, ["role", "parameters", "prefill", "decode", "cache"], rows, note, words=2)


def _caches(found: Inspection, named: bool) -> list[Table]:
    def shape(tensor: CacheTensor) -> str:
        if not tensor.value_dim:
            return f"{tensor.key_dim}" + (f" for {tensor.tokens_per_row} tokens" if tensor.tokens_per_row > 1 else "")
        return f"{tensor.heads} × ({tensor.key_dim} + {tensor.value_dim})"

    rows = []
    for alike in _grouped(found.cache.tensors, lambda each: (_stem(each.owner), each.kind, shape(each), each.tokens)):
        first, names = alike[0], _listed([each.owner for each in alike])
        figures = _exact_size(first.bytes_per_token), _whole(first.tokens), size(sum(each.bytes for each in alike))
        rows.append([names, first.kind, f"{shape(first)}, {first.format}", *figures])
    header = ["kind", "row", "each, a token", "tokens", "together"]
    return [Table(f"Caches of {found.model}" if named else "Caches", header, rows, words=3)] if rows else []


def _strip(found: Inspection) -> str:
    """Each layer as a tile in the colour of its role."""
    roles = list(dict.fromkeys(layer.role for layer in found.layers))
    lines = []
    for stack, layers in _stacks(found).items():
        tiles = []
        for index, layer in enumerate(layers):
            tip = f"{layer.name}: {layer.role}" + (f". Reads {_listed(layer.reads)}" if layer.reads else "")
            tiles.append(
                f'<i style="background:{charts.colour(roles.index(layer.role))}" title="{escape(tip)}">{index}</i>'
            )
        lines.append(f'<div class="strip"><span>{stack}</span>{"".join(tiles)}</div>')
    common = _common(found)
    return "".join(lines) + charts.legend(list({layer.role: _role(layer, common) for layer in found.layers}.values()))
