"""Layers, stacks and heads, arranged as the spec says."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from fourfold import spec
from fourfold.batch import Batch
from fourfold.families import Checkpoint
from fourfold.model import ops
from fourfold.model.attention import Attention, Context, Memory, RelativeBias
from fourfold.model.basic import Embedding, FeedForward, Linear, LowRank, optional_norm, parameter
from fourfold.model.cache import KVCache
from fourfold.model.disentangled import DisentangledAttention, RelativePositions


class Layer(nn.Module):
    def __init__(self, layer: spec.Layer, width: int, name: str, positions: spec.RelativePositions | None) -> None:
        super().__init__()
        own = layer.attention, width, f"{name}.attention"
        self.attention = DisentangledAttention(*own, positions) if positions else Attention(*own)
        cross = layer.cross_attention
        self.cross_attention = Attention(cross, width, f"{name}.cross_attention", cross=True) if cross else None
        self.feed_forward = FeedForward(layer.feed_forward, width)

    def forward(self, x: Tensor, context: Context, only_read: bool) -> Tensor:
        x = self.attention(x, context, only_read and not self.cross_attention)
        if self.cross_attention:
            x = self.cross_attention(x, context, only_read)
        return self.feed_forward(x)


class Stack(nn.Module):
    def __init__(self, stack: spec.Stack, width: int, name: str) -> None:
        super().__init__()
        self.embedding = Embedding(stack.embedding, width) if stack.embedding else None
        bias, positions = stack.relative_bias, stack.relative_positions
        self.relative_bias = RelativeBias(bias, stack.layers[0].attention.heads) if bias else None
        self.relative_positions = RelativePositions(positions, width) if positions else None
        self.layers = nn.ModuleList(
            Layer(layer, width, f"{name}.layers.{i}", positions) for i, layer in enumerate(stack.layers)
        )
        self.norm = optional_norm(stack.norm, width)

    def forward(self, x: Tensor, context: Context, only_read: bool) -> Tensor:
        """The hidden state before `norm`."""
        context.distance_bias = self.relative_bias() if self.relative_bias else None
        context.relative_positions = self.relative_positions() if self.relative_positions else None
        for layer in self.layers:
            x = layer(x, context, only_read and layer is self.layers[-1])
        return x


class Dense(nn.Module):
    def __init__(self, dense: spec.Dense, inputs: int) -> None:
        super().__init__()
        self.spec = dense
        self.weight = None if dense.tied else parameter(dense.width, inputs)
        self.bias = parameter(dense.width) if dense.bias else None
        self.norm = optional_norm(dense.norm, dense.width)

    def forward(self, x: Tensor, tokens: Tensor) -> Tensor:
        x = ops.linear(x, tokens if self.weight is None else self.weight, self.bias, self.spec.scale)
        return self.norm(ops.activate(x, self.spec.activation) if self.spec.activation else x)


class Head(nn.ModuleList):
    def __init__(self, head: spec.Head, width: int) -> None:
        widths = [width * max(1, len(head.pooling)), *(dense.width for dense in head.layers)]
        super().__init__(Dense(dense, inputs) for dense, inputs in zip(head.layers, widths, strict=False))
        self.pooling = head.pooling

    def forward(self, x: Tensor, tokens: Tensor, batch: Batch) -> Tensor:
        if self.pooling:
            x = ops.pool(x, batch, self.pooling)
        for dense in self:
            x = dense(x, tokens)
        return x


class Transformer(nn.Module):
    """A model of any of the four architectures. Its parameters are uninitialised until loaded."""

    def __init__(self, model: spec.ModelSpec) -> None:
        super().__init__()
        self.spec = model
        self.tokens = parameter(model.vocabulary, model.width)
        self.encoder = Stack(model.encoder, model.width, "encoder") if model.encoder else None
        self.memories = nn.ModuleList(Memory(m, model.width, f"memories.{i}") for i, m in enumerate(model.memories))
        self.decoder = Stack(model.decoder, model.width, "decoder") if model.decoder else None
        self.heads = nn.ModuleDict({name: Head(head, model.width) for name, head in model.heads.items()})

    @classmethod
    def unallocated(cls, model: spec.ModelSpec) -> "Transformer":
        with torch.device("meta"):
            return cls(model).requires_grad_(False)

    @classmethod
    def pretrained(cls, checkpoint: Checkpoint) -> "Transformer":
        """The checkpoint's model, with each weight in the dtype that it is stored in."""
        model = cls.unallocated(checkpoint.spec)
        model.load_state_dict(checkpoint.weights(model.shapes()), assign=True)
        return model

    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: tuple(tensor.shape) for name, tensor in self.named_parameters() if ".adapter." not in name}

    def adapt(self, updates: Mapping[str, tuple[Tensor, Tensor]]) -> None:
        """Put a low-rank (down, up) pair beside each named Linear, in place of any that were there."""
        for name, module in self.named_modules():
            if isinstance(module, Linear):
                module.adapter = LowRank(*updates[name]) if name in updates else None

    def forward(self, program: str, batch: Batch, cache: KVCache) -> Tensor | None:
        """Run one step. `program` names a head, or is "source": encode sources into the decoder's memories."""
        context = Context(batch, cache)
        if program == "source":
            self._remember(context)
            return None
        stack = getattr(self, self.spec.heads[program].stack)  # type: ignore[index]
        x = stack.embedding(self._table(stack), batch) if stack.embedding else self._remember(context)
        x = stack.norm(stack(x, context, only_read=True))
        return self.heads[program](x, self._table(stack), batch)

    def _remember(self, context: Context) -> Tensor:
        """Run the encoder and write the memories. A causal encoder's decoder continues from the state returned."""
        assert self.encoder and self.encoder.embedding
        x = self.encoder(self.encoder.embedding(self._table(self.encoder), context.batch), context, only_read=False)
        encoded = self.encoder.norm(x)
        for memory in self.memories:
            memory(encoded, context)
        return x

    def _table(self, stack: Stack) -> Tensor:
        own = stack.embedding.tokens if stack.embedding else None
        return self.tokens if own is None else own
