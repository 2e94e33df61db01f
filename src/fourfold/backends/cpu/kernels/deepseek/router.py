"""Chooses each token's experts."""

from fourfold.backends.cpu.kernels.arithmetic import softmax
from fourfold.backends.cpu.kernels.functions import sigmoid
from fourfold.backends.cpu.kernels.ranking import Best, rank
from fourfold.backends.cpu.kernels.step import Float, Floats, Matrix, Table, Thread, kernel
from fourfold.backends.cpu.language.control import loop
from fourfold.backends.cpu.language.values import F32, Value, Variable, call, intrinsic, select
from fourfold.spec.deepseek import Scoring


def scratch_bytes(experts: int, active: int) -> int:
    return 4 * (experts + Best.words(active))


def _sqrt_softplus(x: Value) -> Value:
    return intrinsic("sqrt", select(x > 20.0, x, call("log1pf", F32, intrinsic("exp", x))))


@kernel
def route(
    thread: Thread,
    rows: Table,
    experts: Value,
    active: Value,
    normalized: Value,
    scale: Float,
    logits: Matrix,
    bias: Floats,
    out: Matrix,
    *,
    scoring: Scoring,
) -> None:
    scores, score = thread.scratch.view(F32), {"sqrtsoftplus": _sqrt_softplus, "sigmoid": sigmoid}.get(scoring)
    for row in thread.share_rows(rows.count, 64 * experts):
        for expert in loop(experts):
            scores[expert] = score(logits[row][expert]) if score else logits[row][expert]
        if scoring == "softmax":
            softmax(scores, experts)
        best, total = Best(scores + experts, active), Variable(0.0)
        for expert in loop(experts):
            best.offer(rank(scores[expert] + bias[expert]), expert)
        best.trim()
        for place in loop(active):
            total += scores[best.ids[place]]
        for place in loop(active):
            out[row][place] = best.ids[place]
            out[row][active + place] = scores[best.ids[place]] / select(normalized > 0, total + 1e-20, 1.0) * scale
