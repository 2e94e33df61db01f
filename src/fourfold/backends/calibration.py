"""What each linear op's inputs look like on sample text, so that weights can be rounded where it matters least."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import torch
from torch import Tensor

from fourfold.backends.joined import whole
from fourfold.backends.sample import sample_text
from fourfold.batch import Batch, Span
from fourfold.families import Checkpoint
from fourfold.model import KVCache, Transformer, ops

_PASSAGE_TOKENS = 96
_WIDE_MODEL, _WIDE_MODEL_PASSAGES = 1024, 8  # a wider model is slower to run, and less troubled by rounding
_DIRECTIONS = 96
_PIECE_ROWS = 512  # of a weight, which are widened to float32 at a time
_LARGEST = 1e15  # input, so that sums of squares stay finite
_DAMPING = 0.2  # the variance that every direction is taken to have besides, as a share of the mean


@dataclass(frozen=True)
class Inputs:
    """How to condition a linear op's inputs for rounding, as `(x - mean) * factor`, and how they vary then."""

    mean: Tensor
    factor: Tensor  # splits the unevenness of the channels equally between inputs and weights
    directions: Tensor  # [channels, rank]: the covariance is about `directions @ directions.T + I`, up to scale


def describe(x: Tensor, weight: Tensor) -> Inputs:
    x = x.nan_to_num(0.0, 0.0, 0.0).clamp_(-_LARGEST, _LARGEST)
    # Rows are scaled one by one, so a few huge ones, such as a first token's, must not speak for all.
    size = torch.linalg.vector_norm(x, dim=1).square() / x.shape[1]
    share = 1 / (size + size.median()).clamp(min=1e-20)
    share /= share.sum()
    mean = share @ x
    squares = x.sub_(mean).mul_(share.sqrt()[:, None]).square().sum(0)
    weight_squares = sum(part.float().square().sum(0) for part in weight.split(_PIECE_ROWS))
    factor = (_floored(weight_squares) / _floored(squares)) ** 0.25
    x *= factor / (_DAMPING * (squares * factor.square()).mean()).sqrt().clamp(min=1e-20)
    # One round of subspace iteration finds the main directions well enough.
    basis = torch.randn(len(x), min(_DIRECTIONS, *x.shape), generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(x @ (x.T @ basis)).Q
    return Inputs(mean, factor, x.T @ basis)


def _floored(squares: Any) -> Tensor:
    """Relative sizes. The floor keeps a channel that the sample left silent from being turned up without bound."""
    squares = (squares / squares.mean()).nan_to_num(1.0, 1.0, 1.0)
    return squares + 0.05 * squares.median() + 1e-3


def calibrate(model: Transformer, checkpoint: Checkpoint, pool: Executor) -> dict[str, Inputs]:
    """By the name of the linear op's weight."""
    names: dict[Tensor, str] = {tensor: name for name, tensor in model.named_parameters()}
    found: dict[str, Future[Inputs]] = {}

    def watch(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return linear(op, *args, **kwargs) if op.__name__ == "linear" else op(*args, **kwargs)

    def linear(op: Callable[..., Tensor], x: Tensor, weight: Tensor, bias: Tensor | None, scale: float = 1.0) -> Tensor:
        name, weight = names[weight], whole(weight)
        if name not in found:
            found[name] = pool.submit(describe, x, weight)
        if len(weight) == model.spec.vocabulary > 8 * model.spec.width and ".layers." not in name:
            return x.new_zeros(1, len(weight))  # logits are large, and nothing reads them
        pieces = weight.split(_PIECE_ROWS), repeat(None) if bias is None else bias.split(_PIECE_ROWS)
        return torch.cat(list(pool.map(op, repeat(x), *pieces, repeat(scale))), dim=1)

    passages = _passages(checkpoint)
    spans = [Span(tokens, range(len(tokens)), source_length=len(tokens)) for tokens in passages]
    programs = ["source"] if model.spec.architecture == "encoder-decoder" else []
    programs += [name for name, head in model.spec.heads.items() if head.layers] or list(model.spec.heads)
    cache = KVCache()
    with ops.intercepted(watch), torch.no_grad():
        for program in programs:
            model(program, Batch(spans), cache)
    return {name: inputs.result() for name, inputs in found.items()}


def _passages(checkpoint: Checkpoint) -> list[list[int]]:
    spec, tokenizer = checkpoint.spec, checkpoint.tokenizer
    length = min(_PASSAGE_TOKENS, spec.context)
    vocabulary = min(
        spec.vocabulary, *((s.embedding and s.embedding.vocabulary) or 1 << 30 for s in spec.stacks.values())
    )
    if tokenizer is None:
        return torch.randint(vocabulary, (8, length), generator=torch.Generator().manual_seed(0)).tolist()
    texts = sample_text().strip().split("\n\n")
    texts = texts[:_WIDE_MODEL_PASSAGES] if spec.width > _WIDE_MODEL else texts
    # Keep the last token of a passage that is cut: it closes the text for an encoder.
    cut = (tokens[:-1][: length - 1] + tokens[-1:] for tokens in tokenizer.encode_batch(texts))
    return [[token % vocabulary for token in tokens] for tokens in cut if tokens]
