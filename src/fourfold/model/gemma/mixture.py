"""Gemma 4's mixture of experts, which runs beside an ordinary feed-forward."""

import torch
from torch import Tensor, nn

from fourfold.model import ops
from fourfold.model.basic import FeedForward, Norm, optional_norm, parameter
from fourfold.model.experts import experts
from fourfold.model.gemma.layers import ThinLinear, scaled_norm
from fourfold.model.parts import builds
from fourfold.spec import gemma


@ops.op
def route_by_softmax(logits: Tensor, scales: Tensor, chosen: int) -> Tensor:
    """The routes of `experts`: the best few in rising order, then their softmax, each times its expert's scale."""
    best = logits.argsort(dim=1, descending=True, stable=True)[:, :chosen].sort(1).values
    return torch.cat([best.float(), logits.float().gather(1, best).softmax(1) * scales[best]], dim=1)


@ops.op
def half_of_each(matrices: Tensor, half: int) -> Tensor:
    return matrices.chunk(2, dim=1)[half]


class Router(nn.Module):
    def __init__(self, mixture: gemma.FeedForwardWithExperts, width: int) -> None:
        super().__init__()
        assert mixture.norms.input
        self.chosen = mixture.chosen
        self.norm = Norm(mixture.norms.input, width)
        self.output = ThinLinear(width, mixture.experts)
        self.scales = parameter(mixture.experts)

    def forward(self, x: Tensor) -> Tensor:
        return route_by_softmax(self.output(scaled_norm(self.norm, x, x.shape[1] ** -0.5)), self.scales, self.chosen)


class Experts(nn.Module):
    def __init__(self, mixture: gemma.FeedForwardWithExperts, width: int) -> None:
        super().__init__()
        self.activation = mixture.activation
        self.input_norm = optional_norm(mixture.norms.input, width)
        self.input = parameter(mixture.experts, 2 * mixture.expert_width, width)
        self.output = parameter(mixture.experts, width, mixture.expert_width)
        self.output_norm = optional_norm(mixture.norms.input, width)

    def forward(self, x: Tensor, routes: Tensor) -> Tensor:
        gate, up = (half_of_each(self.input, half) for half in range(2))
        return self.output_norm(experts(self.input_norm(x), routes, gate, up, self.output, self.activation, None))


@builds(gemma.FeedForwardWithExperts)
class FeedForwardWithExperts(FeedForward):
    def __init__(self, mixture: gemma.FeedForwardWithExperts, width: int) -> None:
        super().__init__(mixture, width)
        self.shared_norm = optional_norm(mixture.norms.input, width)
        self.router = Router(mixture, width)
        self.experts = Experts(mixture, width)

    def forward(self, x: Tensor) -> Tensor:
        inner = ops.activate(self.input(self.input_norm(x)), self.spec.activation, self.spec.gated)
        return self.join(x, ops.add(self.shared_norm(self.output(inner)), self.experts(x, self.router(x))))
