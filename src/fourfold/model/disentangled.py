"""DeBERTa's attention: a score is content against content, plus each side's content against their distance."""

import math

import torch
from torch import Tensor, nn

from fourfold import spec
from fourfold.batch import Batch, Rows
from fourfold.model import ops
from fourfold.model.attention import Attention
from fourfold.model.basic import Linear, optional_norm, parameter
from fourfold.model.parts import Context


class RelativePositions(nn.Module):
    def __init__(self, positions: spec.RelativePositions, width: int) -> None:
        super().__init__()
        self.weight = parameter(2 * positions.reach, width)
        self.norm = optional_norm(positions.norm, width)

    def forward(self) -> Tensor:
        return self.norm(self.weight)


class DisentangledAttention(Attention):
    def __init__(self, attention: spec.Attention, width: int, name: str, positions: spec.RelativePositions) -> None:
        super().__init__(attention, width, name)
        self.positions = positions
        self.position_input = None if positions.shared else Linear(width, sum(self.widths[:2]), attention.input_bias)

    def forward(self, x: Tensor, context: Context, rows: Rows) -> Tensor:
        batch, width, projected = context.batch, self.widths[0], self.input(self.input_norm(x))
        q, k, v = (ops.columns(projected, part * width, width) for part in range(3))
        # These depend on weights alone, so a captured plan holds their result.
        by_distance = ops.columns((self.position_input or self.input)(context.relative_positions), 0, 2 * width)
        q, x = context.narrow(rows, q, x)
        mixed = attend_disentangled(q, k, v, by_distance, batch, self.positions, self.spec.heads, self.spec.scale, rows)
        return self.join(x, self.output(mixed))


def table_rows(distance: Tensor, positions: spec.RelativePositions) -> Tensor:
    """The table's row for each query position minus key position. Far distances may share rows, on a log scale."""
    if positions.max_distance:
        exact = positions.reach // 2
        growth = torch.log(distance.abs().clamp(min=exact) / exact) / math.log((positions.max_distance - 1) / exact)
        far = (growth * (exact - 1)).ceil().long() + exact
        distance = torch.where(distance.abs() <= exact, distance, far * distance.sign())
    return (distance + positions.reach).clamp(0, 2 * positions.reach - 1)


@ops.op
def attend_disentangled(
    q: Tensor,  # [rows, heads * dim]
    k: Tensor,  # [tokens, heads * dim]
    v: Tensor,  # [tokens, heads * dim]
    by_distance: Tensor,  # [2 * reach, 2 * heads * dim]: the query, then the key, of each row of the table
    batch: Batch,
    positions: spec.RelativePositions,
    heads: int,
    scale: float,
    rows: Rows,  # what the rows of q stand for
) -> Tensor:  # [rows, heads * dim]
    def by_head(x: Tensor) -> Tensor:
        return x.unflatten(1, (heads, -1)).transpose(0, 1)

    lengths = batch.lengths("tokens")
    longest = max(lengths)
    # Only the rows that sequences this short can reach. Worked out on the CPU, so that the bounds are plain numbers.
    reached = table_rows(torch.arange(1 - longest, longest), positions)
    first, last = int(reached[0]), int(reached[-1])
    reached = (reached - first).to(q.device)
    position_queries, position_keys = map(by_head, by_distance[first : last + 1].to(q.dtype).chunk(2, dim=1))
    outputs = []
    sequences = by_head(q).split(batch.lengths(rows), 1), by_head(k).split(lengths, 1), by_head(v).split(lengths, 1)
    for start, query, key, value in zip(batch.starts(rows), *sequences, strict=True):
        distance = ops.distances(start, query.shape[1], key.shape[1], q.device)
        row = reached[longest - 1 - distance].expand(heads, -1, -1)
        scores = query @ key.mT + (query @ position_keys.mT).gather(2, row) + (position_queries @ key.mT).gather(1, row)
        outputs.append(((scores.float() * scale).softmax(2).to(v.dtype) @ value).transpose(0, 1).flatten(1))
    return torch.cat(outputs)
