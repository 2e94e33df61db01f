"""The rules for the ops of mixtures of experts, converted models, Gemma 3n and 4, and DeepSeek-V4.1."""

from __future__ import annotations

import math

from fourfold.analysis.cost.rules import Work, costs, elementwise, row_count, seen, sight
from fourfold.backends.plan import Step
from fourfold.batch import Batch, Rows

costs("clamped_gate", "half_of_each", "route", "route_by_softmax", "sparse_gate")(elementwise)
costs("average_streams", "correct_streams", "read_streams", "rescale", "stream_weights")(elementwise)
costs("blend", "engram_gate", "rotate_pairs")(elementwise)


@costs("experts")
def experts(step: Step, batch: Batch, routed: int | None = None) -> Work:
    """`routed` is how many distinct experts the rows chose. Not knowing, no two rows are taken to share one."""
    count, *matrix = step.arguments["gate"].shape
    active = step.arguments["routes"].width // 2
    choices = row_count(step, batch) * active
    share = (min(choices, count) if routed is None else routed) / count
    shares = dict.fromkeys(("gate", "up", "down"), share)
    return Work(products=3 * choices * math.prod(matrix), shares=shares, role=f"{active} of {count} experts")


@costs("map_heads")
def _map_heads(step: Step, batch: Batch) -> Work:
    return Work(products=row_count(step, batch) * math.prod(step.arguments["table"].shape))


@costs("mix_streams", "write_streams")
def _mix_streams(step: Step, batch: Batch) -> Work:
    given = step.arguments
    streams = given.get("streams") or given["x"].width // given["update"].width
    return Work(products=row_count(step, batch) * streams * given["x"].width)


@costs("engram_rows")
def _engram_rows(step: Step, batch: Batch) -> Work:
    given, rows = step.arguments, row_count(step, batch)
    shares = {
        "table": min(1, rows * len(given["hashes"].primes) / given["table"].shape[0]),
        "classes": min(1, rows / given["classes"].shape[0]),
    }
    return Work(shares=shares, looks_up=True, role="Engram")


@costs("store_entries")
def _store_entries(step: Step, batch: Batch) -> Work:
    owner = step.arguments["owner"]
    return Work(cached={owner: row_count(step, batch)}, role="compressor" if owner.endswith(".index") else "")


@costs("pool_group")
def _pool_group(step: Step, batch: Batch) -> Work:
    return Work(cached={step.arguments["owner"]: row_count(step, batch)})


@costs("select_entries")
def _select_entries(step: Step, batch: Batch) -> Work:
    """A score is a product for each head, and then a weighted sum of the heads."""
    given, candidates = step.arguments, step.arguments["candidates"]
    most = candidates.blocks * candidates.size if given["pool"] else None
    pairs, positions = _entries_seen(batch, given["rows"], given["entries"].ratio, most)
    width = given["q"].width + given["head_weights"].width
    return Work(attention=pairs * width, cached={given["owner"]: positions}, role="indexer")


@costs("attend_sparse")
def _attend_sparse(step: Step, batch: Batch) -> Work:
    given = step.arguments
    window, selected = given["sources"][0], given["selected"]
    pairs, positions = seen(batch, given["rows"], window.visibility, window.owner)
    cached, role = {window.owner: positions}, sight(window.visibility)
    if selected:
        entries = given["sources"][1]
        more, cached[entries.owner] = _entries_seen(batch, given["rows"], entries.keys.ratio, selected.width)
        pairs, role = pairs + more, f"{role} + best {selected.width}"
    return Work(attention=2 * pairs * given["q"].width, cached=cached, role=role)


@costs("attend_block")
def _attend_block(step: Step, batch: Batch) -> Work:
    source = step.arguments["source"]
    windows = [min(source.visibility.behind + 1, span.start - span.floor(source.owner)) for span in batch.spans]
    pairs = sum(len(span.tokens) * (old + len(span.tokens)) for span, old in zip(batch.spans, windows, strict=True))
    return Work(attention=2 * pairs * step.arguments["q"].width, cached={source.owner: sum(windows)})


@costs("propose")
def _propose(step: Step, batch: Batch) -> Work:
    given, rows = step.arguments, row_count(step, batch)
    products = rows * (math.prod(given["markov_head"].shape) + math.prod(given["confidence"].shape))
    return Work(products, shares={"markov_embedding": min(1, rows / given["markov_embedding"].shape[0])})


def _entries_seen(batch: Batch, rows: Rows, ratio: int, most: int | None) -> tuple[int, int]:
    """As `seen`, where a query reads at most `most` of the whole groups before it. No two are taken to share one."""
    pairs = positions = 0
    for span in batch.spans:
        queries, limit = span.positions(rows), most or span.stop
        read = _groups_before(queries.stop + 1, ratio, limit) - _groups_before(queries.start + 1, ratio, limit)
        pairs, positions = pairs + read, positions + ratio * min(read, queries.stop // ratio)
    return pairs, positions


def _groups_before(stop: int, ratio: int, most: int) -> int:
    """`sum(min(tokens // ratio, most) for tokens in range(stop))`, in constant time."""
    growing = min(stop, most * ratio)
    groups, rest = divmod(growing, ratio)
    return ratio * groups * (groups - 1) // 2 + rest * groups + (stop - growing) * most
