"""Products with weights that stay as the checkpoint stores them. Only a slice of one is ever widened to float32."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from fourfold.families.mapped import BLOCK
from fourfold.families.packed import Packed
from fourfold.model import formats
from fourfold.model.basic import parameter
from fourfold.model.ops import op

_VALUES_AT_ONCE = 2**22


def by_expert(weight: Tensor) -> Callable[[int], Tensor]:
    """Unbound once, since indexing would give every expert a gradient as large as all of theirs."""
    return weight.expert if isinstance(weight, Packed) else weight.unbind().__getitem__


def decoded(weight: Tensor, rows: slice | Tensor, device: torch.device) -> Tensor:
    """Some rows of a matrix, in float32."""
    if not isinstance(weight, Packed):
        return weight[rows if isinstance(rows, slice) else rows.to(weight.device)].to(device, torch.float32)
    format, (values, *scales) = weight.mapped.format, weight.stored
    chosen = (torch.arange(*rows.indices(len(values))) if isinstance(rows, slice) else rows).to(values.device)
    codes = values.index_select(0, chosen).to(device)
    if not scales:
        return codes.view(getattr(torch, format)).float()
    exponents = scales[0].index_select(0, chosen // BLOCK if format == "fp8" else chosen).to(device)
    return (formats.Q4_INDEX if format == "fp4" else formats.Q8).join(codes, exponents)


def widened(weight: Packed) -> Tensor:
    """All of it, for training."""
    if weight.ndim == 2:
        return decoded(weight, slice(None), weight.device)
    return torch.stack([widened(weight.expert(number)) for number in range(len(weight))])


def multiply(x: Tensor, weight: Tensor, rows: range | None = None) -> Tensor:
    """`x @ weight.T`, or those rows' share of it. A quantised weight meets an input that is quantised too."""
    rows, step = range(len(weight)) if rows is None else rows, max(1, _VALUES_AT_ONCE // weight.shape[1])
    if not len(x):  # a decoder that replays nothing of this chunk reads none of its weights
        return x.new_empty(0, len(rows))
    if x.is_meta:
        return functional.linear(x, x.new_empty(len(rows), weight.shape[1]))
    if isinstance(weight, Packed) and weight.rounds_inputs and weight.mapped.quantised:
        x = formats.Q8.round(x)
    slices = (slice(first, min(first + step, rows.stop)) for first in rows[::step])
    parts = [functional.linear(x, decoded(weight, each, x.device)) for each in slices]
    return torch.cat(parts, dim=1) if len(parts) > 1 else parts[0]


@op
def project(x: Tensor, weight: Tensor, groups: int = 1) -> Tensor:
    """With groups, each run of the weight's rows reads its own run of x's columns."""
    if groups == 1:
        return multiply(x, weight)
    outputs = len(weight) // groups
    runs = enumerate(x.chunk(groups, dim=1))
    return torch.cat([multiply(part, weight, range(g * outputs, (g + 1) * outputs)) for g, part in runs], dim=1)


class Projection(nn.Module):
    def __init__(self, inputs: int, outputs: int, groups: int = 1) -> None:
        super().__init__()
        self.groups = groups
        self.weight = parameter(outputs, inputs // groups)

    def forward(self, x: Tensor) -> Tensor:
        return project(x, self.weight, self.groups)
