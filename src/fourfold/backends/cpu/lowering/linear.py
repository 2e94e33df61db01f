"""Matrix products."""

from fourfold.backends.cpu.bundle import array_name
from fourfold.backends.cpu.kernels import inputs, matmul
from fourfold.backends.cpu.kernels.dots import dot_for
from fourfold.backends.cpu.language.values import round_up
from fourfold.backends.cpu.lowering.core import Lowering, lowers
from fourfold.backends.plan import Step


@lowers("linear")
def _linear(lowering: Lowering, step: Step) -> None:
    given, strips, out = step.arguments, lowering.bundle.array(step, "weight"), step.output
    assert out
    x, precision = given["x"], strips.dtype
    dot, padded = dot_for(precision, lowering.target), round_up(x.width, inputs.BLOCK)  # type: ignore[arg-type]
    prepared = lowering.temporary(out.rows, (inputs.HEADER + dot.input_bytes(padded)) // 4)
    factors = lowering.bundle.arrays.get(array_name(step, "weight", "balance"))
    balance = factors.address if factors else 0
    rows, norm = lowering.rows(out.rows), lowering.norm(step, "norm_weight", "norm_bias")
    lowering.need_scratch(8 * padded)
    lowering.call(inputs.prepare, rows, x.width, x, *norm, balance, prepared, precision=precision)
    arguments = rows, prepared, strips.address, padded // dot.depth, out.width, given.get("addend"), out
    options = {"precision": precision, "activation": given.get("activation"), "gated": given.get("gated", False)}
    matrix = strips.address, matmul.BANKS, *matmul.extent(out.width, padded // dot.depth, given.get("gated", False))
    lowering.call(matmul.matmul, *arguments, work=x.width * given["weight"].shape[0], matrix=matrix, **options)
