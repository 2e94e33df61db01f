"""DSpark: a few more layers that propose a block of tokens in one pass, for the model to verify in one pass of its own.

They never read the text. Their windows are written from the model's own hidden states, and their input is the next
token followed by fillers. A cheap term from each proposal to the next then makes the block read as a sequence.
"""

import torch
from torch import Tensor, nn

from fourfold.batch import Batch
from fourfold.model import ops
from fourfold.model.arithmetic import concatenate
from fourfold.model.basic import Norm, parameter
from fourfold.model.cache import KVCache
from fourfold.model.deepseek.attention import SparseAttention, owned, weights_with_sinks
from fourfold.model.deepseek.entries import read_entries, rotated, rounded
from fourfold.model.deepseek.layer import StreamLayer
from fourfold.model.deepseek.streams import read
from fourfold.model.parts import Context, builds
from fourfold.model.projection import Projection, decoded, multiply
from fourfold.spec import Source, deepseek


@ops.op
def attend_block(
    q: Tensor, block_rows: Tensor, sinks: Tensor, batch: Batch, cache: KVCache, source: Source, scale: float
) -> Tensor:
    """Every token of a span reads the same rows: the window that ends before the span, and all the span's own."""
    if q.is_meta:
        return torch.empty_like(q)
    (owner, entries), outputs = owned(source), []
    queries = q.unflatten(1, (-1, entries.key_dim)).split(batch.lengths("tokens"))
    blocks = rounded(block_rows, cache, entries).split(batch.lengths("tokens"))
    for index, (span, query, block) in enumerate(zip(batch.spans, queries, blocks, strict=True)):
        first = max(source.visibility.keys(span.start - 1, span.start).start, cache.floor(owner, span))
        window = torch.arange(first, span.start, device=q.device)
        values = torch.cat([read_entries(cache, owner, entries, index, span, window), block])
        outputs.append((weights_with_sinks(query @ values.T * scale, sinks) @ values).flatten(1))
    return torch.cat(outputs)


def corrected(
    logits: Tensor, hidden: Tensor, previous: Tensor, markov_embedding: Tensor, markov_head: Tensor, confidence: Tensor
) -> tuple[Tensor, Tensor]:
    """Rows' logits given the token before each, and the logit of the chance that the model accepts their best."""
    embedded = decoded(markov_embedding, previous, logits.device)
    return logits + multiply(embedded, markov_head), multiply(torch.cat([hidden, embedded], dim=1), confidence)[:, 0]


@ops.op
def propose(
    logits: Tensor, hidden: Tensor, markov_embedding: Tensor, markov_head: Tensor, confidence: Tensor, batch: Batch
) -> Tensor:  # [rows, 2]: the proposed token, and its confidence
    """Greedily along each span, starting from its first token. The spans are all of one length."""
    if logits.is_meta:
        return logits.new_empty(len(logits), 2)
    tokens = torch.tensor([span.tokens[0] for span in batch.spans], device=logits.device)
    block, proposals = len(logits) // len(tokens), []
    for place in range(block):
        rows = slice(place, None, block)
        scores, sureness = corrected(logits[rows], hidden[rows], tokens, markov_embedding, markov_head, confidence)
        tokens = scores.argmax(1)
        proposals.append(torch.stack([tokens.to(sureness), sureness], dim=1))
    return torch.stack(proposals, dim=1).flatten(0, 1)


class BlockAttention(SparseAttention):
    def remember(self, x: Tensor, context: Context) -> None:
        """A block is thrown away. `DSpark.remember` is what writes this layer's window."""

    def attend(self, q: Tensor, x: Tensor, context: Context) -> Tensor:
        rows = rotated(self.window_norm(self.window(x)), context, self.keys)
        return attend_block(q, rows, self.sinks, context.batch, context.cache, self.sources[0], self.spec.scale)


class DraftLayer(StreamLayer):
    attends_by = BlockAttention


@builds(deepseek.DSpark)
class DSpark(nn.Module):
    def __init__(self, drafter: deepseek.DSpark, width: int, name: str) -> None:
        super().__init__()
        self.spec, self.width = drafter, width
        self.input, self.input_norm = Projection(len(drafter.taps) * width, width), Norm(drafter.norm, width)
        self.layers = nn.ModuleList(
            DraftLayer(each, width, f"{name}.layers.{i}") for i, each in enumerate(drafter.layers)
        )
        self.norm = Norm(drafter.norm, width)
        self.markov_embedding = parameter(drafter.vocabulary, drafter.markov_rank)
        self.markov_head = parameter(drafter.vocabulary, drafter.markov_rank)
        self.confidence = parameter(1, width + drafter.markov_rank)

    def remember(self, context: Context) -> None:
        """Write every layer's window, for the tokens that reached the highest of the tapped layers."""
        *_, (_, rows) = context.noted.values()
        taps = (context.noted[name] for name in self.spec.taps)
        joined = concatenate([x if among == rows else ops.select(x, context.batch, rows, among) for x, among in taps])
        state, tapped = self.input_norm(self.input(joined)), Context(context.batch, context.cache, rows)
        for layer in self.layers:
            SparseAttention.remember(layer.attention, state, tapped)  # type: ignore[arg-type]

    def hidden(self, context: Context, tokens: Tensor) -> Tensor:
        x = concatenate([ops.lookup(tokens, context.batch, "tokens")] * self.spec.layers[0].streams.count)
        for layer in self.layers:
            x = layer(x, context, "tokens")
        return read(x, context, self.width)

    def forward(self, context: Context, tokens: Tensor, head: nn.Module) -> Tensor:
        hidden = self.hidden(context, tokens)
        logits = head(self.norm(hidden), tokens, context.batch)
        return propose(logits, hidden, self.markov_embedding, self.markov_head, self.confidence, context.batch)
