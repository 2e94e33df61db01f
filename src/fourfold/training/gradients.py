"""Backward passes written out, where autograd's own would allocate more, keep more or pass over memory more often."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function
from torch.nn import functional

from fourfold.model import ops
from fourfold.spec import Activation

_aten = torch.ops.aten

# Each takes the output's gradient and the input, and writes the input's gradient to `grad_input`.
DERIVATIVES: dict[Activation, Callable[..., Tensor]] = {
    "silu": _aten.silu_backward.grad_input,
    "gelu": _aten.gelu_backward.grad_input,
    "gelu_tanh": partial(_aten.gelu_backward.grad_input, approximate="tanh"),
}


def accumulates(weight: Tensor, dtype: torch.dtype = torch.float32) -> bool:
    """Whether to add to the weight's gradient where it lies. On a CPU, a fresh one costs a page fault per 4 KB."""
    return weight.is_cpu and weight.dtype == dtype and weight.is_leaf and weight.grad is not None


class Linear(Function):
    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(x, weight)
        return functional.linear(x, weight, bias)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = context.saved_tensors
        weight.grad.addmm_(gradient.T, x)
        for_x, _, for_bias = context.needs_input_grad
        return gradient @ weight if for_x else None, None, gradient.sum(0) if for_bias else None


class Lookup(Function):
    @staticmethod
    def forward(context: Any, rows: Tensor, table: Tensor, padding: int | None) -> Tensor:
        context.save_for_backward(rows, table)
        context.padding = padding
        return table.index_select(0, rows)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, ...]:
        rows, table = context.saved_tensors
        if context.padding is not None:
            gradient = gradient * (rows != context.padding)[:, None]
        table.grad.index_add_(0, rows, gradient)
        return None, None, None


class RmsNorm(Function):
    """PyTorch has a fused one only for GPUs."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = torch.linalg.vector_norm(x, dim=-1, keepdim=True).square_().div_(len(weight)).add_(eps).rsqrt_()
        context.save_for_backward(x, weight, inverse)
        return (x * inverse).mul_(weight)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, inverse = context.saved_tensors
        product = (gradient * x).reshape(-1, len(weight))
        for_weight = inverse.flatten() @ product if context.needs_input_grad[1] else None
        along_x = (product @ weight).view_as(inverse).mul_(inverse.square()).div_(-len(weight))
        return torch.mul(gradient, weight, out=product.view_as(x)).addcmul_(x, along_x).mul_(inverse), for_weight, None


class Gate(Function):
    """activation(gate) * up, which keeps only its input."""

    @staticmethod
    def forward(context: Any, x: Tensor, activation: Activation) -> Tensor:
        context.save_for_backward(x)
        context.activation = activation
        gate, up = x.chunk(2, dim=1)
        return ops.OPS["activate"](gate, activation).mul_(up)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (x,) = context.saved_tensors
        result = torch.empty_like(x)
        (gate, up), (for_gate, for_up) = x.chunk(2, dim=1), result.chunk(2, dim=1)
        spare = ops.OPS["activate"](gate, context.activation)
        torch.mul(gradient, spare, out=for_up)
        DERIVATIVES[context.activation](torch.mul(gradient, up, out=spare), gate, grad_input=for_gate)
        return result, None


class Rotate(Function):
    """A rotation's gradient is the rotation the other way."""

    @staticmethod
    def forward(context: Any, x: Tensor, rotation: Tensor) -> Tensor:
        context.save_for_backward(rotation)
        return _turned(x, rotation, 1)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _turned(gradient, context.saved_tensors[0], -1), None


def _turned(x: Tensor, rotation: Tensor, direction: int) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=2)
    widths = [cos.shape[2], cos.shape[2], x.shape[2] - rotation.shape[1]]
    result = x.new_empty(x.shape)
    (first, second, rest), (new_first, new_second, new_rest) = x.split(widths, dim=2), result.split(widths, dim=2)
    torch.addcmul(first * cos, second, sin, value=-direction, out=new_first)
    torch.addcmul(second * cos, first, sin, value=direction, out=new_second)
    new_rest.copy_(rest)
    return result
