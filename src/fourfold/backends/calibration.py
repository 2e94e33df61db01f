"""What each linear op's inputs look like on sample text, so that weights can be rounded where it matters least."""

from collections.abc import Callable
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

import torch
from torch import Tensor

from fourfold.batch import Batch, Span
from fourfold.families import Checkpoint
from fourfold.model import KVCache, Transformer, ops

_PASSAGE_TOKENS = 96
_WIDE_MODEL, _WIDE_MODEL_PASSAGES = 1024, 8  # a wider model is slower to run, and less troubled by rounding
_DIRECTIONS = 96
_DAMPING = 0.2  # the variance that every direction is taken to have besides, as a share of the mean


@dataclass(frozen=True)
class Inputs:
    """How to condition a linear op's inputs for rounding, as `(x - mean) * factor`, and how they vary then."""

    mean: Tensor
    factor: Tensor  # splits the unevenness of the channels equally between inputs and weights
    directions: Tensor  # [channels, rank]: the covariance is about `directions @ directions.T + I`, up to scale


def describe(x: Tensor, weight: Tensor) -> Inputs:
    x = x.nan_to_num(0.0, 0.0, 0.0)
    # Rows are scaled one by one, so a few huge ones, such as a first token's, must not speak for all.
    size = x.square().mean(1, keepdim=True)
    share = 1 / (size + size.median()).clamp(min=1e-20)
    share /= share.sum()
    mean = (share * x).sum(0)
    x = (x - mean) * share.sqrt()
    weight_squares = sum(part.float().square().sum(0) for part in weight.split(1024))
    inputs, weights = _floored(x.square().sum(0)), _floored(weight_squares)
    factor = (weights / inputs) ** 0.25
    x = x * factor
    x /= (_DAMPING * x.square().sum(0).mean()).sqrt().clamp(min=1e-20)
    # One round of subspace iteration finds the main directions well enough.
    basis = torch.randn(len(x), min(_DIRECTIONS, *x.shape), generator=torch.Generator().manual_seed(0))
    basis = torch.linalg.qr(x @ (x.T @ basis)).Q
    return Inputs(mean, factor, x.T @ basis)


def _floored(squares: Any) -> Tensor:
    """Relative sizes. The floor keeps a channel that the sample left silent from being turned up without bound."""
    squares = (squares / squares.mean()).nan_to_num(1.0, 1.0, 1.0)
    return squares + 0.05 * squares.median() + 1e-3


def calibrate(model: Transformer, checkpoint: Checkpoint) -> dict[str, Inputs]:
    """By the name of the linear op's weight."""
    names = {tensor: name for name, tensor in model.named_parameters()}
    found: dict[str, Inputs] = {}

    def watch(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if op.__name__ != "linear":
            return op(*args, **kwargs)
        x, weight, *rest = args
        if names[weight] not in found:
            found[names[weight]] = describe(x, weight)
        makes_logits = len(weight) == model.spec.vocabulary > 8 * model.spec.width  # large, and read by nothing
        return op(x[:1] if makes_logits and ".layers." not in names[weight] else x, weight, *rest, **kwargs)

    passages = _passages(checkpoint)
    spans = [Span(tokens, range(len(tokens)), source_length=len(tokens)) for tokens in passages]
    programs = ["source"] if model.spec.architecture == "encoder-decoder" else []
    programs += [name for name, head in model.spec.heads.items() if head.layers] or list(model.spec.heads)
    cache = KVCache()
    with ops.intercepted(watch), torch.no_grad():
        for program in programs:
            model(program, Batch(spans), cache)
    return found


def _passages(checkpoint: Checkpoint) -> list[list[int]]:
    spec, tokenizer = checkpoint.spec, checkpoint.tokenizer
    length = min(_PASSAGE_TOKENS, spec.context)
    vocabulary = min(
        spec.vocabulary, *((s.embedding and s.embedding.vocabulary) or 1 << 30 for s in spec.stacks.values())
    )
    if tokenizer is None:
        return torch.randint(vocabulary, (8, length), generator=torch.Generator().manual_seed(0)).tolist()
    texts = files("fourfold.backends").joinpath("calibration.txt").read_text(encoding="utf-8").strip().split("\n\n")
    texts = texts[:_WIDE_MODEL_PASSAGES] if spec.width > _WIDE_MODEL else texts
    # Keep the last token of a passage that is cut: it closes the text for an encoder.
    cut = (tokens[:-1][: length - 1] + tokens[-1:] for tokens in tokenizer.encode_batch(texts))
    return [[token % vocabulary for token in tokens] for tokens in cut if tokens]
