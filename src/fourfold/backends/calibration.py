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


@dataclass(frozen=True)
class Channels:
    """Moments of each input channel."""

    mean: Tensor
    square: Tensor


def calibrate(model: Transformer, checkpoint: Checkpoint) -> dict[str, Channels]:
    """By the name of the linear op's weight."""
    names = {tensor: name for name, tensor in model.named_parameters()}
    found: dict[str, Channels] = {}

    def watch(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if op.__name__ == "linear" and names[args[1]] not in found:
            x = args[0]
            # Rows are scaled one by one, so a few huge ones, such as a first token's, must not speak for all.
            size = x.square().mean(1, keepdim=True)
            share = 1 / (size + size.median()).clamp(min=1e-30)
            share /= share.sum()
            found[names[args[1]]] = Channels((share * x).sum(0), (share * x.square()).sum(0))
        return op(*args, **kwargs)

    passages = _passages(checkpoint)
    spans = [Span(tokens, range(len(tokens)), source_length=len(tokens)) for tokens in passages]
    programs = ["source"] if model.spec.architecture == "encoder-decoder" else []
    programs += [name for name, head in model.spec.heads.items() if head.layers] or list(model.spec.heads)
    token, cache = ops.interceptor.set(watch), KVCache()
    try:
        with torch.no_grad():
            for program in programs:
                model(program, Batch(spans), cache)
    finally:
        ops.interceptor.reset(token)
    return found


def _passages(checkpoint: Checkpoint) -> list[list[int]]:
    spec, tokenizer = checkpoint.spec, checkpoint.tokenizer
    length = min(_PASSAGE_TOKENS, spec.context)
    vocabulary = min(
        spec.vocabulary, *((s.embedding and s.embedding.vocabulary) or 1 << 30 for s in spec.stacks.values())
    )
    if tokenizer is None:
        return torch.randint(vocabulary, (4, length), generator=torch.Generator().manual_seed(0)).tolist()
    texts = files("fourfold.backends").joinpath("calibration.txt").read_text(encoding="utf-8").strip().split("\n\n")
    # Keep the last token of a passage that is cut: it closes the text for an encoder.
    cut = (tokens[:-1][: length - 1] + tokens[-1:] for tokens in tokenizer.encode_batch(texts))
    return [[token % vocabulary for token in tokens] for tokens in cut if tokens]
