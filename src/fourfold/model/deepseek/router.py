"""The feed-forward step: a router sends each token to a few experts, and one more expert takes every token."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fourfold.model import ops
from fourfold.model.basic import parameter
from fourfold.model.deepseek.indexer import best
from fourfold.model.experts import clamped_gate, experts
from fourfold.model.projection import Projection, project
from fourfold.spec import deepseek

_SCORINGS: dict[deepseek.Scoring, Callable[[Tensor], Tensor]] = {
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
    "softmax": lambda logits: logits.softmax(1),
    "sigmoid": torch.sigmoid,
}


@ops.op
def route(logits: Tensor, bias: Tensor, router: deepseek.Router) -> Tensor:
    """[rows, 2 * active]: the chosen experts, rising, then their shares.

    The bias is what training moves to spread the load. It bears on the choice, and not on the shares.
    """
    scores = _SCORINGS[router.scoring](logits)
    chosen = best(scores + bias, router.active)
    shares = scores.gather(1, chosen)
    if router.normalized:
        shares = shares / (shares.sum(1, keepdim=True) + 1e-20)
    return torch.cat([chosen.to(shares), shares * router.scale], dim=1)


class Router(nn.Module):
    def __init__(self, router: deepseek.Router, width: int) -> None:
        super().__init__()
        self.spec = router
        self.weight, self.bias = parameter(router.experts, width), parameter(router.experts)
        self.image_bias = parameter(router.experts)  # in every checkpoint, but only image tokens would read it

    def forward(self, x: Tensor) -> Tensor:
        return route(project(x, self.weight), self.bias, self.spec)


class RoutedExperts(nn.Module):
    def __init__(self, feed_forward: deepseek.RoutedExperts, width: int) -> None:
        super().__init__()
        self.spec, count, inner = feed_forward, feed_forward.router.experts, feed_forward.width
        self.router = Router(feed_forward.router, width)
        self.gate, self.up = parameter(count, inner, width), parameter(count, inner, width)
        self.down = parameter(count, width, inner)
        self.shared_gate, self.shared_up = Projection(width, inner), Projection(width, inner)
        self.shared_down = Projection(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        gating = self.spec.activation, self.spec.limit
        routed = experts(x, self.router(x), self.gate, self.up, self.down, *gating)
        return ops.add(routed, self.shared_down(clamped_gate(self.shared_gate(x), self.shared_up(x), *gating)))
