"""Products with weights that stay as they are stored, and mixtures of experts."""

import math
from dataclasses import dataclass

import numpy as np

from fourfold.backends.cpu.bundle import Stored
from fourfold.backends.cpu.kernels.stored import floats, integers, products
from fourfold.backends.cpu.kernels.stored.formats import BLOCK
from fourfold.backends.cpu.kernels.stored.strips import BITS
from fourfold.backends.cpu.language.values import ceil_div, round_up
from fourfold.backends.cpu.lowering.core import Lowering, View, lowers
from fourfold.backends.plan import Step, Value

_THIN = 8  # rows of a strip, where whole tiles would be too few to share out


@dataclass(frozen=True)
class Slots:
    """The matrices that each row goes through: `parts` of them, as `routes` names them or else in order."""

    parts: int = 1
    routes: Value | None = None


_ONE = Slots()


def multiply(
    lowering: Lowering, x: Value | View, weight: Stored, out: Value, slots: Slots = _ONE, apart: bool = False
) -> None:
    """`out` has a result for each slot. So has `x` an input if they are `apart`; else a row's slots share one."""
    width, outputs = weight.width, out.width // slots.parts
    rounded = weight.format in ("fp4", "fp8") and lowering.bundle.precision != "float32"
    integer, source = rounded and weight.format == "fp4", x if isinstance(x, View) else lowering.view(x)
    prepared, stride = _prepare(lowering, source, slots.parts if apart else 1, weight, rounded, integer)

    if slots.routes:
        matrices = [(values, scales, 0) for values, scales in weight.matrices]
    else:
        matrices = [(*weight.matrices[0], part * outputs) for part in range(slots.parts)]
    jobs, order = _dispatch(lowering, out, slots, len(matrices), integers.TOKENS if integer else floats.TOKENS)
    height = BLOCK if outputs >= _THIN * BLOCK else _THIN
    strips = max(ceil_div(top % height + outputs, height) for *_, top in matrices)
    coming = matrices[0][0], 1, strips * len(matrices), height * width * BITS[weight.format] // 8
    lowering.need_scratch(floats.scratch_bytes(width))
    lowering.call(
        products.multiply,
        *(jobs, order, slots.parts, lowering.constant(np.array(matrices, np.int64)), width, outputs, height, strips),
        *(prepared, stride if apart else 0, out),
        work=width * out.width,
        matrix=() if slots.routes else coming,
        stored=weight.format,
        integer=integer,
    )


def _prepare(lowering: Lowering, x: View, parts: int, weight: Stored, rounded: bool, integer: bool) -> tuple[View, int]:
    """The inputs in the form that the product takes, and how far apart a row's are."""
    width, shifted = weight.width, floats.shifts(weight.format, lowering.target)
    if not (rounded or shifted or width % BLOCK):
        return x, width
    stride = integers.prepared_width(width, lowering.target) if integer else round_up(width, BLOCK)
    key = "prepared", x, parts, width, rounded, integer, shifted
    if key not in lowering.made:
        out = lowering.made[key] = lowering.temporary(x.value.rows, parts * stride)
        arguments = lowering.rows(out.rows), parts, width, x, out
        if integer:
            lowering.call(integers.prepare, *arguments)
        else:
            lowering.call(floats.prepare, *arguments, rounded=rounded, shifted=shifted)
    return View(lowering.made[key]), stride


def _dispatch(lowering: Lowering, out: Value, slots: Slots, matrices: int, most: int) -> tuple[Value, Value]:
    key = "jobs", out.rows, slots, matrices, most
    if key not in lowering.made:
        tables = (lowering.table(out.rows, slots.parts * words) for words in (products.JOB_WORDS, 1))
        lowering.made[key] = jobs, order = tuple(tables)
        lowering.need_scratch(4 * (matrices + 1))
        lowering.call(
            products.dispatch, lowering.rows(out.rows), slots.parts, matrices, most, slots.routes, jobs, order
        )
    return lowering.made[key]


def _gate(lowering: Lowering, step: Step, gate: Value, up: Value, out: Value, slots: Slots = _ONE) -> None:
    limit, width = step.arguments["limit"], out.width // slots.parts
    arguments = slots.parts, width, math.inf if limit is None else float(limit), gate, up, slots.routes, out
    lowering.call(products.gate, lowering.rows(out.rows), *arguments, activation=step.arguments["activation"])


@lowers("project")
def _project(lowering: Lowering, step: Step) -> None:
    assert step.output
    weight, groups = lowering.bundle.stored(step, "weight"), Slots(step.arguments["groups"])
    multiply(lowering, step.arguments["x"], weight, step.output, groups, apart=True)


@lowers("clamped_gate")
def _clamped_gate(lowering: Lowering, step: Step) -> None:
    assert step.output
    _gate(lowering, step, step.arguments["gate"], step.arguments["up"], step.output)


@lowers("experts")
def _experts(lowering: Lowering, step: Step) -> None:
    x, routes, (_, inner, width) = step.arguments["x"], step.arguments["routes"], step.arguments["gate"].shape
    slots = Slots(routes.width // 2, routes)
    gate, up, gated, results = (lowering.temporary(x.rows, slots.parts * n) for n in (inner, inner, inner, width))
    multiply(lowering, x, lowering.bundle.stored(step, "gate"), gate, slots)
    multiply(lowering, x, lowering.bundle.stored(step, "up"), up, slots)
    _gate(lowering, step, gate, up, gated, slots)
    multiply(lowering, gated, lowering.bundle.stored(step, "down"), results, slots, apart=True)
    lowering.rowwise(products.add_experts, step, slots.parts, routes, results)
