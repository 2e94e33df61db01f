"""Losses, summed over their targets. The logits of a vocabulary exist only a few rows at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

LOGITS_AT_ONCE = {"cpu": 2**24, "cuda": 2**27}

# Takes float32 logits and says which rows they are. Returns their loss, and leaves its gradient in their place.
Criterion = Callable[[Tensor, slice], Tensor]


class Projection(NamedTuple):
    """Logits that have not been computed yet."""

    x: Tensor  # [targets, width]
    weight: Tensor  # [outputs, width], in the dtype of x
    bias: Tensor | None
    cap: float | None = None  # the logits are `cap * tanh(y / cap)`

    def logits(self, rows: slice = slice(None)) -> Tensor:
        logits = functional.linear(self.x[rows], self.weight).float()
        logits = logits if self.bias is None else logits.add_(self.bias)
        return logits.div_(self.cap).tanh() * self.cap if self.cap else logits


def cross_entropy(targets: Tensor) -> Criterion:
    def criterion(logits: Tensor, rows: slice) -> Tensor:
        wanted = targets[rows, None]
        chosen = torch.log_softmax(logits, 1, out=logits).gather(1, wanted)
        logits.exp_().scatter_(1, wanted, chosen.expm1())
        return -chosen.sum()

    return criterion


def binary_cross_entropy(targets: Tensor) -> Criterion:
    """The mean over the labels."""

    def criterion(logits: Tensor, rows: slice) -> Tensor:
        loss = functional.binary_cross_entropy_with_logits(logits, targets[rows], reduction="sum")
        logits.sigmoid_().sub_(targets[rows]).div_(logits.shape[1])
        return loss / logits.shape[1]

    return criterion


def squared_error(targets: Tensor) -> Criterion:
    def criterion(logits: Tensor, rows: slice) -> Tensor:
        loss = logits.sub_(targets[rows]).square().sum() / logits.shape[1]
        logits.mul_(2 / logits.shape[1])
        return loss

    return criterion


def divergence(teacher: Projection, temperature: float) -> Criterion:
    """KL(teacher, student) at a temperature, times its square, so that the gradient keeps its size."""

    def criterion(logits: Tensor, rows: slice) -> Tensor:
        # Token tables are often padded past the tokenizer's last id, each to its own size.
        taught = teacher.logits(rows)[:, : logits.shape[1]].div_(temperature).log_softmax(1)
        shared = torch.log_softmax(logits.div_(temperature), 1, out=logits)[:, : taught.shape[1]]
        wanted = taught.exp()
        loss = taught.sub_(shared).mul_(wanted).sum()
        logits.exp_()
        shared.sub_(wanted)
        logits.mul_(temperature)
        return loss * temperature**2

    return criterion


def _capped(inner: Criterion, cap: float) -> Criterion:
    def criterion(logits: Tensor, rows: slice) -> Tensor:
        slopes = logits.div_(cap).tanh_().square().neg_().add_(1)
        loss = inner(logits.mul_(cap), rows)
        logits.mul_(slopes)
        return loss

    return criterion


def total_loss(projection: Projection, criterion: Criterion) -> Tensor:
    x, weight, bias, cap = projection
    return _Chunked.apply(x, weight, bias, _capped(criterion, cap) if cap else criterion, torch.is_grad_enabled())


class _Chunked(torch.autograd.Function):
    """Takes each chunk's gradients while its logits are at hand, so that they are neither kept nor computed twice."""

    @staticmethod
    def forward(
        context: Any, x: Tensor, weight: Tensor, bias: Tensor | None, criterion: Criterion, learning: bool
    ) -> Tensor:
        for_x, for_weight, for_bias = (
            torch.zeros_like(each, dtype=torch.float32) if learning and each is not None and needed else None
            for each, needed in zip((x, weight, bias), context.needs_input_grad, strict=False)
        )
        chunks = -(-len(x) * len(weight) // LOGITS_AT_ONCE[x.device.type])
        step, loss = -(-len(x) // chunks), x.new_zeros((), dtype=torch.float32)
        space = x.new_empty(step, len(weight))
        for start in range(0, len(x), step):
            rows = slice(start, start + step)
            logits = torch.mm(x[rows], weight.T, out=space[: len(x[rows])]).float()
            loss += criterion(logits if bias is None else logits.add_(bias), rows)
            gradient = logits.to(x.dtype)
            if for_x is not None:
                for_x[rows] = gradient @ weight
            if for_weight is not None and x.dtype == torch.float32:
                for_weight.addmm_(gradient.T, x[rows])
            elif for_weight is not None:
                for_weight += gradient.T @ x[rows]
            if for_bias is not None:
                for_bias += logits.sum(0)
        context.gradients = for_x, for_weight, for_bias
        return loss

    @staticmethod
    def backward(context: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        gradients, context.gradients = context.gradients, None
        return *(None if each is None else each.mul_(scale) for each in gradients), None, None
