"""Random models of each architecture that use every option of the spec, at sizes that fit no tile evenly."""

from dataclasses import dataclass, replace

import torch

from fourfold.model import Transformer
from fourfold.spec import (
    CAUSAL,
    FULL,
    Attention,
    Dense,
    Embedding,
    FeedForward,
    Head,
    Keys,
    Layer,
    Memory,
    ModelSpec,
    Norm,
    Norms,
    RelativeBias,
    RelativePositions,
    Rotary,
    Source,
    Stack,
    Visibility,
)

VOCABULARY, WIDTH, CONTEXT = 101, 72, 2048
LAYER_NORM, RMS = Norm("layer", 1e-5, bias=True), Norm("rms", 1e-6, offset=1.0)
BEFORE, AFTER = Norms(input=RMS), Norms(total=LAYER_NORM)
ROTARY = Rotary(tuple(1000 ** (-i / 10) for i in range(10)), scale=1.1)  # turns 20 of a head's 24 channels
GROUPED = Keys(2, 24, 40, ROTARY, RMS)
PLAIN = Keys(3, 8, 8)
GATED = FeedForward(150, "silu", BEFORE, gated=True)
POOLINGS = ("first", "last", "mean", "max", "mean_sqrt", "weighted_mean")


def _encoder():
    local = Attention(3, (Source(Keys(3, 24, 24, ROTARY), Visibility(5, 5)),), 0.2, AFTER, True, True)
    full = Attention(3, (Source(PLAIN, FULL),), 0.3, AFTER, True, True)
    wide = FeedForward(100, "gelu", AFTER, bias=True)
    embedding = Embedding(positions=CONTEXT + 2, position_offset=2, segments=2, norm=LAYER_NORM)
    heads = {
        "tokens": Head("encoder", (Dense(WIDTH, True, "gelu", LAYER_NORM), Dense(VOCABULARY, True, tied=True))),
        "embedding": Head("encoder", pooling=POOLINGS),
        "classes": Head("encoder", (Dense(WIDTH, True, "tanh"), Dense(3, True)), ("first",)),
        "tags": Head("encoder", (Dense(5, True),)),
        "spans": Head("encoder", (Dense(2, True),)),
    }
    stack = Stack(embedding, (Layer(local, wide), Layer(full, wide)))
    return ModelSpec(VOCABULARY, WIDTH, CONTEXT, encoder=stack, heads=heads)


def _decoder():
    sandwich = Norms(input=RMS, output=RMS)
    window = Attention(6, (Source(GROUPED, Visibility(20, 0)),), 0.2, sandwich)
    causal = Attention(6, (Source(GROUPED, CAUSAL),), 0.2, Norms(input=LAYER_NORM), True)
    layers = (Layer(window, FeedForward(150, "gelu_tanh", sandwich, gated=True, bias=True)), Layer(causal, GATED))
    heads = {"tokens": Head("decoder", (Dense(VOCABULARY),)), "embedding": Head("decoder", pooling=("last",))}
    return ModelSpec(VOCABULARY, WIDTH, CONTEXT, decoder=Stack(Embedding(scale=1.5), layers, RMS), heads=heads)


def _encoder_decoder():
    def attention(visibility, owner=None):
        return Attention(3, (Source(PLAIN, visibility, owner),), 0.5, BEFORE)

    relu = FeedForward(100, "relu", BEFORE)
    encoder = Stack(Embedding(), (Layer(attention(FULL), relu),), RMS, RelativeBias(8, 12, True))
    layers = tuple(Layer(attention(CAUSAL), relu, attention(FULL, f"memories.{i}")) for i in range(2))
    decoder = Stack(Embedding(), layers, RMS, RelativeBias(8, 12, False))
    heads = {"tokens": Head("decoder", (Dense(VOCABULARY, tied=True, scale=0.3),))}
    return ModelSpec(VOCABULARY, WIDTH, CONTEXT, encoder, decoder, (Memory(PLAIN), Memory(PLAIN, True)), heads)


def _causal_encoder_decoder():
    shared = Keys(1, 32, 16, ROTARY)
    causal = Attention(6, (Source(GROUPED, CAUSAL),), 0.2, BEFORE)
    both = replace(causal, sources=(Source(GROUPED, Visibility(7, 0)), Source(shared, CAUSAL, "memories.0")))
    borrowing = replace(causal, sources=(Source(GROUPED, CAUSAL, "encoder.layers.0.attention"),))
    beyond = replace(both, sources=(both.sources[0], Source(shared, Visibility(None, -8), "memories.0")))
    encoder = Stack(Embedding(), (Layer(causal, GATED),), RMS)
    decoder = Stack(None, (Layer(borrowing, GATED), Layer(both, GATED), Layer(beyond, GATED)), RMS)
    heads = {"tokens": Head("decoder", (Dense(VOCABULARY, tied=True),))}
    return ModelSpec(VOCABULARY, WIDTH, CONTEXT, encoder, decoder, (Memory(shared),), heads)


def _disentangled():
    model = _encoder()
    stack = replace(model.encoder, layers=model.encoder.layers[1:] * 2)
    return replace(model, encoder=replace(stack, relative_positions=RelativePositions(12, 30, LAYER_NORM)))


SPECS = {spec.architecture: spec for spec in (_encoder(), _decoder(), _encoder_decoder(), _causal_encoder_decoder())}
SPECS["disentangled"] = _disentangled()


@dataclass
class RandomCheckpoint:
    spec: ModelSpec
    source: str = "a random model"
    in_place: bool = False

    def weights(self, shapes):
        generator = torch.Generator().manual_seed(0)

        def draw(name, shape):
            spread = 0.3 if len(shape) == 1 else 1.0 if "relative" in name else shape[1] ** -0.5
            is_gain = name.endswith("norm.weight") and self.spec.architecture == "encoder"
            return torch.randn(shape, generator=generator) * spread + is_gain

        return {name: draw(name, shape) for name, shape in shapes.items()}


@dataclass
class RandomAdapter:
    fingerprint: str
    spec: ModelSpec

    def updates(self):
        shapes = Transformer.unallocated(self.spec).shapes()
        generator = torch.Generator().manual_seed(int(self.fingerprint))
        return {
            name.removesuffix(".weight"): tuple(
                torch.randn(size, generator=generator) * 0.1 for size in ((4, shape[1]), (shape[0], 4))
            )
            for name, shape in shapes.items()
            if name.endswith((".input.weight", ".output.weight"))
        }
