"""The mechanisms of Gemma 3n and Gemma 4."""

from fourfold.backends.cpu.kernels import gemma
from fourfold.backends.cpu.kernels.ranking import Best
from fourfold.backends.cpu.lowering.core import Lowering, lowers
from fourfold.backends.plan import Step


@lowers("sparse_gate")
def _sparse_gate(lowering: Lowering, step: Step) -> None:
    given = step.arguments
    lowering.rowwise(gemma.sparse_gate, step, given["x"], float(given["deviations"]), activation=given["activation"])


@lowers("rescale")
def _rescale(lowering: Lowering, step: Step) -> None:
    given = step.arguments
    lowering.rowwise(gemma.rescale, step, given["x"], given["like"], float(given["floor"]))


@lowers("mix_streams")
def _mix_streams(lowering: Lowering, step: Step) -> None:
    x, shares, streams = (step.arguments[name] for name in ("x", "shares", "streams"))
    lowering.call(gemma.mix_streams, lowering.rows(x.rows), x.width // streams, x, shares, step.output, streams=streams)


@lowers("correct_streams")
def _correct_streams(lowering: Lowering, step: Step) -> None:
    given = step.arguments
    sizes = lowering.rows(given["actual"].rows), given["actual"].width, given["gains"].width
    matrices = (given[name] for name in ("predicted", "expected", "actual", "gains", "update"))
    lowering.call(gemma.correct_streams, *sizes, *matrices, step.output)


@lowers("route_by_softmax")
def _route_by_softmax(lowering: Lowering, step: Step) -> None:
    logits, chosen, scales = step.arguments["logits"], step.arguments["chosen"], lowering.weight(step, "scales")
    lowering.need_scratch(4 * Best.words(chosen))
    lowering.call(gemma.route_by_softmax, lowering.rows(logits.rows), logits.width, chosen, logits, scales, step.output)
