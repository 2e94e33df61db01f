"""The ops that work on one row at a time."""

import numpy as np

from fourfold.backends.cpu.kernels import arithmetic, rowwise
from fourfold.backends.cpu.kernels.tables import Field
from fourfold.backends.cpu.lowering.core import Lowering, Pointers, View, lowers
from fourfold.backends.plan import Step, Value, Weight


@lowers("columns")
def _columns(lowering: Lowering, step: Step) -> None:
    assert step.output
    whole = lowering.view(step.arguments["x"])
    lowering.views[step.output] = View(whole.value, whole.start + step.arguments["start"])


@lowers("lookup")
@lowers("lookup_or_first")
def _lookup(lowering: Lowering, step: Step) -> None:
    given, table = step.arguments, lowering.bundle.stored(step, "table")
    ids = lowering.field(Field[given.get("by", "tokens").upper()])
    arguments = float(given["scale"]), given.get("offset", 0), given.get("addend"), step.output
    lowering.call(rowwise.lookup, ids, table.matrices[0][0], *given["table"].shape, *arguments, dtype=table.format)


@lowers("add")
def _add(lowering: Lowering, step: Step) -> None:
    lowering.rowwise(rowwise.add, step, step.arguments["x"], step.arguments["y"])


def _number(lowering: Lowering, number: float) -> tuple[int, int]:
    """As a matrix whose every row is that number."""
    return lowering.constant(np.array([number], np.float32)), 0


@lowers("multiply")
def _multiply(lowering: Lowering, step: Step) -> None:
    x, y = step.arguments["x"], step.arguments["y"]
    if isinstance(y, Value):
        lowering.rowwise(arithmetic.multiply, step, x, y, single=y.width == 1)
    elif isinstance(y, Weight):
        lowering.rowwise(arithmetic.multiply, step, x, (lowering.weight(step, "y"), 0), single=y.shape[-1] == 1)
    else:
        lowering.rowwise(arithmetic.multiply, step, x, _number(lowering, y), single=True)


@lowers("concatenate")
def _concatenate(lowering: Lowering, step: Step) -> None:
    assert step.output
    rows, one, start = lowering.rows(step.output.rows), _number(lowering, 1.0), 0
    for part in step.arguments["parts"]:
        lowering.call(arithmetic.multiply, rows, part.width, part, one, View(step.output, start), single=True)
        start += part.width


@lowers("select")
def _select(lowering: Lowering, step: Step) -> None:
    x, places = step.arguments["x"], lowering.field(Field.PLACES, step.arguments["rows"], step.arguments["among"])
    lowering.call(rowwise.select_rows, places, x.width, x, step.output)


@lowers("activate")
def _activate(lowering: Lowering, step: Step) -> None:
    given = step.arguments
    lowering.rowwise(rowwise.activate, step, given["x"], activation=given["activation"], gated=given["gated"])


@lowers("normalize")
def _normalize(lowering: Lowering, step: Step) -> None:
    run = step.arguments["weight"].shape[0]
    lowering.rowwise(rowwise.normalize, step, run, step.arguments["x"], *lowering.norm(step, "weight", "bias"))


@lowers("rotation")
def _rotation(lowering: Lowering, step: Step) -> None:
    rotary = step.arguments["rotary"]
    frequencies = lowering.constants.setdefault(rotary, np.array(rotary.frequencies, np.float32))
    arguments = frequencies.ctypes.data, len(frequencies), float(rotary.scale), step.output
    lowering.call(rowwise.rotation, lowering.field(Field.POSITIONS, step.arguments["rows"]), *arguments)


@lowers("rotate")
def _rotate(lowering: Lowering, step: Step) -> None:
    given = step.arguments
    lowering.rowwise(
        rowwise.rotate, step, given["head_dim"], given["rotation"].width // 2, given["x"], given["rotation"]
    )


@lowers("merge")
def _merge(lowering: Lowering, step: Step) -> None:
    assert step.output
    parts, heads = step.arguments["parts"], step.arguments["heads"]
    denominators = Pointers(tuple(View(part, part.width - heads) for part in parts))
    rows, start = lowering.rows(step.output.rows), 0
    for part in parts:
        dim, out = part.width // heads - 1, View(step.output, start)
        lowering.call(rowwise.merge, rows, heads, dim, part, denominators, out, parts=len(parts))
        start += heads * dim


@lowers("pool")
def _pool(lowering: Lowering, step: Step) -> None:
    assert step.output
    x = step.arguments["x"]
    for index, pooling in enumerate(step.arguments["poolings"]):
        lowering.call(
            rowwise.pool, lowering.rows("sequences"), x.width, x, View(step.output, index * x.width), pooling=pooling
        )
