"""The operations that models are made of, each in its one plain PyTorch form.

They are the leaves of a captured plan, so a backend's kernels answer to these definitions. Every tensor is
[rows, width], with sequences packed end to end and heads side by side.
"""

import functools
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, Literal, ParamSpec, TypeVar

import torch
from torch import Tensor
from torch.nn import functional

from fourfold.batch import Batch, Rows
from fourfold.model.cache import KVCache
from fourfold.spec import Activation, Keys, Norm, Pooling, Rotary, Visibility

P = ParamSpec("P")
R = TypeVar("R")

UNSEEN = -1e30  # the score of a hidden key: finite, so that a query that sees none gives zeros and no NaN

OPS: dict[str, Callable[..., Any]] = {}

_interceptor: ContextVar[Callable[..., Any] | None] = ContextVar("interceptor", default=None)


@contextmanager
def intercepted(handler: Callable[..., Any]) -> Iterator[None]:
    """Every op hands its call to `handler(op, *args, **kwargs)`: to capture a plan, or to watch or replace the op."""
    token = _interceptor.set(handler)
    try:
        yield
    finally:
        _interceptor.reset(token)


def op(function: Callable[P, R]) -> Callable[P, R]:
    """Make a function a leaf of captured plans. Models compute only through ops."""
    OPS[function.__name__] = function

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        intercept = _interceptor.get()
        return intercept(function, *args, **kwargs) if intercept else function(*args, **kwargs)

    return call


@op
def lookup(
    table: Tensor, batch: Batch, by: Literal["tokens", "positions", "segments"], scale: float = 1.0, offset: int = 0
) -> Tensor:
    """Each token's row of a table. The residual stream starts here, in float32 whatever the weights are."""
    return functional.embedding(torch.tensor(getattr(batch, by), device=table.device) + offset, table).float() * scale


@op
def add(x: Tensor, y: Tensor) -> Tensor:
    return x + y


@op
def columns(x: Tensor, start: int, width: int) -> Tensor:
    return x[:, start : start + width]


@op
def select(x: Tensor, batch: Batch, rows: Rows, among: Rows) -> Tensor:
    """Keep some of the rows that x has."""
    return x[batch.places(rows, among)]


@op
def linear(x: Tensor, weight: Tensor, bias: Tensor | None, scale: float = 1.0) -> Tensor:
    return functional.linear(x if scale == 1 else x * scale, weight.to(x.dtype), None if bias is None else bias.to(x))


@op
def normalize(x: Tensor, weight: Tensor, bias: Tensor | None, norm: Norm) -> Tensor:
    """Normalise each run of len(weight) columns: a whole row, or each head."""
    groups, weight = x.float().unflatten(1, (-1, len(weight))), weight.float() + norm.offset
    if norm.kind == "rms":
        return functional.rms_norm(groups, weight.shape, weight, norm.eps).flatten(1)
    bias = None if bias is None else bias.float()
    return functional.layer_norm(groups, weight.shape, weight, bias, norm.eps).flatten(1)


_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "gelu": functional.gelu,
    "gelu_tanh": functools.partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "silu": functional.silu,
    "tanh": torch.tanh,
}


@op
def activate(x: Tensor, activation: Activation, gated: bool = False) -> Tensor:
    if not gated:
        return _ACTIVATIONS[activation](x)
    gate, up = x.chunk(2, dim=1)
    return _ACTIVATIONS[activation](gate) * up


@op
def rotation(like: Tensor, batch: Batch, rotary: Rotary, rows: Rows) -> Tensor:
    """The cosines, then the sines, of each token's angles, on the device of `like`."""
    positions = torch.tensor(batch.positions_of(rows), dtype=torch.float32, device=like.device)
    angles = positions[:, None] * torch.tensor(rotary.frequencies, dtype=torch.float32, device=like.device)
    return torch.cat([angles.cos(), angles.sin()], dim=1) * rotary.scale


@op
def rotate(x: Tensor, rotation: Tensor, head_dim: int) -> Tensor:
    cos, sin = rotation[:, None].chunk(2, dim=2)
    pairs = cos.shape[2]
    first, second, rest = x.unflatten(1, (-1, head_dim)).split([pairs, pairs, head_dim - 2 * pairs], dim=2)
    return torch.cat([first * cos - second * sin, second * cos + first * sin, rest], dim=2).flatten(1)


@op
def store(k: Tensor, v: Tensor, batch: Batch, cache: KVCache, owner: str, keys: Keys, rows: Rows) -> None:
    cache.write(
        owner, k.unflatten(1, (keys.heads, keys.key_dim)), v.unflatten(1, (keys.heads, keys.value_dim)), batch, rows
    )


@op
def attend(
    q: Tensor,  # [rows, heads * key_dim]
    batch: Batch,
    cache: KVCache,
    owner: str,
    keys: Keys,
    visibility: Visibility,
    scale: float,
    rows: Rows,  # what the rows of q stand for
    cross: bool = False,  # the keys are those of the span's source, not of the span
    distance_bias: Tensor | None = None,  # [heads, 2 * reach + 1] by key - query position; the ends hold beyond
    partial: bool = False,  # follow the output with each head's log of the softmax denominator, for `merge`
) -> Tensor:  # [rows, heads * value_dim (+ heads)]
    outputs = []
    queries = q.unflatten(1, (q.shape[1] // keys.key_dim, keys.key_dim)).split(batch.lengths(rows))
    for index, (span, start, query) in enumerate(zip(batch.spans, batch.starts(rows), queries, strict=True)):
        length = span.source_length if cross else span.stop
        first = min(max(visibility.keys(start, length).start, cache.floor(owner, span)), length - 1)
        k, v = (
            part.to(q.dtype).repeat_interleave(query.shape[1] // keys.heads, dim=1)
            for part in cache.read(owner, index, span, range(first, length), cross)
        )
        distance = distances(start - first, len(query), length - first, q.device)
        scores = torch.einsum("qhd,khd->hqk", query, k).float() * scale
        if distance_bias is not None:
            reach = distance_bias.shape[1] // 2
            scores = scores + distance_bias[:, distance.clamp(-reach, reach) + reach]
        seen = visible(distance, visibility)
        scores = scores.masked_fill(~seen, UNSEEN)
        weights = scores.softmax(2) * seen.any(1, keepdim=True)
        output = torch.einsum("hqk,khd->qhd", weights.to(v.dtype), v).flatten(1)
        outputs.append(torch.cat([output, scores.logsumexp(2).T], dim=1) if partial else output)
    return torch.cat(outputs)


def distances(start: int, queries: int, keys: int, device: torch.device) -> Tensor:
    """Key position minus query position, [queries, keys], for queries that begin at `start`."""
    return torch.arange(keys, device=device) - torch.arange(start, start + queries, device=device)[:, None]


def visible(distance: Tensor, visibility: Visibility) -> Tensor:
    behind = math.inf if visibility.behind is None else visibility.behind
    ahead = math.inf if visibility.ahead is None else visibility.ahead
    return (distance >= -behind) & (distance <= ahead)


@op
def merge(parts: list[Tensor], heads: int) -> Tensor:
    """Make one softmax of several partial ones: weigh each source's output by its share of the denominator."""
    shares = torch.stack([part[:, -heads:] for part in parts]).softmax(0)
    outputs = [part[:, :-heads].unflatten(1, (heads, -1)) for part in parts]
    return torch.cat([(out * share[:, :, None]).flatten(1) for out, share in zip(outputs, shares, strict=True)], dim=1)


def _weighted_mean(x: Tensor) -> Tensor:
    weights = torch.arange(1, len(x) + 1, dtype=x.dtype, device=x.device)
    return weights @ x / weights.sum()


_POOLINGS: dict[Pooling, Callable[[Tensor], Tensor]] = {
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
    "mean": lambda x: x.mean(0),
    "max": lambda x: x.amax(0),
    "mean_sqrt": lambda x: x.sum(0) / math.sqrt(len(x)),
    "weighted_mean": _weighted_mean,
}


@op
def pool(x: Tensor, batch: Batch, poolings: tuple[Pooling, ...]) -> Tensor:
    """One row for each sequence, from its rows that are read."""
    sequences = x.split(batch.lengths("read"))
    return torch.stack([torch.cat([_POOLINGS[name](rows) for name in poolings]) for rows in sequences])
