"""The attention of a decoder that was converted to read one global cache."""

import math
from collections.abc import Iterable

import numpy as np

from fourfold.backends.cpu.kernels import latent
from fourfold.backends.cpu.kernels.attention import UNLIMITED
from fourfold.backends.cpu.lowering.core import Lowering, lowers
from fourfold.backends.plan import Step


def _integers(lowering: Lowering, numbers: Iterable[int]) -> int:
    return lowering.constant(np.array(list(numbers), np.int32))


@lowers("map_heads")
def _map_heads(lowering: Lowering, step: Step) -> None:
    given, (heads, inputs, outputs) = step.arguments, step.arguments["table"].shape
    sizes = heads, _integers(lowering, given["chosen"]), inputs, outputs
    table = lowering.bundle.array(step, "table")
    weights = table.address, lowering.weight(step, "bias")
    arguments = lowering.rows(given["x"].rows), *sizes, given["x"], *weights, step.output
    lowering.call(
        latent.map_heads, *arguments, work=heads * inputs * outputs, unroll=math.gcd(inputs, 8), dtype=table.dtype
    )


@lowers("blend")
def _blend(lowering: Lowering, step: Step) -> None:
    given, (heads, dim) = step.arguments, step.arguments["sink_key"].shape
    readers, visibility = given["readers"], given["visibility"]
    places = _integers(lowering, (readers.index(head) if head in readers else -1 for head in range(heads)))
    seen = -visibility.ahead, UNLIMITED if visibility.behind is None else visibility.behind
    values = (given[name] for name in ("near", "far", "far_totals", "plain", "q"))
    weights = (lowering.weight(step, name) for name in ("far_key", "far_bias", "sink_key", "sink_value"))
    settings = heads, dim, places, *seen, float(given["scale"])
    lowering.call(latent.blend, lowering.rows(given["rows"]), *settings, *values, *weights, step.output)
