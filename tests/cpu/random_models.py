"""Random specs with random weights, which reach shapes and mechanisms that no family's checkpoint combines."""

import random
from dataclasses import dataclass
from itertools import count

import numpy as np
import torch

from fourfold import spec as s
from fourfold.batch import Batch, Span, pages_for
from fourfold.model import Transformer
from fourfold.storage import digest

ARCHITECTURES = ["encoder", "decoder", "encoder-decoder", "causal-encoder-decoder"]


@dataclass
class RandomCheckpoint:
    spec: s.ModelSpec
    dtype: torch.dtype = torch.float32
    source = "a random model"
    tokenizer = mapped = None
    in_place = False

    @property
    def fingerprint(self):
        return digest(self.spec, self.dtype)

    def weights(self, shapes, join=None):
        generator = torch.Generator().manual_seed(0)

        def draw(name, shape):
            noise = torch.randn(shape, generator=generator)
            if len(shape) == 2:
                return noise / shape[1] ** 0.5 if name.endswith("weight") else noise
            return 0.2 * noise + name.endswith("weight")

        return {name: draw(name, shape).to(self.dtype) for name, shape in shapes.items()}


@dataclass
class RandomAdapter:
    spec: s.ModelSpec
    rank: int
    source = "a random adapter"

    @property
    def fingerprint(self):
        return digest(self.rank)

    def updates(self):
        generator, shapes = torch.Generator().manual_seed(0), Transformer.unallocated(self.spec).shapes()
        return {
            name.removesuffix(".weight"): tuple(
                0.5 * torch.randn(size, generator=generator) / size[1] ** 0.5
                for size in ((self.rank, shape[1]), (shape[0], self.rank))
            )
            for name, shape in shapes.items()
            if ".layers." in name and name.endswith((".input.weight", ".output.weight"))
        }


def random_spec(architecture, seed, odd=False, head_dims=((9, 20), (32, 32))):
    """If `odd`, sizes are any at all. `head_dims` are few, since each pair compiles its own attention."""
    chance = random.Random(f"{architecture} {seed}")
    pick = chance.choice

    def size(*usual):
        return chance.randint(min(usual) // 3 + 1, 2 * max(usual)) if odd else pick(usual)

    width, vocabulary = size(24, 50, 64, 77, 130), size(33, 64, 201)
    norm = s.Norm(pick(["layer", "rms"]), 1e-5, offset=pick([0.0, 1.0]))
    norm = s.Norm("layer", 1e-5, bias=True) if pick([True, False]) else norm
    norms = pick([s.Norms(input=norm), s.Norms(total=norm), s.Norms(input=norm, output=norm)])
    kv_heads, sharing = size(1, 2, 3), size(1, 2, 7)

    def keys(positional=True):
        key_dim, value_dim = pick(head_dims)
        pairs = pick([0, min(2, key_dim // 2), key_dim // 2]) if positional else 0
        rotary = s.Rotary(tuple(0.6**i for i in range(pairs)), pick([1.0, 1.1])) if pairs else None
        return s.Keys(kv_heads, key_dim, value_dim, rotary, pick([None, s.Norm("rms", 1e-6)]))

    def attention(*sources):
        return s.Attention(kv_heads * sharing, sources, 0.25, norms, pick([True, False]), pick([True, False]))

    def layer(*sources, cross=None):
        activation = pick(["gelu", "gelu_tanh", "relu", "silu"])
        feed_forward = s.FeedForward(size(17, 96, 150), activation, norms, pick([True, False]), pick([True, False]))
        return s.Layer(attention(*sources), feed_forward, cross and attention(cross))

    def stack(layers, bidirectional, embedded=True):
        embedding = s.Embedding(pick([1.0, 1.5]), pick([0, 702]), 2, pick([0, 2]), pick([None, norm]))
        bias = pick([None, s.RelativeBias(16, 40, bidirectional)])
        return s.Stack(embedding if embedded else None, tuple(layers), norm, bias)

    def own(*visibilities):
        return [layer(s.Source(keys(), visibility)) for visibility in visibilities]

    window, parts = s.Visibility(size(3, 20, 300), 0), {}
    if architecture in ("encoder", "encoder-decoder"):
        parts["encoder"] = stack(own(s.Visibility(size(2, 40), size(5, 33)), s.FULL), True)
    if architecture == "decoder":
        parts["decoder"] = stack(own(window, s.CAUSAL), False)
    if architecture == "encoder-decoder":
        parts["memories"] = tuple(s.Memory(keys(positional=False), pick([True, False])) for _ in range(2))
        crosses = [s.Source(memory.keys, s.FULL, f"memories.{i}") for i, memory in enumerate(parts["memories"])]
        parts["decoder"] = stack([layer(s.Source(keys(), s.CAUSAL), cross=cross) for cross in crosses], False)
    if architecture == "causal-encoder-decoder":
        parts["encoder"], parts["memories"] = stack(own(s.CAUSAL), False), (s.Memory(keys()),)
        shared = s.Source(parts["memories"][0].keys, s.CAUSAL, "memories.0")
        parts["decoder"] = stack([layer(s.Source(keys(), window), shared) for _ in range(2)], False, embedded=False)
    top = "encoder" if architecture == "encoder" else "decoder"
    transform = (s.Dense(width, True, pick(["gelu", "tanh"]), norm),) if pick([True, False]) else ()
    poolings = ("first", "last", "mean", "max", "mean_sqrt", "weighted_mean")
    heads = {
        "tokens": s.Head(top, (*transform, s.Dense(vocabulary, pick([True, False]), tied=True, scale=0.2))),
        "embedding": s.Head(top, (), poolings),
    }
    return s.ModelSpec(vocabulary, width, 700, heads=heads, **parts)


def random_sequences(spec, lengths, seed=0):
    generator = np.random.default_rng(seed)
    return [generator.integers(spec.vocabulary, size=length).tolist() for length in lengths]


def run(backend, spec, sequences, chunk=None, program="tokens"):
    """Each sequence's output, with all of them in every step, `chunk` tokens at a time. A source is the reverse."""
    numbers = count()
    pages, source_pages = ([[next(numbers) for _ in range(pages_for(len(t)))][::-1] for t in sequences] for _ in "ab")
    used = next(numbers)
    backend.pages.reserve(used)
    backend.windows.reserve(used)
    has_source = spec.architecture == "encoder-decoder"
    if has_source:
        spans = [Span(tokens[::-1], range(0), pages=own) for tokens, own in zip(sequences, source_pages, strict=True)]
        backend.run("source", Batch(spans))
    outputs, longest = [[] for _ in sequences], max(map(len, sequences))
    for start in range(0, longest, chunk or longest):
        pieces = {i: t[start : start + (chunk or longest)] for i, t in enumerate(sequences) if start < len(t)}
        spans = [
            Span(
                piece,
                range(len(piece)),
                start,
                pages[i],
                None,
                len(sequences[i]) * has_source,
                source_pages[i],
                pages[i],
            )
            for i, piece in pieces.items()
        ]
        batch = Batch(spans)
        result = backend.run(program, batch).copy()
        lengths = batch.lengths("read" if program == "tokens" else "sequences")
        for i, rows in zip(pieces, np.split(result, np.cumsum(lengths)[:-1]), strict=True):
            outputs[i].append(rows)
    return [np.concatenate(rows) for rows in outputs]
