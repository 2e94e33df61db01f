"""A layer, and the two ends of a stack of them.

Besides the streams, layers hand on in `context.carried` how the next sublayer is to read them, the selected entries and
the pool of candidates. The stacks are one causal run of layers, cut where the last global cache is written: no later
token needs anything from above that point but a window, so the decoder can skip most of a prompt.
"""

from torch import Tensor, nn

from fourfold.batch import Rows
from fourfold.model import transformer
from fourfold.model.arithmetic import concatenate
from fourfold.model.basic import optional_norm
from fourfold.model.deepseek.attention import SparseAttention
from fourfold.model.deepseek.engram import Engram
from fourfold.model.deepseek.router import RoutedExperts
from fourfold.model.deepseek.streams import Connection, average_streams, read
from fourfold.model.parts import Context, builds
from fourfold.model.projection import project
from fourfold.spec import deepseek


@builds(deepseek.StreamLayer)
class StreamLayer(nn.Module):
    attends_by = SparseAttention

    def __init__(self, layer: deepseek.StreamLayer, width: int, name: str, positions: None = None) -> None:
        super().__init__()
        self.spec, self.width, self.name = layer, width, name
        self.engram = Engram(layer.engram, width, layer.streams.count) if layer.engram else None
        self.attention_norm = optional_norm(layer.attention.norms.input, width)
        self.attention = self.attends_by(layer.attention, width, f"{name}.attention")
        self.attention_streams = Connection(layer.streams, width)
        self.feed_forward_norm = optional_norm(layer.feed_forward.norms.input, width)
        self.feed_forward = RoutedExperts(layer.feed_forward, width)
        self.feed_forward_streams = Connection(layer.streams, width)

    def forward(self, x: Tensor, context: Context, rows: Rows) -> Tensor:
        """Every row of x writes to the caches, but only `rows` go on."""
        if self.engram:
            x = self.engram(x, context)
        if self.spec.tapped:
            context.noted[self.name] = average_streams(x, self.spec.streams.count), context.rows
        if self.spec.attention.norms.input:
            seen = self.attention_norm(read(x, context, self.width))
        else:  # the decoder's first layer: the encoder has worked this out for every token, to write the memory
            seen = context.carried.pop("encoded")
        self.attention.remember(seen, context)
        x, seen = context.narrow(rows, x, seen)
        x = self.attention_streams(x, self.attention(seen, context), context)
        seen = self.feed_forward_norm(read(x, context, self.width))
        return self.feed_forward_streams(x, self.feed_forward(seen), context)


@builds(deepseek.StreamStack)
class StreamStack(transformer.Stack):
    def __init__(self, stack: deepseek.StreamStack, width: int, name: str) -> None:
        super().__init__(stack, width, name)
        self.width, self.count = width, stack.layers[0].streams.count
        self.feeds_memory = name == "encoder" and stack.norm is not None

    def embed(self, table: Tensor, context: Context) -> Tensor:
        return concatenate([super().embed(table, context)] * self.count)

    def finish(self, x: Tensor, context: Context) -> Tensor:
        output = self.norm(read(x, context, self.width))
        if self.feeds_memory:
            context.carried["encoded"] = output
        return output


@builds(deepseek.StoredDense)
class StoredDense(transformer.Dense):
    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        return project(x, tokens if self.weight is None else self.weight)
