"""The global cache and each head's maps to it, in closed form.

A distant key is taken as its head's mean key, which keeps its rotation, plus a deviation, which is turned by the mean
rotation and so needs no position. Deviations and values are regressed on two latents of the encoder's output: the
reduced-rank ones that lose least, with errors in keys measured through the queries and those in values through the
output projection. Tokens count by the attention that they receive from beyond the window.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fourfold.conversion.student import Design, Weights, features
from fourfold.conversion.teacher import Recording, Teacher
from fourfold.spec import Keys, Rotary

_READING_SHARE = 0.45  # of the heads. With more, or a wider cache, decoding on a CPU is slower than the original's
_POSITION_PAIRS = 8
# The weight of a token that nothing attends to, where the mean is 1: it must not be mistaken for one that matters.
# The second is added for each feature and token, since uneven weights make little text count for even less.
_UNATTENDED, _UNATTENDED_IF_SCARCE = 0.3, 3
_FIRST_TOKENS = 0.01  # their share. The sink stands for them, so their entries are fitted to be like any token's
_RIDGE = 0.02  # for each feature and token. More would flatten the scores, and copying needs them sharp
_HEAD_RIDGE, _POSITION_RIDGE = 1e-3, 1e-4


@dataclass(frozen=True)
class Fit:
    design: Design
    weights: Weights
    mean: Tensor  # of the features
    whitening: Tensor  # makes them uncorrelated, once the mean is taken away


def fit(teacher: Teacher, recordings: Sequence[Recording], boundary: int, key_dim: int, value_dim: int) -> Fit:
    indices = filter(teacher.outreaches_window, range(boundary, len(teacher.layers)))
    layers = [_Layer(teacher, recordings, index) for index in indices]
    ranked = torch.cat([layer.importance for layer in layers]).sort(descending=True).values
    for layer in layers:
        least = min(ranked[int(_READING_SHARE * (len(ranked) - 1))], layer.importance.max())
        layer.readers = (layer.importance >= least).nonzero()[:, 0].tolist()

    mean, whitening, to_keys, to_values = _regress(teacher, recordings, boundary, layers)
    pairs = min(_POSITION_PAIRS, key_dim // 8)
    key_projection = whitening @ _principal(to_keys, [layer.key_metric() for layer in layers], key_dim - 2 * pairs)
    value_projection = whitening @ _principal(to_values, [layer.value_metric() for layer in layers], value_dim)
    projection = torch.cat([key_projection, value_projection], dim=1)
    latents = torch.cat([(features(teacher, each, boundary, len(each)) - mean) @ projection for each in recordings])

    # The first key channels hold the constant 1 + 0i, so that rotating them leaves their position alone.
    frequencies = torch.logspace(math.log10(0.8 / teacher.window), math.log10(0.35 / teacher.spec.context), pairs)
    weights = {
        "memory": torch.cat([torch.zeros(2 * pairs, len(mean)), projection.T]),
        "memory_bias": torch.cat([torch.ones(pairs), torch.zeros(pairs), -mean @ projection]),
    }
    distances = _Distances(teacher, frequencies)
    key_latents, value_latents = latents.split([key_dim - 2 * pairs, value_dim], dim=1)
    for layer in layers:
        maps = layer.maps(key_latents, value_latents, distances)
        weights |= {f"{layer.index}.{name}": weight for name, weight in maps.items()}
    keys = Keys(1, key_dim, value_dim, Rotary(tuple(frequencies.tolist())))
    design = Design(boundary, keys, {layer.index: tuple(layer.readers) for layer in layers})
    return Fit(design, weights, mean, whitening)


class _Layer:
    def __init__(self, teacher: Teacher, recordings: Sequence[Recording], index: int) -> None:
        self.teacher, self.recordings, self.index, self.habits = teacher, recordings, index, teacher.habits[index]
        self.sharing, self.readers = teacher.heads // teacher.keys.heads, list(range(teacher.heads))
        self.first = torch.cat([torch.arange(len(each)) == 0 for each in recordings])
        received = torch.cat([each.received[index] for each in recordings]).T
        self.mass = received.mean(1) + 1e-12
        least = _UNATTENDED + _UNATTENDED_IF_SCARCE * 2 * teacher.spec.width / len(self.first)
        shares = (received / self.mass[:, None] + least) * ~self.first
        self.shares = shares / shares.sum(1, keepdim=True)  # [heads, tokens]
        self.by_distance = self.habits.by_distance / (self.habits.by_distance.sum(1, keepdim=True) + 1e-12)

        # An error matters by how far it moves the residual stream, for that stream's length.
        output = teacher.layers[index].attention.output.weight.float().unflatten(1, (teacher.heads, -1)).transpose(0, 1)
        self.effect = output.mT @ output / recordings[0].sizes[index]
        values, spreads = self.gathered("values"), []
        for head, share in enumerate(self.shares):
            centred = values[head // self.sharing] - share @ values[head // self.sharing]
            spreads.append(((centred.T * share) @ centred * self.effect[head]).sum())
        self.spread = torch.stack(spreads)  # what attending to the wrong token costs
        self.importance = self.mass * self.spread

        angles = torch.arange(teacher.longest)[:, None] * torch.tensor(teacher.rotary.frequencies)
        self.mean_rotation = _multiplier(self.by_distance @ angles.cos(), self.by_distance @ angles.sin())

    def gathered(self, name: str) -> Tensor:
        """[kv_heads, tokens, dim]"""
        return self.teacher.by_head(torch.cat([getattr(each, name)[self.index] for each in self.recordings])).float()

    def key_metric(self) -> Tensor:
        queries = self.mean_rotation.mT @ self.habits.queries @ self.mean_rotation
        return self._by_kv_head(queries * self.spread[:, None, None])

    def value_metric(self) -> Tensor:
        return self._by_kv_head(self.effect * self.mass[:, None, None])

    def _by_kv_head(self, metrics: Tensor) -> Tensor:
        readers = torch.tensor(self.readers)
        total = torch.zeros(self.teacher.keys.heads, *metrics.shape[1:])
        return total.index_add_(0, readers // self.sharing, metrics[readers])

    def maps(self, key_latents: Tensor, value_latents: Tensor, distances: _Distances) -> Weights:
        keys, values, gain = self.gathered("keys"), self.gathered("values"), self.teacher.rotary.scale
        heads = []
        for head in self.readers:
            share, kv_head = self.shares[head], head // self.sharing
            to_key, mean_latent, mean_key = _least_squares(key_latents, keys[kv_head], share, _HEAD_RIDGE)
            to_value, mean_value_latent, mean_value = _least_squares(value_latents, values[kv_head], share, _HEAD_RIDGE)
            real, imaginary = mean_key.chunk(2)
            by_frequency = _multiplier(real, -imaginary)
            to_waves, constant = distances.approximate(self.by_distance[head])
            content = self.mean_rotation[head] @ to_key.T
            heads.append({
                "query_map": torch.cat([by_frequency @ to_waves.T, content], dim=1) * gain**2,
                "far_key": (by_frequency @ constant - content @ mean_latent) * gain**2,
                "value_map": to_value,
                "value_bias": mean_value - mean_value_latent @ to_value,
            })  # fmt: skip
        maps = {name: torch.stack([head[name] for head in heads]) for name in heads[0]}
        return maps | {
            "query_bias": torch.zeros_like(maps["query_map"][:, 0]),
            "far_bias": torch.zeros(len(heads)),
            "sink_key": keys[:, self.first].mean(1).repeat_interleave(self.sharing, 0) * gain,
            "sink_value": values[:, self.first].mean(1).repeat_interleave(self.sharing, 0),
        }


class _Distances:
    """Expresses the waves of the model's rotation, over distances beyond the window, by the cache's few."""

    def __init__(self, teacher: Teacher, frequencies: Tensor) -> None:
        # Those that the documents are too short for count a little too, or the waves could go anywhere there.
        unseen = torch.logspace(math.log10(teacher.window), math.log10(teacher.spec.context), 1024)
        distances = torch.cat([torch.arange(teacher.longest), unseen])
        self.prior = torch.full_like(unseen, 0.1 / len(unseen))
        self.few, self.many = (
            torch.cat([angles.cos(), -angles.sin()], dim=1)
            for angles in (
                distances[:, None] * each for each in (frequencies, torch.tensor(teacher.rotary.frequencies))
            )
        )

    def approximate(self, attention: Tensor) -> tuple[Tensor, Tensor]:
        """`many` as `few @ matrix + constant`, most closely at the distances that are attended to."""
        shares = torch.cat([attention, self.prior])
        matrix, mean_few, mean_many = _least_squares(self.few, self.many, shares / shares.sum(), _POSITION_RIDGE)
        return matrix, mean_many - mean_few @ matrix


def _regress(
    teacher: Teacher, recordings: Sequence[Recording], boundary: int, layers: list[_Layer]
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The features' mean and whitening, and the maps from whitened features to every layer's keys and its values."""
    shares, first = torch.stack([layer.importance @ layer.shares for layer in layers]).sum(0) + 1e-30, layers[0].first
    shares = (shares / shares.sum()).split([len(each) for each in recordings])

    def weighted(each: Recording) -> tuple[Tensor, Tensor]:
        targets = [table[layer.index] for table in (each.keys, each.values) for layer in layers]
        return features(teacher, each, boundary, len(each)), torch.cat(targets, dim=1).float()

    mean = torch.stack(
        [share @ features(teacher, each, boundary, len(each)) for each, share in zip(recordings, shares, strict=True)]
    ).sum(0)
    width = teacher.keys.heads * teacher.dim
    covariance, cross = torch.zeros(len(mean), len(mean)), torch.zeros(len(mean), 2 * len(layers) * width)
    for each, share in zip(recordings, shares, strict=True):
        x, targets = weighted(each)
        x = x - mean
        covariance.addmm_(x.T * share, x).addr_(x[0], x[0], alpha=_FIRST_TOKENS / len(recordings))
        cross.addmm_(x.T * share, targets)
    covariance.diagonal().mul_(1 + max(1e-3, _RIDGE * len(mean) / len(first))).add_(1e-12)
    root = torch.linalg.cholesky(covariance.double())
    whitening = torch.linalg.solve_triangular(root, torch.eye(len(mean)).double(), upper=False).T.float()
    to_keys, to_values = (whitening.T @ cross).chunk(2, dim=1)
    return mean, whitening, to_keys, to_values


def _principal(maps: Tensor, metrics: list[Tensor], count: int) -> Tensor:
    """The directions of the features that carry most of these maps [features, kv heads of all layers * dim]."""
    metric = torch.cat(metrics)
    weighed = torch.einsum(
        "fhd,hde->fhe", maps.unflatten(1, metric.shape[:2]), metric / metric.abs().max().clamp(min=1e-30)
    )
    return torch.linalg.eigh(weighed.flatten(1) @ maps.T).eigenvectors[:, -count:]


def _least_squares(x: Tensor, y: Tensor, shares: Tensor, ridge: float) -> tuple[Tensor, Tensor, Tensor]:
    """The matrix from x to y about their means, and those means. `shares` add up to 1."""
    mean_x, mean_y = shares @ x, shares @ y
    x = x - mean_x
    weighted = x.T * shares
    covariance = (weighted @ x).double() + ridge * torch.eye(len(mean_x))
    matrix = torch.cholesky_solve((weighted @ (y - mean_y)).double(), torch.linalg.cholesky(covariance))
    return matrix.float(), mean_x, mean_y


def _multiplier(real: Tensor, imaginary: Tensor) -> Tensor:
    """The matrix that multiplies a head's pairs of channels by these complex numbers."""
    a, b = torch.diag_embed(real), torch.diag_embed(imaginary)
    return torch.cat([torch.cat([a, b], dim=-1), torch.cat([-b, a], dim=-1)], dim=-2)
