"""The two ends of one link in a draft's chain of proposals. The products between them are ordinary ones."""

from fourfold.backends.cpu.kernels.step import Bytes, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.kernels.stored.floats import read_row
from fourfold.backends.cpu.language.control import loop, when
from fourfold.backends.cpu.language.values import I64, Value, Variable, maximum, minimum, select, value

_LANES = 32


def _row(ends: Table, span: Value, place: Value) -> Value:
    return minimum(select(span > 0, ends[span - 1], 0) + place, ends[span] - 1)


@kernel
def recall(
    thread: Thread,
    ends: Table,
    tokens: Table,
    place: Value,
    proposals: Matrix,
    hidden: Matrix,
    width: Value,
    table: Bytes,
    rank: Value,
    out: Matrix,
    *,
    stored: str,
) -> None:
    """For each span, its hidden state at `place`, then the embedding of the token before."""
    for span in thread.share_rows(ends.count, width):
        row, first = _row(ends, span, place), _row(ends, span, value(0))
        previous = Variable(tokens[first])
        with when(row > first):
            previous.set(proposals[row - 1][0].to(I64))
        read_row("float32", hidden[row], value(0), width, out[span])
        read_row(stored, table, previous.get(), rank, out[span] + width)


@kernel
def propose(
    thread: Thread,
    ends: Table,
    place: Value,
    vocabulary: Value,
    logits: Matrix,
    corrections: Matrix,
    confidence: Matrix,
    out: Matrix,
) -> None:
    for span in thread.share(ends.count):
        row, best, highest = _row(ends, span, place), Variable(0), Variable(float("-inf"))
        for start in loop(0, vocabulary, _LANES):
            scores = (logits[row] + start).load(_LANES) + (corrections[span] + start).load(_LANES)
            with when((scores > highest).bits().differs(0)):
                for token in loop(start, minimum(start + _LANES, vocabulary)):
                    score = logits[row][token] + corrections[span][token]
                    best.set(select(score > highest, token, best))
                    highest.set(maximum(score, highest))
        out[row][0], out[row][1] = best, confidence[span][0]
