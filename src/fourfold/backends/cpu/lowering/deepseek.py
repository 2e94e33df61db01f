"""The ops of DeepSeek-V4.1, but for its products, which are in `stored.py`."""

import math

import numpy as np

from fourfold.backends.cpu.kernels.deepseek import attention, dspark, engram, entries, indexer, router, streams
from fourfold.backends.cpu.kernels.tables import Field
from fourfold.backends.cpu.lowering.core import LEAST_ROWS, Lowering, View, lowers
from fourfold.backends.cpu.lowering.stored import multiply
from fourfold.backends.plan import Step, Value
from fourfold.batch import Rows
from fourfold.spec import Source
from fourfold.spec.deepseek import RoundedEntries


def _tokens(lowering: Lowering, rows: Rows) -> tuple[Value, Value]:
    """Each row's position, and its span."""
    return lowering.field(Field.POSITIONS, rows), lowering.field(Field.RECORDS, rows)


def _format(lowering: Lowering, keys: RoundedEntries) -> str | None:
    return None if lowering.pages.kv == "float32" else keys.format


def _layout(lowering: Lowering, owner: str, keys: RoundedEntries) -> int:
    (role, pool), packed = lowering.place(owner), _format(lowering, keys)
    row_bytes = (packed and keys.packed_bytes) or 4 * keys.key_dim
    place = pool.address, pool.offsets[owner], pool.page_bytes, int(role)
    layout = entries.Layout(*place, keys.ratio, keys.key_dim, row_bytes, entries.FORMATS.index(packed))
    return lowering.constant(np.array(layout, np.int64))


@lowers("stream_weights")
def _stream_weights(lowering: Lowering, step: Step) -> None:
    given, mixing = step.arguments, step.arguments["streams"]
    x, settings = given["x"], (mixing.count, mixing.iterations, float(mixing.guard), float(mixing.eps))
    weights = lowering.weight(step, "base"), lowering.weight(step, "scale")
    arguments = *settings, x.width, x, given["projected"], *weights, step.output
    lowering.call(streams.stream_weights, lowering.rows(x.rows), *arguments)


@lowers("read_streams")
def _read_streams(lowering: Lowering, step: Step) -> None:
    x, weights = step.arguments["x"], step.arguments["weights"]
    lowering.rowwise(streams.read_streams, step, weights.width, x, weights)


@lowers("average_streams")
def _average_streams(lowering: Lowering, step: Step) -> None:
    lowering.rowwise(streams.read_streams, step, step.arguments["count"], step.arguments["x"], None)


@lowers("write_streams")
def _write_streams(lowering: Lowering, step: Step) -> None:
    x, update, weights = (step.arguments[name] for name in ("x", "update", "weights"))
    arguments = update.width, x.width // update.width, x, update, weights, step.output
    lowering.call(streams.write_streams, lowering.rows(x.rows), *arguments)


@lowers("route")
def _route(lowering: Lowering, step: Step) -> None:
    logits, chooser = step.arguments["logits"], step.arguments["router"]
    settings = chooser.experts, chooser.active, int(chooser.normalized), float(chooser.scale)
    lowering.need_scratch(router.scratch_bytes(chooser.experts, chooser.active))
    arguments = *settings, logits, lowering.weight(step, "bias"), step.output
    lowering.call(router.route, lowering.rows(logits.rows), *arguments, scoring=chooser.scoring)


@lowers("rotate_pairs")
def _rotate_pairs(lowering: Lowering, step: Step) -> None:
    given, frequencies = step.arguments, np.array(step.arguments["rotary"].frequencies, np.float32)
    turn = lowering.constant(frequencies), len(frequencies), given["lag"], -1.0 if given["backward"] else 1.0
    lowering.need_scratch(16 * len(frequencies))
    lowering.rowwise(entries.rotate_pairs, step, given["head_dim"], *turn, given["x"])


@lowers("store_entries")
def _store_entries(lowering: Lowering, step: Step) -> None:
    x, layout = step.arguments["x"], _layout(lowering, step.arguments["owner"], step.arguments["entries"])
    lowering.call(entries.store_entries, *_tokens(lowering, x.rows), layout, x.width, x)


@lowers("pool_group")
def _pool_group(lowering: Lowering, step: Step) -> None:
    given, out = step.arguments, step.output
    assert out
    layout = _layout(lowering, given["owner"], given["entries"])
    lowering.call(entries.pool_group, *_tokens(lowering, out.rows), layout, given["ratio"], out.width, out)


@lowers("select_entries")
def _select_entries(lowering: Lowering, step: Step) -> None:
    given, keys, candidates = step.arguments, step.arguments["entries"], step.arguments["candidates"]
    q, pool, count, heads = given["q"], given["pool"], given["count"], given["head_weights"].width
    blocks = candidates.blocks if candidates and not pool else 0
    found = lowering.temporary(q.rows, indexer.piece_width(count, blocks))
    lowering.need_scratch(indexer.scratch_bytes(heads, keys.key_dim, count, blocks))
    lowering.call(
        indexer.score,
        *_tokens(lowering, q.rows),
        *(_layout(lowering, given["owner"], keys), heads, math.sqrt(q.width), q, given["head_weights"]),
        *(pool, pool.width if pool else 0, candidates.size if candidates else 1, count, blocks, LEAST_ROWS, found),
        packed=_format(lowering, keys) == "q4idx",
    )
    lowering.call(indexer.choose, lowering.rows(q.rows), count, blocks, LEAST_ROWS, found, step.output)


@lowers("attend_sparse")
def _attend_sparse(lowering: Lowering, step: Step) -> None:
    _attend(lowering, step, step.arguments["sources"], step.arguments["selected"], None)


@lowers("attend_block")
def _attend_block(lowering: Lowering, step: Step) -> None:
    _attend(lowering, step, [step.arguments["source"]], None, step.arguments["block_rows"])


def _attend(lowering: Lowering, step: Step, sources: list[Source], selected: Value | None, block: Value | None) -> None:
    q, dim, behind = step.arguments["q"], sources[0].keys.key_dim, sources[0].visibility.behind
    layouts = [_layout(lowering, source.owner, source.keys) for source in sources]  # type: ignore[arg-type]
    most = selected.width if selected else 0
    lowering.need_scratch(attention.scratch_bytes(q.width // dim, dim))
    lowering.call(
        attention.attend,
        *_tokens(lowering, q.rows),
        *(layouts[0], behind, layouts[-1], selected, most, block),
        *(q.width // dim, dim, float(step.arguments["scale"]), lowering.weight(step, "sinks"), q, step.output),
        work=2 * q.width * most,
    )


@lowers("engram_rows")
def _engram_rows(lowering: Lowering, step: Step) -> None:
    hashes, table = step.arguments["hashes"], lowering.bundle.stored(step, "table")
    numbers = lowering.constant(np.array([*hashes.multipliers, *hashes.primes], np.int64))
    lowering.need_scratch(8 * len(hashes.primes))
    lowering.call(
        engram.engram_rows,
        *_tokens(lowering, step.arguments["rows"]),
        *(numbers, len(hashes.multipliers), hashes.heads, hashes.padding, lowering.weight(step, "classes")),
        *(*table.matrices[0], table.width, step.output),
        stored=table.format,
    )


@lowers("engram_gate")
def _engram_gate(lowering: Lowering, step: Step) -> None:
    given, weights = step.arguments, (lowering.weight(step, name) for name in ("query_weight", "key_weight"))
    arguments = *given["query_weight"].shape, float(given["eps"]), *weights, given["x"], given["projected"], step.output
    lowering.call(engram.engram_gate, lowering.rows(given["x"].rows), *arguments)


@lowers("propose")
def _propose(lowering: Lowering, step: Step) -> None:
    """Each proposal corrects the logits of the next, so the block is gone through a place at a time."""
    logits, hidden, drafter = step.arguments["logits"], step.arguments["hidden"], lowering.bundle.spec.drafter
    table, head, judge = (lowering.bundle.stored(step, n) for n in ("markov_embedding", "markov_head", "confidence"))
    ends, tokens = lowering.field(Field.SEQUENCES, logits.rows), lowering.field(Field.TOKENS, logits.rows)
    assert drafter
    for place in range(drafter.block):
        state, corrections, confidence = (lowering.temporary("sequences", n) for n in (judge.width, logits.width, 1))
        arguments = step.output, hidden, hidden.width, table.matrices[0][0], table.width, state
        lowering.call(dspark.recall, ends, tokens, place, *arguments, stored=table.format)
        multiply(lowering, View(state, hidden.width), head, corrections)
        multiply(lowering, state, judge, confidence)
        lowering.call(dspark.propose, ends, place, logits.width, logits, corrections, confidence, step.output)
