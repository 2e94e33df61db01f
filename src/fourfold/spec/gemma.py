"""The mechanisms of Gemma 3n and Gemma 4."""

from dataclasses import dataclass

from fourfold.spec.parts import Activation, Attention, Dense, Embedding, FeedForward, Layer, Norm
from fourfold.spec.stored import Part

# A part's own Linears, by name: the width of the input, and of each output that is computed side by side.
Projections = dict[str, tuple[int, list[int]]]


def _between_streams(streams: int, width: int) -> Projections:
    return {f"streams.{index}": (width, [width]) for index in range(streams - 1)}


@dataclass(frozen=True)
class PerLayerTable(Part):
    """Gives each layer an input of its own: a slice of the token's row here, plus a projection of its embedding."""

    vocabulary: int  # later ids read the first row
    layers: int
    width: int  # of a slice
    norm: Norm


@dataclass(frozen=True)
class PerLayerGate(Part):
    """Reads a layer's slice of the per-layer input: `norm(output(activation(input(x)) * slice))`."""

    index: int
    width: int
    activation: Activation
    norm: Norm

    def projections(self, width: int) -> Projections:
        return {"per_layer.input": (width, [self.width]), "per_layer.output": (self.width, [width])}


@dataclass(frozen=True, kw_only=True)
class WideEmbedding(Embedding):
    """The token's embedding, then a projection of it for each further stream. It also makes the per-layer inputs."""

    per_layer: PerLayerTable | None = None
    streams: int = 1

    def projections(self, width: int) -> Projections:
        table = self.per_layer
        found = {"per_layer.input": (width, [table.layers * table.width])} if table else {}
        return found | _between_streams(self.streams, width)


@dataclass(frozen=True, kw_only=True)
class MergingNorm(Norm):
    """The norm of the mean of the streams, after all but the first are projected."""

    streams: int

    def projections(self, width: int) -> Projections:
        return _between_streams(self.streams, width)


@dataclass(frozen=True, kw_only=True)
class NormedAttention(Attention):
    """Its own values are normalised as its keys are, but with no weight."""

    values_from_keys: bool = False  # one projection serves as both

    @property
    def widths(self) -> list[int]:
        """Of the queries, then the keys and values that it projects."""
        widths = [self.heads * source.keys.key_dim for source in self.sources]
        if own := self.own:
            widths += [own.keys.heads * own.keys.key_dim] * (1 if self.values_from_keys else 2)
        return widths

    def projections(self, width: int) -> Projections:
        return {"input": (width, self.widths)}


@dataclass(frozen=True, kw_only=True)
class SparseFeedForward(FeedForward):
    """Each token's gate is cut off at a quantile of the normal distribution that has its mean and variance."""

    sparsity: float


@dataclass(frozen=True, kw_only=True)
class FeedForwardWithExperts(FeedForward):
    """Beside it, each token goes through a few experts. Each of the two has norms of its own, like `norms.input`."""

    experts: int
    chosen: int  # by each token
    expert_width: int

    def projections(self, width: int) -> Projections:
        return {"router.output": (width, [self.experts])}


@dataclass(frozen=True, kw_only=True)
class ScaledLayer(Layer):
    """After the feed-forward, it adds what its per-layer gate gives, and multiplies all by a stored number."""

    per_layer: PerLayerGate | None = None

    def projections(self, width: int) -> Projections:
        return self.per_layer.projections(width) if self.per_layer else {}


@dataclass(frozen=True, kw_only=True)
class AltUpLayer(Layer):
    """Alternating updates: it predicts every stream, runs on one, and corrects them all by that one's error."""

    per_layer: PerLayerGate
    streams: int
    active: int  # the stream that it runs on
    scaled: bool  # that stream is multiplied by a weight on its way to the per-layer gate
    rank: int  # of LAuReL, a low-rank path beside attention
    norm: Norm  # before the router, and after LAuReL

    def projections(self, width: int) -> Projections:
        return self.per_layer.projections(width) | {
            "router": (width, [self.streams]),
            "prediction": (self.streams, [self.streams**2]),
            "correction": (self.streams, [self.streams]),
            "laurel.input": (width, [self.rank]),
            "laurel.output": (self.rank, [width]),
        }


@dataclass(frozen=True, kw_only=True)
class CappedDense(Dense):
    """A projection with no bias, whose outputs are `cap * tanh(y / cap)`."""

    cap: float
