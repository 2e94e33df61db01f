"""A comparison as text, and as a page."""

from __future__ import annotations

import math
import textwrap
from html import escape

import numpy as np

from fourfold.analysis.comparison.results import Comparison, Result
from fourfold.analysis.comparison.verdict import difference, figure
from fourfold.pages import charts, shell, tables
from fourfold.pages.charts import Axis

_CURVE_POINTS = 20
_STYLE = ".verdict { border-left: 4px solid var(--accent); font-size: 15px; } .verdict h2 { font-size: 17px; }\n"


def _table(comparison: Comparison) -> tables.Table:
    metric, unit = comparison.metric, comparison.unit

    def row(result: Result) -> list[str]:
        quality, behind = result.quality, result.behind_best
        deviation = "" if quality.deviation is None else f" ± {difference(quality.deviation, metric)}"
        margin = "" if behind.margin is None else f" ± {difference(behind.margin, metric)}"
        return [
            result.architecture,
            f"{result.parameters:,}",
            figure(quality.mean, metric) + deviation,
            *[f"{math.exp(quality.mean):,.1f}"] * (metric == "loss"),
            difference(behind.size, metric) + margin if behind.size else "best",
            f"{result.speed.mean:,.0f}",
            tables.size(result.cache_bytes),
            f"{result.training_tokens_per_second:,.0f}",
        ]

    header = ["parameters", metric, *["perplexity"] * (metric == "loss"), "behind", f"{unit}/s", "cache"]
    note = f"{comparison.baseline_method.capitalize()} scores {figure(comparison.baseline, metric)}."
    if len(comparison.conditions.seeds) > 1:
        note += (
            f" The ± of the {metric} is the standard deviation over the seeds; that of the gap is a 95% interval over "
            "the seeds and the held-out rows."
        )
    return tables.Table("Results", [*header, "training tokens/s"], list(map(row, comparison.results)), note)


def _method(comparison: Comparison) -> list[str]:
    used = comparison.conditions
    pieces = "passages" if comparison.task == "language-model" else "rows"
    written = f" and {used.reply_tokens:,} written" * bool(used.reply_tokens)
    return [
        f"Each model has {used.layers} layers of width {used.width} and a vocabulary of {used.vocabulary:,}. It was "
        f"trained from nothing on {used.tokens:,} tokens, drawn from {used.training_rows:,} {pieces}, in "
        f"{used.steps:,} steps of {used.batch_size}, and marked on {used.held_out_rows:,} other {pieces}. Seeds: "
        f"{', '.join(map(str, used.seeds))}. Speed and cache are for {used.prompt_tokens:,} tokens read{written}, in "
        f"float32 on {used.device} (threads: {used.threads}). Larger or pretrained models may rank otherwise.",
        *(f"The {name} is left out: {reason}." for name, reason in comparison.left_out.items()),
    ]


def text(comparison: Comparison) -> str:
    paragraphs = [" ".join(_method(comparison)), comparison.recommendation.text]
    method, advice = (textwrap.fill(each, 102, break_on_hyphens=False) for each in paragraphs)
    return "\n\n".join([_table(comparison).text(), method, advice])


def page(comparison: Comparison) -> str:
    results, used, metric = comparison.results, comparison.conditions, comparison.metric

    def curve(result: Result) -> charts.Points:
        points = np.array([np.arange(1, used.steps + 1) * used.tokens / used.steps, result.losses])
        return [tuple(run.mean(1)) for run in np.array_split(points, min(used.steps, _CURVE_POINTS), axis=1)]

    def card(title: str, content: str) -> str:
        return f'<section class="card"><h2>{escape(title)}</h2>{content}</section>'

    def own_colour(index: int, value: float) -> list[float]:
        return [*[0.0] * index, value]

    better = "higher" if comparison.higher_is_better else "lower"
    quality = charts.dots(
        {result.architecture: result.quality.values for result in results},
        Axis(f"{metric} on held-out data; {better} is better", "{:.4g}".format, zero=False),
    )
    speed = charts.dots(
        {result.architecture: result.speed.values for result in results},
        Axis(f"{comparison.unit} a second", tables.count),
    )
    cache = charts.bars(
        [
            (r.architecture, own_colour(index, r.cache_bytes), tables.size(r.cache_bytes))
            for index, r in enumerate(results)
        ]
    )
    learning = charts.lines(
        {result.architecture: curve(result) for result in results},
        Axis("tokens", tables.count),
        Axis("Training loss, the mean of the seeds", zero=False),
    )
    advice, title = comparison.recommendation, f"Architectures compared: {comparison.task}"
    method = "".join(f'<p class="muted">{escape(each)}</p>' for each in _method(comparison))
    body = (
        f'<header><h1>{title}</h1><p class="muted">{tables.count(max(each.parameters for each in results))} parameters '
        f"and {tables.count(used.tokens)} tokens each</p></header>"
        f'<section class="card verdict"><h2>Recommended: {advice.architecture}</h2>'
        f"<p>{escape(advice.text)}</p></section>"
        f"{_table(comparison).html()}"
        f'<div class="columns">{card("Quality, by seed", quality)}{card("Speed, by round", speed)}</div>'
        f'<div class="columns">{card("Learning", learning)}'
        f"<div>{card('Cache for one request', cache)}{card('Method', method)}</div></div>"
    )
    return shell.document(title, body, style=charts.STYLE + _STYLE)
