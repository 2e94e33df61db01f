"""Engram: hashing the last few tokens into rows of a table that may be on disk, and gating what they give."""

from fourfold.backends.cpu.kernels.arithmetic import SUM_LANES, sum_of_products
from fourfold.backends.cpu.kernels.deepseek.streams import rms
from fourfold.backends.cpu.kernels.functions import sigmoid
from fourfold.backends.cpu.kernels.step import Bytes, Float, Floats, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.kernels.stored.floats import read_row
from fourfold.backends.cpu.kernels.stored.formats import BLOCK, ROUNDINGS
from fourfold.backends.cpu.kernels.stored.strips import BITS, will_need
from fourfold.backends.cpu.kernels.tables import Record
from fourfold.backends.cpu.language.control import loop, vectors
from fourfold.backends.cpu.language.values import F32, I64, Value, Variable, fma, intrinsic, maximum, select


@kernel
def engram_rows(
    thread: Thread,
    positions: Table,
    records: Table,
    hashes: Bytes,  # the multipliers, then the primes
    longest: Value,
    heads: Value,
    padding: Value,
    classes: Floats,
    table: Bytes,
    scales: Bytes,
    width: Value,
    out: Matrix,
    *,
    stored: str,
) -> None:
    multipliers, primes, addresses = hashes.view(I64), hashes.view(I64) + longest, thread.scratch.view(I64)
    scaled, columns = stored == "fp8_rows", (longest - 1) * heads
    row_bytes = width if scaled else width * (BITS[stored] // 8)
    for row in thread.share(positions.count):
        span, mixed, offset = Record(thread, records[row]), Variable(0), Variable(0)
        for back in loop(longest):
            place = positions[row] - span.start - back
            token = thread.records[span.tokens + maximum(place, -span.before_count)]
            mixed.set(mixed ^ classes[select(place < -span.before_count, padding, token)].to(I64) * multipliers[back])
            for column in loop(maximum(back - 1, 0) * heads, back * heads):
                addresses[column] = address = offset + mixed % primes[column]
                offset += primes[column]
                # Asking for all of a token's rows first lets the disk fetch them together.
                will_need(table + address * row_bytes, row_bytes)
                if scaled:
                    will_need(scales + address * (width // BLOCK), width // BLOCK)
        for column in loop(columns):
            address, target = addresses[column], out[row] + column * width
            if scaled:
                ROUNDINGS["q8"].read(table + address * width, scales + address * (width // BLOCK), width, target)
            else:
                read_row(stored, table, address, width, target)


@kernel
def engram_gate(
    thread: Thread,
    rows: Table,
    count: Value,
    width: Value,
    eps: Float,
    query_weight: Floats,
    key_weight: Floats,
    x: Matrix,
    projected: Matrix,
    out: Matrix,
) -> None:
    for task in thread.share_rows(rows.count * count, 4 * width):
        row, start = task // count, task % count * width
        stream, key, values = x[row] + start, projected[row] + start, projected[row] + count * width
        sizes = rms(stream, width, eps) * rms(key, width, eps) * intrinsic("sqrt", width.to(F32))
        agreement = sum_of_products(width, query_weight + start, key_weight + start, stream, key) / sizes
        gate = sigmoid(intrinsic("copysign", intrinsic("sqrt", maximum(1e-6, abs(agreement))), agreement))
        for column, mask in vectors(width, SUM_LANES):
            total = fma((values + column).load(SUM_LANES, mask), gate, (stream + column).load(SUM_LANES, mask))
            (out[row] + start + column).store(total, mask)
