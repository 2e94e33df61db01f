"""Engram: a very large table of n-grams. The last few tokens address a few rows, which are gated into the streams.

The addresses depend on token ids alone, and a token reads a few kilobytes, so the table can stay on disk.
"""

import math
from itertools import accumulate

import torch
from torch import Tensor, nn

from fourfold.batch import Batch, Rows
from fourfold.model import ops
from fourfold.model.basic import parameter
from fourfold.model.parts import Context
from fourfold.model.projection import Projection, decoded
from fourfold.spec import deepseek


def addresses(classes: Tensor, batch: Batch, rows: Rows, hashes: deepseek.Hashes) -> Tensor:
    """[rows, primes]: the table's rows for each token. Tokens that differ only in case or accents are of one class."""
    longest, grams = len(hashes.multipliers), []
    for span in batch.spans:
        history, positions = [*[hashes.padding] * longest, *span.before, *span.tokens], span.positions(rows)
        ends = (position - span.stop + len(history) for position in positions)
        grams += [history[end : end - longest : -1] for end in ends]
    integers = classes.new_empty(0, dtype=torch.int64).new_tensor
    terms = classes[integers(grams).view(-1, longest)].long() * integers(hashes.multipliers)
    by_order = torch.stack(list(accumulate(terms.unbind(1), torch.bitwise_xor))[1:], dim=1)
    primes = integers(hashes.primes)
    return primes.cumsum(0) - primes + by_order.repeat_interleave(hashes.heads, dim=1) % primes


@ops.op
def engram_rows(table: Tensor, classes: Tensor, batch: Batch, rows: Rows, hashes: deepseek.Hashes) -> Tensor:
    width = len(hashes.primes) * table.shape[1]
    if table.is_meta:
        return table.new_empty(sum(batch.lengths(rows)), width)
    return decoded(table, addresses(classes, batch, rows, hashes).flatten(), classes.device).view(-1, width)


@ops.op
def engram_gate(
    x: Tensor,  # [rows, streams * width]
    projected: Tensor,  # [rows, (streams + 1) * width]: a key for each stream, then one value
    query_weight: Tensor,  # [streams, width]
    key_weight: Tensor,  # [streams, width]
    eps: float,
) -> Tensor:
    """Each stream takes as much of the value as it agrees with its key, which lets it ignore a collision of hashes."""
    count, width = query_weight.shape
    streams, (keys, value) = x.unflatten(1, (count, width)), projected.unflatten(1, (-1, width)).split([count, 1], 1)
    sizes = (streams.square().mean(2) + eps).sqrt() * (keys.square().mean(2) + eps).sqrt() * math.sqrt(width)
    agreement = (streams * (query_weight.float() * key_weight.float()) * keys).sum(2) / sizes
    gates = agreement.abs().clamp(min=1e-6).sqrt().copysign(agreement).sigmoid()
    return streams.addcmul(gates[:, :, None], value).flatten(1)


class Engram(nn.Module):
    def __init__(self, engram: deepseek.Engram, width: int, streams: int) -> None:
        super().__init__()
        self.spec, primes = engram, engram.hashes.primes
        self.classes = parameter(engram.vocabulary)  # each token's, worked out from the tokenizer
        self.table = parameter(sum(primes), engram.row_width)
        self.projection = Projection(len(primes) * engram.row_width, (streams + 1) * width)
        self.query_weight, self.key_weight = parameter(streams, width), parameter(streams, width)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        rows = engram_rows(self.table, self.classes, context.batch, context.rows, self.spec.hashes)
        return engram_gate(x, self.projection(rows), self.query_weight, self.key_weight, self.spec.eps)
