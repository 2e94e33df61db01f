"""Layers, stacks and heads, arranged as the spec says."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor, nn

from fourfold import spec
from fourfold.batch import Batch, Rows
from fourfold.families import Checkpoint
from fourfold.model import ops
from fourfold.model.attention import Attention, RelativeBias
from fourfold.model.basic import Linear, LowRank, optional_norm, parameter
from fourfold.model.cache import KVCache
from fourfold.model.disentangled import DisentangledAttention, RelativePositions
from fourfold.model.parts import Context, build, builds


@builds(spec.Layer)
class Layer(nn.Module):
    def __init__(self, layer: spec.Layer, width: int, name: str, positions: spec.RelativePositions | None) -> None:
        super().__init__()
        own = layer.attention, width, f"{name}.attention"
        self.attention = DisentangledAttention(*own, positions) if positions else build(*own)
        cross = layer.cross_attention
        self.cross_attention = Attention(cross, width, f"{name}.cross_attention", cross=True) if cross else None
        self.feed_forward = build(layer.feed_forward, width)

    def forward(self, x: Tensor, context: Context, rows: Rows) -> Tensor:
        """x has `context.rows`, and the result has `rows`."""
        x = self.attention(x, context, context.rows if self.cross_attention else rows)
        if self.cross_attention:
            x = self.cross_attention(x, context, rows)
        return self.feed_forward(x)


@builds(spec.Stack)
class Stack(nn.Module):
    def __init__(self, stack: spec.Stack, width: int, name: str) -> None:
        super().__init__()
        self.embedding = build(stack.embedding, width) if stack.embedding else None
        bias, positions = stack.relative_bias, stack.relative_positions
        self.relative_bias = RelativeBias(bias, stack.layers[0].attention.heads) if bias else None
        self.relative_positions = RelativePositions(positions, width) if positions else None
        self.layers = nn.ModuleList(
            build(layer, width, f"{name}.layers.{i}", positions) for i, layer in enumerate(stack.layers)
        )
        self.norm = optional_norm(stack.norm, width)

    def embed(self, table: Tensor, context: Context) -> Tensor:
        assert self.embedding
        return self.embedding(table, context)

    def forward(self, x: Tensor, context: Context, rows: Sequence[Rows]) -> Tensor:
        """The hidden state before `finish`. Each layer gives the next of `rows`."""
        context.distance_bias = self.relative_bias() if self.relative_bias else None
        context.relative_positions = self.relative_positions() if self.relative_positions else None
        for layer, wanted in zip(self.layers, rows, strict=True):
            x = layer(x, context, wanted)
        return x

    def finish(self, x: Tensor, context: Context) -> Tensor:
        return self.norm(x)


@builds(spec.Dense)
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
        super().__init__(build(dense, inputs) for dense, inputs in zip(head.layers, widths, strict=False))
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
        self.encoder = build(model.encoder, model.width, "encoder") if model.encoder else None
        self.memories = nn.ModuleList(build(m, model.width, f"memories.{i}") for i, m in enumerate(model.memories))
        self.decoder = build(model.decoder, model.width, "decoder") if model.decoder else None
        self.heads = nn.ModuleDict({name: Head(head, model.width) for name, head in model.heads.items()})
        self.drafter = build(model.drafter, model.width, "drafter") if model.drafter else None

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
        """Run one step. `program` is one of `ModelSpec.programs`."""
        context = Context(batch, cache)
        if program == "source":
            self._remember(context)
            return None
        if program == "draft":
            assert self.drafter
            return self.drafter(context, self.tokens, self.heads["tokens"])
        head = "tokens" if program == "verify" else program
        stack = getattr(self, self.spec.heads[head].stack)  # type: ignore[index]
        rows: Sequence[Rows] = ["tokens"] * len(stack.layers)
        if stack.embedding:
            x = stack.embed(self._table(stack), context)
        else:
            rows = self.spec.reach.levels or rows
            x = self._remember(context, "tokens" if self.memories else rows[0])
            (x,) = context.narrow(rows[0], x)
        x = stack.finish(stack(x, context, [*rows[1:], "read"]), context)
        if program == "verify":
            assert self.drafter
            self.drafter.remember(context)
        return self.heads[head](x, self._table(stack), batch)

    def _remember(self, context: Context, rows: Rows = "tokens") -> Tensor:
        """Run the encoder and write the memories. A causal encoder's decoder continues from the `rows` returned."""
        encoder = self.encoder
        assert encoder
        x = encoder.embed(self._table(encoder), context)
        x = encoder(x, context, [*["tokens"] * (len(encoder.layers) - 1), rows])
        encoded = encoder.finish(x, context)
        for memory in self.memories:
            memory(encoded, context)
        return x

    def _table(self, stack: Stack) -> Tensor:
        own = stack.embedding.tokens if stack.embedding else None
        return self.tokens if own is None else own
