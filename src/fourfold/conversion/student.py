"""The converted decoder, run on short segments of recorded documents.

It computes what `model.latent` does, but needs no run-up: the window before a segment holds the teacher's keys and
values, and the global cache is projected from the teacher's states.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.batch import Batch, Span
from fourfold.conversion.teacher import Frozen, Recording, Teacher, turns
from fourfold.model import ops
from fourfold.model.latent import blend, map_heads
from fourfold.spec import Keys, Visibility

# Those that a conversion adds: "memory", "memory_bias", and each layer's after its number, as in "18.query_map".
Weights = dict[str, Tensor]

_BLENDED = ("far_key", "far_bias", "sink_key", "sink_value")
_BACKWARD_SHARE = 0.3  # of the queries


@dataclass(frozen=True)
class Design:
    boundary: int
    keys: Keys  # of the global cache
    readers: dict[int, tuple[int, ...]]  # for each converted layer, the heads that read it


class Segment(NamedTuple):
    """Those that are run together are equally long, and begin beyond the first window."""

    recording: Recording
    start: int
    stop: int

    @property
    def final(self) -> Tensor:
        return self.recording.final[self.start : self.stop]


def features(teacher: Teacher, recording: Recording, boundary: int, count: int) -> Tensor:
    """What the first entries of the global cache are projected from: each token's state, and the one's before."""
    x = teacher.layers[boundary].attention.input_norm(recording.states[boundary][:count])
    return torch.cat([x, functional.pad(x[:-1], (0, 0, 1, 0))], dim=1)


class Student:
    def __init__(self, teacher: Teacher, design: Design) -> None:
        assert design.keys.rotary
        self.teacher, self.design, self.turns = teacher, design, turns(design.keys.rotary, teacher.longest)

    def __call__(self, weights: Weights, segments: Sequence[Segment]) -> Tensor:
        """What the head reads, for each token of each segment."""
        teacher, design = self.teacher, self.design
        batch = Batch([Span([0] * (each.stop - each.start), range(0), each.start) for each in segments])
        rotation, far_rotation = teacher.turns[batch.positions], self.turns[batch.positions]
        with Frozen().running():
            entries = [self._entries(weights, segment) for segment in segments]
            x = torch.cat([each.recording.states[design.boundary][each.start : each.stop] for each in segments])
            for index in range(design.boundary, len(teacher.layers)):
                plain, k, v = teacher.project(index, x)
                q = ops.rotate(plain, rotation, teacher.dim)
                near = self._near(index, segments, q, k, v)
                if readers := design.readers.get(index):
                    far, totals = self._far(index, weights, entries, plain, far_rotation)
                    own: dict[str, Any] = {name: weights[f"{index}.{name}"] for name in _BLENDED}
                    seen = Visibility(teacher.behind(index), -teacher.window)
                    own |= {"batch": batch, "readers": readers, "visibility": seen, "scale": teacher.scale}
                    mixed = blend(near, far, totals, plain, q, **own, rows="tokens")
                else:
                    mixed = near[:, : -teacher.heads]
                x = teacher.finish(index, x, mixed)
            return teacher.model.decoder.norm(x)

    def _entries(self, weights: Weights, segment: Segment) -> tuple[Tensor, Tensor]:
        keys, count = self.design.keys, segment.stop - self.teacher.window
        x = features(self.teacher, segment.recording, self.design.boundary, count)
        entries = functional.linear(x, weights["memory"], weights["memory_bias"])
        k, v = entries.split([keys.key_dim, keys.value_dim], dim=1)
        return ops.rotate(k, self.turns[:count], keys.key_dim), v

    def _near(self, index: int, segments: Sequence[Segment], q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Partial attention to the window, as `ops.attend` gives it."""
        teacher, count = self.teacher, len(q) // len(segments)
        behind = min(teacher.window - 1, teacher.window if (own := teacher.behind(index)) is None else own)
        keys, values = [], []
        for (recording, start, stop), new_k, new_v in zip(segments, k.split(count), v.split(count), strict=True):
            all_k = torch.cat([recording.keys[index][start - behind : start], new_k])
            keys.append(teacher.by_head(ops.rotate(all_k, teacher.turns[start - behind : stop], teacher.dim)))
            values.append(teacher.by_head(torch.cat([recording.values[index][start - behind : start], new_v])))
        queries = (q * teacher.scale).view(len(segments), count, teacher.heads, -1).transpose(1, 2)
        queries = queries.reshape(len(segments), teacher.keys.heads, -1, teacher.dim)
        seen = ops.visible(ops.distances(behind, count, behind + count, q.device), Visibility(behind, 0))
        scores = queries @ torch.stack(keys).mT + torch.where(seen, 0, -math.inf).repeat(queries.shape[2] // count, 1)
        weights, (highest, place) = scores.softmax(3), scores.max(3, keepdim=True)
        parts = weights @ torch.stack(values), highest - weights.gather(3, place).log()
        by_token = (x.view(len(segments), teacher.heads, count, -1).transpose(1, 2).reshape(len(q), -1) for x in parts)
        return torch.cat(list(by_token), dim=1)

    def _far(
        self, index: int, weights: Weights, entries: list[tuple[Tensor, Tensor]], plain: Tensor, rotation: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The readers' attention to the global cache, and the log of its denominator."""
        teacher, readers, dim = self.teacher, self.design.readers[index], self.design.keys.key_dim
        q = map_heads(plain, weights[f"{index}.query_map"], weights[f"{index}.query_bias"], readers)
        q = ops.rotate(q * teacher.scale, rotation, dim).unflatten(1, (-1, dim))
        behind = None if (own := teacher.behind(index)) is None else own - teacher.window
        parts = [_Attend.apply(each, k, v, behind) for each, (k, v) in zip(q.chunk(len(entries)), entries, strict=True)]
        latents, totals = (torch.cat(each) for each in zip(*parts, strict=True))
        to_values = weights[f"{index}.value_map"], weights[f"{index}.value_bias"]
        return map_heads(latents.flatten(1), *to_values, tuple(range(len(readers)))), totals


class _Attend(torch.autograd.Function):
    """Causal attention of the last queries to one set of keys, with the log of its denominator.

    Most queries have next to no gradient, so the backward pass takes a sample of them, weighted to be unbiased.
    """

    @staticmethod
    def forward(context: Any, q: Tensor, k: Tensor, v: Tensor, behind: int | None) -> tuple[Tensor, Tensor]:
        count, start = len(q), len(k) - len(q)
        scores = q @ k.T
        scores[:, :, start:] += torch.full((count, count), -math.inf).triu(1)[:, None]
        if behind is not None and behind < len(k):
            scores.masked_fill_(ops.distances(start, count, len(k), q.device)[:, None] < -behind, -math.inf)
        highest = scores.amax(2, keepdim=True)
        weights = scores.sub_(highest).clamp_(min=-60).exp_()  # the floor keeps out slow subnormal numbers
        total = weights.sum(2, keepdim=True)
        mixed = (weights @ v).div_(total)
        context.save_for_backward(q, k, v, weights, total, mixed)
        return mixed, (highest + total.log())[:, :, 0]

    @staticmethod
    def backward(context: Any, for_mixed: Tensor, for_total: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, *rest = context.saved_tensors
        weights, total, mixed, for_mixed, for_total = (x.flatten(0, 1) for x in (*rest, for_mixed, for_total))
        size = (for_mixed.square().sum(1) + for_total.square()).sqrt() + 1e-30
        chance = size / size.mean() * _BACKWARD_SHARE
        for _ in range(3):  # what is over certainty goes to the others
            chance = chance.clamp(max=1)
            chance *= _BACKWARD_SHARE / chance.mean()
        rows = (torch.rand(len(chance)) < chance).nonzero()[:, 0]
        factor = 1 / (chance[rows, None].clamp(max=1) * total[rows])
        weights, for_mixed, for_total = weights[rows], for_mixed[rows] * factor, for_total[rows, None] * factor
        shift = for_total - (for_mixed * mixed[rows]).sum(1, keepdim=True)
        for_scores = torch.addmm(shift, for_mixed, v.T).mul_(weights)
        for_q = torch.zeros(len(chance), q.shape[2]).index_copy_(0, rows, for_scores @ k).view_as(q)
        return for_q, for_scores.T @ q.flatten(0, 1)[rows], weights.T @ for_mixed, None
