"""A mixture of experts: each token goes through a few of many gated feed-forwards."""

import torch
from torch import Tensor

from fourfold.model.ops import OPS, op
from fourfold.model.projection import by_expert, multiply
from fourfold.spec import Activation


@op
def clamped_gate(gate: Tensor, up: Tensor, activation: Activation, limit: float | None) -> Tensor:
    if limit is not None:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return OPS["activate"](gate, activation) * up


@op
def experts(
    x: Tensor,
    routes: Tensor,  # [rows, 2 * active]: the experts' numbers, then their shares. A negative number is no expert
    gate: Tensor,  # [experts, inner, width]
    up: Tensor,  # [experts, inner, width]
    down: Tensor,  # [experts, width, inner]
    activation: Activation,
    limit: float | None,
) -> Tensor:
    """Only the weights of the experts that some token chose are read."""
    if x.is_meta:
        return torch.empty_like(x)
    (chosen, shares), total = routes.chunk(2, dim=1), torch.zeros_like(x)
    gates, ups, downs = by_expert(gate), by_expert(up), by_expert(down)
    for expert in chosen[chosen >= 0].long().unique().tolist():
        tokens, places = (chosen == expert).nonzero(as_tuple=True)
        inputs = x.index_select(0, tokens)
        inner = OPS["clamped_gate"](multiply(inputs, gates(expert)), multiply(inputs, ups(expert)), activation, limit)
        # The share comes before the last product, which matters where that rounds its input.
        total.index_add_(0, tokens, multiply(shares[tokens, places, None] * inner, downs(expert)))
    return total
